"""The one training loop: collect, update, log, and now and then save."""

import copy
import logging
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any, Protocol

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.base import Algorithm
from hotlap.config.run_config import RunConfig
from hotlap.data.batch import Batch
from hotlap.deploy.agent import require_masks
from hotlap.distributed.messages import decode
from hotlap.envs.adapters import infos
from hotlap.envs.calls import encode_call
from hotlap.envs.spec import require_same_spaces
from hotlap.errors import ConfigError, HotlapError, RunError
from hotlap.store.checkpoints import Checkpoint
from hotlap.store.folder import RunFolder, writing_to
from hotlap.store.metrics import Metrics, MetricsLog, renamed
from hotlap.store.state import split_state
from hotlap.training.display import Display
from hotlap.training.signals import StopRequest
from hotlap.training.tracking import Tracker

logger = logging.getLogger(__name__)

MAX_EMPTY_BATCHES = 1000
MAX_SKIPPED_IN_A_ROW = 50
MAX_INFO_NAMES = 100

# The names that hotlap's sources and evaluations log.
COLLECTED = {"return_mean", "length_mean", "episodes", "policy_lag", "restarts", "deadlocks", "decisions"}
EVALUATED = {"eval_return_mean", "eval_return_sem", "eval_length_mean"}


Callbacks = Callable[[Metrics], bool]  # It gets an iteration's metrics, and says whether to go on.


class Source(Protocol):
    """Where batches come from. With several learners, all of them call each method together."""

    synchronized: bool  # It is false if learners with environments of their own didn't all finish the last `next`.

    def next(self) -> Batch: ...
    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Order(IntEnum):
    """What the first learner tells the others to do next."""

    WAIT, ITERATE, SAVE, RESTORE_LEARNER, RESTORE_SOURCE, CALL_ENVS, END = range(7)


@dataclass
class Progress:
    """How far a run has come. Each checkpoint holds this."""

    stage: str | None = None
    step: int = 0
    seconds: float = 0.0  # This leaves out compiling, evaluating and callbacks.
    updates: int = 0
    score: float | None = None
    evaluated: bool = False  # Whether `score` is from an evaluation, and not from training.
    eval_env: str | None = None
    eval_env_changes: int = 0  # Scores from before such a change can't be compared with later ones.
    called_envs: bool = False
    callback_state: dict[str, Any] = field(default_factory=dict)
    info_names: list[str] = field(default_factory=list)  # the numbers of `info` that have been logged


