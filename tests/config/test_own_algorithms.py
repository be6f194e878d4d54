"""A user's algorithm of any family has its own settings and defaults, and schedules are settings like any other."""

from pathlib import Path
from typing import ClassVar

import pytest
from helpers import TINY, assert_same_state, read_metrics, slow
from toys import Aim

import hotlap
from hotlap import ConfigError
from hotlap.config.configuring import configure
from hotlap.config.overrides import parse_overrides
from hotlap.config.saved import read_config
from hotlap.store.folder import RunFolder


class MySAC(hotlap.SAC):
    class Config(hotlap.SACConfig):
        gamma: float = 0.5
        mine: int = 1


class MyDQN(hotlap.DQN):
    pass


class Replaying(hotlap.OffPolicy):
    class Config(hotlap.OffPolicyConfig):
        mine: int = 1

        @property
        def networks(self):
            return hotlap.Networks(head="deterministic", critic="twin")

    def __init__(self, policy, config, accel, seed):
        super().__init__(policy, config, accel, seed)
        self.step = hotlap.Update(self.loss, hotlap.Adam(policy.critic_parameters(), config.lr), accel)

    def learn(self, rows):
        self.step(rows)

    def loss(self, rows):
        return (self.policy.q_values(rows.obs, rows.action) - rows.reward).square().sum(0), {}


class Counting(hotlap.Algorithm):
    class Config(hotlap.AlgorithmConfig):
        horizon: int = 8
        mine: int = 1

        run_defaults: ClassVar = {"steps": 48, "model": {"hidden": (5,)}}
        default_num_envs: ClassVar = 3

    def __init__(self, policy, config, accel, seed):
        super().__init__(policy, config, accel, seed)
        self.total = 0

    def observe(self, batch):
        self.total += self.config.mine

    def update(self, progress):
        return {"total": self.total}


REPLAY = {"horizon": 8, "batch_size": 8, "warmup_steps": 8, "buffer_size": 200}
SMALL = TINY | {"compile": "off"}


@pytest.mark.parametrize(("kind", "algo"), [(MySAC, REPLAY), (Replaying, REPLAY), (Counting, {})])
def test_every_way_to_give_it_trains_and_resumes_alike(kind, algo):
    algo, name = algo | {"mine": 2}, f"{__name__}:{kind.__name__}"
    whole = hotlap.train(Aim, **SMALL | {"algo": algo | {"name": kind}}, steps=64)
    half = hotlap.train(Aim, **SMALL | {"algo": kind.Config(name=kind, **algo)}, steps=32)
    assert_same_state(hotlap.resume(half.folder, steps=64, quiet=True), whole)
    assert read_config(RunFolder(half.folder)) == read_config(RunFolder(whole.folder))
    assert configure(Aim, {"algo": name})[0].algo == configure(Aim, {"algo": kind})[0].algo == kind.Config(name=name)


def test_it_gets_the_defaults_of_its_own_config():
    run = hotlap.train(Aim, algo=Counting, compile="off", quiet=True).folder
    assert [(line["step"], line["total"]) for line in read_metrics(run)] == [(24, 1), (48, 2)]
    assert read_config(RunFolder(run)).model.hidden == (5,)


def test_a_recipe_tunes_only_its_own_family():
    assert configure("cartpole-ppo", {"algo": MyDQN})[0].algo == hotlap.DQNConfig(name=f"{__name__}:MyDQN")
    assert configure("go1-walk", {"algo": Counting})[0].algo.lr == 1e-3
    built_in, own = (configure("go1-walk", {"algo": kind})[0].algo for kind in ("sac", MySAC))
    assert (own.action_bounds, own.lr, own.gamma) == (built_in.action_bounds, 2e-3, 0.5)


