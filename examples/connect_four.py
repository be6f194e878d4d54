"""One policy learns Connect Four by playing both sides. It needs `pip install "pettingzoo[classic]"`.

Usage: python examples/connect_four.py [STEPS]
"""

import sys

from pettingzoo.classic.connect_four import connect_four

import hotlap


def make_env():
    return connect_four.raw_env()  # hotlap never makes an illegal move, so the usual wrappers would only cost time


if __name__ == "__main__":
    agent = hotlap.train(
        make_env,
        steps=int(sys.argv[1]) if sys.argv[1:] else 400_000,
        num_envs=64,
        algo={"horizon": 32, "gamma": 0.9, "entropy_coef": 0.01},
        model={"hidden": [128, 128], "activation": "relu", "cnn": {"groups": []}},
    )
    print(hotlap.evaluate(agent, make_env, episodes=200, opponent="random"))
