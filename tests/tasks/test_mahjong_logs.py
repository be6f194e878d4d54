"""MJAI logs as other programs write them, and damaged ones."""

import copy
import gzip
import json
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from random import Random

import numpy as np
import pytest

pytest.importorskip("riichienv")
from mahjong_games import StackedTable, as_lines, caller, play, replay, restless, staged

from hotlap import ConfigError
from hotlap.distributed import heartbeat
from hotlap.tasks.mahjong.bots import greedy
from hotlap.tasks.mahjong.features import CHI, KAN, PASS, PON, RIICHI, WIN
from hotlap.tasks.mahjong.logs import games_in
from hotlap.tasks.mahjong.logs.stream import LogStream

OUTCOMES = ("hora", "ryukyoku")


def without(events, **keys):
    """keys: for each type of event, the fields to drop."""
    return [{k: v for k, v in event.items() if k not in keys.get(event["type"], "").split()} for event in events]


def dropping(events, *types):
    return [event for event in events if event["type"] not in types]


def with_scores(events):
    """Every payment also gives the points after it."""
    for event in events:
        if event["type"] == "start_kyoku":
            scores = event["scores"]
        elif event["type"] == "reach_accepted":
            event["deltas"] = [-1000 * (seat == event["actor"]) for seat in range(4)]
        if "deltas" in event:
            event["scores"] = scores = np.add(scores, event["deltas"]).tolist()
    return events


def renamed(events, **names):
    return json.loads(re.sub(r'"(\w+)"', lambda match: f'"{names.get(match[1], match[1])}"', json.dumps(events)))


def indicators_moved(events, by):
    for at in [at for at, event in enumerate(events) if event["type"] == "dora"][::-by]:
        events[at], events[at + by] = events[at + by], events[at]
    return events


def deposits_in_deltas(events):
    deposits = np.zeros(4, int)
    for event in events:
        if event["type"] == "reach_accepted":
            deposits[event["actor"]] = 1000
        elif event["type"] in OUTCOMES:
            event["deltas"], deposits = (event["deltas"] - deposits).tolist(), np.zeros(4, int)
    return events


def summed_deltas(events):
    for first, second in pairwise(events):
        if first["type"] == second["type"] == "hora":
            first["deltas"] = second["deltas"] = np.add(first["deltas"], second["deltas"]).tolist()
    return events


def site_tiles(events):
    honours = {name: f"{number}z" for number, name in enumerate("ESWNPFC", 1)}
    tiles = renamed(events, **honours, **{f"5{suit}r": f"0{suit}" for suit in "mps"})
    return [new | {key: old[key] for key in old.keys() & {"bakaze"}} for new, old in zip(tiles, events, strict=True)]


def arrays(events, size):
    return as_lines(events[at : at + size] for at in range(0, len(events), size)).encode()


DIALECTS = {
    "the original server": lambda log: without(with_scores(log), start_kyoku="scores"),
    "its hidden indicators": lambda log: without(renamed(log, ura_markers="uradora_markers"), hora="deltas"),
    "its first versions": lambda log: without(log, start_kyoku="scores bakaze kyoku honba kyotaku", dahai="tsumogiri"),
    "scores alone": lambda log: without(with_scores(log), start_kyoku="scores", hora="deltas", ryukyoku="deltas"),
    "no payments": lambda log: without(log, hora="deltas", ryukyoku="deltas reason"),
    "no points at all": lambda log: without(log, start_kyoku="scores", hora="deltas", ryukyoku="deltas"),
    "nulls": lambda log: [event | {"deltas": None, "target": None} for event in with_scores(log)],
    "deposits in deltas": deposits_in_deltas,
    "both winners' deltas in each": summed_deltas,
    "no acceptance, no reason": lambda log: without(dropping(log, "reach_accepted"), ryukyoku="reason", ankan="pai"),
    "no end_kyoku": lambda log: dropping(log, "end_kyoku"),
    "no start_game": lambda log: dropping(log, "start_game", "end_game"),
    "later indicators": lambda log: indicators_moved(log, 1),
    "earlier indicators": lambda log: indicators_moved(log, -1),
    "other spellings": lambda log: renamed(log, kyotaku="kyoutaku", deltas="delta", daiminkan="kan"),
    "the sites' tiles": site_tiles,
    "Mortal's notes": lambda log: [each for e in log for each in (e | {"meta": {"q": [0.5] * 30}}, {"type": "none"})],
    "arrays on lines": lambda log: arrays(log, 7),
    "one array": lambda log: arrays(log, len(log)),
    "one indented array": lambda log: json.dumps(log, indent=2).encode("utf-8-sig"),
    "gzip in two parts": lambda log: b"".join(gzip.compress(as_lines(each).encode()) for each in (log[:9], log[9:])),
    "whole numbers with a point": lambda log: json.loads(json.dumps(log), parse_int=float),
    "Windows": lambda log: as_lines(log).replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": lambda log: as_lines(log).replace("\n", "\n\n ").strip().encode(),
}  # fmt: skip


