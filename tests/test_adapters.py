from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import TINY, engine, iterate, read_metrics
from hypothesis import given
from hypothesis import strategies as st
from toys import Aim, Counter, Echo, Scripted, box

import hotlap
from hotlap import ConfigError, ContinuousAction, RunError
from hotlap.envs.adapt import adapt
from hotlap.envs.spaces import spec_from_spaces
from hotlap.nn.heads import GaussianHead

MODES = [None, *AutoresetMode]


def counters(mode, ending="truncated"):
    """Two counters that end at different times, as separate environments or as one VectorEnv."""
    makers = [lambda length=length: copying(Counter(ending, length), mode) for length in (2, 3)]
    if mode is None:
        remaining = iter(makers)
        return lambda: next(remaining)()
    return lambda: SyncVectorEnv(makers, copy=False, autoreset_mode=mode)


def copying(env, mode):
    # In same-step mode Gymnasium itself may lose a reused final observation, before hotlap can see it.
    return gym.wrappers.TransformObservation(env, np.copy, None) if mode is AutoresetMode.SAME_STEP else env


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
    mean = ppo.policy({name: values[0] for name, values in batch.obs.items()})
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


@pytest.mark.parametrize(
    ("observations", "actions", "named"),
    [
        (spaces.Text(4), box(1), "Text"),
        (spaces.Dict({"inner": spaces.Tuple([box(1)])}), box(1), "'inner' is a Tuple"),
        (box(1), spaces.MultiDiscrete([2, 2]), "MultiDiscrete"),
        (box(1), spaces.Box(0, 3, (1,), np.int64), "int64"),
    ],
)
def test_other_spaces_are_refused_by_name(observations, actions, named):
    with pytest.raises(ConfigError, match=named):
        spec_from_spaces(observations, actions, 1)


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
        step.metrics = {"episodes": torch.full((4,), -7.0), "rare": torch.tensor([number, *[torch.nan] * 3])}

    metrics = engine(lambda: Scripted(report))[0].next().metrics
    assert (metrics["episodes"], metrics["rare"]) == (4, 4.5)


def test_an_ignored_action_mask_gives_a_warning(caplog):
    class Masked(Echo):
        def reset(self, **options):
            return super().reset(**options)[0], {"action_mask": np.ones(3, bool)}

    engine(Masked)
    assert caplog.text.count("illegal actions") == 1
