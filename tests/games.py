"""Tiny turn-based games with known answers."""

import time

import numpy as np
import pettingzoo
from gymnasium import spaces


class Game(pettingzoo.AECEnv):
    metadata = {}  # noqa: RUF012
    possible_agents = ("a", "b")

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.turn = list(self.possible_agents), "a", 0
        self.rewards, self.infos = dict.fromkeys(self.agents, 0), {name: {} for name in self.agents}
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.rng = np.random.default_rng(seed)
        self.deal()

    def deal(self):
        pass

    def end(self):
        self.terminations = dict.fromkeys(self.agents, True)


class Script(Game):
    """Seats act in the order a, a, b, a, c, and see the turn's number. Turn t pays t to a, 10 t to b and 100 t to c."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.float32([self.turn])

    def step(self, action):
        self.turn += 1
        self.rewards = {"a": self.turn, "b": 10 * self.turn, "c": 100 * self.turn}
        if self.turn == 5:
            self.end()
        else:
            self.agent_selection = "aabac"[self.turn]


class Nim(Game):
    """Take one to three stones; whoever takes the last wins. The best move leaves a multiple of four.

    A share `stuck` of games has no legal action from its second turn on.
    """

    def __init__(self, stuck=0.0, delay=0.0):
        self.share, self.delay = stuck, delay

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(12), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def deal(self):
        self.stones, self.stuck = int(self.rng.choice([5, 6, 7, 9, 10, 11])), self.rng.random() < self.share

    def observe(self, agent):
        if self.delay:
            time.sleep(self.delay)
        legal = (np.arange(1, 4) <= self.stones) & (not (self.stuck and self.turn))
        return {"observation": self.stones, "action_mask": legal.astype(np.int8)}

    def step(self, action):
        assert 1 <= action <= min(3, self.stones)
        self.stones, self.turn = self.stones - action, self.turn + 1
        if not self.stones:
            self.rewards = {name: 1 if name == self.agent_selection else -1 for name in self.agents}
            self.end()
        self.agent_selection = "ab"[self.turn % 2]


def perfect_nim(obs):
    return np.maximum(obs["observation"] % 4, 1)


def nim_moves(agent, stones=(1, 2, 3, 5, 6, 7, 9, 10, 11)):
    stones = np.array(stones)
    return agent.act({"observation": stones, "action_mask": np.arange(1, 4) <= stones[:, None]}).tolist()
