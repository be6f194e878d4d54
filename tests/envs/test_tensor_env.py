"""`TensorEnv` as an ordinary environment. tests/collect/test_fused.py has its compiled rollouts."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, read_metrics, slow, tiny
from safetensors.torch import load_file
from torch.testing import assert_close

import hotlap
from hotlap import ConfigError, ContinuousAction, DiscreteAction, Group, MultiDiscreteAction
from hotlap.envs.tensor import noise as noise_module


class Counter(hotlap.TensorEnv):
    """Adds the action to a count, which ends the episode at 3."""

    observations, action, time_limit = Group(shape=(1,)), DiscreteAction(classes=2), 4

    def start(self, noise):
        return {"count": torch.zeros(self.num_envs)}

    def transition(self, state, action, noise):
        before = state["count"].clone()
        state["count"] += action
        return state, 10 * before, state["count"] >= 3, {"pushed": action}

    def observe(self, state):
        return state["count"][:, None]


class Chase(hotlap.TensorEnv):
    """Reach a goal in a wind, whose strength a curriculum may change."""

    observations = {"offset": Group(shape=(2,)), "privileged_goal": Group(shape=(2,))}  # noqa: RUF012
    action, time_limit = ContinuousAction.between([-0.5, -0.5], [0.5, 0.5]), 5

    def __init__(self, wind=0.1):
        self.wind, self.bonus, self.table = torch.tensor(wind), 1.0, torch.arange(1000.0)

    def set_level(self, wind, bonus=1.0):
        self.wind.fill_(wind)
        self.bonus = bonus

    def start(self, noise):
        return {"position": torch.zeros(self.num_envs, 2), "goal": noise.uniform(2, low=-1.0, high=1.0)}

    def transition(self, state, action, noise):
        position = state["position"] + action + noise.normal(2, std=self.wind)
        distance = (position - state["goal"]).square().sum(1).sqrt()
        arrived = distance < 0.3
        metrics = {"arrived": torch.where(arrived, 1.0, torch.nan), "goal_x": state["goal"][:, 0]}
        return state | {"position": position}, self.bonus * arrived - distance, arrived, metrics

    def observe(self, state):
        return {"offset": state["goal"] - state["position"], "privileged_goal": state["goal"]}


class Gears(hotlap.TensorEnv):
    """Has a mask, an observation of classes, and an action with parts of each kind."""

    observations, time_limit = {"gear": Group(dtype="int64", classes=4), "speed": Group(shape=(1,))}, 3
    action = {  # noqa: RUF012
        "shift": DiscreteAction(classes=3, start=-1),
        "pedal": ContinuousAction.between([0.0], [1.0]),
        "lights": MultiDiscreteAction(shape=(2,), classes=(2, 2), start=(0, 0)),
    }

    def start(self, noise):
        return {"gear": noise.uniform(high=4.0).long(), "speed": noise.uniform(1)}

    def transition(self, state, action, noise):
        gear, speed = state["gear"] + action["shift"], state["speed"] + action["pedal"]
        return {"gear": gear, "speed": speed}, gear - action["lights"].sum(1), speed[:, 0] > 2.2

    def observe(self, state):
        return state

    def legal_actions(self, state):
        gear = state["gear"]
        return torch.stack([gear > 0, gear >= 0, gear < 3, *[gear >= 0] * 4], 1)


def sized(env, num_envs):
    env.num_envs = num_envs
    return env


def variant(base=Counter, **attributes):
    return type("Faulty", (base,), attributes)


def test_episodes_end_and_restart_by_themselves():
    env = sized(Counter(), 3)
    assert env.reset(0).obs["obs"].tolist() == [[0], [0], [0]]
    actions = [[1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 0, 1], [1, 1, 0]]
    steps = [env.step(torch.tensor(each)) for each in actions]

    def column(read):
        return [read(step).flatten().int().tolist() for step in steps]

    assert column(lambda step: step.obs["obs"]) == [[1, 0, 0], [2, 0, 1], [0, 1, 2], [1, 0, 0], [2, 1, 0]]
    assert column(lambda step: step.final_obs["obs"])[2:4] == [[3, 1, 2], [1, 1, 3]]
    assert column(lambda step: step.reward) == [[0, 0, 0], [10, 0, 0], [20, 0, 10], [0, 10, 20], [10, 0, 0]]
    assert column(lambda step: step.terminated) == [[0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]]
    assert column(lambda step: step.truncated) == [[0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 1, 1], [0, 0, 0]]
    assert column(lambda step: step.metrics["pushed"]) == actions


def test_a_final_observation_keeps_what_the_restart_replaces():
    env = sized(variant(Chase, time_limit=1)(), 4)
    goal = env.reset(0).obs["privileged_goal"]
    step = env.step(torch.zeros(4, 2))
    assert torch.equal(step.final_obs["privileged_goal"], goal) and torch.equal(step.metrics["goal_x"], goal[:, 0])
    assert (step.obs["privileged_goal"] != goal).all()


def test_noise_has_its_distribution_and_no_number_twice():
    class Draws(Counter):
        observations, time_limit = Group(shape=(4,)), None

        def start(self, noise):
            return {"drawn": noise.uniform(4)}

        def transition(self, state, action, noise):
            drawn = [noise.uniform(2, low=2.0, high=4.0), noise.normal(1, mean=5.0, std=3.0), noise.normal()[:, None]]
            return {"drawn": torch.cat(drawn, 1)}, 0, False

        def observe(self, state):
            return state["drawn"]

    env = sized(Draws(), 500)
    env.reset(0)
    drawn = torch.stack([env.step(torch.zeros(500)).obs["obs"] for _ in range(20)])
    assert_close(drawn.mean((0, 1)), torch.tensor([3.0, 3, 5, 0]), atol=0.1, rtol=0)
    assert_close(drawn.std((0, 1)), torch.tensor([3**-0.5, 3**-0.5, 3, 1]), atol=0, rtol=0.03)
    series = drawn.permute(0, 2, 1).flatten(0, 1)  # Each step's each element is a sample of 500.
    assert (series.corrcoef() - torch.eye(80)).abs().max() < 0.2


def test_noise_is_the_same_in_any_portions_and_after_restoring(monkeypatch):
    monkeypatch.setattr(noise_module, "BLOCK_NUMBERS", 30)  # A block has 5 steps.
    whole, parts, restored = (noise_module.NoiseStream({"uniform": 2, "normal": 1}, 2, "cpu") for _ in range(3))
    pieces = [parts.take(steps) for steps in (1, 4, 7)]
    restored.load_state_dict(parts.state_dict())
    pieces.append(restored.take(11))
    for kind, values in whole.take(23).items():
        assert torch.equal(values, torch.cat([piece[kind] for piece in pieces]))


def returning(*result):
    return lambda self, state, action, noise: (state, *result)


def rewarding(reward):
    return lambda self, state, action, noise: (state, reward(self, state["count"]), False)


OWN_GENERATOR, CALLS = np.random.default_rng(0), []
MISTAKES = [
    ({"transition": returning(torch.zeros(4, 1), False)}, r"the reward as a tensor of shape \(4,\), not .* \(4, 1\)"),
    ({"transition": returning(0, torch.zeros(4))}, "terminated as a bool tensor .*, not a float32 tensor"),
    ({"transition": returning(0)}, r"must return \(state, reward, terminated\)"),
    ({"transition": returning(0, False, torch.zeros(4))}, "dict of metrics.*set time_limit"),
    ({"transition": returning(0, False, {"a": torch.zeros(())})}, r"the metric 'a' as a tensor of shape \(4,\)"),
    ({"transition": lambda *_: ({"cont": torch.zeros(4)}, 0, False)}, r"keys \['count'\], not .* keys \['cont'\]"),
    ({"transition": lambda _, s, a, n: ({"count": a}, 0, False)}, "state 'count' as a float32 .*, not an int64"),
    ({"start": lambda *_: torch.zeros(4)}, "start must return the state as a dict of tensors, not a float32"),
    ({"start": lambda *_: {"count": torch.zeros(1)}}, r"state 'count' as a float32 tensor of shape \(4,\)"),
    ({"start": lambda *_: {"count": 0.0}}, r"state 'count' as a tensor of shape \(4,\), not a float\."),
    ({"start": lambda _, noise: {"count": noise.uniform(-1, 1)}}, "noise.uniform takes the sizes .* got -1, 1"),
    ({"observe": lambda _, state: state["count"]}, r"observe must .* shape \(4, 1\), not .* \(4,\)"),
    ({"observe": lambda _, state: state["count"][:, None].double()}, "a float32 tensor .*, not a float64"),
    ({"observe": lambda _, state: state["count"].add_(1)[:, None]}, "observe changes its argument"),
    ({"legal_actions": lambda *_: torch.ones(4, 2)}, r"the mask as a bool tensor of shape \(4, 2\)"),
    ({"start": lambda *_: {"count": torch.rand(4)}}, "start draws random numbers of its own"),
    ({"transition": rewarding(lambda _, x: torch.randn_like(x))}, "transition draws random numbers"),
    ({"transition": rewarding(lambda _, x: x + (random.random() > 2))}, "transition draws random numbers"),
    ({"transition": rewarding(lambda _, x: x + np.random.rand())}, "transition draws random numbers"),
    ({"transition": rewarding(lambda _, x: x + OWN_GENERATOR.random())}, "two results for the same state"),
    ({"transition": rewarding(lambda _, x: CALLS.append(0) or len(CALLS))}, "two results for the same state"),
    ({"transition": rewarding(lambda _, x: 1 if x.any() else 0)}, "transition turns a tensor into a Python"),
    ({"transition": rewarding(lambda _, x: x.tolist()[0])}, "transition turns a tensor into a Python"),
    ({"transition": rewarding(lambda _, x: np.sin(x))}, "transition turns a tensor into a Python"),
    ({"transition": rewarding(lambda _, x: x + x[x > 0].sum())}, "shape depends on values"),
    ({"transition": rewarding(lambda self, x: setattr(self, "t", self.t + 1) or x), "t": 0}, "changes self.t,"),
    ({"transition": rewarding(lambda self, x: x + self.t.add_(1)), "t": torch.zeros(())}, "changes self.t,"),
    ({"transition": rewarding(lambda self, x: self.state["count"])}, "Those use their arguments"),
    ({"time_limit": 0}, "time_limit must be None or a positive integer, not 0"),
    ({"observations": (3,)}, "Faulty.observations"),
    ({"__init__": lambda self: print(self.num_envs)}, "has no num_envs yet"),
    ({"step": lambda *_: None}, "define `transition` in place of `step`"),
    ({"spec": None}, "define `observations` and `action` in place of `spec`"),
    ({"action_mask": lambda *_: None}, "define `legal_actions` in place of `action_mask`"),
]


@pytest.mark.parametrize(("attributes", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_refused_before_a_run_begins(attributes, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(variant(**attributes), **TINY, steps=32, compile="off", out="run")
    assert not Path("run").exists()


def test_what_only_looks_like_a_mistake_is_allowed():
    def reward(self, count):
        own = self.prices[count.long() + 1] + torch.nn.functional.one_hot(count.long(), 3)[:, 0]
        own[count == 0] = 7.0
        return own + self.prices[count.long()] + torch.tensor(0.5)

    env = sized(variant(transition=rewarding(reward), prices=torch.tensor([1.0, 2.0]))(), 2)
    env.reset(0)
    assert env.step(torch.zeros(2)).reward.tolist() == [8.5, 8.5]


def test_more_noise_than_at_first_is_refused():
    env = sized(variant(start=lambda self, noise: {"count": noise.uniform(self.width).sum(1)}, width=1)(), 2)
    env.reset(0)
    env.width = 2
    with pytest.raises(ConfigError, match=r"more numbers from noise\.uniform"):
        env.step(torch.zeros(2))


def test_an_environment_with_a_size_of_its_own_keeps_it():
    settings = TINY | {"steps": 1, "compile": "off"}
    with pytest.raises(ConfigError, match="num_envs=4, but the environment is already a batch of 6"):
        hotlap.train(variant(num_envs=6), **settings)
    hotlap.train(lambda: sized(Counter(), 6), **settings | {"num_envs": "auto"}, out="run")
    assert read_metrics("run")[0]["step"] == 6 * 8


@pytest.mark.parametrize("make_env", [Counter, Chase, Gears])
def test_check_finds_no_fault_in_a_sound_one(make_env, monkeypatch):
    monkeypatch.setattr("hotlap.analysis.checking.MIN_STEPS", 60)
    problems = [finding.problem[:21] for finding in hotlap.check(make_env).findings]
    assert problems == ["The seed does nothing"] * (make_env is Counter)


@pytest.mark.parametrize(
    ("algo", "make_env"), [("ppo", Gears), ("pqn", Counter), ("dqn", Counter), ("sac", Chase), slow("td3", Chase)]
)
def test_resuming_is_exact_with_every_algorithm(algo, make_env):
    settings = tiny(algo, **{"epsilon_start": 0.3, "epsilon_end": 0.3} if algo == "pqn" else {}) | {"compile": "off"}
    hotlap.train(make_env, **settings, steps=128, out="whole")
    hotlap.train(make_env, **settings, steps=64, out="parts")
    hotlap.resume("parts", make_env, steps=128, quiet=True)
    assert_close(*(hotlap.load(run)._policy.state_dict() for run in ("whole", "parts")), rtol=0, atol=0)
    assert read_metrics("whole")[-1]["return_mean"] == read_metrics("parts")[-1]["return_mean"]


def test_a_checkpoint_keeps_the_attributes_that_changed_and_no_others():
    def raise_level(metrics, run):
        if run.step == 32:
            run.call_envs("set_level", 0.5, bonus=3.0)

    settings = TINY | {"compile": "off", "callback": raise_level}
    hotlap.train(Chase, **settings, steps=128, out="whole")
    hotlap.train(Chase, **settings, steps=64, out="parts")
    hotlap.resume("parts", Chase, steps=128, quiet=True, callback=raise_level)
    assert_close(*(hotlap.load(run)._policy.state_dict() for run in ("whole", "parts")), rtol=0, atol=0)
    saved = {name for file in Path("parts").rglob("*.safetensors") for name in load_file(file)}
    assert {name.rpartition("/")[2] for name in saved if "/attributes/" in name} == {"wind"}


class Nested(Counter):
    def __init__(self):
        self.costs, self.network, self.unknown = {"a": [torch.ones(2)]}, torch.nn.Linear(1, 1), float("nan")
        torch.nn.init.zeros_(self.network.bias)


def test_tensors_within_attributes_are_saved_and_moved():
    changed, fresh, moved = (sized(Nested(), 2) for _ in range(3))
    changed.reset(0), fresh.reset(0)
    changed.costs["a"][0].fill_(3), changed.network.bias.data.fill_(4)
    fresh.load_state_dict(state := changed.state_dict())
    assert list(state["attributes"]) == ["costs['a'][0]", "network.bias"]
    assert fresh.costs["a"][0].tolist() == [3, 3] and fresh.network.bias.item() == 4
    moved.to("meta")
    assert moved.costs["a"][0].is_meta and moved.network.weight.is_meta


def test_a_checkpoint_of_another_state_is_refused():
    hotlap.train(Counter, **TINY, steps=32, compile="off", out="run")
    other = variant(start=lambda self, noise: {"count": torch.zeros(self.num_envs), "more": noise.uniform()})
    with pytest.raises(ConfigError, match=r"state of \{'count': \(4,\)\}, but Faulty has"):
        hotlap.resume("run", other, steps=64)


def test_it_can_be_imitated():
    settings = {"algo": {"name": "bc", "horizon": 8, "lr": 0.02, "teacher": lambda obs: obs[:, 0] < 9}}
    agent = hotlap.train(Counter, **TINY | settings, steps=256, compile="off")
    assert hotlap.evaluate(agent, Counter, episodes=2)["pushed"] == 1


def test_evaluation_counts_whole_episodes_and_their_metrics():
    agent = hotlap.train(Counter, **TINY, steps=32, compile="off", eval_every=32, eval_episodes=3, out="run")
    always = variant(
        transition=lambda self, state, action, noise: Counter.transition(self, state, 0 * action + 1, noise)
    )
    results = hotlap.evaluate(agent, always, episodes=7)
    assert results == {"episodes": 7, "return_mean": 30, "return_sem": 0, "length_mean": 3, "pushed": 1}
    assert read_metrics("run")[-1]["eval_return_mean"] == hotlap.evaluate(agent, Counter, episodes=3)["return_mean"]
    assert agent.act(np.zeros((5, 1), np.float32)).shape == (5,)
