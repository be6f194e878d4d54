"""Duplicate evaluation: each deal is played from every seat, so that the luck of the deal mostly cancels."""

from collections import defaultdict

import numpy as np

from hotlap.distributed.group import shard_size_of
from hotlap.envs.table import Table
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError, RunError
from hotlap.evaluation.entrants import Entrant
from hotlap.evaluation.intervals import estimate_mean
from hotlap.evaluation.scoring import MAX_ENVS, evaluation_env, first_seed, first_step, transitions
from hotlap.evaluation.settings import EvalSettings
from hotlap.evaluation.tally import Episode, Tally, standard_error


class DuplicateTally(Tally):
    """The games of whole deals. Those of one deal depend on each other, so errors are over the deals' means."""

    def __init__(self, deals: list[list[Episode]], deadlocks: int) -> None:
        super().__init__()
        self._by_env, self._deadlocks, self.has_intervals = deals, deadlocks, True
        self.returns = [game.total for game in self.episodes]

    def results(self) -> dict[str, float]:
        deals = self._by_env
        results: dict[str, float] = {"episodes": len(self.returns), "deals": len(deals)}
        for name in ("return_mean", *(each for each in deals[0][0].metrics if each not in ("deal", "seat"))):
            values = np.array([[game.metrics.get(name, game.total) for game in games] for games in deals])
            stem, by_deal = name.removesuffix("_mean"), values.mean(1)
            estimate, error = estimate_mean(by_deal), standard_error(by_deal)
            results |= {name: estimate.mean, f"{stem}_sem": error}
            if estimate.low is not None and estimate.high is not None:
                results |= {f"{stem}_low": estimate.low, f"{stem}_high": estimate.high}
            if name != stem and error:  # This compares with as many games that each have a deal of their own.
                results[f"{stem}_narrowing"] = standard_error(values.ravel()) / error
        return results | {
            "length_mean": float(np.mean([game.length for game in self.episodes])),
            "deadlocks": self._deadlocks,
        }


def score_duplicates(entrant: Entrant, make_env: object, settings: EvalSettings) -> Tally:
    """Play `settings.episodes` games, rounded up to whole deals. A deal that meets a deadlock is left out."""
    with evaluation_env(entrant, make_env, settings, min(max(settings.episodes // 4, 1), MAX_ENVS)) as env:
        if not isinstance(env, Tables) or env.spec.recorded:
            raise ConfigError("--duplicate is for turn-based games, whose seats it rotates. This is not one.")
        seats, slots = env.tables[0].seats, env.spec.slots
        shares = [shard_size_of(-(-settings.episodes // seats), slot, slots) for slot in range(slots)]
        games: dict[tuple[int, int], list[Episode]] = defaultdict(list)
        lengths = np.zeros(slots, int)

        def note(slot: int, deal: int, table: Table, seat: int) -> None:
            if deal < shares[slot]:
                metrics = {"deal": sum(shares[:slot]) + deal, "seat": seat}
                results = dict(zip(table.result_names, map(float, table.results(seat)), strict=True))
                games[slot, deal].append(
                    Episode(None, table.returns()[seat], float(lengths[slot]), 0.0, metrics | results)
                )
            lengths[slot] = 0

        env.play_duplicates(note)
        steps = transitions(entrant.player, env, first_step(env, first_seed(settings)))
        while any(env.games_ended(slot) < seats * share for slot, share in enumerate(shares)):
            lengths += 1
            next(steps)
        if not (deals := [games[key] for key in sorted(games) if len(games[key]) == seats]):
            raise RunError("Every deal met a deadlock, so there is no result.")
        return DuplicateTally(deals, env.deadlocks)