class Loop:
    """Trains one stage. The first learner calls `run`, and the others call `follow`. `slots` counts those of all."""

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
        self.config, self._stop, self._slots = config, stop, slots
        self.source, self.algorithm, self._evaluate = source, algorithm, evaluate
        self.compiler, self._group = accel.compile, accel.group
        self.progress = Progress(stage=config.stage, eval_env=config.eval_env)
        self.saved_step: int | None = None
        self.save_requested = False
        self.tracker = Tracker()
        self.callback_state: dict[str, Any] = {}
        self._sharded = accel.group.world_size > 1 and config.algo.needs.divides_envs
        self._untimed_seconds = 0.0
        self._learned_names = set(algorithm.late_metrics)
        self._logged: dict[str, float] = {}  # These are the numbers that callbacks have logged for the next line.
        self._admitted: set[str] = set()  # the names that are known to be within MAX_INFO_NAMES
        self._warned_of_names = False

    def restore(self, checkpoint: Checkpoint, prepare_envs: Callable[[], None] = lambda: None) -> None:
        """Go back to a checkpoint on all learners.

        `prepare_envs` is called before episodes continue or restart, so that what it sets holds for all of those.
        """
        policy = self.algorithm.policy
        require_same_spaces(checkpoint.spec, policy.spec, policy.groups)
        require_masks(checkpoint.spec, policy.spec.masked)
        regrouped = len(checkpoint.training["source"].get("learners", [None])) != self._group.world_size
        if checkpoint.spec.slots != self._slots and not (regrouped and self.config.algo.needs.divides_envs):
            raise ConfigError("num_envs in config.yaml differs from the checkpoint's. Change it back.")
        if checkpoint.networks != policy.networks:
            raise ConfigError("algo.* in config.yaml describes other networks than the checkpoint's. Change it back.")
        checkpoint.fill(policy)
        training = checkpoint.training_for(self.algorithm)
        if (stage := Progress(**training["progress"]).stage) not in (None, self.config.stage):
            raise ConfigError(f"{checkpoint.path} is of the stage '{stage}', but config.yaml is for another.")
        self.agree(Order.RESTORE_LEARNER)
        self._restore_learner(self._group.broadcast(lambda: (policy.state_dict(), training | {"source": None}))[1])
        if self.progress.step:
            prepare_envs()
        self.agree(Order.RESTORE_SOURCE)
        self.source.load_state_dict(self._group.broadcast(lambda: training["source"]))
        if not self.progress.step:  # A new run also calls it after its first reset.
            prepare_envs()

    def change_state(self, change: Callable[[Any], Any]) -> None:
        """Replace the algorithm's state on all learners with a function of it, before the first checkpoint."""
        if self._sharded:  # The other learners hold part of the state.
            self.agree(Order.SAVE)
        state = self._state() | {"source": None}
        state["algorithm"] = change(state["algorithm"])
        self.agree(Order.RESTORE_LEARNER)
        self._restore_learner(self._group.broadcast(lambda: (self.algorithm.policy.state_dict(), state))[1])
        self.saved_step = None

    def _restore_learner(self, state: dict[str, Any]) -> None:
        self.algorithm.load_state_dict(state["algorithm"])
        self.progress = progress = Progress(**state["progress"] | {"stage": self.config.stage})
        if self.config.eval_every and progress.eval_env != self.config.eval_env:
            progress.eval_env, progress.eval_env_changes = self.config.eval_env, progress.eval_env_changes + 1
        self.saved_step, self.callback_state = progress.step, copy.deepcopy(progress.callback_state)

    def save(self, folder: RunFolder) -> None:
        """Write a checkpoint, unless this step has one or the learners can't all give their state."""
        progress = self.progress
        if self.saved_step == progress.step or not self.source.synchronized:
            return
        if self._sharded:  # The other learners hold part of the state.
            self.agree(Order.SAVE)
        mistake = None
        try:
            split_state(self.callback_state, {}, {}, "run.state")
            progress.callback_state = copy.deepcopy(self.callback_state)
        except RunError as error:  # The training is saved all the same, with the last such state that could be.
            mistake = error
        policy, state = self.algorithm.policy, self._state()
        spec = policy.spec.model_copy(update={"slots": self._slots})
        standing = progress.evaluated * (1 + progress.eval_env_changes)
        with writing_to(folder.path):
            folder.checkpoints.save(
                progress.step, progress.score, standing, policy, spec, state, self.config.keep_checkpoints
            )
        self.saved_step = progress.step
        if mistake is not None:
            raise mistake

    def _state(self) -> dict[str, Any]:
        progress, algorithm = asdict(self.progress), self.algorithm.state_dict()
        return {"progress": progress, "algorithm": algorithm, "source": self.source.state_dict()}

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call a method of the environments of all learners."""
        if self._group.world_size > 1:
            call = encode_call(name, args, kwargs)  # If this fails, it must be before the others wait for it.
            self.agree(Order.CALL_ENVS)
            self._group.broadcast(lambda: call)
        self.progress.called_envs = True
        return self.source.call_envs(name, args, kwargs)

    def log(self, name: str, value: float) -> None:
        """Add a callback's number to the next line of metrics."""
        self._logged[name] = value

    def agree(self, order: Order) -> Order:
        """Pass the first learner's order to the others. It hears in return of a signal that only one of them got."""
        if self._group.world_size == 1:
            return order
        given, signals = self._group.all_reduce(
            torch.tensor([order, self._stop.signal is not None], device="cpu")
        ).tolist()
        if signals and self._stop.signal is None:
            self._stop.signal = signal.SIGTERM
        return Order(given)

    def follow(self) -> None:
        """Carry out the first learner's orders until it ends the stage."""
        self._stop.deferring = True
        with self._stop.listening():
            while (order := self.agree(Order.WAIT)) != Order.END:
                if order == Order.SAVE:
                    self._state()
                elif order == Order.RESTORE_LEARNER:
                    weights, state = self._group.receive()
                    self.algorithm.policy.load_state_dict(weights)
                    self._restore_learner(state)
                elif order == Order.RESTORE_SOURCE:
                    self.source.load_state_dict(self._group.receive())
                elif order == Order.CALL_ENVS:
                    call = decode(self._group.receive())
                    with suppress(HotlapError):  # The first learner gets the same error, and its callback may catch it.
                        self.source.call_envs(*call)
                else:
                    self._follow_iteration()

    def _follow_iteration(self) -> None:
        try:
            batch = self.source.next()
        except HotlapError:
            if self._sharded and self.source.synchronized:
                return  # The first learner has the error too, and saves before it reports it.
            raise
        self._learn(batch)
        self.progress.step += batch.steps + batch.steps_elsewhere

    def _learn(self, batch: Batch) -> dict[str, float]:
        with self._group.watchdog():
            return _to_host(self.algorithm.run_iteration(batch, self.progress.step / self.config.steps))

    def run(self, folder: RunFolder, display: Display, callbacks: Callbacks = lambda metrics: True) -> None:
        """Train on from the saved checkpoint until `steps` is reached, a callback says stop, or a signal comes."""
        progress, total, stop = self.progress, self.config.steps, self._stop
        display.announce(self.config, self.algorithm.policy, folder.path)
        with writing_to(folder.path):
            log = MetricsLog(folder.path, progress.step)
        try:
            with self.tracker.following(self.config, folder, progress.step, display.say):
                with closing(log), stop.listening(), display.showing(progress.step, total):
                    self._train(folder, log, display, callbacks)
                if stop.signal is not None:
                    stop.stop()
        except (KeyboardInterrupt, SystemExit):
            display.say(f"Stopped. {self._how_to_continue(folder)}")
            raise
        display.say(f"Finished {progress.step:,} steps in {progress.seconds:,.1f} s. Saved in {folder.path}")

    def _train(self, folder: RunFolder, log: MetricsLog, display: Display, callbacks: Callbacks) -> None:
        progress, total, stop = self.progress, self.config.steps, self._stop
        last_save, last_step = time.monotonic(), progress.step
        for metrics in self._iterations(folder, stop):
            stop.deferring = True
            try:
                paused = time.perf_counter()
                if results := self._evaluated(since=last_step):
                    metrics = renamed(metrics, results, "env/") | {**self._within_limit(results)}
                going_on = callbacks(metrics)
                self._untimed_seconds += time.perf_counter() - paused
            except BaseException:  # The iteration itself is whole, so it is kept.
                self._write_line(folder, log, metrics)
                self.save(folder)
                raise
            metrics, last_step = self._write_line(folder, log, metrics), progress.step
            last = progress.step >= total or stop.signal is not None or not going_on
            due = time.monotonic() - last_save >= self.config.checkpoint_seconds
            if last or due or progress.evaluated or self.save_requested:
                with writing_to(folder.path):
                    log.flush()
                self.save(folder)
                last_save, self.save_requested = time.monotonic(), False
            display.update(metrics, last)
            if last:
                break

    def _how_to_continue(self, folder: RunFolder) -> str:
        how = f"hotlap resume {shlex.quote(str(folder.whole_run))}" if self.config.target else "hotlap.resume"
        return f"Step {self.saved_step:,} is saved; continue with: {how}"

    def _write_line(self, folder: RunFolder, log: MetricsLog, metrics: Metrics) -> Metrics:
        """Log an iteration's metrics together with the callbacks' numbers, and return them all."""
        if self._logged:
            taken = {*metrics, *COLLECTED, *EVALUATED, *self._learned_names}
            metrics, self._logged = {**metrics, **renamed(self._logged, taken, "callback/")}, {}
        with writing_to(folder.path):
            log.append(metrics)
        return metrics

    def _clock(self) -> float:
        """Return a time in seconds, which stands still during compiling, evaluations and callbacks."""
        return time.perf_counter() - self.compiler.seconds - self._untimed_seconds

    def _evaluated(self, since: int) -> dict[str, float]:
        """Evaluate, if the steps after `since` passed a multiple of `eval_every` or ended the run."""
        progress, every = self.progress, self.config.eval_every
        if self._evaluate is None or every is None:
            return {}
        if progress.step // every == since // every and progress.step < self.config.steps:
            return {}
        results = self._evaluate()
        progress.score, progress.evaluated = results["eval_return_mean"], True
        return results

    def _collect(self, folder: RunFolder, stop: StopRequest) -> Batch:
        try:
            return self.source.next()
        except BaseException as error:  # Collecting changes nothing in the learner, so that can still be saved.
            if stop.signal is None:
                apart = self.config.workers or self._group.world_size > 1
                if (apart or self.algorithm.policy.spec.recorded) and isinstance(error, HotlapError):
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
            yield own | self._named_apart(own, self._within_limit(batch.metrics), learned)

    def _within_limit(self, collected: Metrics) -> Metrics:
        """Keep the first MAX_INFO_NAMES names from `info`, as an environment may make up new ones without end."""
        if collected.keys() <= self._admitted:
            return collected
        logged = self.progress.info_names
        for name in collected:
            if (plain := name.removeprefix("eval_")).startswith(infos.PREFIX) and plain not in logged:
                if len(logged) >= MAX_INFO_NAMES:
                    if not self._warned_of_names:
                        logger.warning(f"Only the first {MAX_INFO_NAMES} names in `info` are logged, and not {name}.")
                    self._warned_of_names = True
                    continue
                logged.append(plain)
            self._admitted.add(name)
        return {name: value for name, value in collected.items() if name in self._admitted}

    def _named_apart(self, own: Metrics, collected: Metrics, learned: Metrics) -> dict[str, float | None]:
        """Join the source's and the algorithm's metrics. A user's that has one of hotlap's names gets a prefix.

        Names that hotlap logs only in some iterations count in all, so that no curve changes its name midway.
        """
        taken = {*own, *EVALUATED}
        if self._evaluate is not None:
            taken |= {f"eval_{name}" for name in collected}
        learned = renamed(learned, taken | COLLECTED, "algo/")
        self._learned_names.update(learned)
        return renamed(collected, taken | self._learned_names, "env/") | learned


