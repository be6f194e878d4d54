"""Telling a single run from a folder that holds several."""

import logging
from pathlib import Path

from hotlap.errors import ConfigError
from hotlap.store.experiments import Seeds, Sweep, finalist_folder, runs_of_seeds, trial_folder
from hotlap.store.folder import PathLike, RunFolder

logger = logging.getLogger(__name__)


def runs_inside(folder: PathLike) -> dict[int, Path] | None:
    """Return the runs in a folder of seeds, or those of a sweep's best settings, by seed. Other paths give None."""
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
    if not (runs := runs_of_seeds(path)):
        raise ConfigError(f"{path} is a folder of seeds, but none of its runs has saved anything yet.")
    if missing := [str(seed) for seed in Seeds.read(path).seeds if seed not in runs]:
        logger.warning(f"These seeds of {path} have no run, and are left out: {', '.join(missing)}.")
    return runs


def open_one_run(run: PathLike) -> RunFolder:
    """Open a run folder. For a folder of several runs, the error names one of them."""
    if runs := runs_inside(run):
        raise ConfigError(f"{run} holds several runs, and this takes one. Name it, such as {runs[min(runs)]}.")
    return RunFolder.open(run)
