"""The rows of a report's CSV file: one for each run, and one for each trial of a sweep."""

from collections.abc import Callable, Iterator, Sequence

from hotlap.analysis.reports.experiments import Experiment, Texts
from hotlap.analysis.reports.formats import as_number
from hotlap.analysis.reports.scores import Comparison
from hotlap.analysis.reports.sweeps import SweepSummary
from hotlap.store.spreadsheets import Cell

Cells = dict[str, Cell]


def table_rows(
    experiments: Sequence[Experiment],
    comparison: Comparison,
    sweeps: Sequence[SweepSummary],
    scrub: Callable[[str], str],
) -> list[Cells]:
    """Return the rows, with all columns of results before those of settings."""
    rows = [*_trials(sweeps), *_runs(experiments, comparison, scrub)]
    settings = {key for _, texts in rows for key in texts}
    # An evaluation's number of episodes, for one, would take the column of the setting `eval_episodes`.
    columns = {key: f"result.{key}" if key in settings and key != "seed" else key for row, _ in rows for key in row}
    return [
        {column: results.get(key) for key, column in columns.items()}
        | {key: text if (value := as_number(text)) is None else value for key, text in texts.items()}
        for results, texts in rows
    ]


def _runs(
    experiments: Sequence[Experiment], comparison: Comparison, scrub: Callable[[str], str]
) -> Iterator[tuple[Cells, Texts]]:
    scores = {
        id(score.row): {"score": score.value, "score_from": "evaluation" if task.evaluated else "training"}
        for task in comparison.tasks
        for result in task.results
        for score in result.runs
    }
    for experiment in experiments:
        for row in experiment.rows:
            last, state = row.log.last, "complete" if row.finished else "unfinished"
            cells: Cells = {"run": row.name, "experiment": experiment.label, "seed": row.seed, "state": state}
            cells |= {} if row.trial is None else {"trial": row.trial}
            cells |= scores.get(id(row), {"score": None, "score_from": None})
            cells |= {"step": int(last.get("step") or 0), "seconds": last.get("seconds")}
            cells |= {"steps_per_second": row.log.steps_per_second, "return_mean": last.get("return_mean")}
            cells |= {"success_rate": last["success_rate"]} if "success_rate" in last else {}
            yield cells | {f"eval_{scrub(name)}": value for name, value in row.evaluation.items()}, row.settings


def _trials(sweeps: Sequence[SweepSummary]) -> Iterator[tuple[Cells, Texts]]:
    for sweep in sweeps:
        for trial in sorted(sweep.trials):
            cells: Cells = {"run": f"{sweep.name}/trials/trial-{trial.number}", "trial": trial.number}
            cells |= {"state": trial.state, "score": trial.score, "score_from": "trial"}
            cells |= {"progress": trial.progress, "best": trial is sweep.best}
            cells |= zip(("fresh_mean", "fresh_low", "fresh_high"), trial.fresh or (None,) * 3, strict=True)
            yield cells, {key: trial.settings[key] for key in sweep.searched} | dict(sweep.fixed)