@pytest.mark.parametrize(
    ("recipe", "algo"),
    [("pendulum-ppo", "td3"), ("cartpole-ppo", "pqn"), slow("go1-walk", "td3"), slow("drive", "pqn")],
)
def test_td3_and_pqn_train_on_recipes_of_other_algorithms(recipe, algo):
    chosen = REPLAY | {"name": algo} if algo == "td3" else {"name": algo, "horizon": 8}
    run = hotlap.train(recipe, algo=chosen, num_envs=2, steps=32, compile="off", quiet=True).folder
    assert read_metrics(run)[-1]["updates"] > 0


def test_a_saved_config_says_nothing_of_what_its_algorithm_needs():
    saved = read_config(RunFolder(hotlap.train(Aim, algo=Counting, compile="off", quiet=True).folder))
    with pytest.raises(TypeError, match="not known until"):
        _ = saved.algo.needs
    assert saved.checked(Counting).algo.needs.rollout_steps == 8


@pytest.mark.parametrize("algo", ["MySAC", "Counting"])
def test_check_and_profile_take_it(algo, command):
    assert "Action 'action'" in command("check", "toys:Aim", f"algo={__name__}:{algo}").stdout
    profiled = command(
        "profile", "toys:Aim", f"algo={__name__}:{algo}", "compile=off", "model.hidden=8", "--seconds=0.01"
    )
    assert profiled.returncode == 0, profiled.stderr


@pytest.mark.slow
def test_it_resumes_with_other_learners_and_workers():
    run = hotlap.train(Aim, **SMALL | {"algo": REPLAY | {"name": MySAC}}, steps=32).folder
    with pytest.raises(ConfigError, match="can't change 'num_envs'"):
        hotlap.resume(run, steps=64, learners=2, num_envs=2)
    hotlap.resume(run, steps=64, learners=2, workers=1, quiet=True)
    assert read_metrics(run)[-1]["step"] == 64


def test_a_schedule_has_one_meaning_however_it_is_written():
    Path("a.yaml").write_text("target: toys:Aim\nalgo:\n  clip: {start: 0.2, end: 0.05}\n")
    schedule = hotlap.Schedule(start=0.2, end=0.05)
    for target, settings in [
        ("a.yaml", {}),
        (Aim, parse_overrides(["algo.clip.start=0.2", "algo.clip.end=0.05"])),
        (Aim, {"algo": {"clip": schedule}}),
        (Aim, {"algo": hotlap.PPOConfig(clip=schedule)}),
    ]:
        config = configure(target, settings)[0]
        assert config.algo.clip == schedule and "algo.clip" in config.changes
    assert configure("a.yaml", {"algo.clip": 0.1})[0].algo.clip == 0.1
    assert configure("a.yaml", {"algo.clip.end": 0.1})[0].algo.clip == hotlap.Schedule(start=0.2, end=0.1)


def test_a_schedule_survives_resuming_and_repeating():
    settings = SMALL | {"algo.clip": hotlap.Schedule(start=0.2, end=0.04), "algo.lr": {"start": 0.01, "end": 0}}
    settings |= {"algo": {"horizon": 8}, "steps": 128}
    whole = hotlap.train(Aim, **settings)
    hotlap.train(Aim, **settings, callback=lambda metrics: metrics["step"] < 64, out="run")
    assert_same_state(hotlap.resume("run", quiet=True), whole)
    assert [line["clip"] for line in read_metrics("run")] == pytest.approx([0.2, 0.16, 0.12, 0.08])
    assert_same_state(hotlap.train("run/config.yaml", quiet=True), whole)


def test_a_schedule_with_no_effect_is_refused():
    falling = {"start": 0.2, "end": 0.1}
    with pytest.raises(ConfigError, match=r"algo\.clip has no effect"):
        hotlap.train(Aim, algo={"name": "bc", "teacher": Aim.best, "clip": falling})
    with pytest.raises(ConfigError, match=r"algo\.schedule has no effect"):
        hotlap.train(Aim, algo={"lr": falling, "schedule": "cosine"})
