"""The scores with which a run ends, where its recipe trains in another simulation than it is evaluated in."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hotlap.accel.hardware import using_threads
from hotlap.config.inputs import value_at
from hotlap.config.overrides import as_tree, merge
from hotlap.config.recipes import ClosingScores
from hotlap.config.run_config import RunConfig
from hotlap.config.targets import Target
from hotlap.evaluation.intervals import estimate_mean
from hotlap.evaluation.opponents import Opponent
from hotlap.evaluation.players import NetworkPlayer
from hotlap.evaluation.scenarios import DEFAULT_EPISODES
from hotlap.evaluation.scoring import MAX_ENVS, score
from hotlap.evaluation.settings import EvalSettings
from hotlap.evaluation.tally import Tally
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.policy import Policy
from hotlap.ops.global_generators import seeded_generators
from hotlap.store.files import written_atomically
from hotlap.store.folder import SCORES, RunFolder
from hotlap.training.display import Display, short_number

logger = logging.getLogger(__name__)

MIN_EPISODES = 10  # Fewer would say too little to be worth their time.


def score_finished_run(
    folder: RunFolder, config: RunConfig, target: Target, encoder: EncoderSource | None, display: Display
) -> None:
    """Show and store the recipe's closing scores, if the run has taken all its steps.

    The run is saved by now, so a failure here is only a warning.
    """
    plan = target.closing_scores
    if plan is None or (episodes := min(config.steps // plan.steps_per_episode, DEFAULT_EPISODES)) < MIN_EPISODES:
        return
    try:
        checkpoint = folder.checkpoints.load()
        if (step := checkpoint.training["progress"]["step"]) < config.steps:
            return
        policy, tallies = checkpoint.policy(encoder).eval(), {}
        for name, env in _variants(plan, target, config.env).items():
            tallies[name] = _play(policy, target, env, EvalSettings(episodes=episodes))
            display.say(_line(name, tallies[name].results(), plan))
        scores = {name: tally.results() for name, tally in tallies.items()}
        trained, evaluated = next(iter(tallies)), next(reversed(tallies))
        if gaps := list(_wide_gaps(tallies[trained], tallies[evaluated], plan.tolerances)):
            logger.warning(
                f"The policy in {folder.path} scores differently with {evaluated} than with {trained}, on which it "
                f"trained: {'; '.join(gaps)}. It may rely on the difference. Train it with {evaluated}."
            )
        with written_atomically(folder.path / SCORES) as draft:
            draft.write_text(json.dumps({"step": step, "scores": scores}, indent=2) + "\n")
    except Exception as error:
        logger.warning(f"{folder.path} is trained and saved, but its closing scores failed: {error}")


def _wide_gaps(trained: Tally, evaluated: Tally, tolerances: Mapping[str, float]) -> Iterator[str]:
    """Describe each metric that differs by more than its tolerance, unless luck could explain that.

    Both have played the same episodes, so the luck is judged from the differences between pairs of them.
    """
    before, after = trained.results(), evaluated.results()
    for name, tolerance in tolerances.items():
        if name in before and name in after and abs(after[name] - before[name]) > tolerance + 1e-9:
            pairs = zip(trained.episodes, evaluated.episodes, strict=True)
            differences = np.array([b.metrics.get(name, np.nan) - a.metrics.get(name, np.nan) for a, b in pairs])
            differences = differences[~np.isnan(differences)]
            _, low, high = estimate_mean(differences) if len(differences) else (None, None, None)
            if low is None or high is None or not low <= 0 <= high:
                yield f"{name} is {short_number(after[name])} and not {short_number(before[name])}"


def _variants(plan: ClosingScores, target: Target, env: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return evaluation's settings with the trained value of `plan.setting`, and then as they are, if that differs."""
    evaluation = target.for_evaluation(env)
    values = [value_at(target.complete(each), plan.setting) for each in (env, evaluation)]
    return {f"env.{plan.setting}={value}": merge(evaluation, as_tree({plan.setting: value})) for value in values}


def _play(policy: Policy, target: Target, env: Mapping[str, Any], settings: EvalSettings) -> Tally:
    """Play the episodes that `hotlap eval` would."""
    opponent = Opponent(None, evaluated=policy)
    opened = target.opened(env, min(settings.episodes, MAX_ENVS), opponent=opponent, scoring=True)
    with seeded_generators(settings.seed), opened as made, using_threads(1):
        return score(NetworkPlayer(policy), made, settings)


def _line(name: str, results: Mapping[str, float], plan: ClosingScores) -> str:
    shown = [f"{key} {short_number(results[key])}" for key in ("return_mean", *plan.tolerances) if key in results]
    return f"In {results['episodes']} episodes with {name}: {', '.join(shown)}"
