"""Record run folders in the format of the hotlap that is imported, with what it made of them.

For each released format, run this once with that release on PYTHONPATH: python tests/runs/record.py NAME...
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import hotlap

# The kind of `Panel` that each run trains on. The first two runs are PPO.
KINDS = {"grouped": "grouped", "plain": "plain", "dqn": "grouped", "sac": "plain", "fastsac": "plain"}
KINDS |= {"anchored": "grouped", "nested": "plain", "own": "plain", "workers": "plain"}


class Panel(gym.Env):
    """Seeded noise, with a reward for actions near the dial's reading. It can save its state."""

    def __init__(self, kind):
        self.kind = kind
        grouped = {"camera": spaces.Box(0, 255, (5, 5, 1), np.uint8), "dial": spaces.Discrete(3, start=-1)}
        self.observation_space = spaces.Dict(grouped) if kind == "grouped" else spaces.Box(99, 101, (2,))
        self.action_space = spaces.Discrete(3, start=-1) if kind == "grouped" else spaces.Box(-1, 3, (2,))

    def observe(self):
        self.dial = int(self.np_random.integers(-1, 2))
        if self.kind == "grouped":
            return {"camera": self.np_random.integers(256, size=(5, 5, 1), dtype=np.uint8), "dial": self.dial}
        return np.float32([100 + self.dial, self.np_random.uniform(99, 101)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.age = -float(np.abs(action - self.dial).sum()), self.age + 1
        return self.observe(), reward, False, self.age == 5, {}

    def state_dict(self):
        return {"rng": self.np_random.bit_generator.state, "dial": self.dial, "age": self.age}

    def load_state_dict(self, state):
        self.np_random.bit_generator.state, self.dial, self.age = state["rng"], state["dial"], state["age"]


class Drift:
    """An algorithm without a base, which moves the actions further in each iteration."""

    def __init__(self, policy, config, accel, seed):
        self.policy, self.count = policy, 0

    def observe(self, batch):
        self.count += 1

    @torch.no_grad()
    def update(self, progress):
        for weights in self.policy.parameters():
            weights += 0.001 * self.count
        return {}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Nested(hotlap.PPO):
    def state_dict(self):
        return {"inside": [super().state_dict()]}

    def load_state_dict(self, state):
        super().load_state_dict(state["inside"][0])


CLASSES = {"nested": Nested, "own": Drift}


def observations(kind):
    rows = [Panel(kind).reset(seed=seed)[0] for seed in range(8)]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]} if kind == "grouped" else np.array(rows)


def behaviour(agent, kind):
    obs = observations(kind)
    copies = partial(gym.vector.SyncVectorEnv, [partial(Panel, kind)] * 4)  # every release seeds these alike
    score = hotlap.evaluate(agent, copies, episodes=4)["return_mean"]
    return {"actions": agent.act(obs).tolist(), "values": agent.value(obs).tolist(), "return_mean": score}


def record(kind, name, scratch):
    algo = {"horizon": 64, "lr": 0.02 if kind == "plain" else 0.002, "schedule": "constant"}
    settings = {"num_envs": 2, "steps": 384, "model": {"hidden": [4]}} | ({"workers": 1} if name == "workers" else {})
    if name in ("dqn", "sac", "fastsac", "anchored"):
        algo |= {"name": name, "warmup_steps": 128, "batch_size": 16, "buffer_size": 300, "updates_per_step": 0.25}
    if name == "anchored":
        algo |= {"name": "dqn", "anchor": 1.0}
        settings["imitate"] = {"steps": 128, "algo": {"teacher": lambda obs: obs["dial"], "horizon": 64}}
    if name in CLASSES:
        algo["name"] = CLASSES[name]
    run = scratch / name
    agent = hotlap.train(lambda: Panel(kind), algo=algo, out=run, **settings)
    kept = Path(__file__).parent / f"format-{json.loads((run / 'run.json').read_text())['format']}-{name}"
    shutil.copytree(run, kept, ignore=shutil.ignore_patterns("events.*", ".lock", "0" * 15))
    saved = behaviour(agent, kind)
    resumed = behaviour(hotlap.resume(run, lambda: Panel(kind), steps=512, modules=CLASSES.get(name)), kind)
    kept.with_suffix(".json").write_text(json.dumps({"saved": saved, "resumed": resumed}) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:]:
            record(KINDS[name], name, Path(scratch))
