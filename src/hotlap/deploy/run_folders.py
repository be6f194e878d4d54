"""Telling a single run from a folder that holds several."""

import logging
from pathlib import Path

from hotlap.config.saved import read_config
from hotlap.errors import ConfigError
from hotlap.store.experiments import Seeds, Sweep, finalist_folder, runs_of_seeds, trial_folder
from hotlap.store.folder import PathLike, RunFolder

logger = logging.getLogger(__name__)


def runs_inside(folder: PathLike) -> dict[int, Path] | None:
    """Return the runs to score in a folder of seeds, or of a sweep's best settings, by seed. Other paths give None.

    Unfinished runs are left out if any has finished, since one that crashed early would pull the mean down.
    """
    if (path := _folder_of_seeds(folder)) is None:
        return None
    record, runs = Seeds.read(path), runs_of_seeds(path)
    if missing := [str(seed) for seed in record.seeds if seed not in runs]:
        logger.warning(f"These seeds of {path} have no run, and are left out: {', '.join(missing)}.")
    finished = {seed: run for seed, run in runs.items() if _has_finished(RunFolder(run), record.ended_at.get(seed))}
    if not finished:
        logger.warning(f"No seed of {path} has finished, so they are scored as far as they have come.")
    elif unfinished := [str(seed) for seed in runs if seed not in finished]:
        logger.warning(f"These seeds of {path} have not finished, and are left out: {', '.join(unfinished)}.")
    return finished or runs


def _has_finished(run: RunFolder, ended_at: int | None) -> bool:
    step = max((int(path.name) for path in run.checkpoints.paths()), default=0)
    return step == ended_at or step >= read_config(run).steps


def _folder_of_seeds(folder: PathLike) -> Path | None:
    """Return the folder if it is one of seeds or, for a sweep, that of its best settings. It has at least one run."""
    path = Path(folder).expanduser()
    if Sweep.is_in(path):
        if (best := Sweep.read(path).best) is None:
            raise ConfigError(
                f"{path} is a sweep that has not chosen its best settings yet. Finish it, or name one of its runs, "
                f"such as {trial_folder(path, 0)}."
            )
        path = finalist_folder(path, best)
    elif not Seeds.is_in(path):
        return None
    if not runs_of_seeds(path):
        raise ConfigError(f"{path} is a folder of seeds, but none of its runs has saved anything yet.")
    return path


def open_one_run(run: PathLike) -> RunFolder:
    """Open a run folder. For a folder of several runs, the error names one of them."""
    if seeds := _folder_of_seeds(run):
        runs = runs_of_seeds(seeds)
        raise ConfigError(f"{run} holds several runs, and this takes one. Name it, such as {runs[min(runs)]}.")
    return RunFolder.open(run)
