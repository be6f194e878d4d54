"""Seeded games of mahjong, and what their seats see when they are played and when they are replayed."""

import json
import re
from pathlib import Path
from random import Random
from typing import NamedTuple

from riichienv import RiichiEnv

from hotlap.tasks.mahjong.bots import greedy
from hotlap.tasks.mahjong.config import MahjongConfig
from hotlap.tasks.mahjong.features import ABORT, CHI, KAN, PASS, WIN
from hotlap.tasks.mahjong.logs import games_in
from hotlap.tasks.mahjong.recipes import make_mahjong_env
from hotlap.tasks.mahjong.recorded import RecordedTable
from hotlap.tasks.mahjong.table import MahjongTable


class Turn(NamedTuple):
    seat: int
    planes: bytes
    mask: bytes
    forced: int | None
    returns: list[float]
    move: int


class Game(NamedTuple):
    turns: list[Turn]
    returns: list[float]
    results: list[tuple[float, ...]]


def caller(table, random):
    """Greedy, but it takes any call or kan half the time."""
    calls = [move for move in range(CHI, WIN) if table.mask[move]]
    return random.choice(calls) if calls and not table.mask[WIN] and random.random() < 0.5 else greedy(table, random)


def restless(table, random):
    """It makes every kan, and sometimes calls, aborts the hand or lets a win go by."""
    legal = [move for move, allowed in enumerate(table.mask) if allowed]
    if kans := [move for move in legal if KAN <= move < WIN]:
        return kans[0]
    if random.random() < (0.5 if table.mask[ABORT] else 0.25 if len(table.hand) % 3 == 1 else 0):
        return legal[-1] if table.mask[ABORT] else random.choice(legal)
    return greedy(table, random)


class StackedTable(MahjongTable):
    """Deals from a wall that keeps like tiles near each other, so that rare calls and endings are common."""

    def start(self, seed):
        random = Random(seed)
        spread, ranks = random.choice([1.5, 3, 6]), random.sample(range(34), 34)
        ranks = random.choice([ranks, [(kind + ranks[0]) % 34 for kind in range(34)]])
        self.deal(sorted(range(136), key=lambda tile: ranks[tile // 4] + random.gauss(0, spread)))

    def deal(self, wall):
        self.engine = RiichiEnv(game_mode="4p-red-single")
        views = self.engine.reset(wall=wall)
        self._begin_game(self.engine.scores())
        self._ask(views)


def watched(table, choose):
    turns = []
    while not table.over:
        planes, info = table.observe()
        seen = (planes.tobytes(), info["action_mask"].tobytes(), table.forced_move(), list(table.returns()))
        turns.append(Turn(table.seat, *seen, choose(table)))
        table.play(turns[-1].move)
    return Game(turns, list(table.returns()), [table.results(seat) for seat in range(4)])


def play(seed, bot=greedy, kind=MahjongTable, **config):
    """Returns the game, and the events of its log."""
    table, random = kind(MahjongConfig(**config)), Random(seed)
    table.keeps_log = True
    table.start(seed)
    return watched(table, lambda table: bot(table, random)), table.engine.mjai_log


def staged(hands, draws, moves, dead=""):
    """Play one hand that is written out in tiles such as "123m 55z", where 0 is a red five and 1z to 7z are honours.

    dead: the replacement tiles, and then the indicators with the hidden one after each. moves: a tile to discard or
    an action's number for each decision in turn. After those, every seat wins if it may and else declines or
    discards what it drew.
    """
    left, script = list(range(136)), iter(moves)

    def take(text):
        for digits, suit in re.findall(r"(\d+)([mpsz])", text):
            for digit in map(int, digits):
                first = 36 * "mpsz".index(suit) + 4 * ((digit or 5) - 1)
                copies = [first] if digit == 0 else range(first + (digit == 5 and suit != "z"), first + 4)
                yield left.pop(left.index(next(tile for tile in copies if tile in left)))

    def choose(table):
        if isinstance(move := next(script, None), str):
            return 9 * "mpsz".index(move[1]) + int(move[0]) - 1
        return move or next((each for each in (WIN, PASS) if table.mask[each]), None) or table.view.drawn_tile // 4

    held, drawn, last = [list(take(hand)) for hand in hands], list(take(draws)), list(take(dead))
    dealt = [tile for at in (0, 4, 8, 12) for hand in held for tile in hand[at : at + 4]]
    table = StackedTable(MahjongConfig())
    table.deal(dealt + drawn + left + last[::-1])
    return watched(table, choose), table.engine.mjai_log


def as_lines(events):
    return "".join(json.dumps(event) + "\n" for event in events)


def replay(log, number=0, **config):
    """log: events, or the bytes of a file. number: of the hand or the game in it."""
    Path("game.mjson").write_bytes(log if isinstance(log, bytes) else as_lines(log).encode())
    make_mahjong_env(config := MahjongConfig(logs="game.mjson", **config), 1)  # This checks the log.
    games = list(games_in(Path("game.mjson")))
    table = RecordedTable(
        config, ([[hand] for game in games for hand in game] if config.mode == "single" else games).__getitem__
    )
    table.start(number)
    return watched(table, lambda table: table.recorded_move())
