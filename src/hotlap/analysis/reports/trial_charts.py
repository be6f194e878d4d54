"""Charts of the scores of a sweep's trials against each searched setting."""

import math
from collections.abc import Iterator, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from hotlap.analysis.reports.charts import COLOURS, inline_svg, new_axes, own_style
from hotlap.analysis.reports.formats import as_number, shortened
from hotlap.analysis.reports.log_summary import is_usable
from hotlap.analysis.reports.sweeps import SweepSummary, TrialRow

DOTS = {"pruned": COLOURS[-1], "complete": COLOURS[0], "finalist": COLOURS[1]}  # Later ones are drawn on top.
LOG_RATIO = 10  # A range whose values span this ratio gets a logarithmic axis.
MAX_LABELS, AXIS_CHARACTERS = 8, 56


def trial_charts(sweep: SweepSummary) -> Iterator[tuple[str, str]]:
    """Yield each searched key and its chart, the most important first."""
    scored = sorted(trial for trial in sweep.trials if trial.state in DOTS and trial.score is not None)
    for key in sorted(sweep.searched, key=lambda key: -sweep.importance.get(key, 0)):
        if trials := [trial for trial in scored if trial.settings[key]]:
            yield key, _chart(trials, key, key in sweep.choices)


@own_style
@matplotlib.rc_context({"path.simplify": False, "path.snap": False})
def _chart(trials: Sequence[TrialRow], key: str, choices: bool) -> str:
    axes, texts = new_axes(), [trial.settings[key] for trial in trials]
    axes.set_xmargin(0.04)
    numbers = list(map(as_number, texts))
    if choices or not all(map(is_usable, numbers)):
        x, labels = _place_choices(axes, texts)
    else:
        x, labels = _place_numbers(axes, np.array(numbers, float)), {}
    y = np.array([trial.score for trial in trials])
    kinds = np.array(["finalist" if trial.fresh_scores else trial.state for trial in trials])
    for kind, colour in DOTS.items():
        # A dot is a line of no length with round ends. Markers would need ids, which must be unique in the whole page.
        ends = [np.outer(values[kinds == kind], [1, 1, np.nan]).ravel() for values in (x, y)]
        width = 9 if kind == "finalist" else 7 if len(trials) < 300 else 3
        axes.plot(*ends, color=colour, linewidth=width, alpha=0.5 if kind == "pruned" else 0.85, gid=kind)
    axes.set_ylabel("trial score")
    return inline_svg(axes, {kind: kind for kind in DOTS}, labels)


def _place_numbers(axes: Axes, x: np.ndarray) -> np.ndarray:
    if 0 < LOG_RATIO * x.min() <= x.max():
        axes.set_xscale("log")
        if x.max() < 200 * x.min():
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    return x


def _place_choices(axes: Axes, texts: Sequence[str]) -> tuple[np.ndarray, dict[str, str]]:
    """Give each choice a column. Return each trial's x, and the text of each label by its id."""
    ordered = sorted(set(texts), key=_order)
    places = {text: place for place, text in enumerate(ordered)}
    named = ordered[:: math.ceil(len(ordered) / MAX_LABELS)]
    axes.set_xticks([places[text] for text in named], ["x"] * len(named))
    axes.set_xlim(-0.5, len(ordered) - 0.5)
    labels, width = dict[str, str](), AXIS_CHARACTERS // len(named)
    for label, text in zip(axes.get_xticklabels(), map(shortened, named), strict=True):
        label.set_gid(name := f"label-{len(labels)}")
        labels[name] = text if len(text) <= width else f"…{text[1 - width :]}"
    spread = np.random.default_rng(0).uniform(-0.15, 0.15, len(texts))  # so that equal scores don't hide each other
    return np.array([places[text] for text in texts]) + spread, labels


def _order(text: str) -> tuple[float, int, str]:
    """Put numbers first, by size, and then other texts by length, so that [64, 64] comes before [256, 256]."""
    return math.inf if (value := as_number(text)) is None else value, len(text), text
