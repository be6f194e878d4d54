"""Record a tiny go1-walk run with a release of hotlap: `PYTHONPATH=THAT_RELEASE/src python record.py FORMAT`.

The JSON file has what that release's task returned for three more steps from the run's last checkpoint.
"""

import json
import shutil
import sys
from pathlib import Path

import torch

import hotlap
from hotlap.tasks.locomotion.walk import WalkEnv


def next_steps(env):
    """Nothing random happens in these steps, as the run has no pushes, noise or changes of command."""
    action = torch.tensor(env.spec.action.offset).repeat(env.spec.slots, 1) + 0.1
    steps = [env.step(action) for _ in range(3)]
    return {name: [(step.obs | {"reward": step.reward})[name].tolist() for step in steps] for name in NAMES}


NAMES = ("actor", "privileged", "reward")

if __name__ == "__main__":
    folder, opened, reset = Path(__file__).with_name(f"format-{sys.argv[1]}"), [], WalkEnv.reset
    WalkEnv.reset = lambda env, seed: opened.append(env) or reset(env, seed)
    env = {"stagger": False, "commands": {"seconds": None}, "randomize": {"push_speed": 0}}
    env |= {"latency": [0, 0.03]} if sys.argv[1] != "1" else {}
    settings = {"num_envs": 2, "steps": 16, "algo": {"horizon": 8, "minibatches": 1}, "model": {"hidden": [4]}}
    hotlap.train("go1-walk", env=env, **settings, compile="off", out=str(folder), quiet=True)
    folder.with_suffix(".json").write_text(json.dumps(next_steps(opened[-1])) + "\n")
    shutil.rmtree(min(folder.glob("checkpoints/0*")))
    for unneeded in (folder / ".lock", *folder.glob("events.*")):
        unneeded.unlink()
