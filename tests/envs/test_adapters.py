import copy
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import TINY, engine, iterate, read_metrics
from hypothesis import given
from hypothesis import strategies as st
from toys import Aim, Counter, Echo, Scripted, box

import hotlap
from hotlap import ConfigError, ContinuousAction, RunError
from hotlap.envs.adapters.adapt import adapt
from hotlap.envs.spaces import spec_from_spaces
from hotlap.nn.heads.stochastic import GaussianHead

MODES = [None, *AutoresetMode]


def counters(mode, ending="truncated"):
    """Two counters that end at different times, as separate environments or as one VectorEnv."""
    makers = [lambda length=length: Counter(ending, length) for length in (2, 3)]
    if mode is None:
        remaining = iter(makers)
        return lambda: next(remaining)()
    return lambda: SyncVectorEnv(makers, copy=False, autoreset_mode=mode)


def transitions(collector, slot, rollouts=3):
    """(observation, reward, terminated, truncated, the observation to bootstrap from) of each valid row."""
    rows = []
    for batch in (collector.next() for _ in range(rollouts)):
        successor = batch.obs["obs"][1:].clone()
        successor.flatten(0, 1)[batch.final_rows] = batch.final_obs["obs"]
        successor[batch.terminated] = -1
        fields = (batch.obs["obs"][:-1], batch.reward, batch.terminated, batch.truncated, successor)
        rows += [tuple(field[t, slot].item() for field in fields) for t in batch.valid[:, slot].nonzero().flatten()]
    return rows


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("ending", "last"), [("truncated", (False, True, 2)), ("terminated", (True, False, -1)), ("both", (True, True, -1))]
)
def test_every_autoreset_mode_gives_the_same_transitions(mode, ending, last):
    collector, _ = engine(counters(mode, ending), copies=2, horizon=5)
    assert transitions(collector, slot=0)[:10] == [(0, 1, False, False, 1), (1, 2, *last)] * 5


@pytest.mark.parametrize("mode", MODES)
def test_filler_rows_reach_no_count_or_statistic(mode):
    agent = hotlap.train(counters(mode), **TINY | {"num_envs": 2, "algo": {"horizon": 12}}, steps=1, out="run")
    (metrics,) = read_metrics("run")
    short, long = (4, 3) if mode is AutoresetMode.NEXT_STEP else (6, 4)  # episodes in 12 steps
    assert metrics["step"] == agent.state_dict()["inputs.0.normalizer.moments.count"] == 2 * short + 3 * long
    assert metrics["episodes"] == short + long
    assert metrics["return_mean"] == pytest.approx((3 * short + 6 * long) / (short + long))
    assert metrics["length_mean"] == pytest.approx((2 * short + 3 * long) / (short + long))


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_is_the_same_in_every_mode_and_does_not_favour_short_episodes(mode):
    agent = hotlap.train(Counter, **TINY, steps=1)
    episodes = 2 if mode is None else 20
    results = hotlap.evaluate(agent, counters(mode), episodes=episodes)
    sem = 1.5 / np.sqrt(episodes - 1)
    assert results == pytest.approx({"episodes": episodes, "return_mean": 4.5, "return_sem": sem, "length_mean": 2.5})


@pytest.mark.parametrize("make_env", [Counter, partial(Aim, center=1000), Echo])
def test_the_ratio_is_one_before_the_first_update_of_every_rollout(make_env):
    collector, ppo = engine(make_env, epochs=1, minibatches=1, lr=0.05)
    for _ in range(3):
        metrics = iterate(collector, ppo)
        assert abs(metrics["kl"]) < 1e-6 and metrics["clip_fraction"] == 0


def test_actions_are_scaled_per_dimension_and_scored_unclipped():
    env = Scripted(action=ContinuousAction.between([0, -5], [1, 20]))
    collector, ppo = engine(lambda: env, model={"initial_std": 2.0})
    batch = collector.next()
    assert batch.action.abs().max() > 2
    expected = torch.tensor([0.5, 7.5]) + torch.tensor([0.5, 12.5]) * batch.action.clamp(-1, 1)
    torch.testing.assert_close(torch.stack(env.actions), expected)
    mean, _ = ppo.policy({name: values[0] for name, values in batch.obs.items()})
    log_prob = torch.distributions.Normal(mean, 2.0).log_prob(batch.action[0]).sum(-1)
    torch.testing.assert_close(batch.extras["log_prob"][0], log_prob)


@pytest.mark.parametrize("far", [np.inf, np.finfo(np.float32).max, 1e20])
def test_no_bounds_are_invented(far):
    head = GaussianHead(1, ContinuousAction.between([-far, 2], [far, far]), initial_std=1)
    raw = torch.tensor([[1e6, 1e6], [-1e6, -1.0]])
    assert head.control(raw, raw)[0].tolist() == [[1e6, 1e6 + 2], [-1e6, 2]]


