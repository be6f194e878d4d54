"""Reading MJAI logs into hands and games."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from hotlap.distributed.heartbeat import beat
from hotlap.errors import ConfigError
from hotlap.tasks.mahjong.features import SEATS
from hotlap.tasks.mahjong.logs.events import Deal, End, LogError, Place, read_events
from hotlap.tasks.mahjong.logs.replay import Hand, Start
from hotlap.tasks.mahjong.logs.settlement import opens_game, settle, start_after, start_of
from hotlap.tasks.mahjong.logs.transcript import HANDLERS, Transcript


def require_no_hand_missing(game: Sequence[Hand], mode: str) -> None:
    """Refuse a game that can't be replayed from its first deal to its last."""
    for before, hand in pairwise(game):
        if hand.start.scores != before.last_scores:
            problem = (
                f"the hand before left the scores at {list(before.last_scores)}, so one may be missing. "
                f"env.mode={mode} replays whole games, and env.mode=single each hand by itself."
            )
            raise LogError.at(hand.file, hand.place, problem)


def require_whole_games(games: Sequence[Sequence[Hand]], mode: str) -> None:
    """Refuse logs of single hands. A game ends with its first hand only if a seat has lost all its points."""
    if all(len(game) == 1 and min(game[0].last_scores) >= 0 for game in games):
        raise ConfigError(
            f"env.mode={mode} replays whole games, but logs such as {games[0][0].file} hold only single hands. "
            "Set env.mode=single for them, or imitate.env.mode=single."
        )


def games_in(file: Path) -> Iterator[list[Hand]]:
    """Yield the hands of each game in a file, with the scores before and after each hand worked out."""
    game: list[Hand] = []
    expected: Start | None = None
    for played, following in _transcripts(file):
        start, later_scores = start_of(played, expected), None
        expected = start_after(played, start, following) if isinstance(following, Deal) else None
        if following is not None and (expected or isinstance(following, End)) and _are_points(following.scores):
            later_scores = following.scores
        game.append(hand := settle(played, start, later_scores))
        if expected is not None:
            expected = expected._replace(scores=hand.last_scores)
        elif not isinstance(following, Deal) or opens_game(following):
            yield game
            game = []
        beat()


def _are_points(scores: Any) -> bool:
    return isinstance(scores, list) and [type(each) for each in scores] == [int] * SEATS


def _transcripts(file: Path) -> Iterator[tuple[Transcript, Deal | End | None]]:
    """Yield each hand with the deal or the end of the game that comes next, since that may tell its scores."""
    hand: Transcript | None = None
    playing = in_game = False
    place: Place = 0
    for place, event in read_events(file):
        if playing and event.type in HANDLERS:
            assert hand is not None
            hand.add(place, event)
            continue
        if event.type == "none":
            continue
        if event.type in HANDLERS or (event.type == "end_kyoku" and not playing):
            raise LogError.at(file, place, f"'{event.type}' can't come between hands. Part of the log may be missing.")
        if event.type == "start_game" and (in_game or playing):
            raise LogError.at(file, place, "a game starts before the last one has ended. Part of the log is missing.")
        if hand is not None:
            if playing:
                hand.close(place)
                playing = False
            if event.type != "end_kyoku":
                yield hand, event if isinstance(event, Deal | End) else None
                hand = None
        if isinstance(event, Deal):
            hand, playing = Transcript(file, place, event), True
        elif event.type != "end_kyoku":
            in_game = event.type == "start_game"
    if playing or in_game:
        raise LogError.at(file, place, f"the log is cut off, before its {'end_kyoku' if playing else 'end_game'}.")
    if hand is not None:
        yield hand, None
