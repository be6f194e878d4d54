"""The one training loop: collect, update, log, and now and then save."""

import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, fields
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Algorithm
from hotlap.collect.shared_sources import ShardedSource
from hotlap.config.run_config import RunConfig
from hotlap.data.batch import Batch
from hotlap.deploy.agent import require_masks
from hotlap.envs.spec import require_same_spaces
from hotlap.errors import ConfigError, HotlapError, RunError
from hotlap.store.checkpoints import Checkpoint
from hotlap.store.folder import RunFolder, writing_to
from hotlap.store.metrics import Metrics, MetricsLog, renamed
from hotlap.training.display import Display
from hotlap.training.signals import StopRequest

MAX_EMPTY_BATCHES = 1000
MAX_SKIPPED_IN_A_ROW = 50

# The names that hotlap's sources and evaluations log.
COLLECTED = {"return_mean", "length_mean", "episodes", "policy_lag", "restarts", "deadlocks", "decisions"}
EVALUATED = {"eval_return_mean", "eval_return_sem", "eval_length_mean"}


Callback = Callable[[dict[str, Any]], Any]


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Source(Stateful, Protocol):
    def next(self) -> Batch: ...


class Order(IntEnum):
    """What the first learner tells the others."""

    WAIT, ITERATE, SAVE, RESTORE, END = range(5)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0  # without compiling and evaluating
    updates: int = 0
    score: float | None = None
    evaluated: bool = False  # where the score is from