@given(st.floats(-1e4, 1e4), st.floats(1e-2, 1e4), st.sampled_from([np.float32, np.float64]))
def test_a_clipped_action_belongs_to_its_space(low, width, dtype):
    space = spaces.Box(dtype(low), dtype(low + width), (1, 2), dtype)
    head = GaussianHead(1, spec_from_spaces(box(1), space, 1).action, initial_std=1)
    raw = torch.tensor([[-9.0, 9.0]])
    assert space.contains(head.control(raw, raw)[0][0].numpy().astype(dtype))


def test_a_dict_of_spaces_becomes_groups():
    class Mixed(Echo):
        observation_space = spaces.Dict({"keys": Echo.observation_space, "a.b": spaces.Box(0, 255, (2, 2), np.uint8)})

        def reset(self, **options):
            return {"keys": super().reset(**options)[0], "a.b": np.ones((2, 2), np.uint8)}, {}

    agent = hotlap.train(lambda: SyncVectorEnv([Mixed] * 4, autoreset_mode="SameStep"), **TINY, steps=64)
    assert agent.act({"keys": [0, 1, -1], "a.b": np.ones((3, 2, 2))}).shape == (3,)
    assert hotlap.export(agent.folder, "pt2").exists()


def test_an_observation_of_the_wrong_shape_is_not_broadcast():
    env = Counter()
    env.observation_space = box(3)
    with pytest.raises(RunError, match=r"shape \(1,\), but its space says \(3,\)"):
        adapt(lambda: env, 1).reset(0)


def test_a_factory_must_make_a_new_environment_each_time():
    env = Counter()
    with pytest.raises(ConfigError, match="same environment twice"):
        adapt(lambda: env, 2)


def test_truncating_without_a_final_observation_is_an_error():
    collector, _ = engine(lambda: Scripted(lambda _, step: setattr(step, "final_obs", None)))
    with pytest.raises(RunError, match="without giving final_obs"):
        collector.next()


def test_an_environments_metrics_are_averaged_and_replace_none_of_hotlaps():
    def report(number, step):
        given = {"episodes": -7.0, "restarts": 2.0, "step": 3.0, "env/step": 5.0}
        step.metrics = {name: torch.full((4,), value) for name, value in given.items()}
        step.metrics["rare"] = torch.tensor([number, *[torch.nan] * 3])

    metrics = engine(lambda: Scripted(report))[0].next().metrics
    assert (metrics["episodes"], metrics["rare"]) == (4, 4.5)
    assert [metrics[f"env/{name}"] for name in ("episodes", "restarts", "env/step", "step")] == [-7, 2, 3, 5]
    assert not {"restarts", "step"} & metrics.keys()


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reset", np.zeros(1), r"reset must return \(observation, info\)"),
        ("reset", (0.0, 1.0), r"reset must return \(observation, info\)"),
        ("step", (np.zeros(1), 0.0, False, {}), "step must return five values"),
        ("step", (np.zeros(1), np.zeros(2), False, False, {}), "reward must be one number"),
    ],
)
def test_a_result_of_the_wrong_form_is_named(method, result, message):
    broken = type("Broken", (Counter,), {method: lambda *_, **__: result})
    with pytest.raises(RunError, match=message):
        engine(broken)[0].next()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"action_space": None}, "needs an `action_space`"),
        ({"num_envs": 4096, "single_action_space": box(1)}, "RslRlVecEnvWrapper"),
    ],
)
def test_a_gymnasium_env_that_is_not_one_is_refused(attributes, message):
    with pytest.raises(ConfigError, match=message):
        adapt(type("Odd", (Counter,), attributes), 2)


class Turns(gym.Env):
    """Only the action that matches its count is legal, and none is once the episode is over."""

    observation_space, action_space = box(1), spaces.Discrete(3, start=-1)

    def __init__(self, source="info", length=3):
        self.source, self.length = source, length
        if source == "observation":
            self.observation_space = spaces.Dict({"count": box(1), "action_mask": spaces.MultiBinary(3)})

    def _observe(self):
        count, mask = np.float32([self.count]), np.int8(np.arange(3) == self.count) * np.int8(self.count < self.length)
        return (count, {"action_mask": mask}) if self.source == "info" else ({"count": count, "action_mask": mask}, {})

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self._observe()

    def step(self, action):
        assert action == self.count - 1, "an illegal action"
        self.count += 1
        obs, info = self._observe()
        return obs, 1.0, False, self.count == self.length, info


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", ["info", "observation"])
def test_masks_are_obeyed_in_training_and_evaluation(mode, source):
    makers = [partial(Turns, source, length) for length in (2, 3)]
    make_env = makers[1] if mode is None else lambda: SyncVectorEnv(makers, autoreset_mode=mode)
    agent = hotlap.train(make_env, **TINY | {"num_envs": 2}, steps=32, out="run")
    assert read_metrics("run")[-1]["entropy"] == pytest.approx(0, abs=1e-6)
    assert hotlap.evaluate(agent, make_env, episodes=4)["return_mean"] == (3 if mode is None else 2.5)


@pytest.mark.parametrize("mode", MODES)
def test_an_empty_mask_on_a_live_agent_names_the_slot(mode):
    makers = [partial(Turns, length=3), partial(Turns, length=9)]
    remaining = iter(makers)
    collector, _ = engine(lambda: next(remaining)() if mode is None else SyncVectorEnv(makers, autoreset_mode=mode), 2)
    with pytest.raises(RunError, match=r"mask.* at step 3, slot 1"):
        collector.next()


