import logging
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from goal_envs import Line
from helpers import assert_same_state, read_metrics, slow, tiny

import hotlap

QUICK = {"updates_per_step": 0.25, "her": True}


def settings(name, **algo):
    return tiny(name, **QUICK | algo)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("dqn", {}),
        ("fastsac", {}),
        slow("sac", {"compile": "kernels"}),
        slow("td3", {"workers": 2}),
        slow("dqn", {"subprocesses": True}),
        slow("dqn", {"learners": 2}),
    ],
)
def test_a_run_resumes_bit_for_bit_after_its_ring_has_wrapped(name, more):
    given = settings(name, n_step=3) | more | {"env": {"continuous": name != "dqn"}}
    whole = hotlap.train(Line, steps=448, out="whole", **given)
    hotlap.train(Line, steps=288, out="parts", **given)
    assert_same_state(hotlap.resume("parts", Line, steps=448)._policy, whole._policy)
    last = read_metrics("parts")[-1]
    assert last["updates"] == 26 and 100 < last["replay_rows"] < 200


def test_a_run_resumes_with_its_buffer_where_episodes_restart(caplog):
    def make_env():
        return gym.wrappers.TimeLimit(Line(), 5)

    hotlap.train(make_env, steps=64, out="run", **settings("dqn"))
    with caplog.at_level(logging.WARNING):
        hotlap.resume("run", make_env, steps=96)
    assert "episodes restart" in caplog.text
    assert read_metrics("run")[-1]["replay_rows"] == 96


@pytest.mark.parametrize(
    ("algo", "rows"),
    [({"gamma": 0.5, "n_step": 2, "her_fraction": 0.5}, 96), ({"buffer_size": 300}, 32), ({"her": False}, 24)],
)
def test_a_branch_keeps_the_steps_under_any_discount(algo, rows):
    hotlap.train(Line, steps=64, out="run", **settings("dqn"))
    hotlap.train(Line, branch="run", steps=32, out="branch", algo=algo)
    assert read_metrics("branch")[-1]["replay_rows"] == rows


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("algo.her=true", "needs algo=sac, fastsac, td3 or dqn"),
        ("algo=pqn algo.her=true", "needs algo=sac, fastsac, td3 or dqn"),
        ("algo=dqn algo.her_fraction=0.5", "no effect, as it needs algo.her=true"),
        ("algo=dqn algo.her=true algo.monte_carlo=true", "needs algo.monte_carlo=false"),
        ("algo=dqn algo.her=true model.actor_groups=observation", "Add 'desired_goal' to model.actor_groups"),
        ("algo=dqn algo.her=true data=logs.npz", "can't go with data"),
    ],
)
def test_settings_that_cannot_serve_are_refused(command, tmp_path, given, message):
    np.savez("logs.npz", observations=np.zeros((2, 1)), actions=[0, 1], rewards=[0, 0], terminals=[0, 1])
    result = command("train", "goal_envs:Line", *given.split(), "out=run")
    assert result.returncode and message in " ".join(result.stderr.split())
    assert not (tmp_path / "run").exists()


def test_check_refuses_what_training_would():
    with pytest.raises(hotlap.ConfigError, match="needs a Gymnasium goal environment"):
        hotlap.check("gym:CartPole-v1", algo={"name": "dqn", "her": True})


@pytest.mark.slow
def test_hindsight_alone_teaches_goals_that_training_never_asked_for():
    """The real goal is out of reach, so every real reward is zero, and `desired_goal` is a constant."""
    algo = {"name": "dqn", "gamma": 0.5, "n_step": 1, "lr": 5e-3, "warmup_steps": 200, "target_every": 16}
    solved = {}
    for her in (True, False):
        given = {
            "algo": algo | {"her": her, "epsilon_end": 0.9},
            "model": {"hidden": [64, 64]},
            "steps": 2000,
            "out": f"{her}",
        }
        agent = hotlap.train(partial(Line, goal=7.0), **given)
        solved[her] = hotlap.evaluate(agent, Line, episodes=60)["success_rate"]
    assert solved[True] == 1 and solved[False] < 0.7
