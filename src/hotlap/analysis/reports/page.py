"""Filling in the page's templates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import jinja2

from hotlap.analysis.reports import charts, formats
from hotlap.analysis.reports.experiments import Experiment, differing
from hotlap.analysis.reports.grouping import EVIDENCE
from hotlap.analysis.reports.scores import Comparison
from hotlap.analysis.reports.sweeps import SweepSummary
from hotlap.analysis.reports.trial_charts import DOTS, trial_charts
from hotlap.store.files import written_atomically

LEADING = (
    ("Training return", "step", "return_mean"),
    ("Training return", "seconds", "return_mean"),
    ("Evaluation return", "step", "eval_return_mean"),
    ("Error on held-out episodes", "step", "held_out_error"),
    ("Training success rate", "step", "success_rate"),
    ("Evaluation success rate", "step", "eval_success_rate"),
    ("Steps per second", "step", "steps_per_second"),
)
UNCHARTED = ("step", "seconds", "compile_seconds", "episodes", "updates")


def render_page(
    output: Path,
    experiments: Sequence[Experiment],
    comparison: Comparison,
    sweeps: Sequence[SweepSummary],
    missing: Sequence[str],
    scrub: Callable[[str], str],
) -> None:
    """Write the page. `missing` names the seeds that have no run."""
    rows = [row for experiment in experiments for row in experiment.rows]
    metrics = dict.fromkeys(name for row in rows for name in row.log.by_step)
    others = [name for name in metrics if name not in (*UNCHARTED, *(each[2] for each in LEADING))]
    from_info = [name for name in others if name.startswith(("info/", "eval_info/"))]
    varied = differing([row.settings for row in rows])

    def drawn(wanted: Iterable[tuple[str, str, str]]) -> Iterator[tuple[str, str]]:
        """Yield each chart's title and SVG as the page is written, so that only one is in memory at a time."""
        plotter = charts.Plotter([experiment.label for experiment in experiments])
        for title, x_name, y_name in wanted:
            points = [[row.log.points(x_name, y_name) for row in experiment.rows] for experiment in experiments]
            if svg := plotter.chart(x_name, points):
                yield title, svg

    page = _template(scrub).stream(
        experiments=experiments,
        comparison=comparison,
        sweeps=sweeps,
        missing=missing,
        leading=drawn(LEADING),
        from_info=from_info and drawn((scrub(name), "step", name) for name in from_info),
        others=drawn((scrub(name), "step", name) for name in others if name not in from_info),
        # The seeds of one experiment may differ in a setting such as `keep_checkpoints`.
        differing={
            key: [", ".join(dict.fromkeys(row.settings[key] for row in each.rows)) for each in experiments]
            for key in varied
        },
        shared={key: text for row in rows[:1] for key, text in row.settings.items() if key not in (*varied, *EVIDENCE)},
        successes="success_rate" in metrics,
        evaluated=list(dict.fromkeys(name for row in rows for name in row.evaluation)),
    )
    with written_atomically(output) as draft, draft.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page)


def _template(scrub: Callable[[str], str]) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("hotlap.analysis.reports"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters |= {"number": formats.number, "shortened": formats.shortened, "scrubbed": scrub}
    pages.globals |= {"line_style": charts.line_style, "trial_charts": trial_charts, "dots": DOTS}
    return pages.get_template("report.html")
