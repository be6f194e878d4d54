"""The results of several evaluations together, and any results as text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.evaluation.intervals import estimate_mean
from hotlap.evaluation.tally import Tally, standard_error

NAME_WIDTH = 16


def over_seeds(tallies: Mapping[int, Tally]) -> dict[str, Any]:
    """Return the means over runs. Errors and the interval are over runs too, as each run is one draw of training."""
    runs = {seed: tally.results() for seed, tally in tallies.items()}
    values: dict[str, list[float]] = {}
    for results in runs.values():
        for name, value in results.items():
            values.setdefault(name, []).append(value)
    means: dict[str, Any] = {name: float(np.mean(each)) for name, each in values.items()}
    for name, each in values.items():
        stem = name.removesuffix("_mean")
        if (error := f"{stem}_sem") in values:
            means[error] = standard_error(each)
        if f"{stem}_low" in values and all(tally.has_intervals for tally in tallies.values()):
            _, means[f"{stem}_low"], means[f"{stem}_high"] = estimate_mean(each)
    estimate = estimate_mean(values["return_mean"])
    own = {"runs": len(runs), "episodes": values["episodes"][0], "return_mean": estimate.mean}
    own_too = {"return_sem": means["return_sem"], "return_low": estimate.low, "return_high": estimate.high}
    rest = {name: mean for name, mean in means.items() if name not in own | own_too}
    return own | own_too | rest | {"seeds": runs}


def paired(a: Tally, b: Tally) -> dict[str, Any]:
    """Return by how much a's return exceeds b's. The luck of an episode that they share drops out of its difference."""
    differences = np.subtract(a.returns, b.returns)
    estimate = estimate_mean(differences)
    return {
        "episodes": len(differences),
        "difference_mean": estimate.mean,
        "difference_sem": standard_error(differences),
        "difference_low": estimate.low,
        "difference_high": estimate.high,
        "wins": int((differences > 0).sum()),
        "ties": int((differences == 0).sum()),
        "losses": int((differences < 0).sum()),
        "a": a.results(),
        "b": b.results(),
    }


def as_text(results: Mapping[str, Any]) -> str:
    """Return a line for each number. The results of each seed, or of both sides of a comparison, come first."""
    numbers = _table([[name, _text(value)] for name, value in results.items() if not isinstance(value, Mapping)])
    if isinstance(seeds := results.get("seeds"), Mapping):
        names = [name for name in ("return_mean", "return_sem", "length_mean", "success_rate") if name in results]
        lines = [[str(seed), *(_text(own.get(name)) for name in names)] for seed, own in seeds.items()]
        return f"{_table([['seed', *names], *lines])}\n\n{numbers}"
    if isinstance(a := results.get("a"), Mapping):
        b = results["b"]
        lines = [[name, _text(a.get(name)), _text(b.get(name))] for name in {**a, **b} if name != "episodes"]
        return f"{_table([['', 'policy', 'against'], *lines])}\n\n{numbers}"
    return numbers


def _text(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}"


def _table(lines: list[list[str]]) -> str:
    widths = [max(NAME_WIDTH, *(len(cell) + 1 for cell in column)) for column in zip(*lines, strict=True)]
    return "\n".join("".join(map(str.ljust, line, widths)).rstrip() for line in lines)
