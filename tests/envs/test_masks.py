import math
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import TINY, engine, iterate, read_metrics, tiny
from torch.testing import assert_close
from toys import Scripted

import hotlap
from hotlap import ContinuousAction, DiscreteAction, MultiDiscreteAction
from hotlap.nn.heads.stochastic import make_stochastic_head


class Menu(gym.Env):
    """Offers a few of its actions, and pays for the lowest of them."""

    observation_space = spaces.Discrete(1)

    def __init__(self, actions=6, offered=2):
        self.action_space, self.offered = spaces.Discrete(actions, start=-1), offered

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = self.np_random.permutation(self.action_space.n) < self.offered
        return 0, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action + 1]
        return 0, float(action + 1 == self.mask.argmax()), True, False, {}


@pytest.mark.parametrize("actions", [3, 1400])
@pytest.mark.parametrize("legal", [1, 2])
def test_illegal_actions_get_no_probability_gradient_or_entropy(actions, legal):
    head = make_stochastic_head(1, DiscreteAction(classes=actions), 1)
    head.output.bias.data[legal:] = 1e6  # however much the network wants them
    logits = head(torch.zeros(500, 1), (torch.arange(actions) < legal).expand(500, -1))
    noise = torch.empty_like(logits)
    head.fill_noise(noise, torch.Generator().manual_seed(0))
    action = head.sample(logits, noise)
    assert action.unique().tolist() == list(range(legal))
    assert_close(head.entropy(logits), torch.full((500,), math.log(legal)))
    assert_close(head.log_prob(logits, action), torch.full((500,), -math.log(legal)))
    assert head.log_prob(logits, torch.full((500,), legal)).exp().max() == 0
    (head.log_prob(logits, torch.zeros_like(action)) + head.entropy(logits)).mean().backward()
    expected = torch.zeros(actions)
    expected[:2] = torch.tensor([0.5, -0.5]) * (legal - 1)
    assert_close(head.output.bias.grad, expected)


def test_each_choice_of_a_mixed_action_has_its_own_share_of_the_mask():
    several = MultiDiscreteAction(shape=(2,), classes=(2, 3), start=(5, -1))
    parts = {"several": several, "push": ContinuousAction.between([0], [4]), "one": DiscreteAction(classes=2, start=7)}
    head, mask = make_stochastic_head(1, parts, 1), torch.tensor([[0, 1, 0, 1, 1, 1, 0], [1, 1, 0, 0, 0, 1, 1]]).bool()
    parameters = head(torch.zeros(2, 1), mask)[:1]
    action = head.mode(parameters)
    assert {name: part.tolist() for name, part in head.control(parameters, action)[0].items()} == {
        "several": [[6, 0]],
        "push": [[2]],
        "one": [7],
    }
    gaussian = 0.5 * math.log(2 * math.pi)
    assert head.log_prob(parameters, action).item() == pytest.approx(-math.log(2) - gaussian)
    assert head.entropy(parameters).item() == pytest.approx(math.log(2) + gaussian + 0.5)
    assert head.no_legal_action(mask).tolist() == [False, True]


def test_one_legal_action_in_1400_trains_with_no_entropy():
    metrics = iterate(*engine(lambda: Menu(1400, 1), entropy_coef=0.1))
    assert (metrics["entropy"], metrics["kl"], metrics["skipped_updates"]) == (0, 0, 0)
    assert 0 < metrics["grad_norm"] < 100


def test_a_masked_policy_learns_and_keeps_to_its_mask():
    agent = hotlap.train(Menu, algo={"horizon": 16, "lr": 0.01}, steps=3000, quiet=True)
    assert hotlap.evaluate(agent, episodes=100)["return_mean"] == 1
    assert agent.act([0] * 6, mask=np.triu(np.ones((6, 6)))).tolist() == [-1, 0, 1, 2, 3, 4]
    with pytest.raises(hotlap.ConfigError, match="no legal action in row 1"):
        agent.act([0, 0], mask=[[1] * 6, [0] * 6])


@pytest.mark.parametrize("live", [True, False])
def test_an_empty_mask_is_an_error_only_for_a_live_agent(live):
    def tamper(number, step):
        step.action_mask = torch.ones(4, 3, dtype=torch.bool)
        if number == 5:
            step.action_mask[2], step.valid[2] = False, live

    env = Scripted(tamper, DiscreteAction(classes=3))
    if live:
        with pytest.raises(hotlap.GuardError, match="no legal action at step 5, slot 2"):
            hotlap.train(lambda: env, **TINY, steps=32)
        assert len(env.actions) == 5
    else:
        metrics = iterate(*engine(lambda: env, entropy_coef=0.1))
        assert metrics["skipped_updates"] == 0 and metrics["entropy"] == pytest.approx(math.log(3), abs=0.01)


