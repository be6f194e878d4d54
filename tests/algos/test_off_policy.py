"""What SAC, FastSAC and DQN have in common."""

import copy
import signal
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    assert_same_state,
    finish,
    iterate,
    off_policy,
    read_metrics,
    slow,
    start,
    tiny,
    wait_for_iterations,
    weights,
)
from test_export import Noise, open_export
from torch.testing import assert_close
from toys import Aim, Constant, Scripted, box

import hotlap
from hotlap.accel.accelerator import Accelerator
from hotlap.algos import sac
from hotlap.deploy import exporting

every_algorithm = pytest.mark.parametrize("name", ["sac", "fastsac", "td3", "dqn"])


class Pick(Aim):
    action_space = spaces.Discrete(4)

    def step(self, action):
        self.age += 1
        return self._observe(), float(action), False, self.age == 5, {}


def aiming(name):
    return Pick if name == "dqn" else Aim


def spoil_targets(algorithm):
    for each in algorithm.target.state_dict().values():
        each.fill_(torch.nan)


def scripted(name, tamper=None):
    return partial(Scripted, tamper, hotlap.DiscreteAction(classes=3) if name == "dqn" else None)


@every_algorithm
@pytest.mark.parametrize(("ending", "value"), [("truncated", 6), ("terminated", 3)])
def test_values_go_on_through_a_time_limit_and_stop_at_termination(name, ending, value):
    def make_env():
        env = Constant(3.0, ending)
        return env if name == "dqn" else gym.wrappers.TransformAction(env, lambda _: 0, box(1, bound=1))

    own = {"target_every": 10} if name == "dqn" else {"tau": 0.2}
    own |= {"initial_alpha": 1e-6} if "sac" in name else {}
    settings = tiny(name, gamma=0.5, lr=5e-3, updates_per_step=2, **own)
    agent = hotlap.train(make_env, **settings, **{"model.activation": "tanh"}, steps=640)  # ReLU is dead at zero
    assert agent.value(np.zeros((1, 1))).item() == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize(("ratio", "updates"), [(2, [0, 16, 32, 48]), (0.3, [0, 2, 4, 7])])
def test_updates_follow_the_ratio_after_the_warm_up(ratio, updates):
    hotlap.train(Aim, **tiny("sac", updates_per_step=ratio), steps=128, out="run")
    assert [line["updates"] for line in read_metrics("run")] == updates


def test_a_schedule_reaches_every_optimiser():
    collector, learner = off_policy(Aim, "sac", schedule="linear", lr=0.02)
    iterate(collector, learner, progress=0.75)
    assert [
        each.lr.item()
        for each in (learner.critic_step.optimizer, learner.actor_step.optimizer, learner.alpha_optimizer)
    ] == pytest.approx([0.005] * 3)


@pytest.mark.parametrize("name", [slow("sac"), "fastsac", slow("dqn")])
def test_it_resumes_bit_for_bit_after_kill(name):
    settings = tiny(name, n_step=2) | {"steps": 1280, "checkpoint_seconds": 0}
    arguments = [f"{key}={value}" for key, value in settings.items() if key != "quiet"]
    process = start("train", f"{aiming(name).__module__}:{aiming(name).__name__}", *arguments, "out=cut")
    wait_for_iterations(process, "cut", 10)
    process.kill()
    assert finish(process).returncode == -signal.SIGKILL
    assert_same_state(hotlap.resume("cut", quiet=True), hotlap.train(aiming(name), **settings))


@every_algorithm
def test_a_nan_observation_is_named_and_never_stored(name):
    def tamper(number, step):
        if number == 20:
            step.obs["seen"][2, 1] = np.nan

    with pytest.raises(hotlap.GuardError, match="'seen' at step 20, slot 2"):
        hotlap.train(scripted(name, tamper), **tiny(name), steps=999, checkpoint_seconds=0, out="run")
    assert read_metrics("run")[-1]["step"] == 64
    assert all(values.isfinite().all() for values in hotlap.load("run").state_dict().values())


@every_algorithm
def test_a_huge_reward_leaves_everything_finite(name):
    def tamper(number, step):
        step.reward[0] = 1e15 if number == 20 else 0

    agent = hotlap.train(scripted(name, tamper), **tiny(name), steps=320, out="run")
    assert all(values.isfinite().all() for values in agent.state_dict().values())
    assert read_metrics("run")[-1]["step"] == 320


@pytest.mark.parametrize("name", ["sac", "dqn"])
def test_a_non_finite_loss_skips_its_update_and_is_counted(name):
    collector, algorithm = off_policy(aiming(name), name, updates_per_step=1)
    spoil_targets(algorithm)
    critic = algorithm.critic_step.optimizer
    before = copy.deepcopy([critic.weights, critic.state_dict()])
    metrics = iterate(collector, algorithm)
    assert (metrics["updates"], metrics["skipped_updates"], metrics["skipped_in_a_row"]) == (0, 8, 8)
    assert_close([critic.weights, critic.state_dict()], before, rtol=0, atol=0)


def test_a_run_of_skipped_updates_stops_training(monkeypatch):
    monkeypatch.setattr(sac, "project", lambda probabilities, *_: probabilities * torch.nan)
    with pytest.raises(hotlap.RunError, match="updates in a row were non-finite"):
        hotlap.train(Aim, **tiny("fastsac"), steps=999)


