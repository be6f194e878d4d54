"""`hotlap report`: runs and sweeps side by side, on one page that needs nothing else."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hotlap.analysis.reports.experiments import Entry, group_runs
from hotlap.analysis.reports.grouping import comparable_settings
from hotlap.analysis.reports.log_summary import Line, read_log
from hotlap.analysis.reports.page import render_page
from hotlap.analysis.reports.scores import compare
from hotlap.analysis.reports.sources import Run, Source, find_sources
from hotlap.analysis.reports.sweeps import SweepEntry
from hotlap.analysis.reports.table import table_rows
from hotlap.config.redaction import Scrubber, run_names
from hotlap.deploy.agent import load_trusting_config
from hotlap.errors import ConfigError, HotlapError
from hotlap.evaluation.scoring import EvalSettings, score_agent
from hotlap.settings import validate
from hotlap.store.experiments import require_outside_runs
from hotlap.store.files import prepare_output
from hotlap.store.folder import METRICS, PathLike, RunFolder
from hotlap.store.spreadsheets import write_csv


def report(
    *runs: Source | Iterable[Source],
    output: PathLike = "report.html",
    csv: PathLike | None = None,
    episodes: int | None = None,
    make_env: str | Callable[..., object] | None = None,
    modules: Any = None,
) -> Path:
    """Compare runs on one HTML page: scores with their intervals, curves over seeds, and the settings that differ.

    Args:
        *runs: Agents, or the folders of runs, of seeds or of sweeps, one by one or in a list.
        output: The file to write.
        csv: A file for the table too, with a row for each run and each trial.
        episodes: Evaluate each run for this many episodes first. By default its last logged evaluation is shown.
        make_env: With `episodes`, the environment to evaluate all runs in, as in `evaluate`.
        modules: With `episodes`, the run folders' own encoder, as in `load`.

    Returns:
        The path of the page.
    """
    sources = find_sources(runs)
    found, sweeps = list(sources.runs.values()), list(sources.sweeps.values())
    folders = [run.folder for run in found]
    output = _checked_output(output, (".html", ".htm"), folders)
    csv = None if csv is None else _checked_output(csv, (".csv",), folders)
    if episodes is None and not (make_env is None and modules is None):
        raise ConfigError("make_env and modules are for evaluating the runs, so give episodes too.")
    if episodes is not None and not found:
        raise ConfigError("episodes has no effect, as a sweep's trials are not evaluated again and it has no finalist.")
    scoring = None if episodes is None else validate(EvalSettings, {"episodes": episodes})
    for path in filter(None, (output, csv)):
        prepare_output(path)

    names = iter(
        run_names([*(each.path for each in folders), *(path for path, _ in sweeps), *sources.missing.values()])
    )
    entries = []
    for run, settings in zip(found, comparable_settings(folders), strict=True):
        evaluation: Line | None = None if run.fresh_score is None else {"return_mean": run.fresh_score}
        if scoring is not None:
            with _scrubbing_errors(run.folder, settings):
                evaluation = _evaluate(run, make_env, modules, scoring)
        log = read_log(run.folder.path / METRICS)
        entries.append(Entry(next(names), settings, log, evaluation, run.trial, run.ended_at))
    sweep_entries = [SweepEntry(path, next(names), record) for path, record in sweeps]
    write_page(entries, output, sweep_entries, list(names), csv, one_env=make_env is not None)
    return output


def write_page(
    entries: Sequence[Entry],
    output: Path,
    sweeps: Sequence[SweepEntry] = (),
    missing: Sequence[str] = (),
    csv: Path | None = None,
    one_env: bool = False,
) -> None:
    """Write the page, and its table to `csv`.

    `missing` names the seeds that have no run. `one_env` says that all were evaluated on the same target.
    """
    scrub = Scrubber([*(entry.settings for entry in entries), *(each for one in sweeps for each in one.all_settings)])
    experiments = group_runs(entries, scrub, one_env)
    comparison = compare(experiments)
    summaries = [sweep.summary(scrub(sweep.name)) for sweep in sweeps]
    render_page(output, experiments, comparison, summaries, list(map(scrub, missing)), scrub)
    if csv is not None:
        write_csv(csv, table_rows(experiments, comparison, summaries, scrub))


def _checked_output(name: PathLike, suffixes: Sequence[str], reported: Sequence[RunFolder]) -> Path:
    """Refuse a name that could be that of a run's own file, whether or not the report covers that run."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"The name of this file must end in {suffixes[0]}, unlike '{path}'.")
    require_outside_runs(path, reported)
    return path


def _evaluate(run: Run, make_env: object, modules: Any, scoring: EvalSettings) -> Line:
    return score_agent(run.agent or load_trusting_config(run.folder.path, "last", modules), make_env, scoring)


@contextmanager
def _scrubbing_errors(folder: RunFolder, settings: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except HotlapError as error:  # its message may quote the run's settings
        error.args = (Scrubber([settings])(f"Can't evaluate {folder.path}: {error}"),)
        raise
