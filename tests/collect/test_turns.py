import numpy as np
import pytest
import torch
from helpers import TINY, read_metrics, tiny

pytest.importorskip("pettingzoo")
from games import Nim, Script, nim_moves, perfect_nim

import hotlap
from hotlap import ConfigError, GuardError, ModelConfig, RunError
from hotlap.accel.accelerator import Accelerator
from hotlap.analysis.checking import check_target
from hotlap.collect.turns import make_collector
from hotlap.envs.adapters import aec
from hotlap.envs.adapters.adapt import adapt
from hotlap.evaluation.opponents import Opponent
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy

PERFECT = [1, 2, 3] * 3
# By the turn of a decision: the rewards up to the same seat's next one, and that turn. None ends the seat's game.
TRANSITIONS = {0: (1, 1), 1: (2 + 3, 3), 3: (4 + 5, None), 2: (150, None), 4: (1500, None)}


def collector_of(make_env, tables=3, opponent="self", horizon=12, **model):
    env = adapt(make_env, tables)
    Opponent(opponent).seat(env)
    policy = build_policy(env.spec, ModelConfig(hidden=(8,), **model), Networks(), 0)
    return make_collector(env, policy, horizon, Accelerator(), 0)


@pytest.mark.parametrize("opponent", ["self", "random"])
def test_a_transition_runs_to_the_seats_next_decision_and_the_last_reward_reaches_every_seat(opponent):
    collector, seen = collector_of(Script, opponent=opponent), set()
    for batch in (collector.next() for _ in range(3)):
        turns = batch.obs["obs"][..., 0].long()
        columns = (turns[:-1], batch.reward, batch.terminated, turns[1:])
        for turn, reward, ended, following in zip(*(each.flatten().tolist() for each in columns), strict=True):
            assert (reward, None if ended else following) == TRANSITIONS[turn]
            seen.add(turn)
        assert batch.valid.all() and batch.steps == 36
    assert seen == set(TRANSITIONS)


def test_every_forward_pass_has_a_decision_for_each_table():
    collector, rows = collector_of(Nim, tables=5), []
    collector._policy.head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    assert collector.next().metrics["decisions"] == sum(rows) and set(rows) == {5}


def test_each_seat_has_its_own_memory():
    collector = collector_of(Script, memory="gru")
    batch, policy = collector.next(), collector._policy
    for column in range(3):
        state = policy.initial_state(1)
        for t in range(12):
            obs = {"obs": batch.obs["obs"][t, column][None]}
            _, value, state = policy.forward_with_value(obs, state, batch.memories.first[t, column][None])
            assert value.item() == pytest.approx(batch.extras["value"][t, column].item(), abs=1e-6)


@pytest.mark.parametrize(
    "algo",
    [
        {"horizon": 16, "lr": 0.01, "entropy_coef": 0.05},
        {
            "name": "dqn",
            "lr": 0.01,
            "warmup_steps": 200,
            "updates_per_step": 2,
            "monte_carlo": True,
            "buffer_size": 2000,
        },
    ],
)
def test_self_play_finds_the_winning_strategy(algo):
    agent = hotlap.train(Nim, steps=20_000, num_envs=32, algo=algo, model={"hidden": [32]}, quiet=True)
    assert nim_moves(agent) == PERFECT
    results = hotlap.evaluate(agent, Nim, episodes=100, opponent="self")  # the first to move wins, and seats rotate
    assert (results["win_rate"], results["win_rate_sem"]) == pytest.approx((0.5, np.sqrt(0.25 / 99)))


def test_a_frozen_run_is_the_opponent_in_training_and_in_evaluation(monkeypatch, tmp_path):
    hotlap.train(Nim, algo={"name": "bc", "teacher": perfect_nim, "lr": 0.02}, steps=4000, out="best", quiet=True)
    agent = hotlap.train(Nim, **TINY, opponent="best", steps=320, out="run")
    assert read_metrics("run")[-1]["win_rate"] < 0.3
    assert hotlap.evaluate(agent, Nim, opponent="best")["win_rate"] < hotlap.evaluate(agent, Nim)["win_rate"]
    monkeypatch.chdir(tmp_path / "run")
    hotlap.resume(".", Nim, steps=400, quiet=True)


@pytest.mark.parametrize(
    ("target", "opponent", "message"),
    [(Nim, "randon", "Did you mean 'random'"), ("gym:CartPole-v1", "random", "turn-")],
)
def test_a_wrong_opponent_is_refused(target, opponent, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(target, **TINY, opponent=opponent)


@pytest.mark.parametrize("opponent", ["self", "random"])
def test_a_deadlocked_game_is_discarded_and_counted_while_the_others_play_on(opponent, caplog):
    collector = collector_of(lambda: Nim(stuck=0.1), tables=8, opponent=opponent)
    before = list(collector.env.tables)
    for batch in (collector.next() for _ in range(5)):
        assert torch.equal(batch.reward.abs() == 1, batch.terminated)
        stones = batch.obs["observation"].squeeze(-1)
        assert (stones[1:] < stones[:-1])[~batch.terminated].all()  # no episode runs on into a new game
    assert batch.metrics["deadlocks"] > 3 and before != collector.env.tables and "no legal action" in caplog.text


def test_evaluation_never_scores_a_deadlocked_game():
    agent = hotlap.train(Nim, **TINY, steps=1)
    results = hotlap.evaluate(agent, lambda: Nim(stuck=0.15), episodes=200)
    assert results["deadlocks"] > 10 and results["return_mean"] == pytest.approx(2 * results["win_rate"] - 1)


def test_many_deadlocks_stop_the_run(monkeypatch):
    with pytest.raises(RunError, match="30 deadlocks in the last"):
        hotlap.train(lambda: Nim(stuck=0.6), **TINY, steps=5000)
    monkeypatch.setattr(aec, "MAX_TURNS", 3)
    with pytest.raises(RunError, match="passed its cap of 3 turns"):
        hotlap.train(Script, **TINY, steps=5000)


def test_an_illegal_move_never_reaches_the_game():
    env = adapt(Nim, 1)
    env.reset(0)
    env._mask[0, 2] = False
    with pytest.raises(GuardError, match="Action 3 is not legal at table 0"):
        env.step(torch.tensor([3]))


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_workers_and_periodic_evaluation(name):
    hotlap.train(Nim, **tiny(name), workers=1, steps=160, eval_every=160, out="run")
    last = read_metrics("run")[-1]
    assert last["step"] == 160 and last["decisions"] >= 160 and 0 < last["eval_win_rate"] < 1


def test_check_passes_a_sound_game():
    assert not list(check_target(Nim, {}).findings)
