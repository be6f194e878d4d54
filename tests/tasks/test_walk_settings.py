"""Every `env.*` setting of the walking recipes takes effect or is idle, and evaluation tests what was trained."""

from functools import cache

import numpy as np
import pytest
import torch
from helpers import TINY
from pydantic import BaseModel
from test_mjcf_fidelity import config_for, dog

import hotlap
from hotlap.config.configuring import configure
from hotlap.config.inputs import value_at
from hotlap.config.overrides import as_tree
from hotlap.config.targets import RecipeTarget
from hotlap.tasks.locomotion.config import RewardWeights, WalkConfig
from hotlap.tasks.locomotion.robots.go1 import GO1
from hotlap.tasks.locomotion.walk import WalkEnv

CHANGES = {
    "physics": "reference",
    "episode_seconds": 0.1,
    "stagger": False,
    "action_scale": 0.3,
    "gait_hz": 2,
    "step_height": 0.1,
    **{f"commands.{axis}": (0.2, 0.3) for axis in ("forward", "sideways", "yaw")},
    "commands.seconds": 0.03,
    "commands.standing": 0.7,
    "randomize.enabled": False,
    **{f"randomize.{name}": (0.6, 0.7) for name in ("friction", "base_mass", "kp", "kd")},
    "randomize.push_speed": 0.2,
    "randomize.push_seconds": 0.03,
    **{f"rewards.{name}": weight - 0.01 for name, weight in RewardWeights()},
    "observe_errors": True,
    "noise": 2,
    "history": 2,
    "sensor_delay": 0.02,
    "observe_state": False,
    "clock_stops": True,
    "observations": {"gravity": None},
    "terminations": {"tilted": {"degrees": 0.1}},
    "randomize.center_of_mass": 0.1,
    "randomize.joint_zeros": 0.1,
    "latency": 0.004,  # under half of the usual physics step
    "observe_velocity": True,
    "model": "dog.xml",
    "home": (0, 0.8, -1.6) * 4,
    "feet": ("FR_calf", "RL_calf"),
    "kp": 30,
    "kd": 1,
}
# These show only as episodes end, or near a joint's limit.
NEEDS = {"stagger": {"episode_seconds": 0.2}, "rewards.joint_limits": {"home": (0.8, 0.9, -1.8) * 4}}
STILL = {f"commands.{axis}": (0, 0) for axis in ("forward", "sideways", "yaw")}
# Other settings, and the keys that they leave with nothing to do.
CONTEXTS = [
    ({"randomize.enabled": False}, {key for key in CHANGES if "randomize" in key} - {"randomize.enabled"}),
    ({"randomize.push_speed": 0}, {"randomize.push_seconds"}),
    ({"kd": 0}, {"randomize.kd"}),
    ({"commands.standing": 1}, {*STILL, "commands.seconds", "step_height"}),
    (STILL, {"commands.standing", "commands.seconds", "step_height"}),
    (dict.fromkeys(STILL, (1, 1)) | {"commands.standing": 0}, {"commands.seconds", "clock_stops"}),
    ({"rewards.gait": 0}, {"step_height"}),
    (
        {"rewards.gait": 0, "rewards.track_yaw": 0, "rewards.track_velocity": 0},
        {f"rewards.{name}" for name, weight in RewardWeights() if weight <= 0} | {"step_height"},
    ),
]


def keys(settings, prefix=""):
    for name, value in settings:
        yield from keys(value, f"{name}.") if isinstance(value, BaseModel) else [prefix + name]


def configured(settings):
    return WalkConfig(**as_tree({"randomize.push_seconds": 0.1, "commands.standing": 0.3, **settings}))


def rollout(config):
    return rollout_of(config.model_dump_json())


@cache
def rollout_of(settings):
    env, seen = WalkEnv(GO1, WalkConfig.model_validate_json(settings), 4), []
    env.reset(0)
    for count in range(8):
        step = env.step(torch.tensor(env.spec.action.offset).repeat(4, 1) + 0.2 * np.sin(count))
        seen += [*step.obs.values(), step.reward, step.truncated]
    return b"".join((values + 0).numpy().tobytes() for values in seen)