@pytest.mark.parametrize(("name", "graphs"), [("sac", 3), ("fastsac", 3), ("td3", 3), ("dqn", 2)])
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.traced
def test_compiled_steps_match_eager_ones_and_skip_on_the_device(name, graphs, device):
    """Tracing fails at any host read, so a compiled step has none."""
    accel, settings = (
        Accelerator(device, compile_mode="default"),
        {"model": {"hidden": (32, 32), "activation": "silu", "layer_norm": name == "fastsac"}},
    )
    fast, slow = (off_policy(aiming(name), name, accel=each, **settings) for each in (accel, Accelerator(device)))
    for _ in range(2):
        assert iterate(*fast) == pytest.approx(iterate(*slow), rel=2e-3, abs=1e-4)
    assert (accel.compile.mode, accel.compile.graphs) == ("default", graphs)
    assert_close(weights(fast[1].policy), weights(slow[1].policy), rtol=1e-3, atol=1e-3)
    before = fast[1].critic_step.optimizer.weights.clone()
    spoil_targets(fast[1])
    assert iterate(*fast)["skipped_updates"] > 0 and torch.equal(fast[1].critic_step.optimizer.weights, before)


@every_algorithm
def test_bf16_stays_near_fp32(name):
    low, high = (
        iterate(*off_policy(aiming(name), name, accel=Accelerator(precision=each))) for each in ("bf16", "fp32")
    )
    assert low["value_loss"] == pytest.approx(high["value_loss"], rel=0.05) and low["value_loss"] != high["value_loss"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("name", "format"), [*zip(("sac", "fastsac", "dqn"), exporting.FORMATS, strict=True), ("dqn", "onnx")]
)
def test_loading_and_exporting_keep_the_normaliser_and_the_bounds(name, format):
    agent = hotlap.train(partial(aiming(name), 1000), **tiny(name, lr=0.01), steps=160, out="run")
    obs = np.float32(1000 + np.random.default_rng(0).uniform(-1, 1, (20, 2)))
    assert agent.state_dict()["inputs.0.normalizer.center"].tolist() == pytest.approx([1000] * 2, abs=0.3)
    assert np.array_equal(hotlap.load("run").act(obs), agent.act(obs))
    (exported,) = open_export(hotlap.export("run", format))[0]({"obs": obs}).values()
    assert np.allclose(exported, agent.act(obs), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_sac_takes_cameras_and_nested_actions():
    observations = spaces.Dict({"camera": spaces.Box(0, 255, (10, 10, 3), np.uint8), "gear": spaces.Discrete(3)})
    actions = spaces.Dict({"arm": box(2, 2, bound=3), "grip": Aim.action_space})
    collector, learner = off_policy(partial(Noise, observations, actions), "sac")
    before = weights(learner.policy.encoders)
    assert iterate(collector, learner)["skipped_updates"] == 0
    assert not torch.equal(weights(learner.policy.encoders), before)
    agent = hotlap.train(partial(Noise, observations, actions), **tiny("sac"), steps=64)
    assert hotlap.export(agent.folder, "torchscript").exists()


@pytest.mark.parametrize("config", [hotlap.SACConfig, hotlap.FastSACConfig, hotlap.DQNConfig])
def test_a_typed_config_chooses_its_algorithm_and_the_saved_config_repeats_the_run(config):
    first = hotlap.train(
        aiming(config().name), algo=config(warmup_steps=40, batch_size=8), steps=128, out="run", quiet=True
    )
    saved = Path("run/config.yaml").read_text()
    assert f"name: {config().name}" in saved and "auto" not in saved
    assert_same_state(hotlap.train("run/config.yaml", quiet=True), first)


def test_learn_may_replace_observations_and_hold_several_draws_of_noise():
    collector, learner = off_policy(Aim, "sac", horizon=1)
    seen = []

    def learn(rows):
        (name,) = rows.obs
        seen.extend(each.clone() for each in (rows.obs[name], learner.normal(), learner.normal()))
        rows.obs[name] = torch.full_like(rows.obs[name], torch.nan)

    learner.learn = learn
    for _ in range(3):
        iterate(collector, learner)
    assert all(each.isfinite().all() for each in seen)
    assert len({each.sum().item() for each in seen}) == 9


@pytest.mark.slow
@pytest.mark.parametrize(("horizon", "compiled"), [(2, 1), (32, 0)])
def test_short_iterations_count_observations_in_a_kernel(horizon, compiled):
    collector, eager = off_policy(Aim, "sac", horizon=horizon, warmup_steps=1000)
    accel = Accelerator(compile_mode="kernels")
    _, learner = off_policy(Aim, "sac", horizon=horizon, warmup_steps=1000, accel=accel)
    for _ in range(3):
        batch = collector.next()
        for each in (eager, learner):
            each.run_iteration(batch, 0)
    assert (accel.compile.graphs, accel.compile.left_to_inductor) == (compiled, {})
    assert learner.policy.inputs[0].normalizer.moments.count == 3 * horizon * 4
    assert_close(learner.policy.inputs.state_dict(), eager.policy.inputs.state_dict())
