import json
from contextlib import closing

import pytest
import torch
from helpers import TINY, TINY_ARGUMENTS, assert_same_state, read_metrics

import hotlap
from hotlap import ConfigError
from hotlap.analysis.checking import check_target
from hotlap.config.targets import resolve_target

envpool = pytest.importorskip("envpool")
CARTPOLE = "envpool:CartPole-v1"


def test_the_command_trains_evaluates_and_resumes_without_warnings(command, recwarn):
    assert command("train", CARTPOLE, *TINY_ARGUMENTS, "steps=32", "env.max_episode_steps=5", "out=run").returncode == 0
    assert json.loads(command("eval", "run", "--episodes", 3, "--json").stdout)["length_mean"] == 5
    assert command("resume", "run", "steps=96").returncode == 0
    assert not [warning for warning in recwarn if "precision" in str(warning.message)]


def test_the_seed_decides_the_run():
    assert_same_state(*(hotlap.train(CARTPOLE, **TINY, steps=64, seed=1) for _ in range(2)))
    with resolve_target(CARTPOLE).opened({}, 3) as env:
        starts = [env.reset(seed).obs["obs"].clone() for seed in (0, 0, 1, 2**31 - 1, 2**62)]
    assert torch.equal(starts[0], starts[1]) and len(torch.stack(starts).unique(dim=0)) == 4


def test_a_time_limit_truncates_and_the_step_that_resets_is_filler():
    with resolve_target(CARTPOLE).opened({"max_episode_steps": 2}, 1) as env:
        env.reset(0)
        steps = (env.step(torch.ones(1)) for _ in range(5))
        rows = [(bool(step.terminated), bool(step.truncated), bool(step.valid)) for step in steps]
    going, ended = (False, False, True), (False, True, False)
    assert rows == [going, ended, going, going, ended]


@pytest.mark.parametrize("name", ["Pendulum-v1", "Catch-v0", "FrozenLake-v1", "MiniGrid-Empty-5x5-v0"])
def test_other_spaces_train(name):
    hotlap.train(f"envpool:{name}", **TINY, steps=1, out="run")
    assert 0 < read_metrics("run")[0]["step"] <= 32


@pytest.mark.filterwarnings("ignore:.*precision")
def test_a_factory_may_return_a_pool():
    def make_pool():
        return envpool.make_gymnasium("CartPole-v1", num_envs=4, max_episode_steps=3)

    agent = hotlap.train(make_pool, **TINY, steps=1, out="run")
    (metrics,) = read_metrics("run")
    assert (metrics["step"], metrics["return_mean"]) == (24, 3)
    assert hotlap.evaluate(agent, make_pool, episodes=6)["length_mean"] == 3
    (finding,) = check_target(make_pool, {}).findings
    assert "envpool:ID" in finding.fix


@pytest.mark.filterwarnings("ignore:.*precision")
def test_an_asynchronous_pool_is_refused():
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)
    with closing(pool), pytest.raises(ConfigError, match="batch_size"):
        hotlap.train(lambda: pool, **TINY)


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("envpool:Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("envpool:", {}, "list_all_envs"),
        (CARTPOLE, {"env": {"max_episode_step": 5}}, "Did you mean 'max_episode_steps'"),
        (CARTPOLE, {"env": {"max_episode_steps": "long"}}, "Can't make 'CartPole-v1' with .*long"),
        (CARTPOLE, {"env": {"seed": 5}}, "seed=.* without 'env.'"),
        (CARTPOLE, {"env": {"batch_size": 2}}, "batch_size"),
        (CARTPOLE, {"subprocesses": True}, "one Gymnasium Env"),
    ],
)
def test_mistakes_are_named(target, settings, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(target, **TINY, **settings)


def test_check_finds_nothing():
    assert not check_target(CARTPOLE, {}).findings
