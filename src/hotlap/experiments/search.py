"""Choosing a sweep's trials and pruning them, with Optuna.

The study lives in memory, and is built again from the sweep's record. So the record is all that is stored: it can't be
half written, holds no code, and is read by reports without Optuna.
"""

import itertools
import logging
import math
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from hotlap.experiments.space import Choices, Range, Space
from hotlap.ops.randomness import derive_seed
from hotlap.store.experiments import Trial

RANDOM_TRIALS = 8  # The sampler draws so many at random before it models their scores.
UNPRUNED_TRIALS = 4  # So many must have finished before any is judged against their median.
UNPRUNED_SHARE = 0.3  # Early scores say little, so every trial gets this share of its steps.
TOP_SHARE = 0.25  # Importance is what sets this share of the trials apart.


class Search:
    """A tree-structured Parzen estimator (Bergstra et al., 2011) with median pruning."""

    def __init__(self, space: Space, trials: Sequence[Trial], seed: int, evaluations: int) -> None:
        """`trials` are those so far, and each that is not pruned has `evaluations` scores in the end."""
        self._space, self._evaluations = space, evaluations
        self._distributions = {key: _distribution(each) for key, each in space.items()}
        self._trials: list[optuna.Trial] = []
        # A sweep that is continued must not draw the same settings again, so the seed depends on where it starts.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS, seed=derive_seed(seed, "search", len(trials)), constant_liar=True
        )
        pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS, max(1, math.ceil(UNPRUNED_SHARE * evaluations)))
        self._study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        for number, trial in enumerate(trials):
            self.ask(trial.settings)
            for count, score in enumerate(trial.scores, 1):
                self._trials[number].report(score, count)
            if trial.state != "running":
                self.tell(number, trial)

    def ask(self, settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Add a trial, and return its settings, which are drawn unless they are given."""
        if settings is not None:
            self._study.enqueue_trial(self._encoded(settings))
        self._trials.append(trial := self._study.ask(self._distributions))
        drawn = {key: _decoded(each, trial.params[key]) for key, each in self._space.items()}
        return drawn if settings is None else dict(settings)

    def should_prune(self, number: int, count: int, score: float) -> bool:
        """Note a trial's score at its evaluation number `count`, and tell whether it is not worth finishing."""
        self._trials[number].report(score, count)
        return count < self._evaluations and self._trials[number].should_prune()

    def tell(self, number: int, trial: Trial) -> None:
        """End a trial. One that failed counts as pruned, since the sampler would go on drawing what it ignores."""
        if trial.state == "complete":
            self._study.tell(self._trials[number], trial.scores[-1])
        else:
            self._study.tell(self._trials[number], state=TrialState.PRUNED)

    def importance(self, trials: Sequence[Trial]) -> dict[str, float]:
        """Return each key's share in what sets the best trials apart, by PED-ANOVA (Watanabe et al., 2023)."""
        # Pruned trials count, beneath all others and in the order of how far they came, as they are what was poor.
        scored = [each for each in trials if each.state in ("complete", "pruned") and each.scores]
        standings = [(each.state == "complete", len(each.scores), each.scores[-1]) for each in scored]
        ranks = {standing: rank for rank, standing in enumerate(sorted(set(standings)))}
        if len(scored) < RANDOM_TRIALS or len(ranks) < 2:
            return {}
        study = optuna.create_study(direction="maximize")
        for trial, standing in zip(scored, standings, strict=True):
            params = self._encoded(trial.settings)
            study.add_trial(
                optuna.create_trial(params=params, distributions=self._distributions, value=ranks[standing])
            )
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=TOP_SHARE)
        found = optuna.importance.get_param_importances(study, evaluator=evaluator)
        return {key: float(share) for key, share in found.items() if math.isfinite(share)}

    def _encoded(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A choice is known to Optuna by its place in the list, as it may be a list itself."""
        return {
            key: settings[key] if isinstance(each, Range) else each.values.index(settings[key])
            for key, each in self._space.items()
        }


def grid(space: Space, most: int, seed: int) -> list[dict[str, Any]] | None:
    """Return every mix of a space's values in a random order, if there are at most that many."""
    axes: list[Sequence[Any]] = []
    for each in space.values():
        if isinstance(each, Range) and not each.is_whole:
            return None
        axes.append(each.values if isinstance(each, Choices) else range(int(each.low), int(each.high) + 1))
    if math.prod(map(len, axes)) > most:
        return None
    mixes = [dict(zip(space, values, strict=True)) for values in itertools.product(*axes)]
    random.Random(seed).shuffle(mixes)
    return mixes


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Optuna would otherwise log each trial, and warn of its experimental features."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(before)


def _distribution(searched: Range | Choices) -> BaseDistribution:
    if isinstance(searched, Choices):
        count = len(searched.values)
        return IntDistribution(0, count - 1) if searched.are_numbers else CategoricalDistribution(range(count))
    if searched.is_whole:
        return IntDistribution(int(searched.low), int(searched.high), searched.is_logarithmic)
    return FloatDistribution(searched.low, searched.high, searched.is_logarithmic)


def _decoded(searched: Range | Choices, drawn: Any) -> Any:
    if isinstance(searched, Choices):
        return searched.values[drawn]
    return drawn if searched.is_whole else searched.rounded(drawn)