def test_every_setting_changes_what_the_learner_sees():
    config_for(dog())
    elsewhere = ("terrain.", "scan.", "backend", "max_contacts")
    assert set(CHANGES) == {key for key in keys(WalkConfig()) if not key.startswith(elsewhere)}
    for key, value in CHANGES.items():
        config = configured(NEEDS.get(key, {}) | {key: value})
        assert key not in config.idle() and rollout(config) != rollout(configured(NEEDS.get(key, {}))), key


@pytest.mark.parametrize(("context", "expected"), CONTEXTS)
def test_a_setting_that_another_leaves_without_effect_is_idle(context, expected):
    idle = {key for key, value in CHANGES.items() if key in configured(context | {key: value}).idle()}
    assert idle == expected


@pytest.mark.slow
@pytest.mark.parametrize("context", [context for context, _ in CONTEXTS])
def test_whatever_is_not_idle_takes_effect_beside_other_settings(context):
    config_for(dog())
    for key in CHANGES.keys() - context.keys():
        others = context | NEEDS.get(key, {})
        config = configured(others | {key: CHANGES[key]})
        assert key in config.idle() or rollout(config) != rollout(configured(others)), key


def test_a_value_that_asks_for_nothing_is_not_idle():
    settings = STILL | {"commands.standing": 1, "commands.seconds": None}
    settings |= {"randomize.enabled": False, "randomize.push_speed": 0, "randomize.kp": (1, 1)}
    assert configured(settings).idle().keys().isdisjoint(settings)
    assert "latency" in configured({"latency": 1e-4}).idle()


@pytest.mark.parametrize(
    ("key", "reading"),
    [("env.scan.enabled", {"model.actor_groups": "actor,scan"}), ("env.observe_errors", {"model.critic_groups": None})],
)
def test_observations_that_no_network_reads_are_refused(key, reading):
    unread = {key: True, "model.critic_groups": "state"}
    with pytest.raises(hotlap.ConfigError, match=f"{key} has no effect, as no network reads the group"):
        configure("go1-walk", unread)
    for others in (reading, {"algo": "bc", "algo.teacher": rollout}):
        assert value_at(configure("go1-walk", unread | others)[0].env, key.removeprefix("env.")) is True


def test_evaluation_uses_the_trained_commands():
    log, commands = [], {"forward": (1.2, 1.2), "sideways": (1.6, 1.6), "yaw": (3, 3)}
    settings = {"num_envs": 4, "steps": 1, "algo.lr": 0, "eval_every": 1, "eval_episodes": 1, "compile": "off"}
    agent = hotlap.train("go1-walk", env={"commands": commands}, **settings, callback=log.append, quiet=True)
    scores = hotlap.evaluate(agent, episodes=1, env={"episode_seconds": 2})  # an untrained robot stands still
    assert [scores["velocity_error"], scores["yaw_error"]] == pytest.approx([2, 3], abs=0.05)
    assert [log[-1]["eval_velocity_error"], log[-1]["eval_yaw_error"]] == pytest.approx([2, 3], abs=0.05)


@pytest.mark.parametrize(
    ("trained", "commands", "randomize"),
    [
        ({}, {}, {}),
        ({"randomize.friction": (0.3, 1.2), "randomize.kp": (0.5, 1), "randomize.push_speed": 2}, {}, {}),
        ({"commands.standing": 1, "commands.seconds": 0.5}, {"standing": 1, "seconds": 0.5}, {}),
        ({"randomize.base_mass": (2, 3)}, {}, {"enabled": True}),
        ({"randomize.friction": (0.1, 0.2)}, {}, {"enabled": True}),
    ],
)
def test_what_makes_another_task_is_kept_in_evaluation(trained, commands, randomize):
    assert WalkConfig(**as_tree(trained)).kept_in_evaluation() == {"commands": commands, "randomize": randomize}


def test_evaluation_and_best_draw_commands_as_training_did(monkeypatch):
    opened, make = [], RecipeTarget.make
    monkeypatch.setattr(RecipeTarget, "make", lambda self, env, *rest: opened.append(env) or make(self, env, *rest))
    env = {"commands": {"standing": 1.0}}
    run = hotlap.train("go1-walk", **TINY, env=env, steps=1, compile="off", eval_every=1, eval_episodes=1).folder
    hotlap.evaluate(run, episodes=1, env={"episode_seconds": 0.1})
    scored = [each for each in opened if each.get("physics") == "reference"]
    assert len(scored) == 3 and all(each["commands"]["standing"] == 1 for each in scored)
