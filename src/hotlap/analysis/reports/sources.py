"""The runs and sweeps that a report's arguments stand for."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.deploy.agent import Agent
from hotlap.errors import ConfigError
from hotlap.store.experiments import Seeds, Sweep, finalist_folder, runs_of_seeds, seed_folder
from hotlap.store.folder import PathLike, RunFolder

MAX_RUNS = 500

Source = Agent | PathLike


class Run(NamedTuple):
    folder: RunFolder
    agent: Agent | None = None  # if that was given in place of its folder
    trial: int | None = None  # if it trains the settings of a sweep's trial on a fresh seed
    fresh_score: float | None = None  # the sweep's evaluation of such a run, which is not in the run's own log

    @property
    def ended_at(self) -> int | None:
        """For one of several seeds, the step at which it ended by itself. A callback may have stopped it early."""
        if not Seeds.is_in(seeds := self.folder.path.parent):
            return None
        steps = Seeds.read(seeds).ended_at
        return next((step for seed, step in steps.items() if seed_folder(seeds, seed) == self.folder.path), None)


@dataclass
class Sources:
    """What a report covers. The keys are resolved paths, so a folder that is given twice counts once."""

    runs: dict[Path, Run] = field(default_factory=dict)
    sweeps: dict[Path, tuple[Path, Sweep]] = field(default_factory=dict)
    missing: dict[Path, Path] = field(default_factory=dict)  # seeds that have failed or not yet started

    def add(self, source: Source) -> None:
        if isinstance(source, Agent):
            self._add_run(Run(RunFolder.open(source.folder), source))
        elif Sweep.is_in(path := Path(source).expanduser()):
            self._add_sweep(path)
        elif Seeds.is_in(path):
            self._add_seeds(path)
        else:
            self._add_run(Run(RunFolder.open(path)))

    def _add_sweep(self, path: Path) -> None:
        """Add a sweep and its finalists' runs. All that is shown of its trials is in its record."""
        sweep = Sweep.read(path)
        self.sweeps[path.resolve()] = path, sweep
        for number, trial in enumerate(sweep.trials):
            if Seeds.is_in(finalist := finalist_folder(path, number)):
                self._add_seeds(finalist, number, trial.fresh_scores)

    def _add_seeds(self, path: Path, trial: int | None = None, fresh_scores: Sequence[float | None] = ()) -> None:
        seeds, started = Seeds.read(path).seeds, runs_of_seeds(path)
        scores = dict(zip(seeds, fresh_scores, strict=False))
        for seed, run in started.items():
            self._add_run(Run(RunFolder.open(run), trial=trial, fresh_score=scores.get(seed)))
        absent = [seed_folder(path, seed) for seed in seeds if seed not in started]
        self.missing |= {run.resolve(): run for run in absent}

    def _add_run(self, run: Run) -> None:
        if (place := run.folder.path.resolve()) not in self.runs or run.agent or run.trial is not None:
            self.runs[place] = run
        if len(self.runs) > MAX_RUNS:
            raise ConfigError(f"A report takes up to {MAX_RUNS} runs, and got more. A sweep's trials don't count.")


def find_sources(arguments: Iterable[Any]) -> Sources:
    sources = Sources()
    for source in _listed(arguments):
        sources.add(source)
    if not (sources.runs or sources.sweeps):
        reason = "none of the seeds has a run yet" if sources.missing else "no folder was given"
        raise ConfigError(f"There is nothing to report, as {reason}.")
    return sources


def _listed(arguments: Iterable[Any]) -> Iterator[Source]:
    for argument in arguments:
        for source in argument if isinstance(argument, Iterable) and not isinstance(argument, str) else [argument]:
            if not isinstance(source, Agent | str | os.PathLike):
                raise ConfigError(f"A report takes folders and agents, and got a {type(source).__name__}.")
            yield source
