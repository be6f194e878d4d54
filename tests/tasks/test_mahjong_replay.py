"""Replaying a game's log gives exactly the observations, masks and rewards of playing it."""

from itertools import pairwise

import numpy as np
import pytest

pytest.importorskip("riichienv")
from mahjong_games import StackedTable, caller, play, replay, restless, staged

from hotlap.tasks.mahjong.bots import at_random, greedy
from hotlap.tasks.mahjong.features import ABORT, CHI, KAN, PASS, PON, RIICHI, WIN
from hotlap.tasks.mahjong.table import MahjongTable

JUNK = ["19m 147p 258s 12345z", "28m 258p 369s 12346z", "37m 369p 147s 12347z"]


def assert_replays(game, events, **config):
    """Only a call that another seat overruled is not in the log. It is replayed as a pass."""
    again = replay(events, **config)
    assert [turn[:-1] for turn in again.turns] == [turn[:-1] for turn in game.turns]
    assert (again.returns, again.results) == (game.returns, game.results)
    for at, (turn, replayed) in enumerate(zip(game.turns, again.turns, strict=True)):
        if turn.move != replayed.move:
            rivals = [other.move for other in game.turns[max(at - 2, 0) : at + 3] if other.mask[PASS]]
            assert replayed.move == PASS and any(max(turn.move, PON - 1) < move < PASS for move in rivals)


def happenings(game, events):
    found = {event.get("reason", event["type"]) for event in events}
    found |= {f"{b['type']} after {a['type']}" for a, b in pairwise(events)}
    found |= {f"red {event['type']}" for event in events if "r'" in str([event.get("pai"), event.get("consumed")])}
    for turn in game.turns:
        found |= {f"move {min(turn.move, KAN) if turn.move < WIN else turn.move}"} if turn.move >= RIICHI else set()
        found |= {"declined win"} if turn.mask[WIN] and turn.move == PASS else set()
    return found


# The seeds were chosen for what happens in their hands.
RARE = [(0, restless), (3, restless), (4, restless), (27, caller), (30, restless), (34, restless), (49, at_random)]
RARE += [(102, caller), (184, restless), (251, caller), (28, greedy), (8, at_random), (22, at_random)]
EVERYTHING = {
    *(f"move {move}" for move in (RIICHI, CHI, CHI + 1, CHI + 2, PON, KAN, WIN, ABORT, PASS)),
    *("red dahai", "red chi", "red pon", "red daiminkan", "red ankan", "red kakan", "declined win"),
    *("hora after tsumo", "hora after dahai", "hora after hora", "hora after kakan", "dora after kakan"),
    *("exhaustive_draw", "kyushu_kyuhai", "suucha_riichi", "suukansansen"),
}


@pytest.mark.parametrize("seeds", [6, pytest.param(300, marks=pytest.mark.slow)])
def test_hands_with_every_kind_of_move_and_ending(seeds):
    games = [(seed, bot, StackedTable) for seed, bot in RARE]
    for kind in (StackedTable, MahjongTable):
        games += [(1000 + seed, bot, kind) for seed in range(seeds) for bot in (at_random, greedy, restless)]
    seen = set()
    for seed, bot, kind in games:
        game, events = play(seed, bot, kind, progress=0.5)
        assert_replays(game, events, progress=0.5)
        seen |= happenings(game, events)
    assert not EVERYTHING - seen


@pytest.mark.parametrize("seeds", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("bot", "config"),
    [
        (greedy, {"mode": "east", "progress": 0.1}),
        (caller, {"mode": "half", "features": "discard_history"}),
        (restless, {"mode": "east", "reward": "rank"}),
        (at_random, {"mode": "east", "features": "basic"}),
    ],
)
def test_whole_games(bot, config, seeds):
    for seed in range(1, seeds + 1):
        assert_replays(*play(1000 * seed, bot, **config), **config)


def test_each_hand_of_a_game_is_an_episode_unless_whole_games_are_asked_for():
    game, events = play(5, mode="east")
    deals = [event for event in events if event["type"] == "start_kyoku"]
    hands = [replay(events, number) for number in range(len(deals))]
    assert [turn[:3] for hand in hands for turn in hand.turns] == [turn[:3] for turn in game.turns]
    for hand, (deal, following) in zip(hands, pairwise(deals), strict=False):
        assert hand.returns == (np.subtract(following["scores"], deal["scores"]) / 10_000).tolist()


def test_the_leader_takes_the_deposits_that_are_left_when_a_game_ends():
    game, events = play(11, mode="east")
    last_hand = events[max(at for at, event in enumerate(events) if event["type"] == "start_kyoku") :]
    assert {event["type"] for event in last_hand} >= {"reach_accepted", "ryukyoku"}
    assert_replays(game, events, mode="east")
    assert sum(game.returns) == pytest.approx(0)


READY = ["234m 567m 555z 678s 4z", "345m 678m 345p 777z 4z", "111s 999s 666z 789p 4z"]
ENDINGS = {
    "sufuurenta": ([*JUNK, "456m 456p 456s 1567z"], "9s9s8p8p", ["1z"] * 4),
    # The dealer's riichi costs nothing, as three seats claim its discard.
    "sanchaho": (["123m 789m 123s 123p 5z", *READY], "4z", [RIICHI, "4z"]),
}


@pytest.mark.parametrize("reason", ENDINGS)
def test_rare_draws_whether_or_not_the_log_names_them(reason):
    game, events = staged(*ENDINGS[reason])
    assert events[-3]["reason"] == reason and game.returns == [0] * 4
    assert_replays(game, events)
    assert_replays(game, [*events[:-3], {"type": "ryukyoku"}, *events[-2:]])


def test_an_indicator_shows_once_its_kan_is_made_and_every_possible_call_is_offered():
    hands = ["4444m 19p 19s 12345z", "5689m 123p 123s 123z", "5689m 777p 789s 567z", JUNK[2]]
    game, events = staged(hands, "7m 6z", [KAN + 3, "7m", PASS], dead="8p 8p 8p 8p 2s 2s 5p")
    assert_replays(game, events)
    turns = replay(events).turns
    indicators = [np.frombuffer(turn.planes, np.uint8).reshape(-1, 34)[9].nonzero()[0].tolist() for turn in turns[:2]]
    assert indicators == [[19], [13, 19]]
    assert np.frombuffer(turns[2].mask, bool).nonzero()[0].tolist() == [CHI, CHI + 1, CHI + 2, PASS]
