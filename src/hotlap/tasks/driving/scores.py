"""The results of an evaluation, with 95% intervals.

The trips of one world are not independent: they share a map, and a collision ends two. So each interval is as wide as
the spread between worlds says, and never narrower than that of independent trips. A recorded scene that is
played again gives the same trips, which count as one.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import gammaincinv, ndtri

from hotlap.evaluation.intervals import CONFIDENCE, estimate_mean
from hotlap.tasks.driving.simulator.incidents import LONGEST_TIME

SHARES = ("score", "collision_rate", "offroad_rate", "completion_rate", "goal_rate", "at_fault_rate")
# Each of these is the share of the second count that the first is.
SIGNAL_SHARES = {
    "red_light_rate": ("red_lights_run", "red_lights_met"),
    "stop_sign_rate": ("stop_signs_run", "stop_signs_crossed"),
}
COUNTS = ("km", "infractions", "lights_crossed", "red_lights_met", "red_lights_run")
COUNTS += ("stop_signs_crossed", "stop_signs_run")  # type: ignore[assignment]


def summarize_trips(worlds: Sequence[Sequence[Mapping[str, float]]]) -> dict[str, float]:
    """Return the results of trips, which are given world by world, each with its metrics."""
    worlds = [trips for trips in worlds if trips]
    trips = np.array([len(each) for each in worlds], float)
    totals = {name: np.array([sum(trip[name] for trip in each) for each in worlds]) for name in worlds[0][0]}
    distinct = {tuple(round(value, 5) for value in trip.values()): trip for each in worlds for trip in each}
    repeats = trips.sum() / len(distinct)
    results: dict[str, float] = {}

    def add(name: str, value: float, low: float | None, high: float | None) -> None:
        ends = {name: value, f"{name}_low": low, f"{name}_high": high}
        results.update({key: float(each) for key, each in ends.items() if each is not None})

    for name in SHARES:
        add(name, *share_with_interval(totals[name], trips, repeats))
    for name, (run, met) in SIGNAL_SHARES.items():
        if run in totals:
            add(name, *share_with_interval(totals[run], totals[met], repeats))
    mean = totals["time_to_collision"].sum() / trips.sum()
    samples = [(totals["time_to_collision"] - mean * trips) / trips.mean()]
    samples += [np.array([trip["time_to_collision"] for trip in distinct.values()])]
    margins = [each.high - each.mean for each in map(estimate_mean, samples) if each.high is not None]
    margin = max(margins) if len(distinct) > 1 else math.inf
    add("time_to_collision", mean, max(mean - margin, 0.0), min(mean + margin, LONGEST_TIME))
    add("km_per_infraction", *distance_per_event(totals["km"], totals["infractions"], repeats))
    return results | {name: float(totals[name].sum()) for name in COUNTS if name in totals}


def share_with_interval(hits: np.ndarray, tries: np.ndarray, repeats: float = 1.0) -> tuple[float, float, float]:
    """Return the share of all tries that hit, and its interval (Wilson, 1927). Both arrays are [worlds].

    `repeats` is how often each distinct trip was played.
    """
    if not tries.sum():
        return 0.0, 0.0, 1.0
    share, z = min(hits.sum() / tries.sum(), 1.0), ndtri((1 + CONFIDENCE) / 2)
    count = tries.sum() / max(repeats, _design_effect(hits - share * tries, tries.sum() * share * (1 - share)))
    middle, margin = share + z**2 / (2 * count), z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    low, high = ((middle + sign * margin) / (1 + z**2 / count) for sign in (-1, 1))
    return share, min(max(low, 0.0), share), max(min(high, 1.0), share)


def distance_per_event(km: np.ndarray, events: np.ndarray, repeats: float = 1.0) -> tuple[float, float, float | None]:
    """Return the km for each event, with the exact interval of a Poisson count (Garwood, 1936).

    With no event, it is the whole distance, and has no upper end.
    """
    distance, count, tail = km.sum(), events.sum(), (1 - CONFIDENCE) / 2
    effect = max(repeats, _design_effect(events - count * km / distance, count) if distance else 1.0)
    low = distance / (effect * gammaincinv(count / effect + 1, 1 - tail))
    return (
        (distance / count, low, distance / (effect * gammaincinv(count / effect, tail)))
        if count
        else (distance, low, None)
    )


def _design_effect(residuals: np.ndarray, independent: float) -> float:
    """Return by how much a total's variance exceeds the `independent` one, from each world's residual (Kish, 1965)."""
    worlds = len(residuals)
    return max(1.0, (residuals**2).sum() * worlds / (worlds - 1) / independent) if worlds > 1 and independent else 1.0