def _require_learning(learned: dict[str, float], progress: Progress) -> None:
    """Stop a run whose updates are all skipped, as it would otherwise go on to its end without learning."""
    advice = "Try a lower algo.lr, or turn on model.normalize_obs and algo.normalize_reward."
    if "skipped_in_a_row" in learned:  # an off-policy iteration may be a single update
        if (count := learned["skipped_in_a_row"]) >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(f"{count} updates in a row were non-finite by step {progress.step}, and skipped. {advice}")
    elif learned.get("skipped_updates") and learned["updates"] == progress.updates:
        raise RunError(
            f"Every gradient was non-finite in the iteration after step {progress.step}, so none was applied. {advice}"
        )


def _to_host(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Turn metrics into plain numbers, with one transfer for all those that are on a GPU."""
    numbers, remote = {**metrics}, {}
    try:
        for name, value in metrics.items():
            if type(value) is not float and type(value) is not int:
                tensor = value if type(value) is Tensor else torch.as_tensor(value)
                if tensor.is_cpu:
                    numbers[name] = tensor.item() + 0  # Adding makes a flag a number.
                else:
                    remote[name] = tensor.reshape(())
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise ConfigError(f"An algorithm's `update` must return a dict of single numbers, not {metrics!r}.") from None
    if remote:
        for name, number in zip(remote, torch.stack([each.double() for each in remote.values()]).tolist(), strict=True):
            numbers[name] = number if remote[name].is_floating_point() else int(number)
    return numbers
