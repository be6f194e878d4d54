"""Train one of mjlab's tasks, score the policy, and export it. It takes a GPU if there is one.

mjlab needs another MuJoCo than hotlap's robots do, so give it an environment of its own, with mjlab and hotlap[export].

Usage: python examples/mjlab_task.py [STEPS] [TASK]
"""

import sys

import mjlab.tasks  # noqa: F401  (Importing this registers the tasks.)
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

import hotlap

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


def make_env(task="Mjlab-Cartpole-Balance", copies=64):
    config = load_env_cfg(task)
    config.scene.num_envs = copies
    return RslRlVecEnvWrapper(ManagerBasedRlEnv(config, DEVICE), load_rl_cfg(task).clip_actions)


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500_000
    env = {"task": sys.argv[2]} if len(sys.argv) > 2 else {}
    agent = hotlap.train(make_env, env=env, steps=steps, algo={"horizon": 32, "lr": 3e-3, "gamma": 0.98})
    print(hotlap.evaluate(agent, make_env, env=env, episodes=64))
    print(hotlap.export(agent.folder))
