"""Three agents learn to cover three landmarks, with one policy between them. It needs `pip install mpe2`.

Usage: python examples/multi_agent.py [STEPS]
"""

import sys

from mpe2 import simple_spread_v4

import hotlap


def make_env():
    return simple_spread_v4.parallel_env()


if __name__ == "__main__":
    # Every agent's step counts as one, and an episode's return is the mean of the agents' returns.
    agent = hotlap.train(make_env, steps=int(sys.argv[1]) if sys.argv[1:] else 300_000)
    print(hotlap.evaluate(agent, make_env, episodes=20))
