"""The two rounds of a sweep: the trials, and then the best few of them again, from fresh seeds."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap.distributed.jobs import Ended
from hotlap.errors import HotlapError, RunError
from hotlap.experiments.board import Board
from hotlap.experiments.calls import Call
from hotlap.experiments.jobs import Advanced, RunJob
from hotlap.experiments.scheduling import Scheduler
from hotlap.experiments.search import Search, grid
from hotlap.experiments.space import Space
from hotlap.experiments.summaries import failure_of, gist, resume_command, with_interval, written
from hotlap.ops.randomness import derive_seed
from hotlap.store.experiments import Seeds, Sweep, Trial, finalist_folder, seed_folder, trial_folder
from hotlap.store.folder import writing_to
from hotlap.training.display import Display, short_number
from hotlap.training.resolving import EVALUATIONS

MAX_FAILURES_IN_A_ROW = 10


@dataclass
class Rounds:
    """Trains a sweep's runs, and writes its record after every change, so that a kill loses nothing."""

    folder: Path
    record: Sweep
    call: Call
    space: Space
    seed: int
    episodes: int  # Each evaluation has this many.
    scheduler: Scheduler
    display: Display

    def search(self, count: int, first: dict[str, Any] | None) -> None:
        """Train until `count` trials have ended. The first has the settings `first`, if those are given."""
        trials, errors = self.record.trials, list[HotlapError]()
        if not any(each.state == "complete" for each in trials):  # The user may since have mended the cause.
            trials[:] = [each.model_copy(update={"state": "running"}) for each in trials]
        search, numbers = Search(self.space, trials, self.seed, EVALUATIONS), dict[RunJob, int]()
        # A small space is tried whole, which the sampler alone would not do.
        planned = [*([first] if first and not trials else []), *(grid(self.space, count, self.seed) or [])]

        def jobs() -> Iterator[RunJob]:
            for number in range(count):
                if number == len(trials):
                    if len(errors) >= MAX_FAILURES_IN_A_ROW:
                        return
                    tried = [each.settings for each in trials] if planned else []
                    planned[:] = [each for each in planned if each not in tried]
                    trials.append(Trial(settings=search.ask(planned[0] if planned else None)))
                    self.record.write(self.folder)
                if trials[number].state == "running":
                    numbers[job := self._trial_job(number)] = number
                    yield job

        board = Board(self.display, "trials", sum(each.state != "running" for each in trials), count)
        for job, event in self.scheduler.events(jobs(), board):
            trial = trials[number := numbers[job]]
            if trial.state != "running" or (isinstance(event, Advanced) and event.evaluation is None):
                continue
            if isinstance(event, Advanced):
                if _is_pruned(search, number, trial, event):
                    trial.state = "pruned"
                    self.scheduler.stop(job)
            elif event.result is not None:
                trial.state = "complete"
                trial.scores += [event.result.value] * (EVALUATIONS - len(trial.scores))
            else:
                trial.state = "failed"
                errors.append(failure_of(event))
            if trial.state != "running":
                search.tell(number, trial)
                self.display.say(f"{job.name} {_outcome(trial, errors)}  {written(trial.settings)}")
                errors[:] = errors if trial.state == "failed" else []
            self.record.write(self.folder)
        self.record.importance = search.importance(trials)
        self.record.write(self.folder)
        if len(errors) >= MAX_FAILURES_IN_A_ROW or not any(each.state == "complete" for each in trials):
            raise RunError(
                f"The sweep has stopped, as its trials keep failing. To go on: {resume_command(self.folder)}\n"
                f"The last error was:\n{errors[-1]}"
            )

    def retrain(self, count: int, seeds: Sequence[int]) -> int:
        """Train the `count` best trials' settings from each seed, and return the one that does best on new episodes.

        Earlier finalists still compete, as a later trial with a higher score of its own may only have been luckier.
        """
        trials, places, jobs = self.record.trials, {}, []
        finalists = _finalists(trials, count)
        for number in finalists:
            scores = trials[number].fresh_scores
            scores += [None] * (len(seeds) - len(scores))
            folder, call = finalist_folder(self.folder, number), self.call.overridden(trials[number].settings)
            if not Seeds.is_in(folder):
                with writing_to(self.folder):
                    folder.mkdir(parents=True, exist_ok=True)
                Seeds(**call.identity(), seeds=list(seeds)).write(folder)
            for index, seed in enumerate(seeds):
                if scores[index] is None:
                    run, overrides = seed_folder(folder.absolute(), seed), {"seed": seed}
                    jobs.append(RunJob(f"trial {number}, seed {seed}", run, call, overrides, episodes=self.episodes))
                    places[jobs[-1]] = scores, index
        if jobs:
            self.record.best = None
            self.display.say(f"Training the best {len(finalists)} again, each from {len(seeds)} fresh seeds")
        total, error = len(finalists) * len(seeds), None
        for job, event in self.scheduler.events(iter(jobs), Board(self.display, "runs", total - len(jobs), total)):
            if isinstance(event, Ended) and event.result is None:
                error = failure_of(event)
                self.display.say(f"{job.name} failed: {gist(error)}")
            elif isinstance(event, Ended):
                scores, index = places[job]
                scores[index] = event.result.value
                self.record.write(self.folder)
        fresh = {number: [each for each in trials[number].fresh_scores if each is not None] for number in finalists}
        if not any(fresh.values()):
            raise RunError(f"Every run from a fresh seed failed. The last error was:\n{error}")
        for number in filter(fresh.get, finalists):
            own, failed = short_number(trials[number].scores[-1]), len(seeds) - len(fresh[number])
            failures = f", and {failed} failed" * bool(failed)
            self.display.say(f"trial {number} scored {own}; on fresh seeds, {with_interval(fresh[number])}{failures}")
        # Settings that fail on some seeds are worse than any that don't.
        return max(filter(fresh.get, fresh), key=lambda n: (len(fresh[n]), statistics.fmean(fresh[n])))

    def _trial_job(self, number: int) -> RunJob:
        call = self.call.overridden(self.record.trials[number].settings)
        overrides = {"seed": derive_seed(self.seed, "trial", number), "eval_episodes": self.episodes}
        return RunJob(f"trial {number}", trial_folder(self.folder.absolute(), number), call, overrides, is_trial=True)


