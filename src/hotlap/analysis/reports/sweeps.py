"""A sweep's record, in the form in which a report may show it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.analysis.reports.bootstrap import Interval
from hotlap.analysis.reports.experiments import Texts
from hotlap.analysis.reports.grouping import run_settings
from hotlap.analysis.reports.log_summary import is_usable
from hotlap.config.overrides import as_tree
from hotlap.config.redaction import dotted, shown_settings
from hotlap.config.run_config import RunConfig
from hotlap.errors import ConfigError
from hotlap.evaluation.intervals import estimate_mean
from hotlap.store.experiments import Sweep, trial_folder
from hotlap.store.folder import RunFolder

STATES = ("complete", "pruned", "running", "failed")  # in the order of the table


class TrialRow(NamedTuple):
    number: int
    state: str
    score: float | None
    progress: float  # the share of its steps that it has trained
    settings: Texts
    fresh_scores: list[float | None]  # Only a finalist has any.
    fresh: Interval | None  # their mean


@dataclass(frozen=True)
class SweepSummary:
    name: str
    trials: list[TrialRow]  # the best complete one first
    searched: list[str]
    choices: set[str]  # the searched keys that have a list of choices, and not a range
    fixed: Texts
    importance: dict[str, float]  # the largest first
    best: TrialRow | None

    @property
    def finalists(self) -> list[TrialRow]:
        """The trials that were trained again, with the best on fresh seeds first."""
        retrained = [trial for trial in self.trials if trial.fresh_scores]
        return sorted(
            retrained, key=lambda trial: (trial is not self.best, -trial.fresh.value if trial.fresh else 1e300)
        )


class SweepEntry:
    """A sweep, with each trial's settings by dotted key. These may hold secrets."""

    def __init__(self, path: Path, name: str, record: Sweep) -> None:
        self.name, self._record = name, record
        call = as_tree(record.call)
        # Redaction knows a run's settings. Anything else, such as `stages`, is never shown and may hold secrets.
        self._fixed = _algorithms(path, record) | dotted({k: v for k, v in call.items() if k in RunConfig.model_fields})
        self._searched = [dotted(as_tree(trial.settings)) for trial in record.trials]
        unshown = dotted({"env": {key: value for key, value in call.items() if key not in RunConfig.model_fields}})
        self._trials = [self._fixed | settings for settings in self._searched]
        self.all_settings: list[Mapping[str, Any]] = [*self._trials, self._fixed, unshown]

    def summary(self, name: str) -> SweepSummary:
        record, runs = self._record, self._trials or [self._fixed]
        table = shown_settings(runs)
        names = dict(zip(dict.fromkeys(key for run in runs for key in run), table, strict=True))
        searched = list(dict.fromkeys(names[key] for settings in self._searched for key in settings))
        rows = []
        for number, trial in enumerate(record.trials):
            score = trial.scores[-1] if trial.scores and is_usable(trial.scores[-1]) else None
            texts = {key: values[number] for key, values in table.items()}
            fresh = list(filter(is_usable, trial.fresh_scores))
            mean = Interval(*estimate_mean(fresh)) if fresh else None
            progress = len(trial.scores) / 10  # A trial has a score for each tenth of its steps.
            rows.append(TrialRow(number, trial.state, score, progress, texts, trial.fresh_scores, mean))
        shares = sorted(record.importance.items(), key=lambda item: -item[1])
        ranges = {names.get(key) for key, values in record.space.items() if isinstance(values, str)}
        return SweepSummary(
            name=name,
            trials=sorted(rows, key=lambda row: (STATES.index(row.state), row.score is None, -(row.score or 0))),
            searched=searched,
            choices=set(searched) - ranges,
            fixed={key: values[0] for key, values in table.items() if key not in searched},
            importance={names.get(key) or next(iter(shown_settings([{key: ""}]))): share for key, share in shares},
            best=next((row for row in rows if row.number == record.best), None),
        )


def _algorithms(path: Path, record: Sweep) -> dict[str, Any]:
    """Return the name of each stage's algorithm. A recipe may bring a user's own, whose settings may be secrets."""
    for number in range(len(record.trials)):
        with suppress(ConfigError):
            settings = run_settings(RunFolder.open(trial_folder(path, number)))
            return {key: value for key, value in settings.items() if key.endswith("algo.name")}
    return {}
