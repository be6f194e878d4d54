from collections import Counter

import pytest
import torch
from helpers import read_metrics

import hotlap
from hotlap import ConfigError
from hotlap.collect.base import position_only
from hotlap.collect.episodes import EpisodeTracker
from hotlap.collect.pool import Pool
from hotlap.config.run_config import LeagueConfig
from hotlap.envs.adapters.aec import AECTables
from hotlap.evaluation.league import League
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy

CONNECT_FOUR = "pettingzoo.classic.connect_four_v3:env"
SMALL = {"num_envs": 4, "algo": {"horizon": 16, "epochs": 1}, "model": {"hidden": [8]}, "quiet": True}


@pytest.fixture
def league():
    from pettingzoo.classic.connect_four_v3 import env

    tables = AECTables([env()], env)
    tables.network = tables.league = made = League(LeagueConfig(every=1, size=2), tables)
    tables.reset(0)
    policy = build_policy(tables.spec, hotlap.ModelConfig(hidden=(4,)), Networks(), 0)
    return made, policy


def test_a_rating_and_a_score_by_hand(league):
    made, _ = league
    made.rate(0, [1, -1], 0)
    # The win is half a point more than expected, and a lead of 8 then expects 0.5115.
    assert made.metrics() == pytest.approx(
        {"league/rating": 8, "league/rating/random": 0, "league/score/random": 2 / 3}
    )
    made.rate(0, [0, 0], 1)
    assert made.metrics()["league/rating"] == pytest.approx(8 - 16 * 0.011511, abs=1e-4)


def test_those_that_it_loses_to_are_drawn_more_often_and_the_most_beaten_leaves(league):
    made, policy = league
    made.begin_batch(policy)
    made.begin_batch(policy)
    for member, score in zip(made.members, (1.0, 0.7, 0.3), strict=True):
        member.score = score
    made._config, drawn = LeagueConfig(every=10**6, size=2), Counter()
    for _ in range(3000):
        made.begin_batch(policy)
        made.forget(0)
        drawn[made._seated[0].name] += 1 / 3000
    assert dict(drawn) == pytest.approx(
        {"random": 0.01 / 0.61, "checkpoint-0": 0.1 / 0.61, "checkpoint-1": 0.5 / 0.61}, abs=0.02
    )
    made._config = LeagueConfig(every=1, size=2)
    made.begin_batch(policy)
    assert [each.name for each in made.members if not each.retired] == ["random", "checkpoint-1", "checkpoint-3002"]


def test_connect_four_keeps_its_league_when_its_games_restart():
    run = hotlap.train(CONNECT_FOUR, **SMALL, opponent="league", league={"every": 2}, steps=256).folder
    hotlap.resume(run, steps=320, quiet=True)
    names = [name for name in read_metrics(run)[-1] if name.startswith("league/rating/")]
    assert names == [f"league/rating/{name}" for name in ("random", "checkpoint-0", "checkpoint-2", "checkpoint-4")]
    found = hotlap.evaluate(run, episodes=9, duplicate=True)
    assert (found["episodes"], found["deals"]) == (10, 5) and found["win_rate_low"] <= found["win_rate"]


def test_a_pool_that_has_lost_its_workers_saves_the_league_that_it_last_had():
    pool = Pool(None, 1, bool)
    pool._shares, pool._horizon, pool._episodes = [1], 1, EpisodeTracker(1, torch.device("cpu"))
    pool._league, pool._failure = {"batches": 7}, RuntimeError()
    assert position_only(pool.state_dict())["league"] == {"batches": 7}


def test_the_league_and_duplicates_are_refused_where_they_mean_nothing():
    with pytest.raises(ConfigError, match=r"league\.size has no effect"):
        hotlap.train(CONNECT_FOUR, **SMALL, league={"size": 3})
    with pytest.raises(ConfigError, match="for turn-based games"):
        hotlap.train("gym:CartPole-v1", opponent="league")
    with pytest.raises(ConfigError, match="for turn-based games"):
        hotlap.evaluate(lambda obs: 0, "gym:CartPole-v1", duplicate=True)
