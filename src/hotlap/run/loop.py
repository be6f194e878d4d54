"""The one training loop: collect, update, log, and now and then save."""

import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from hotlap.accel.compiler import Compiler
from hotlap.data.batch import Batch
from hotlap.envs.protocol import require_same_spaces
from hotlap.errors import ConfigError, RunError
from hotlap.nn.policy import Policy
from hotlap.run.checkpoints import Checkpoint
from hotlap.run.config import RunConfig
from hotlap.run.display import Display
from hotlap.run.folder import RunFolder
from hotlap.run.metrics import Metrics, MetricsLog
from hotlap.run.signals import StopRequest

MAX_EMPTY_BATCHES = 1000


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Source(Stateful, Protocol):
    def next(self) -> Batch: ...


class Algorithm(Stateful, Protocol):
    policy: Policy

    def observe(self, batch: Batch) -> None: ...
    def update(self, progress: float) -> dict[str, Tensor]: ...


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0  # without compiling
    updates: int = 0
    score: float | None = None
    log_size: int = 0


class Loop:
    def __init__(self, config: RunConfig, source: Source, algorithm: Algorithm, compiler: Compiler) -> None:
        self.config, self.progress = config, Progress()
        self._source, self._algorithm, self._compiler = source, algorithm, compiler
        self._saved_step: int | None = None

    def restore(self, checkpoint: Checkpoint) -> None:
        policy = self._algorithm.policy
        require_same_spaces(checkpoint.spec, policy.spec, policy.groups)
        if (checkpoint.spec.slots, checkpoint.model) != (policy.spec.slots, policy.config):
            raise ConfigError("num_envs or model.* in config.yaml differ from the checkpoint's. Change them back.")
        policy.load_state_dict(checkpoint.weights)
        self._algorithm.load_state_dict(checkpoint.training["algorithm"])
        self._source.load_state_dict(checkpoint.training["source"])
        self.progress = Progress(**checkpoint.training["progress"])
        self._saved_step = self.progress.step

    def save(self, folder: RunFolder) -> None:
        if self._saved_step == self.progress.step:
            return
        state = {
            "progress": asdict(self.progress),
            "algorithm": self._algorithm.state_dict(),
            "source": self._source.state_dict(),
        }
        with writing_to(folder):
            folder.checkpoints.save(self.progress.step, self.progress.score, self._algorithm.policy, state)
        self._saved_step = self.progress.step

    def run(self, folder: RunFolder, display: Display) -> None:
        """Train on from the saved checkpoint until `steps` is reached or a signal comes."""
        progress, total, stop = self.progress, self.config.steps, StopRequest()
        with writing_to(folder):
            log = MetricsLog(folder.path, progress.step, progress.log_size)
        try:
            with closing(log), stop.listening(), display.showing(progress.step, total):
                last_save = time.monotonic()
                for metrics in self._iterations(partial(self._collect, folder, stop)):
                    stop.deferring = True
                    last = progress.step >= total or stop.signal is not None
                    with writing_to(folder):
                        log.append(metrics)
                        progress.log_size = log.size
                        if last or time.monotonic() - last_save >= self.config.checkpoint_seconds:
                            log.flush()
                            self.save(folder)
                            last_save = time.monotonic()
                    display.update(metrics, last)
                    if last:
                        break
            if stop.signal is not None:
                stop.stop()
        except (KeyboardInterrupt, SystemExit):
            how = f"hotlap resume {shlex.quote(str(folder.path))}" if self.config.target else "hotlap.resume"
            display.say(f"Stopped. Step {self._saved_step:,} is saved; continue with: {how}")
            raise

    def _collect(self, folder: RunFolder, stop: StopRequest) -> Batch:
        try:
            return self._source.next()
        except BaseException:
            if stop.signal is None:
                raise
        # The signal ended the environment's own processes too. Collecting leaves the learner whole, so save it.
        self.save(folder)
        stop.stop()

    def _iterations(self, collect: Callable[[], Batch]) -> Iterator[Metrics]:
        progress, compiler, empty_batches = self.progress, self._compiler, 0
        clock = time.perf_counter() - compiler.seconds
        while True:
            batch = collect()
            self._algorithm.observe(batch)
            learned = _to_host(self._algorithm.update(progress.step / self.config.steps))

            empty_batches = 0 if batch.steps else empty_batches + 1
            if empty_batches >= MAX_EMPTY_BATCHES:
                raise RunError(f"No slot of the environment was valid in {MAX_EMPTY_BATCHES} rollouts in a row.")
            if learned["skipped_updates"] and learned["updates"] == progress.updates:
                raise RunError(
                    f"Every gradient was non-finite in the iteration after step {progress.step}, so none was applied. "
                    "Try a lower algo.lr, or turn on model.normalize_obs and algo.normalize_reward."
                )

            before, clock = clock, time.perf_counter() - compiler.seconds
            progress.step += batch.steps
            progress.seconds += clock - before
            progress.updates, progress.score = int(learned["updates"]), batch.metrics["return_mean"]
            own = {
                "step": progress.step,
                "seconds": progress.seconds,
                "steps_per_second": batch.steps / (clock - before),
                "compile_seconds": compiler.seconds,
            }
            yield own | batch.metrics | learned | own  # first in order, and never shadowed by an environment's names


@contextmanager
def writing_to(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Can't write to {folder.path}: {error.strerror}. Earlier checkpoints are intact.") from error


def _to_host(metrics: dict[str, Tensor]) -> dict[str, float]:
    """All in one transfer."""
    numbers = torch.stack([value.double() for value in metrics.values()]).tolist()
    return {
        name: number if value.is_floating_point() else int(number)
        for (name, value), number in zip(metrics.items(), numbers, strict=True)
    }
