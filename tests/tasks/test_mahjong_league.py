"""Playing for rank: its planes, bot and reward, the league, and duplicate evaluation."""

import json
import math
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same_state, read_metrics
from mahjong_games import caller, play, replay
from riichienv import calculate_shanten, parse_hand

import hotlap
from hotlap import ConfigError
from hotlap.tasks.mahjong import features
from hotlap.tasks.mahjong.bots import careful, careful_probabilities, greedy
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.ranks import RankPredictor, Standing, rank_points
from hotlap.tasks.mahjong.table import MahjongTable

SMALL = {"workers": 0, "num_envs": 3, "imitate": False, "quiet": True, "precision": "fp32"}
SMALL |= {"model.resnet": {"blocks": 1, "channels": 4, "features": 4}}
SMALL |= {"algo": {"horizon": 16, "epochs": 1, "minibatches": 2, "anchor": 0, "schedule": "constant"}}


def test_useful_draws_by_hand():
    # Without the honour it waits on 1s and 4s, of which one 4s has been seen. Without 2s it is one further off.
    hand = parse_hand("123456789m11p23s7z")[0]
    unseen = [4 - sum(tile // 4 == kind for tile in hand) - (kind == 21) for kind in range(34)]
    assert features.useful_draws(hand, 33, unseen) == 4 + 3 and features.best_discards(hand, [1] * 34) == [33]


def test_the_planes_count_the_draws_that_a_search_of_all_kinds_finds():
    checked = 0
    for turn in play(1, caller, features="efficiency")[0].turns[10::3]:
        planes = np.frombuffer(turn.planes, np.uint8).reshape(-1, 34)
        [hand], unseen = features.hands_of(planes[None]), 4 - np.rint(planes[features.SEEN] / 255 * 4)
        assert (unseen + np.bincount(np.array(hand) // 4, minlength=34)).max() <= 4
        for kind in planes[features.BEST].nonzero()[0] if calculate_shanten(hand) < 3 else ():
            rest = hand.copy()
            rest.remove(next(tile for tile in hand if tile // 4 == kind))
            nearer = [
                each
                for each in range(34)
                if unseen[each] and calculate_shanten([*rest, 4 * each]) < calculate_shanten(rest)
            ]
            checked += 1
            assert planes[features.USEFUL, kind] == min(3 * unseen[nearer].sum(), 255)
    assert checked > 10


def test_danger_by_hand():
    view = SimpleNamespace(player_id=0, riichi_declared=[True, True, False, False], discards=[[0], [12, 108], [4], []])
    danger = features.dangers(view, [2] * 33 + [0])
    # Seat 1 has let 4m and East go. So no run waits on 1m, and only that of 8m and 9m on 7m.
    assert [danger[kind] for kind in (3, 27, 0, 6, 1, 4, 28, 33)] == [0, 0, 2, 3, 7, 11, 3, 1]


def test_the_careful_bot_is_its_teacher_folds_and_outscores_greedy():
    folds, gains = 0, []
    for seed in range(40):
        game, _ = play(
            seed,
            lambda table, random, seed=seed: (careful if table.seat == seed % 4 else greedy)(table, random),
            features="efficiency",
        )
        gains.append(game.returns[seed % 4])
        for turn in (each for each in game.turns if each.seat == seed % 4):
            planes, mask = np.frombuffer(turn.planes, np.uint8).reshape(1, -1, 34), np.frombuffer(turn.mask, bool)
            assert careful_probabilities(planes, mask[None])[0, turn.move] > 0
            danger, far = planes[0, features.DANGER], planes[0, features.SHANTEN, 0] >= 2 * 255 // 6
            if turn.move < 34 and far and danger.any():
                folds += 1
                assert danger[turn.move] == danger[mask[:34]].min()
    assert folds > 5 and np.mean(gains) > 0


def test_expected_ranks_and_rank_points_by_hand():
    predictor = RankPredictor()
    predictor.weights = [math.log(3)] * 8 + [math.log(2)]
    # In the last round, seat 0 leads by a unit, which gives odds of 3, and seat 3 deals, which gives it odds of 2.
    ranks = predictor.expected_ranks(Standing(1, 3, [35_000, 25_000, 25_000, 25_000]))
    assert ranks == pytest.approx([4 - 0.75 - 0.75 - 0.6, *[4 - 0.25 - 0.5 - 1 / 3] * 2, 4 - 0.4 - 4 / 3])
    assert [rank_points([1, 3, 3, 0], seat) for seat in range(4)] == [0, 67.5, 67.5, -135]


def test_the_predictor_learns_how_much_a_lead_is_worth():
    # A lead moves by a logistic amount of scale 2,000 points before the end, so its true weight is 5.
    predictor, random = RankPredictor(), np.random.default_rng(0)
    for _ in range(6000):
        scores = random.normal(25_000, 3000, 4)
        predictor.learn([Standing(1, 0, scores.tolist())], (scores + random.gumbel(0, 2000, 4)).tolist())
    assert predictor.weights[0] == pytest.approx(5, abs=0.5) and abs(predictor.weights[-1]) < 0.3


def test_each_hand_pays_the_change_in_expected_rank_and_they_sum_to_the_last():
    game, log = play(4, mode="east", reward="expected_rank")
    deals = [event for event in log if event["type"] == "start_kyoku"]
    paid = list(dict.fromkeys(tuple(turn.returns) for turn in game.turns))
    second = Standing(4 - (deals[1]["kyoku"] - 1), deals[1]["oya"], deals[1]["scores"])
    assert paid[0] == (0, 0, 0, 0) and 2 < len(paid) <= len(deals)
    assert paid[1] == pytest.approx([(2.5 - each) / 1.5 for each in RankPredictor().expected_ranks(second)])
    assert game.returns == pytest.approx([(2.5 - results[2]) / 1.5 for results in game.results])
    assert [turn.returns for turn in replay(log, mode="east", reward="expected_rank").turns] == [
        turn.returns for turn in game.turns
    ]


def test_the_rates_of_riichi_and_calls_are_those_of_the_log():
    game, log = play(5, caller, mode="east")
    hands = np.cumsum([event["type"] == "start_kyoku" for event in log])
    for seat, results in enumerate(game.results):
        for kinds, rate in ((("reach",), results[4]), (("chi", "pon", "daiminkan"), results[5])):
            own = {
                hand
                for hand, event in zip(hands, log, strict=True)
                if event["type"] in kinds and event["actor"] == seat
            }
            assert rate == pytest.approx(len(own) / hands[-1])
    assert all(results[5] for results in game.results)


def test_a_duplicate_game_deals_each_round_alike_however_the_play_goes():
    def first_deals(bot):
        table, random, deals = MahjongTable(MahjongConfig(mode="east")), Random(0), {}
        table.is_duplicate = True
        table.start(9)
        while not table.over:
            deals.setdefault(table._round[:2], table.engine.hands)
            table.play(bot(table, random))
        assert sum(table.scores()) == 100_000
        return deals, len(table._wins)

    (first, hands), (second, other_hands) = first_deals(greedy), first_deals(caller)
    assert hands != other_hands and [first[0, number] for number in range(4)] == [
        second[0, number] for number in range(4)
    ]


def test_a_league_run_resumes_exactly_and_logs_its_ratings():
    settings = SMALL | {"env.mode": "east", "league": {"every": 1, "size": 2}, "algo": SMALL["algo"] | {"horizon": 48}}
    whole, half = (hotlap.train("mahjong-league", **settings, steps=steps) for steps in (864, 432))
    assert_same_state(hotlap.resume(half.folder, steps=864, quiet=True), whole)
    last = read_metrics(whole.folder)[-1]
    assert last["league/rating/greedy"] == 0 and last["league/rating"] != 0 and "league/rating/checkpoint-5" in last
    assert sum(name.startswith("league/score/checkpoint") for name in last) == 2


def test_duplicate_evaluation_against_a_run_with_fewer_planes(command):
    hotlap.train("mahjong-league", **SMALL | {"env.mode": "single"}, steps=1, out="league")
    hotlap.train("mahjong", **SMALL, steps=1, out="plain")
    done = command("eval", "league", "--duplicate", "--episodes", 7, "opponent=plain", "--json", "--csv", "games.csv")
    found = json.loads(done.stdout)
    assert (found["episodes"], found["deals"]) == (8, 2)
    for name in ("rank_mean", "points_mean", "win_rate", "deal_in_rate", "riichi_rate", "call_rate"):
        stem = name.removesuffix("_mean")
        assert found[f"{stem}_low"] <= found[name] <= found[f"{stem}_high"]

    # Against itself, a deal's four games are one game, so all the luck cancels.
    same = hotlap.evaluate("league", episodes=12, opponent="self", duplicate=True, rows=True)
    assert (same["rank_mean"], same["rank_sem"]) == (2.5, 0) and same["points_mean"] == pytest.approx(0)
    assert sorted((row["deal"], row["seat"]) for row in same["rows"]) == [divmod(game, 4) for game in range(12)]
    with pytest.raises(ConfigError, match="opponent=RUN"):
        hotlap.evaluation.evaluating.evaluate_policies(["league", "plain"], None, {}, "last", duplicate=True)
    with pytest.raises(ConfigError, match="league is for training"):
        hotlap.evaluate("league", opponent="league")
