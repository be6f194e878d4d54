import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import TINY, assert_same_state, engine, off_policy, read_metrics, tiny
from test_dqn import constant
from toys import Aim, Counter, Echo, box

import hotlap
from hotlap import ConfigError, RunError
from hotlap.algos.bc import BC
from hotlap.ops.losses import categorical_kl, gaussian_kl
from hotlap.training.loop import Loop

POINTS = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
QUICK = {"model": {"hidden": [32]}, "compile": "off", "quiet": True}


class Signs(gym.Env):
    """It pays nothing, so all that is learned comes from the teacher."""

    observation_space, action_space = box(2), spaces.Discrete(4, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def quadrant(obs):
    return 2 * (obs[:, 0] > 0) + (obs[:, 1] > 0) - 1


def bc(teacher, **algo):
    return {"name": "bc", "teacher": teacher, "lr": 0.02, **algo}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    return hotlap.train(Signs, algo=bc(quadrant), steps=5000, out=tmp_path_factory.mktemp("clone"), **QUICK)


def test_divergences_by_hand():
    first, second = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
    assert categorical_kl(first + 3, second).item() == pytest.approx(math.log(5 / 3))
    one = torch.ones(1, 1)
    assert gaussian_kl(one, 0 * one, 3 * one, math.log(2) * one).item() == pytest.approx(math.log(2) + 5 / 8 - 0.5)


def test_a_function_teaches_choices(clone):
    assert np.mean(clone.act(POINTS) == quadrant(POINTS)) > 0.95 and read_metrics(clone.folder)[-1]["agreement"] > 0.95


def test_a_function_teaches_controls_and_a_run_teaches_another_network():
    teacher = hotlap.train(Aim, algo=bc(Aim.best), steps=6000, out="teacher", **QUICK)
    student = hotlap.train(
        Aim,
        algo=bc(Path("teacher"), horizon=32),
        steps=6000,
        **QUICK | {"model": {"hidden": [12], "activation": "relu"}},
    )
    for agent in (teacher, student):
        assert (np.abs(agent.act(POINTS) - Aim.best(POINTS)) / [1, 25]).mean() < 0.03


@pytest.mark.parametrize(
    ("teacher", "error", "message"),
    [
        (None, ConfigError, "needs algo.teacher"),
        ("nowhere", ConfigError, "no run folder"),
        (lambda obs: 0, RunError, "observations at once"),
        (lambda obs: np.full(len(obs), 3), RunError, "outside the action space"),
        (lambda obs: np.ones((len(obs), 4)), RunError, "not probabilities"),
    ],
)
def test_a_bad_teacher_is_named(teacher, error, message):
    with pytest.raises(error, match=message):
        hotlap.train(Signs, algo=bc(teacher), steps=1, **QUICK)


def test_a_teacher_without_a_name_is_passed_again_and_the_run_resumes_exactly():
    def teacher(obs):
        return Aim.best(obs)

    settings = QUICK | {"algo": bc(teacher, schedule="constant", horizon=8)}
    whole = hotlap.train(Aim, steps=512, **settings)
    hotlap.train(Aim, steps=256, out="run", **settings)
    with pytest.raises(ConfigError, match="its own teacher"):
        hotlap.resume("run", Aim, steps=512)
    assert_same_state(hotlap.resume("run", Aim, steps=512, modules={"teacher": teacher}, quiet=True), whole)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_init_starts_from_a_runs_weights_and_model(clone, name):
    agent = hotlap.train(Signs, **tiny(name, lr=0) | {"model": {}}, init=clone.folder, steps=1)
    assert np.mean(agent.act(POINTS) == clone.act(POINTS)) > 0.98  # its normaliser has moved a little


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        (Signs, {"model": {"hidden": [8]}}, "network differs"),
        (Aim, {}, "The policy's actions"),
        (Signs, {"imitate": True}, "can't go with init"),
    ],
)
def test_init_refuses_what_does_not_fit(clone, target, settings, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(target, init=clone.folder, out="run", **settings)
    assert not Path("run").exists()


class Contrary(Signs):
    def step(self, action):
        return self.reset()[0], float(action == 0), True, False, {}


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_an_anchor_holds_the_policy_to_its_start(clone, name):
    def agreement(anchor):
        algo = tiny(name, lr=0.01, anchor=anchor, **{"entropy_coef": 0.3} if name == "ppo" else {"buffer_size": 999})[
            "algo"
        ]
        agent = hotlap.train(Contrary, algo=algo, init=clone.folder, steps=6000, num_envs=16, quiet=True)
        return np.mean(agent.act(POINTS) == quadrant(POINTS))

    assert agreement(0) < 0.6 and agreement(10) > 0.85


def test_the_conservative_term_by_hand():
    _, dqn = off_policy(Echo, "dqn", dueling=False, cql=2.0, lr=0, batch_size=2)
    constant(dqn.policy, np.log([1, 2, 5]).tolist())
    obs = {
        name: torch.zeros(2, *group.shape, dtype=group.torch_dtype)
        for name, group in dqn.policy.spec.observations.items()
    }
    loss, metrics = dqn.critic_loss(hotlap.Transitions(obs, torch.tensor([0, 1]), torch.zeros(2), torch.zeros(2), obs))
    assert metrics["cql_loss"].tolist() == pytest.approx([math.log(8), math.log(4)])
    assert loss.tolist() == pytest.approx([2 * math.log(8), 2 * math.log(4) + math.log(2) ** 2 / 2])


def test_monte_carlo_targets_are_whole_returns_even_across_rollouts():
    collector, dqn = off_policy(lambda: Counter("terminated", 3), "dqn", horizon=2, gamma=0.5, monte_carlo=True)
    for _ in range(6):
        dqn.observe(collector.next())
    rows = dqn.replay.sample(100, torch.Generator().manual_seed(0))
    targets = dqn.critic_targets(rows)
    assert set(zip(rows.obs["obs"].flatten().tolist(), targets.tolist(), strict=True)) == {(0, 2.75), (1, 3.5), (2, 3)}


@pytest.mark.parametrize("stopped_at", [1, 3, 5])
def test_a_run_with_imitation_resumes_exactly_from_either_stage(stopped_at, monkeypatch, capsys):
    imitate = {"steps": 96, "algo": {"teacher": "toys:Aim.best", "horizon": 8}}
    settings = TINY | {"algo": TINY["algo"] | {"anchor": 1.0}, "imitate": imitate, "steps": 96, "checkpoint_seconds": 0}
    whole, collect, calls = hotlap.train(Aim, **settings), Loop._collect, iter(range(99))
    assert read_metrics(whole.folder / "imitation")[-1]["step"] == 96 and "anchor_kl" in read_metrics(whole.folder)[0]

    def interrupted(*arguments):
        if next(calls) == stopped_at:
            raise KeyboardInterrupt
        return collect(*arguments)

    monkeypatch.setattr(Loop, "_collect", interrupted)
    with pytest.raises(KeyboardInterrupt):
        hotlap.train(Aim, **settings | {"quiet": False}, out="run")
    assert capsys.readouterr().err.endswith("hotlap resume run\n")
    assert_same_state(hotlap.resume("run", quiet=True), whole)


def test_recorded_moves_are_the_labels_wherever_the_classes_start():
    collector, ppo = engine(Echo)
    clone = BC(ppo.policy, hotlap.BCConfig(horizon=8).resolved_for(ppo.policy, 1000), ppo.accel, seed=0)
    batch = collector.next()
    assert torch.equal(clone.extra_columns(batch)["label"].argmax(-1), batch.action)