def _is_pruned(search: Search, number: int, trial: Trial, progress: Advanced) -> bool:
    """Note an evaluation. A trial has a score for each tenth of its steps, so that those of any length compare."""
    assert progress.evaluation is not None
    reached = min(EVALUATIONS, progress.step * EVALUATIONS // progress.steps)
    pruned = False
    while len(trial.scores) < reached:
        trial.scores.append(progress.evaluation)
        pruned = search.should_prune(number, len(trial.scores), progress.evaluation)
    return pruned


def _finalists(trials: Sequence[Trial], count: int) -> list[int]:
    """Return a trial for each of the `count` best settings, and for any others that have a score on a fresh seed.

    Among equal scores, the quicker learner wins.
    """
    complete = [number for number, each in enumerate(trials) if each.state == "complete"]
    complete.sort(key=lambda number: (trials[number].scores[-1], sum(trials[number].scores)), reverse=True)
    by_settings: dict[str, int] = {}
    for number in complete:
        settings = json.dumps(trials[number].settings, sort_keys=True)
        if settings not in by_settings or trials[number].fresh_scores:  # Those settings need not be trained twice.
            by_settings[settings] = number
    return [
        number
        for rank, number in enumerate(by_settings.values())
        if rank < count or any(score is not None for score in trials[number].fresh_scores)
    ]


def _outcome(trial: Trial, errors: Sequence[HotlapError]) -> str:
    if trial.state == "failed":
        return f"failed: {gist(errors[-1])}"
    score = short_number(trial.scores[-1])
    return (
        f"scored {score}"
        if trial.state == "complete"
        else f"pruned at {len(trial.scores) / EVALUATIONS:.0%} with {score}"
    )