def read(log):
    """Returns what is kept of each hand, but for its place and whether a discard was the tile just drawn."""
    Path("game.mjson").write_bytes(log if isinstance(log, bytes) else as_lines(log).encode())
    return [
        [(hand.start, hand.wall, hand.moves[::3], hand.moves[1::3], *hand[5:]) for hand in game]
        for game in games_in(Path("game.mjson"))
    ]


@pytest.fixture(scope="module")
def logs():
    """A whole game, and hands with a double win, a robbed kan, four kans, four riichi and nine terminals."""
    hands = [(0, restless), (27, caller), (30, restless), (28, greedy), (3, restless)]
    return [play(2, restless, mode="east")[1], *(play(seed, bot, StackedTable)[1] for seed, bot in hands)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_log_reads_the_same_however_it_is_written(logs, dialect):
    for log in logs:
        assert read(DIALECTS[dialect](copy.deepcopy(log))) == read(log)


def test_games_that_follow_each_other_in_a_file_are_told_apart(logs):
    joined, apart = [event for log in logs for event in log], [game for log in logs for game in read(log)]
    assert read(joined) == read(without(dropping(joined, "start_game", "end_game"), start_kyoku="scores")) == apart


def test_the_first_dealer_may_sit_anywhere(logs):
    def shifted(event):
        seats = {key: (event[key] + 1) % 4 for key in event.keys() & {"actor", "target", "oya"}}
        return (
            event
            | seats
            | {key: event[key][-1:] + event[key][:-1] for key in event.keys() & {"scores", "deltas", "tehais"}}
        )

    usual, moved = replay(logs[0], 2), replay([shifted(event) for event in logs[0]], 2)
    assert sorted((turn.seat, turn.planes, turn.move) for turn in usual.turns) == sorted(
        ((turn.seat - 1) % 4, turn.planes, turn.move) for turn in moved.turns
    )
    assert moved.returns[1:] + moved.returns[:1] == usual.returns


HANDS = ["4m 19p 147s 1234567z", "123456m 555p 258s 7z", "99m 2468p 369s 1234z", "78m 2468p 369s 1234z"]


def written(*events, hands=HANDS, **deal):
    """A log of one hand. A string such as "0 dahai 4m" is a move, and "1 chi 2m 3m" names the tiles used."""
    tiles = [[n + suit for digits, suit in re.findall(r"(\d+)(\w)", hand) for n in digits] for hand in hands]
    log = [{"type": "start_kyoku", "oya": 0, "dora_marker": "9p", "tehais": tiles} | deal]
    for event in events:
        if isinstance(event, str):
            actor, kind, *tiles = event.split()
            event = {"type": kind, "actor": int(actor)} | (
                {"pai": tiles[0]} if len(tiles) == 1 else {"consumed": tiles}
            )
        log.append(event)
    return [*log, *[{"type": "ryukyoku"}] * (log[-1]["type"] not in OUTCOMES), {"type": "end_kyoku"}]


def plane(turn, number):
    return np.frombuffer(turn.planes, np.uint8).reshape(-1, 34)[number].nonzero()[0].tolist()


def test_rules_without_red_fives_or_indicators_for_kans():
    log = written(
        "0 tsumo 7p",
        "0 dahai 7p",
        "1 tsumo 5p",
        "1 ankan 5p 5p 5p 5p",
        "1 tsumo 7m",
        "1 dahai 7z",
        "2 tsumo 1s",
        "2 dahai 1s",
    )
    turns = replay(log).turns
    assert [turn.move for turn in turns] == [15, KAN + 13, 33, 18]
    assert [plane(turn, 4) for turn in turns] == [[]] * 4 and [plane(turn, 9) for turn in turns] == [[17]] * 4
    assert plane(turns[2], 0) == [0, 1, 2, 3, 4, 5, 6, 19, 22, 25, 33] and plane(turns[2], 5) == [13]


def test_a_red_five_is_discarded_or_called_with_when_the_log_says_so():
    hands = [HANDS[0], "123m 055m 777p 258s 7z", *HANDS[2:]]
    for used, still_red in (("5m 5m", [4]), ("0m 5m", [])):
        turns = replay(written("0 tsumo 5m", "0 dahai 5m", f"1 pon {used}", "1 dahai 7z", hands=hands)).turns
        assert turns[1].move == PON and plane(turns[2], 4) == still_red
    for tile, still_red in (("5m", [4]), ("0m", [])):
        moves = ["0 tsumo 1s", "0 dahai 1s", "1 tsumo 9s", f"1 dahai {tile}", "2 tsumo 7p", "2 dahai 7p", "1 pon 7p 7p"]
        assert plane(replay(written(*moves, "1 dahai 7z", hands=hands)).turns[-1], 4) == still_red


def test_a_discard_that_only_other_rules_allow_is_made_but_not_learned():
    turns = replay(written("0 tsumo 7p", "0 dahai 4m", "1 chi 2m 3m", "1 dahai 1m", "2 tsumo 1s", "2 dahai 1s")).turns
    assert [(turn.seat, turn.move) for turn in turns] == [(0, 3), (1, CHI + 2), (2, 18)]
    assert plane(turns[2], 22) == [0] and plane(turns[2], 34) == []  # it sees the discard of 1m, and no riichi


READY = ["123m 789m 123s 123p 5z", "234m 567m 555z 678s 4z", "345m 678m 345p 777z 4z", "111s 999s 666z 789p 4z"]


def test_three_seats_win_where_the_rules_pay_them_all():
    wins = [
        {"type": "hora", "actor": seat, "deltas": [-2000, *(2000 * (seat == each) for each in (1, 2, 3))]}
        for seat in (1, 2, 3)
    ]
    game = replay(written("0 tsumo 4z", "0 dahai 4z", *wins, hands=READY))
    assert [turn.move for turn in game.turns] == [30, WIN, WIN, WIN] and game.returns == [-0.6, 0.2, 0.2, 0.2]
    assert [each[:3] for each in game.results] == [(0, 1, 4), (1, 0, 2), (1, 0, 2), (1, 0, 2)]


def test_the_logs_own_points_count_and_not_the_engines():
    win = {"type": "hora", "actor": 2, "target": 0}
    for paid in ({"deltas": [-700, 0, 700, 0]}, {"scores": [29_300, 30_000, 30_700, 30_000]}):
        game = replay(written("0 tsumo 4z", "0 dahai 4z", win | paid, hands=READY))
        assert game.returns == [-0.07, 0, 0.07, 0] and [turn.move for turn in game.turns] == [30, PASS, WIN, PASS]


def test_a_win_in_riichi_needs_its_hidden_indicators_only_if_nothing_gives_the_points():
    game, log = staged([READY[0], *HANDS[1:3], "78m 2468p 369s 1236z"], "6z 7z 7z 6z 5z", [RIICHI])
    bare = without(log, hora="deltas ura_markers")
    with pytest.raises(ConfigError, match=r"line 1\d: the outcome has neither .* nor the 'ura_markers'"):
        replay(bare)
    final = [25_000 + round(10_000 * each) for each in game.returns]
    assert replay([*bare[:-1], {"type": "end_game", "scores": final}]) == game and game.returns[0] > 0


TURN = ("0 tsumo 7p", "0 dahai 4m")
HIDDEN = [["?"] * 13] * 4
DEALER_READY = {"hands": [READY[0], *HANDS[1:3], "78m 2468p 369s 1236z"]}
LAP = [f"{seat} {kind} 7{suit}" for seat, suit in ((1, "s"), (2, "s"), (3, "s")) for kind in ("tsumo", "dahai")]
RIICHI_TURN = ("0 tsumo 7p", "0 reach", "0 dahai 7p")
WINDS = [each for seat in range(4) for each in (f"{seat} tsumo 7s", f"{seat} dahai 1z")]
ALL_EAST = ["4m 19p 148s 1234567z", "123456m 555p 258s 1z", *HANDS[2:]]
CONTRADICTION = {"type": "ryukyoku", "deltas": [0] * 4, "scores": [9] * 4}
GOOD = as_lines([{"type": "start_game"}, *written(*TURN), {"type": "end_game"}]).encode()


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (b"", " holds no hand"),
        (GOOD[: GOOD.index(b'{"type": "ryu')], "line 4: the log is cut off, before its end_kyoku"),
        (GOOD[: GOOD.index(b'{"type": "end_game')], "line 6: the log is cut off, before its end_game"),
        (GOOD[: GOOD.index(b'"dahai')], "line 4: this is not one whole JSON event"),
        (GOOD[: GOOD.index(b'{"type": "ryu')] + GOOD, "line 5: a game starts before"),
        (GOOD[GOOD.index(b'{"type": "tsumo') :], "line 1: 'tsumo' can't come between hands"),
        (gzip.compress(GOOD)[:-30], r"line \d: the gzip file is cut off"),
        (GOOD.decode().encode("utf-16"), "line 1: .* in UTF-8"),
        (b"[" * 9999 + b"]" * 9999, "line 1: this is not one whole JSON event"),
        (gzip.compress(b" " * 17_000_000), "line 1: a line or an array may have 16 MiB"),
        (b"\n[1]", "line 2, event 1: the event is not of MJAI"),
        (b'{"title": [], "log": []}', "line 1: .* Tenhou and Mahjong Soul need converting"),
        (arrays(written(*TURN, "1 dahai 1m"), 2), "line 2, event 2: seat 1 plays out of turn"),
        (written("4 tsumo 1m"), "line 2: the event has a bad 'actor'"),
        (written("0 tsumo 8z"), "line 2: '8z' in 'pai' is not a tile"),
        (written("0 tsumo ?"), "line 2: a tile is hidden"),
        (written(tehais=HIDDEN), "line 1: a tile is hidden"),
        (written(hands=HANDS[:3], scores=[35_000] * 3), "line 1: this is a game of three players"),
        (written("0 tsumo 4z", "0 nukidora 4z"), "line 3: this is a game of three players"),
        (written(*TURN, {"type": "error"}), "line 4: the game was broken off"),
        (written(hands=HANDS[2:] * 2, dora_marker="1z"), "line 1: this is the fifth 1z"),
        (written(hands=[HANDS[2]] * 4), "line 1: the deal has more than four"),
        (written(bakaze="S", honba=0), "line 1: the deal has no 'scores'"),
        (written("0 tsumo 7p", "0 dahai 9m"), "line 3: seat 0 doesn't hold 9m"),
        (written(*TURN, "2 tsumo 1m"), "line 4: seat 2 draws out of turn"),
        (written(*TURN, "1 chi 1m 2m"), "line 4: seat 1 can't call chi with 1m 2m"),
        (written(*TURN, "1 pon 5p 5p"), "line 4: seat 1 can't call pon"),
        (written("0 tsumo 7p", "0 kakan 7p"), "line 3: seat 0 can't call kakan"),
        (written(*TURN, "0 reach_accepted"), "line 4: seat 0 has not declared"),
        (written(*TURN, {"type": "dora", "dora_marker": "1s"}), "line 6: the hand has 0 kans and 1 'dora'"),
        (written(*TURN, "1 hora"), "line 4: seat 1 wins with a hand that is not complete"),
        (written(*TURN, {"type": "ryukyoku"}, "1 tsumo 1m"), "line 5: 'tsumo' comes after the hand is decided"),
        (dropping(written(*TURN), "ryukyoku"), "line 4: the hand ends with neither"),
        (written(*TURN, CONTRADICTION, scores=[8] * 4), "line 4: 'deltas' lead to .* but 'scores' are"),
        (written(*RIICHI_TURN), "line 3: this move is against the engine's rules"),
        (written(*RIICHI_TURN, **DEALER_READY, scores=[900] * 4), "line 3: this move is against"),
        (written(*RIICHI_TURN, *LAP, "0 tsumo 7p", "0 dahai 1m", **DEALER_READY), "line 12: this move is against"),
        (written(*WINDS, "0 tsumo 9p", "0 dahai 9p", hands=ALL_EAST), "line 11: this move comes after the hand"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_log_that_cannot_be_replayed_is_refused_with_its_file_and_line(log, message):
    with pytest.raises(ConfigError, match=rf"game\.mjson(, )?{message}"):
        read(log) or LogStream(Path("game.mjson"), "single")


def test_whole_games_need_all_their_hands(logs):
    deals = [at for at, event in enumerate(logs[0]) if event["type"] == "start_kyoku"]
    gapped = logs[0][: deals[1]] + logs[0][deals[3] :]
    assert replay(gapped, 1) == replay(logs[0], 3)
    with pytest.raises(ConfigError, match=f"line {deals[1] + 1}: the hand before left the scores"):
        replay(gapped, mode="east")
    with pytest.raises(ConfigError, match=r"env\.mode=half replays whole games, but .* only single hands"):
        replay(written(*TURN), mode="half")


@pytest.mark.parametrize("changes", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_changed_log_is_refused_when_it_is_read_or_else_replays_to_its_end(logs, changes):
    random, accepted = Random(0), 0
    for _ in range(changes):
        log, hands = list(random.choice(logs[1:])), None
        at, other = random.randrange(2, len(log) - 2), random.choice(log)
        change = random.choice([{"pai": other.get("pai", "1m")}, {"actor": random.randrange(4)}, {"type": "reach"}])
        log[at : at + 1] = random.choice([[], [log[at] | change], [log[at] | change, log[at]], [other, log[at]]])
        if random.random() < 0.7:  # most changes would otherwise be found out by the lines after them
            log[at + random.randrange(1, 4) :] = [{"type": "ryukyoku"}, {"type": "end_game"}]
        with suppress(ConfigError):
            hands = read(log)
        if hands:
            accepted += 1
            assert all(turn.mask[turn.move] for turn in replay(log).turns)
    assert accepted > changes / 20


def test_reading_reports_progress_after_every_hand(logs):
    beats = []
    with heartbeat.listening(lambda: beats.append(None)):
        (game,) = read(logs[0])
    assert len(beats) == len(game) > 3
