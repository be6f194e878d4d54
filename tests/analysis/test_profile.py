import json
import time
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import TINY_ARGUMENTS, tiny
from torch import nn
from toys import Aim, Echo

import hotlap

DELAY = 0.02  # far more than any real stage takes here


class SlowSteps(Aim):
    def step(self, action):
        time.sleep(DELAY)
        return super().step(action)


class SlowObservations(gym.ObservationWrapper):
    def observation(self, observation):
        time.sleep(DELAY)
        return observation


class SlowEncoder(nn.Module):
    def forward(self, obs):
        time.sleep(DELAY)
        return obs


class SlowLoss(hotlap.PPO):
    def loss(self, rows):
        time.sleep(3 * DELAY)
        return super().loss(rows)


def profiled(target, name="ppo", model=None, **algo):
    settings = tiny(name, **algo) | {"num_envs": 2, "compile": "off", "model": {"hidden": [8], **(model or {})}}
    del settings["quiet"]
    return hotlap.profile(target, seconds=0.1, **settings)


@pytest.mark.parametrize(
    ("stage", "target", "settings"),
    [
        ("env", SlowSteps, {}),
        ("env", SlowSteps, {"name": "sac"}),
        ("encode", lambda: gym.wrappers.TimeLimit(SlowObservations(Aim()), 5), {}),
        ("forward", Aim, {"model": {"encoder": SlowEncoder}, "epochs": 1}),
    ],
)
def test_it_finds_a_planted_delay_and_its_stages_add_up(stage, target, settings):
    report = profiled(target, **settings)
    assert report.bottleneck == stage and sum(report.stages.values()) == pytest.approx(report.wall_seconds, rel=0.1)


def test_it_finds_a_delay_in_a_users_loss():
    report = hotlap.profile(
        Aim, seconds=0.1, algo={"name": SlowLoss, "horizon": 4, "epochs": 1}, num_envs=2, compile=False
    )
    assert report.bottleneck == "update" and "algo.epochs" in report.advice[0]


def test_it_finds_a_delay_in_a_games_observations():
    pytest.importorskip("pettingzoo")
    from games import Nim

    assert profiled(lambda: Nim(delay=DELAY / 4)).bottleneck == "encode"


def test_off_policy_updates_are_measured_without_waiting_for_the_warm_up():
    assert profiled(Echo, "dqn", warmup_steps=10**6, updates_per_step=8).bottleneck == "update"


@pytest.mark.traced
def test_the_command_compares_ways_writes_a_trace_and_leaves_no_run(command):
    arguments = ("profile", "gym:CartPole-v1", *TINY_ARGUMENTS, "--seconds", 0.2)
    report = json.loads(command(*arguments, "compile=default", "--json", "--trace", "trace.json").stdout)
    assert list(report["stages"]) == ["env", "encode", "transfer", "forward", "select", "store", "update"]
    assert all(report["stages"].values()) and report["compile_seconds"] > 0
    assert set(report["collected_per_second"]) == {"one_env", "eager", "compiled"}
    assert {"env", "update"} <= {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert "The bottleneck is" in command(*arguments, "compile=off").stdout and not Path("runs").exists()
    assert command(*arguments[:-1], "nan").returncode == 2


class Sinc(nn.Module):
    def forward(self, rows):
        return rows.sinc()


@pytest.mark.traced
def test_it_names_the_operation_that_sent_a_step_to_inductor():
    model, algo = {"hidden": [8], "encoder": Sinc()}, {"horizon": 4, "epochs": 1, "minibatches": 1}
    found = hotlap.profile("gym:CartPole-v1", seconds=0.01, num_envs=2, algo=algo, model=model, compile="kernels")
    assert found.left_to_inductor["acting"] == found.left_to_inductor["updating"] == "sinc"
    assert "The step for acting went to Inductor, as generated kernels don't cover sinc." in str(found)


def test_a_fused_rollout_is_divided_among_its_stages():
    algo = {"horizon": 4, "epochs": 1, "minibatches": 1}
    found = hotlap.profile("batched:Pendulum-v1", seconds=0.01, algo=algo, model={"hidden": [8]}, compile="kernels")
    assert not found.left_to_inductor and min(found.stages[name] for name in ("env", "forward", "select")) > 0