class Lock(gym.Env):
    """One of four actions is legal at each step, which the observation doesn't show. `way` is how it says which."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(4, start=1)

    def __init__(self, way, form=np.asarray):
        (self.place, self.name), self.form = way.split(), form
        if self.place == "method":
            setattr(self, self.name, self._legal)
        if self.place == "obs":
            self.observation_space = spaces.Dict({self.name: spaces.MultiBinary(4)})

    def _legal(self):
        assert self.age < 3, "asked for the mask of a terminal state"
        return self.form(np.arange(1, 5) == self.key)

    def _observe(self):
        self.key = int(self.np_random.integers(1, 5))
        mask = self.form(np.arange(1, 5) == self.key)
        if self.place == "attribute":
            setattr(self, self.name, mask)
        shown = self.place == "info" or (self.place == "late" and self.age > 0)
        return {self.name: mask} if self.place == "obs" else 0, {self.name: mask} if shown else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe()

    def step(self, action):
        reward, self.age = float(action == self.key), self.age + 1
        obs, info = self._observe()
        return obs, reward, self.age == 3, False, info


def as_list(mask):
    return (np.flatnonzero(mask) + 1).tolist()


def assert_only_legal_actions(make_env):
    collector, _ = engine(make_env, copies=2)
    with closing(collector.env):
        batch = collector.next()
    assert batch.reward[batch.valid].tolist() == [1] * batch.steps and batch.steps >= 12


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("way", "form"),
    [
        ("method action_masks", np.asarray),
        ("method action_masks", np.ndarray.tolist),
        ("method valid_action_mask", np.int8),
        ("attribute action_mask", np.asarray),
        ("info action_masks", np.asarray),
        ("info avail_actions", np.float32),
        ("info legal_actions", as_list),
        ("info valid_actions", np.int8),
        ("obs action_masks", np.int8),
    ],
)
def test_masks_are_applied_under_their_common_names_and_through_wrappers(way, form, vector):
    def make_env():
        return gym.wrappers.TimeLimit(gym.wrappers.RecordEpisodeStatistics(Lock(way, form)), 5)

    assert_only_legal_actions(partial(SyncVectorEnv, [make_env] * 2) if vector else make_env)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_a_mask_method_is_called_in_every_kind_of_vector(vector, mode):
    assert_only_legal_actions(partial(vector, [partial(Lock, "method action_masks")] * 2, autoreset_mode=mode))


def test_a_vector_wrappers_own_mask_method_is_called():
    class Masker(gym.vector.VectorWrapper):
        def action_masks(self):
            return np.array([np.arange(1, 5) == env.key for env in self.env.envs])

    assert_only_legal_actions(lambda: Masker(SyncVectorEnv([partial(Lock, "no mask")] * 2)))


def test_a_mask_method_holds_in_subprocesses_and_evaluation():
    make_env = partial(Lock, "method action_masks")
    agent = hotlap.train(make_env, **TINY, steps=32, subprocesses=True, out="run")
    assert read_metrics("run")[-1]["return_mean"] == hotlap.evaluate(agent, make_env, episodes=8)["return_mean"] == 3


class Locks:
    """A Lock for each of two agents, behind PettingZoo's parallel API."""

    possible_agents, metadata, render_mode = ("left", "right"), {}, None

    def observation_space(self, agent):
        return Lock.observation_space

    def action_space(self, agent):
        return Lock.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.keys = list(self.possible_agents), {"left": 1, "right": 2}
        return dict.fromkeys(self.agents, 0), {name: {} for name in self.agents}

    def step(self, actions):
        rewards = {name: float(actions[name] == self.keys[name]) for name in self.agents}
        self.keys = {name: key % 4 + 1 for name, key in self.keys.items()}
        never = dict.fromkeys(self.agents, False)
        return dict.fromkeys(self.agents, 0), rewards, never, never, {name: {} for name in self.agents}


@pytest.mark.parametrize(
    "method",
    [
        lambda env, agent: np.arange(1, 5) == env.keys[agent],
        lambda env: {name: np.arange(1, 5) == key for name, key in env.keys.items()},
        lambda env: np.array([np.arange(1, 5) == key for key in env.keys.values()]),
    ],
)
def test_each_agent_gets_its_own_mask_from_a_method(method):
    parallel = pytest.importorskip("pettingzoo").ParallelEnv
    assert_only_legal_actions(type("Masked", (Locks, parallel), {"action_masks": method}))


@pytest.mark.parametrize(
    ("way", "form", "message"),
    [
        ("late action_mask", np.asarray, "Return one from reset too"),
        ("late action_masks", np.asarray, "Return one from reset too"),
        ("info mask", np.asarray, r"info\['mask'\] looks like an action mask"),
        ("obs mask", np.int8, "'mask' looks like an action mask"),
        ("info legal_moves", lambda _: ["e2e4"], "not clearly a mask or a list"),
    ],
)
def test_a_mask_that_cannot_be_applied_for_certain_is_refused(way, form, message):
    with pytest.raises(hotlap.ConfigError, match=message):
        engine(partial(Lock, way, form))[0].next()


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_run_that_had_no_masks_resumes_with_them(algo):
    hotlap.train(partial(Lock, "no mask"), **tiny(algo), steps=64, out="run")
    make_env = partial(Lock, "method action_masks")
    agent = hotlap.resume("run", make_env, steps=128, quiet=True)
    assert read_metrics("run")[-1]["step"] == 128 and hotlap.evaluate(agent, make_env, episodes=4)["return_mean"] == 3


def test_evaluation_applies_a_mask_from_when_it_appears():
    agent = hotlap.train(partial(Lock, "no mask"), **TINY, steps=1)
    assert hotlap.evaluate(agent, partial(Lock, "late action_mask"), episodes=20)["return_mean"] >= 2


@pytest.mark.parametrize(
    ("way", "form"),
    [("info mask", lambda _: np.ones((4, 4))), ("info valid_actions", sum), ("attribute action_mask", any)],
)
def test_other_things_of_such_names_are_not_masks(way, form):
    assert engine(partial(Lock, way, form))[0].next().action_mask is None


def test_a_hotlap_env_whose_mask_would_be_ignored_is_refused():
    env = Scripted(action=DiscreteAction(classes=3))
    env.action_masks = lambda: torch.ones(4, 3)
    with pytest.raises(hotlap.ConfigError, match=r"Step\.action_mask"):
        engine(lambda: env)[0].next()
