"""`hotlap report`: runs side by side, on one page that needs nothing else."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from hotlap.analysis.reports import charts
from hotlap.analysis.reports.grouping import EVIDENCE, comparable_settings
from hotlap.analysis.reports.log_summary import Line, LogSummary, read_log
from hotlap.config.redaction import ENVIRONMENT, Scrubber, distinct, run_names, shown_settings
from hotlap.deploy.agent import Agent, load_trusting_config
from hotlap.errors import ConfigError, HotlapError
from hotlap.evaluation.scoring import EvalSettings, score_agent
from hotlap.settings import validate
from hotlap.store.files import prepare_output, written_atomically
from hotlap.store.folder import METRICS, PathLike, RunFolder

MAX_RUNS = 500
LEADING = (
    ("Training return", "step", "return_mean"),
    ("Training return", "seconds", "return_mean"),
    ("Evaluation return", "step", "eval_return_mean"),
    ("Steps per second", "step", "steps_per_second"),
)
UNCHARTED = ("step", "seconds", "compile_seconds", "episodes", "updates")

Run = Agent | PathLike


@dataclass(frozen=True)
class Entry:
    """One run, of hotlap or of anything else that has such a log."""

    name: str
    settings: Mapping[str, Any]  # by dotted key
    log: Iterable[Line]  # which is read once
    evaluation: Line | None = None  # by default, the last in the log


@dataclass(frozen=True)
class Row:
    """A run as the page's tables show it."""

    name: str
    seed: Any
    log: LogSummary
    evaluation: Line

    @property
    def totals(self) -> list[float | None]:
        last = self.log.last
        return [last.get("step"), last.get("seconds"), self.log.steps_per_second, last.get("return_mean")]


def report(
    *runs: Run | Iterable[Run],
    output: PathLike = "report.html",
    episodes: int | None = None,
    make_env: str | Callable[..., object] | None = None,
    modules: Any = None,
) -> Path:
    """Compare runs on one HTML page: curves over seeds, throughput, evaluations and the settings that differ.

    Args:
        *runs: Run folders or agents, one by one or in a list.
        output: The file to write.
        episodes: Evaluate each run for this many episodes first. By default its last logged evaluation is shown.
        make_env: With `episodes`, the environment to evaluate all runs in, as in `evaluate`.
        modules: With `episodes`, the run folders' own encoder, as in `load`.

    Returns:
        The path of the page.
    """
    listed, output = list(_listed(runs)), Path(output).expanduser()
    if not 0 < len(listed) <= MAX_RUNS:
        raise ConfigError(f"A report takes from 1 to {MAX_RUNS} runs, not {len(listed)}.")
    opened = [(RunFolder.open(run.folder if isinstance(run, Agent) else run), run) for run in listed]
    folders, given = zip(*{folder.path.resolve(): (folder, run) for folder, run in opened}.values(), strict=True)
    if output.suffix.lower() not in (".html", ".htm") or any(folder.owns(output) for folder in folders):
        raise ConfigError(f"A report's name ends in .html and is not among a run's own files, unlike '{output}'.")
    if episodes is None and not (make_env is None and modules is None):
        raise ConfigError("make_env and modules are for evaluating the runs, so give episodes too.")
    scoring = None if episodes is None else validate(EvalSettings, {"episodes": episodes})
    prepare_output(output)
    names, entries = run_names([folder.path for folder in folders]), []
    for folder, run, name, settings in zip(folders, given, names, comparable_settings(folders), strict=True):
        with _scrubbing_errors(folder, settings):
            evaluation = None if scoring is None else _evaluate(run, make_env, modules, scoring)
        entries.append(Entry(name, settings, read_log(folder.path / METRICS), evaluation))
    write_page(entries, output)
    return output


def _listed(arguments: Iterable[Any]) -> Iterator[Run]:
    for argument in arguments:
        for run in argument if isinstance(argument, Iterable) and not isinstance(argument, str) else [argument]:
            if not isinstance(run, Agent | str | os.PathLike):
                raise ConfigError(f"A report takes run folders and agents, and got a {type(run).__name__}.")
            yield run


def _evaluate(run: Run, make_env: object, modules: Any, scoring: EvalSettings) -> Line:
    return score_agent(run if isinstance(run, Agent) else load_trusting_config(run, "last", modules), make_env, scoring)


@contextmanager
def _scrubbing_errors(folder: RunFolder, settings: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except HotlapError as error:  # its message may quote the run's settings
        error.args = (Scrubber([settings])(f"Can't evaluate {folder.path}: {error}"),)
        raise


def write_page(entries: Sequence[Entry], output: Path) -> None:
    """Write the page. Entries whose settings differ only in the seed form a group, which shares a line."""
    scrub = Scrubber([entry.settings for entry in entries])
    by_settings: dict[str, list[Row]] = defaultdict(list)
    for entry in entries:
        log = LogSummary(entry.name, entry.log)
        row = Row(scrub(entry.name), entry.settings.get("seed", ""), log, entry.evaluation or log.evaluation)
        unseeded = {key: value for key, value in entry.settings.items() if key != "seed"}
        by_settings[json.dumps(unseeded, sort_keys=True)].append(row)
    groups = list(by_settings.values())
    order = dict.fromkeys(key for entry in entries for key in entry.settings)
    experiments = [{key: each[key] for key in order if key in each} for each in map(json.loads, by_settings)]
    settings = shown_settings(experiments)  # the only form in which settings reach the page
    differing = {key: values for key, values in settings.items() if len(set(values)) > 1}

    labels = _labels(settings, len(groups))
    metrics = dict.fromkeys(name for group in groups for row in group for name in row.log.by_step)
    others = [name for name in metrics if name not in (*UNCHARTED, *(each[2] for each in LEADING))]

    def drawn(wanted: Iterable[tuple[str, str, str]]) -> Iterator[tuple[str, str]]:
        """Yield each chart's title and SVG as the page is written, so that only one is in memory at a time."""
        plotter = charts.Plotter(labels)
        for title, x_name, y_name in wanted:
            if svg := plotter.chart(x_name, [[row.log.points(x_name, y_name) for row in group] for group in groups]):
                yield title, svg

    page = _template(scrub).stream(
        groups=groups,
        labels=labels,
        leading=drawn(LEADING),
        others=drawn((scrub(name), "step", name) for name in others),
        differing=differing,
        shared={key: values[:1] for key, values in settings.items() if key not in (*differing, *EVIDENCE)},
        scores=list(dict.fromkeys(name for group in groups for row in group for name in row.evaluation)),
        line_style=charts.line_style,
    )
    with written_atomically(output) as draft, draft.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page)


def _template(scrub: Callable[[str], str]) -> jinja2.Template:
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"number": _number, "scrubbed": scrub}
    return pages.from_string((files("hotlap.analysis.reports") / "report.html").read_text("utf-8"))


def _labels(settings: Mapping[str, Sequence[str]], count: int) -> list[str]:
    """Name each group by what it is, and by up to two more settings that set it apart from others of its kind."""
    naming = [key for key in ("target", ENVIRONMENT, "algo.name") if key in settings]
    kinds = [[text for key in naming if (text := settings[key][number]) != "null"] for number in range(count)]
    labels = []
    for number, kind in enumerate(kinds):
        alike = [other for other in range(count) if kinds[other] == kind]
        apart = [f"{key}={values[number]}" for key, values in settings.items() if len({values[i] for i in alike}) > 1]
        labels.append(" ".join(filter(None, [*kind, *apart[:2], "…" * (len(apart) > 2)])))
    return distinct(labels)


def _number(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
