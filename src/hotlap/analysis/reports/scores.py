"""Which score of each run counts, and what those scores say of the experiments."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from hotlap.analysis.reports.bootstrap import Interval, interquartile_mean, probability_of_improvement
from hotlap.analysis.reports.experiments import Experiment, Row, differing, labels
from hotlap.analysis.reports.log_summary import is_usable
from hotlap.evaluation.intervals import estimate_mean

MAX_FOR_ALL_PAIRS = 5  # With more methods than this, only the first is compared with each of the others.
SAME_LENGTH = 1.1  # Runs end with a whole iteration, so steps within this ratio count as the same.


class Score(NamedTuple):
    row: Row
    value: float
    step: float  # when it was measured


@dataclass(frozen=True)
class Result:
    """The scores of one method, on one task or on several."""

    label: str
    experiment: Experiment | None  # if there is just one
    scores: list[list[Score]]  # [tasks][runs]
    iqm: Interval
    mean: Interval | None = None

    @property
    def runs(self) -> list[Score]:
        return [score for task in self.scores for score in task]


class Improvement(NamedTuple):
    first: Result
    second: Result
    probability: Interval
    same_length: bool


@dataclass(frozen=True)
class Ranking:
    """Methods in the order of their interquartile means, and the chance that one beats another."""

    label: str
    results: list[Result]
    improvements: list[Improvement]
    evaluated: bool = False  # Whether the scores are evaluations. If not, they are training returns.


@dataclass(frozen=True)
class Comparison:
    tasks: list[Ranking]
    overall: Ranking | None  # It needs two tasks, and two methods that have scores on every task.
    bounds: list[tuple[float, float]]  # For `overall`, the scores that count as 0 and as 1 on each task.


def compare(experiments: Sequence[Experiment]) -> Comparison:
    by_task: dict[tuple[str, ...], list[Experiment]] = defaultdict(list)
    for experiment in experiments:
        by_task[tuple(experiment.task.values())].append(experiment)
    names = labels([group[0].task for group in by_task.values()])
    tasks = [_rank_on_task(name, group) for name, group in zip(names, by_task.values(), strict=True)]
    tasks = [task for task in tasks if task.results]
    methods = _methods_on_every_task(tasks)
    if len(tasks) < 2 or len(methods) < 2:
        return Comparison(tasks, None, [])
    pooled = [[score.value for scores in methods.values() for score in scores[task]] for task in range(len(tasks))]
    bounds = [(min(values), max(values)) for values in pooled]
    results = [Result(label, None, scores, _normalised_iqm(scores, bounds)) for label, scores in methods.items()]
    return Comparison(tasks, _ranking("All tasks", results), bounds)


def _rank_on_task(label: str, experiments: Sequence[Experiment]) -> Ranking:
    """Rank by evaluation if every run that counts has one, and otherwise all by their training return."""
    counted = [_counted(experiment.rows) for experiment in experiments]
    evaluated = all("return_mean" in row.evaluation for rows in counted for row in rows)
    results, names = [], labels([experiment.method for experiment in experiments])
    for experiment, name, rows in zip(experiments, names, counted, strict=True):
        if scores := _scores(rows, evaluated):
            values = [score.value for score in scores]
            mean = Interval(*estimate_mean(values))
            results.append(Result(experiment.prefix + name, experiment, [scores], interquartile_mean([values]), mean))
    return _ranking(label, results, evaluated)


def _counted(rows: Sequence[Row]) -> list[Row]:
    """Return the finished runs, or if none has finished, those that have a return so far."""
    scored = [row for row in rows if row.evaluation or row.log.last.get("return_mean") is not None]
    return [row for row in scored if row.finished] or scored


def _scores(rows: Sequence[Row], evaluated: bool) -> list[Score]:
    """Return the runs' scores by seed. A run that repeats another's seed and score is no new sample, and is dropped."""
    scores: dict[tuple[object, float], Score] = {}
    for row in sorted(rows, key=lambda row: row.seed):
        line, step = (row.evaluation, row.evaluation_step) if evaluated else (row.log.last, row.log.last.get("step"))
        if is_usable(value := line.get("return_mean")):
            scores.setdefault((row.seed, value), Score(row, value, step or 0))
    return list(scores.values())


def _ranking(label: str, results: Sequence[Result], evaluated: bool = False) -> Ranking:
    ranked = sorted(results, key=lambda result: -result.iqm.value)
    # A single run wins or loses outright, which would read as certainty.
    repeated = [result for result in ranked if min(map(len, result.scores)) > 1]
    many = len(repeated) > MAX_FOR_ALL_PAIRS
    pairs = [(repeated[0], other) for other in repeated[1:]] if many else combinations(repeated, 2)
    return Ranking(label, ranked, [_improvement(*pair) for pair in pairs], evaluated)


def _improvement(first: Result, second: Result) -> Improvement:
    values = [[[score.value for score in task] for task in result.scores] for result in (first, second)]
    steps = [[fmean(score.step for score in task) for task in result.scores] for result in (first, second)]
    same_length = all(max(pair) <= SAME_LENGTH * min(pair) for pair in zip(*steps, strict=True))
    return Improvement(first, second, probability_of_improvement(*values), same_length)


def _methods_on_every_task(tasks: Sequence[Ranking]) -> Mapping[str, list[list[Score]]]:
    """Return each such method's scores as [tasks][runs], by its label.

    Recipes and `auto` fit many settings to the task, so whole configs seldom match across tasks. A method is known by
    its algorithm, and by the settings in which two experiments with that algorithm differ on some one task.
    """
    found = [(task.label, each.experiment.method, each) for task in tasks for each in task.results if each.experiment]
    rivals = defaultdict(list)
    for task, method, _ in found:
        rivals[task, method.get("algo.name")].append(method)
    telling: dict[str | None, set[str]] = defaultdict(lambda: {"algo.name"})
    for (_, algorithm), methods in rivals.items():
        telling[algorithm].update(differing(methods))
    scores: dict[tuple[tuple[str, str], ...], list[list[Score]]] = defaultdict(list)
    for _, method, result in found:
        scores[tuple(item for item in method.items() if item[0] in telling[method.get("algo.name")])] += result.scores
    complete = {method: each for method, each in scores.items() if len(each) == len(tasks)}
    return dict(zip(labels(list(map(dict, complete))), complete.values(), strict=True))


def _normalised_iqm(tasks: Sequence[Sequence[Score]], bounds: Sequence[tuple[float, float]]) -> Interval:
    """Pool scores that are scaled from 0 to 1. Each task gives as many runs as the smallest has, to weigh the same."""
    runs = min(map(len, tasks))
    return interquartile_mean(
        [
            [(score.value - low) / (high - low) if high > low else 0.5 for score in task[:runs]]
            for task, (low, high) in zip(tasks, bounds, strict=True)
        ]
    )