class Loop:
    def __init__(
        self,
        config: RunConfig,
        source: Source,
        algorithm: Algorithm,
        accel: Accelerator,
        slots: int,
        stop: StopRequest,
        evaluate: Callable[[], dict[str, float]] | None = None,
    ) -> None:
        """slots: of all learners."""
        self.config, self.progress, self._stop, self._slots = config, Progress(), stop, slots
        self.source, self.algorithm, self._evaluate = source, algorithm, evaluate
        self.compiler, self._group = accel.compile, accel.group
        self.saved_step: int | None = None
        self._evaluation_seconds = 0.0
        self._learned_names = set(algorithm.late_metrics)

    def restore(self, checkpoint: Checkpoint) -> None:
        policy = self.algorithm.policy
        require_same_spaces(checkpoint.spec, policy.spec, policy.groups)
        require_masks(checkpoint.spec, policy.spec.masked)
        regrouped = len(checkpoint.training["source"].get("learners", [None])) != self._group.world_size
        if checkpoint.spec.slots != self._slots and not (regrouped and self.config.algo.needs.divides_envs):
            raise ConfigError("num_envs in config.yaml differs from the checkpoint's. Change it back.")
        if checkpoint.networks != policy.networks:
            raise ConfigError("algo.* in config.yaml describes other networks than the checkpoint's. Change it back.")
        checkpoint.fill(policy)
        self.agree(Order.RESTORE)
        training = checkpoint.training_for(self.algorithm)
        self._group.broadcast(lambda: (policy.state_dict(), training))
        self._restore(training)

    def _restore(self, state: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(state["algorithm"])
        self.source.load_state_dict(state["source"])
        saved = state["progress"]
        self.progress = Progress(**{field.name: saved[field.name] for field in fields(Progress) if field.name in saved})
        self.saved_step = self.progress.step

    def save(self, folder: RunFolder) -> None:
        progress = self.progress
        if self.saved_step == progress.step:
            return
        if isinstance(self.source, ShardedSource):  # the others hold part of the state
            if not self.source.synchronized:
                return
            self.agree(Order.SAVE)
        policy, state = self.algorithm.policy, self._state()
        spec = policy.spec.model_copy(update={"slots": self._slots})
        with writing_to(folder.path):
            folder.checkpoints.save(progress.step, progress.score, progress.evaluated, policy, spec, state)
        self.saved_step = progress.step

    def _state(self) -> dict[str, Any]:
        progress, algorithm = asdict(self.progress), self.algorithm.state_dict()
        return {"progress": progress, "algorithm": algorithm, "source": self.source.state_dict()}

    def agree(self, order: Order) -> Order:
        """The first learner's order. It hears in return of a signal that only another learner got."""
        if self._group.world_size == 1:
            return order
        given, signals = self._group.all_reduce(
            torch.tensor([order, self._stop.signal is not None], device="cpu")
        ).tolist()
        if signals and self._stop.signal is None:
            self._stop.signal = signal.SIGTERM
        return Order(given)

    def follow(self) -> None:
        """The whole loop of a learner that is not the first."""
        self._stop.deferring = True
        with self._stop.listening():
            while (order := self.agree(Order.WAIT)) != Order.END:
                if order == Order.SAVE:
                    self._state()
                elif order == Order.RESTORE:
                    weights, state = self._group.receive()
                    self.algorithm.policy.load_state_dict(weights)
                    self._restore(state)
                else:
                    self._follow_iteration()

    def _follow_iteration(self) -> None:
        try:
            batch = self.source.next()
        except HotlapError:
            if isinstance(self.source, ShardedSource) and self.source.synchronized:
                return  # the first learner has the error too, and saves before it reports it
            raise
        self._learn(batch)
        self.progress.step += batch.steps + batch.steps_elsewhere

    def _learn(self, batch: Batch) -> dict[str, float]:
        with self._group.watchdog():
            return _to_host(self.algorithm.run_iteration(batch, self.progress.step / self.config.steps))

    def run(self, folder: RunFolder, display: Display, callback: Callback | None = None) -> None:
        """Train on from the saved checkpoint until `steps` is reached, the callback says stop, or a signal comes."""
        progress, total, stop = self.progress, self.config.steps, self._stop
        with writing_to(folder.path):
            log = MetricsLog(folder.path, progress.step)
        try:
            with closing(log), stop.listening(), display.showing(progress.step, total):
                last_save, last_step = time.monotonic(), progress.step
                for metrics in self._iterations(folder, stop):
                    stop.deferring = True
                    try:
                        if results := self._evaluated(since=last_step):
                            metrics = renamed(metrics, results, "env/") | results
                    except BaseException:  # the iteration itself is whole
                        self._log(folder, log, metrics)
                        self.save(folder)
                        raise
                    self._log(folder, log, metrics)
                    last_step = progress.step
                    try:
                        answer = callback(dict(metrics)) if callback else None
                    except BaseException:
                        self.save(folder)
                        raise
                    last = progress.step >= total or stop.signal is not None or answer is False or answer is np.False_
                    if last or progress.evaluated or time.monotonic() - last_save >= self.config.checkpoint_seconds:
                        with writing_to(folder.path):
                            log.flush()
                        self.save(folder)
                        last_save = time.monotonic()
                    display.update(metrics, last)
                    if last:
                        break
            if stop.signal is not None:
                stop.stop()
        except (KeyboardInterrupt, SystemExit):
            display.say(f"Stopped. {self._how_to_continue(folder)}")
            raise

    def _how_to_continue(self, folder: RunFolder) -> str:
        how = f"hotlap resume {shlex.quote(str(folder.whole_run))}" if self.config.target else "hotlap.resume"
        return f"Step {self.saved_step:,} is saved; continue with: {how}"

    def _log(self, folder: RunFolder, log: MetricsLog, metrics: Metrics) -> None:
        with writing_to(folder.path):
            log.append(metrics)

    def _clock(self) -> float:
        """Stands still while compiling and evaluating."""
        return time.perf_counter() - self.compiler.seconds - self._evaluation_seconds

    def _evaluated(self, since: int) -> dict[str, float]:
        """An evaluation, if the steps after `since` passed a multiple of `eval_every` or ended the run."""
        progress, every = self.progress, self.config.eval_every
        if self._evaluate is None or every is None:
            return {}
        if progress.step // every == since // every and progress.step < self.config.steps:
            return {}
        started = time.perf_counter()
        results = self._evaluate()
        self._evaluation_seconds += time.perf_counter() - started
        progress.score, progress.evaluated = results["eval_return_mean"], True
        return results

    def _collect(self, folder: RunFolder, stop: StopRequest) -> Batch:
        try:
            return self.source.next()
        except BaseException as error:  # collecting leaves the learner whole
            if stop.signal is None:
                apart = self.config.workers or self._group.world_size > 1
                if apart and isinstance(error, HotlapError):
                    self.save(folder)
                    raise type(error)(f"{error}\n{self._how_to_continue(folder)}") from None
                raise
        # The signal ended the environment's own processes too, or the wait for them.
        self.save(folder)
        stop.stop()

    def _iterations(self, folder: RunFolder, stop: StopRequest) -> Iterator[Metrics]:
        progress, compiler, empty_batches = self.progress, self.compiler, 0
        clock = self._clock()
        while True:
            self.agree(Order.ITERATE)
            batch = self._collect(folder, stop)
            learned, steps = self._learn(batch), batch.steps + batch.steps_elsewhere

            empty_batches = 0 if steps else empty_batches + 1
            if empty_batches >= MAX_EMPTY_BATCHES:
                raise RunError(f"No slot of the environment was valid in {MAX_EMPTY_BATCHES} rollouts in a row.")
            learned.setdefault("updates", progress.updates + 1)
            _require_learning(learned, progress)

            before, clock = clock, self._clock()
            progress.step += steps
            progress.seconds += clock - before
            progress.updates = int(learned["updates"])
            progress.score, progress.evaluated = batch.metrics["return_mean"], False
            own = {
                "step": progress.step,
                "seconds": progress.seconds,
                "steps_per_second": steps / (clock - before),
                "compile_seconds": compiler.seconds,
            }
            yield own | self._named_apart(own, batch.metrics, learned)

    def _named_apart(self, own: Metrics, collected: Metrics, learned: Metrics) -> dict[str, float | None]:
        """Join the source's and the algorithm's metrics. A user's that has one of hotlap's names gets a prefix.

        Names that hotlap logs only in some iterations count in all, so that no curve changes its name midway.
        """
        taken = {*own, *EVALUATED}
        if self._evaluate is not None:
            taken |= {f"eval_{name}" for name in collected}
        learned = renamed(learned, taken | COLLECTED, "algo/")
        self._learned_names |= learned.keys()
        return renamed(collected, taken | self._learned_names, "env/") | learned


def _require_learning(learned: dict[str, float], progress: Progress) -> None:
    advice = "Try a lower algo.lr, or turn on model.normalize_obs and algo.normalize_reward."
    if "skipped_in_a_row" in learned:  # an off-policy iteration may be a single update
        if (count := learned["skipped_in_a_row"]) >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(f"{count} updates in a row were non-finite by step {progress.step}, and skipped. {advice}")
    elif learned.get("skipped_updates") and learned["updates"] == progress.updates:
        raise RunError(
            f"Every gradient was non-finite in the iteration after step {progress.step}, so none was applied. {advice}"
        )


def _to_host(metrics: dict[str, Tensor]) -> dict[str, float]:
    """With one transfer for all that are on a GPU."""
    try:
        tensors = {name: torch.as_tensor(value) for name, value in metrics.items()}
        remote = {name: value.reshape(()).double() for name, value in tensors.items() if not value.is_cpu}
        numbers = {name: value.item() for name, value in tensors.items() if value.is_cpu}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise ConfigError(f"An algorithm's `update` must return a dict of single numbers, not {metrics!r}.") from None
    if remote:
        numbers |= zip(remote, torch.stack(list(remote.values())).tolist(), strict=True)
    return {name: numbers[name] if value.is_floating_point() else int(numbers[name]) for name, value in tensors.items()}
