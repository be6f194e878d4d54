"""Runs sorted into experiments, each of which is one set of settings repeated over seeds."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hotlap.analysis.reports.formats import shortened
from hotlap.analysis.reports.grouping import essential, is_of_task
from hotlap.analysis.reports.log_summary import Line, LogSummary
from hotlap.config.redaction import ENVIRONMENT, distinct, shown_settings

Texts = Mapping[str, str]  # Settings by dotted key, after redaction. Values that differ have different texts.


@dataclass(frozen=True)
class Entry:
    """One run, of hotlap or of anything else that has such a log."""

    name: str
    settings: Mapping[str, Any]  # by dotted key
    log: Iterable[Line]  # which is read once
    evaluation: Line | None = None  # by default, the last in the log
    trial: int | None = None  # of a sweep, if the run repeats that one's settings
    ended_at: int | None = None  # a step at which it counts as finished, even short of its `steps`


@dataclass(frozen=True)
class Row:
    """A run, with nothing in it that may not be shown but the names of its metrics."""

    name: str
    seed: Any
    settings: Texts
    log: LogSummary
    evaluation: Line
    evaluation_step: float | None
    finished: bool
    trial: int | None


@dataclass(frozen=True)
class Experiment:
    number: int  # It chooses the colour.
    label: str
    prefix: str  # It names the trial of a sweep that this repeats, and starts the label.
    rows: list[Row]
    task: Texts  # These settings decide what a return means.
    method: Texts  # These are the others that can change what is learned.

    @property
    def has_head_start(self) -> bool:
        """Whether it began with trained weights. The steps that those took are not in its logs."""
        starts = (text for key, text in self.method.items() if key.partition(".")[0] in ("branch", "init", "imitate"))
        return any(text not in ("", "null") for text in starts)


def group_runs(entries: Sequence[Entry], scrub: Callable[[str], str], one_env: bool) -> list[Experiment]:
    """Read the logs, and put together the runs whose settings differ in nothing that matters but the seed."""
    table = shown_settings([{key: value for key, value in each.settings.items() if key != "seed"} for each in entries])
    by_settings: dict[str, list[Row]] = defaultdict(list)
    for number, entry in enumerate(entries):
        texts = {key: values[number] for key, values in table.items()}
        by_settings[json.dumps(essential(entry.settings), sort_keys=True)].append(_row(entry, scrub(entry.name), texts))
    groups = list(by_settings.values())
    settings = [essential(rows[0].settings) for rows in groups]
    experiments = []
    for number, (rows, texts, label) in enumerate(zip(groups, settings, labels(settings), strict=True)):
        task = {key: text for key, text in texts.items() if is_of_task(key, one_env)}
        method = {key: text for key, text in texts.items() if key not in task}
        prefix = next((f"trial {row.trial}: " for row in rows if row.trial is not None), "")
        experiments.append(Experiment(number, prefix + label, prefix, rows, task, method))
    return experiments


def _row(entry: Entry, name: str, texts: Texts) -> Row:
    log = LogSummary(name, entry.log)
    step = log.last.get("step")
    evaluation = (entry.evaluation, step) if entry.evaluation else (log.evaluation, log.evaluation_step)
    finished = (step or 0) >= entry.settings.get("steps", 0) or (step or 0) == entry.ended_at
    return Row(name, entry.settings.get("seed", ""), texts, log, *evaluation, finished, entry.trial)


def labels(settings: Sequence[Texts]) -> list[str]:
    """Name each set of settings by what it is, and by up to two more that set it apart from others of its kind."""
    naming = ("target", ENVIRONMENT, "algo.name")
    kinds = [tuple(each[key] for key in naming if each.get(key, "null") != "null") for each in settings]
    apart = {
        kind: differing([each for each, other in zip(settings, kinds, strict=True) if other == kind])
        for kind in set(kinds)
    }
    names = []
    for each, kind in zip(settings, kinds, strict=True):
        pairs = [f"{key}={shortened(each[key])}" for key in apart[kind] if each.get(key)]
        names.append(" ".join(filter(None, [*kind, *pairs[:2], "…" * (len(pairs) > 2)])))
    return distinct(names)


def differing(settings: Sequence[Texts]) -> list[str]:
    """Return the keys that don't have one value in all of these."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key, "") for each in settings}) > 1]
