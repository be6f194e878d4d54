"""The points before and after a recorded hand, from whichever of them its log gives."""

from collections import deque
from collections.abc import Sequence

from hotlap.tasks.mahjong.features import SEATS
from hotlap.tasks.mahjong.logs.events import Deal, LogError, Win
from hotlap.tasks.mahjong.logs.replay import Hand, Replay, Start
from hotlap.tasks.mahjong.logs.tiles import TILES
from hotlap.tasks.mahjong.logs.transcript import MAX_DRAWS, Transcript

WINDS, DEPOSIT, FIRST_POINTS = "ESWN", 1000, 25_000

Scores = tuple[int, ...]


def opens_game(deal: Deal) -> bool:
    """Tell whether this is the first hand of the East round, as far as the deal says."""
    return deal.bakaze in (None, "E") and (deal.kyoku or deal.oya + 1) == 1 and not deal.honba


def start_of(played: Transcript, expected: Start | None) -> Start:
    """Complete the deal with what follows from the hand before it, which is `expected`, or from its being the first."""
    deal = played.deal
    if expected is None:
        unknown = [key for key in ("bakaze", "honba") if getattr(deal, key) is None]
        unknown += ["kyotaku"] * (deal.kyotaku is None and bool(deal.honba))  # Only a draw leaves deposits behind.
        scores = tuple(deal.scores or _scores_before(played))
        if (unknown := unknown + ["scores"] * (not scores)) and not opens_game(deal):
            problem = f"the deal has no '{unknown[0]}', and the hand before it is not in the log."
            raise LogError.at(played.file, played.place, problem)
        after = played.outcomes[-1][1].scores
        each = FIRST_POINTS if after is None else (sum(after) + DEPOSIT * _sticks_left(played, 0)) // SEATS
        expected = Start(0, deal.oya, deal.oya, 0, 0, scores or (each,) * SEATS)
    return Start(
        wind=expected.wind if deal.bakaze is None else WINDS.index(deal.bakaze),
        number=expected.number if deal.kyoku is None else deal.kyoku - 1,
        dealer=deal.oya,
        honba=expected.honba if deal.honba is None else deal.honba,
        sticks=expected.sticks if deal.kyotaku is None else deal.kyotaku,
        scores=expected.scores if deal.scores is None else tuple(deal.scores),
    )


def start_after(played: Transcript, start: Start, deal: Deal) -> Start | None:
    """Return how the game stands at `deal`, but for its scores, or None if that can't be the very next hand."""
    passed = (deal.oya - start.dealer) % SEATS
    rounds, number = divmod(start.number + passed, SEATS)
    wind = (start.wind + rounds) % len(WINDS)
    honba = 0 if played.wins and passed else min(start.honba + 1, 255)
    if passed > 1 or deal.bakaze not in (None, WINDS[wind]) or deal.honba not in (None, honba):
        return None
    return Start(wind, number, deal.oya, honba, _sticks_left(played, start.sticks), ())


def settle(played: Transcript, start: Start, later_scores: Sequence[int] | None) -> Hand:
    """Return the hand with its final scores. `later_scores` are those of the next deal or of the game's end, if any."""
    wins, left = tuple(played.wins.items()), _sticks_left(played, start.sticks)
    hand = Hand(played.file, played.place, start, bytes(played.wall), bytes(played.moves), wins, (), left)
    if played.doubtful or any(start.scores[seat] < DEPOSIT for seat in played.riichi):
        deque(Replay(hand, played.places).decisions(), 0)
    place, last = played.outcomes[-1]
    total = sum(start.scores) + DEPOSIT * (start.sticks - left)
    scores, given = _plus(start.scores, _changes(played)), tuple(last.scores or ())
    # Some programs count deposits in `deltas` a second time, or not at all, and then the points don't add up.
    if sum(scores) != total and (start.sticks or played.riichi):
        scores = ()
    if scores and given and scores != given:
        problem = f"'deltas' lead to {list(scores)}, but 'scores' are {list(given)}. A hand may be missing."
        raise LogError.at(played.file, place, problem)
    later = tuple(later_scores) if later_scores and sum(later_scores) == total else ()
    return hand._replace(last_scores=scores or given or later or _engines_scores(played, hand))


def _sticks_left(played: Transcript, sticks: int) -> int:
    return 0 if played.wins else sticks + len(played.deposits)


def _changes(played: Transcript) -> Scores:
    """Return what each seat gained in the hand, deposits included, or nothing if an outcome has no `deltas`."""
    # Two winners never get the same payment, so equal deltas are their sum, written twice.
    payments = {tuple(outcome.deltas or ()) for _, outcome in played.outcomes}
    return _plus([-DEPOSIT * (seat in played.deposits) for seat in range(SEATS)], *payments)


def _plus(*rows: Sequence[int]) -> Scores:
    """Add the rows seat by seat. The sum is unknown, which is to say empty, if one of them is."""
    return tuple(map(sum, zip(*rows, strict=False)))


def _scores_before(played: Transcript) -> Scores:
    return _plus(played.outcomes[-1][1].scores or (), [-change for change in _changes(played)])


def _engines_scores(played: Transcript, hand: Hand) -> Scores:
    """Score the hand by the engine's rules, for a log that doesn't say what was paid."""
    place, _ = played.outcomes[-1]
    if not played.wins and played.draws < MAX_DRAWS:  # This is an abortive draw.
        return tuple(points - DEPOSIT * (seat in played.deposits) for seat, points in enumerate(hand.start.scores))
    ura = max((each.ura_markers or [] for _, each in played.outcomes if isinstance(each, Win)), key=len, default=[])
    lacking = "the outcome has neither 'scores' nor 'deltas' that add up"
    if len(ura) < played.indicators and played.wins.keys() & played.riichi:
        raise LogError.at(played.file, place, f"{lacking}, nor the 'ura_markers' to work them out from.")
    replay = Replay(hand, played.places, [TILES[name] for name in ura])
    deque(replay.decisions(), 0)
    if not replay.engine.done() or replay.engine.win_results.keys() != played.wins.keys():
        raise LogError.at(played.file, place, f"{lacking}, and the engine's rules don't allow it.")
    return tuple(replay.engine.scores())