class Offering(Counter):
    action_space = spaces.Dict(
        {"gear": spaces.Discrete(2), "keys": spaces.Tuple([spaces.MultiDiscrete([2, 1]), box(1, bound=1)])}
    )

    def __init__(self, mask):
        super().__init__()
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, **options):
        return super().reset()[0], self.info


def first_masks(masks, batched):
    makers = [partial(Offering, mask) for mask in masks]
    remaining = iter(makers)
    env = adapt(lambda: SyncVectorEnv(makers) if batched else next(remaining)(), len(masks))
    return env.reset(0).action_mask.int().tolist()


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("mask", "flat"),
    [
        (np.int8([0, 1, 1, 0, 1]), [0, 1, 1, 0, 1]),
        ([False, True, True, False, True], [0, 1, 1, 0, 1]),
        ({"gear": np.int8([0, 1]), "keys": ((np.int8([1, 0]), np.int8([1])), None)}, [0, 1, 1, 0, 1]),
        ({"keys": [np.float32([1, 0, 1]), None]}, [1, 1, 1, 0, 1]),
    ],
)
def test_a_mask_is_flat_or_nests_like_the_action_and_a_missing_one_allows_all(mask, flat, batched):
    assert first_masks([None, mask], batched) == [[1] * 5, flat]


@pytest.mark.parametrize("batched", [False, True])
def test_environments_may_mask_different_parts(batched):
    masks = [{"gear": np.int8([0, 1])}, {"keys": (np.int8([1, 0, 1]), None)}]
    assert first_masks(masks, batched) == [[0, 1, 1, 1, 1], [1, 1, 1, 0, 1]]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones(4), "has 4 entries. It needs 5"),
        ({"gear": np.ones(3), "keys": (np.ones(2), None)}, "3 entries for 'action/gear'. It needs 2"),
        ({"gears": np.ones(2)}, "part 'gears'"),
        (np.float32([0, -np.inf, 0, 0, 0]), "holds -inf"),
    ],
)
def test_a_mask_that_could_be_misread_is_refused(mask, message, batched):
    with pytest.raises(ConfigError, match=message):
        first_masks([mask, mask], batched)


class Reusing(gym.Env):
    """Keeps one dict, one array and one list for its observation and mask. Only the count's own action is legal."""

    observation_space, action_space = spaces.Dict({"count": box(1)}), spaces.Discrete(3)

    def __init__(self):
        self.obs, self.info = {"count": np.zeros(1, np.float32)}, {"action_mask": [True, False, False]}

    def _show(self, count):
        self.obs["count"][:], self.info["action_mask"][:] = count, [count == each for each in range(3)]

    def reset(self, *, seed=None, options=None):
        self._show(0)
        return self.obs, self.info

    def step(self, action):
        self._show(action + 1)
        return self.obs, 0.0, False, action == 1, self.info


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_same_step_autoreset_bootstraps_from_before_a_reset_that_reuses_its_arrays(vector):
    collector, _ = engine(lambda: vector([Reusing] * 2, autoreset_mode="SameStep"), horizon=4)
    with closing(collector.env):
        batch = collector.next()
    assert batch.obs["count"][:, 0, 0].tolist() == [0, 1, 0, 1, 0]
    assert batch.final_obs["count"].flatten().tolist() == [2] * 4
    assert batch.final_action_mask.tolist() == [[False, False, True]] * 4


def test_a_copy_of_an_environment_in_a_vector_steps_by_itself():
    vector = SyncVectorEnv([Counter], autoreset_mode="SameStep")
    adapt(lambda: vector, 1).reset(0)
    assert copy.deepcopy(vector.envs[0]).step(0)[0] == 1 and vector.envs[0].array == 0


class Counters(gym.vector.VectorEnv):
    """Restarts in the step that ends an episode, without declaring so."""

    num_envs, single_observation_space, single_action_space, metadata = 2, box(1), spaces.Discrete(2), {}

    def __init__(self, key="final_obs", keep=np.copy):
        self.key, self.keep, self.counts = key, keep, np.zeros((2, 1), np.float32)

    def reset(self, *, seed=None, options=None):
        return self.counts, {}

    def step(self, actions):
        self.counts += 1
        reward, over = self.counts[:, 0].copy(), self.counts[:, 0] == 2
        info = {self.key: self.keep(self.counts)} if over.any() else {}
        self.counts[over] = 0
        return self.counts, reward, np.zeros(2, bool), over, info


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
def test_a_final_observation_shows_an_undeclared_same_step_mode(key):
    rows = transitions(engine(partial(Counters, key), horizon=4)[0], slot=1, rollouts=1)
    assert rows == [(0, 1, False, False, 1), (1, 2, False, True, 2)] * 2


def test_a_final_observation_that_the_reset_has_overwritten_is_refused():
    with pytest.raises(RunError, match="Copy it before resetting"):
        engine(partial(Counters, keep=np.asarray))[0].next()
