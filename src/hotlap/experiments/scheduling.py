"""How many runs train at once, where, and the loop that keeps them going."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any, Literal

from pydantic import Field

from hotlap.accel import hardware
from hotlap.accel.gpus import VISIBLE, visible_gpus
from hotlap.config.run_config import RunConfig
from hotlap.distributed.cluster import Cluster
from hotlap.distributed.cores import usable_cores
from hotlap.distributed.jobs import Ended, JobPool, Work
from hotlap.distributed.learners import torchrun_world_size
from hotlap.distributed.processes import LocalWorkerGroup
from hotlap.errors import ConfigError
from hotlap.experiments.board import Board
from hotlap.experiments.jobs import Advanced, Built, RunJob, Warned
from hotlap.experiments.shipping import Piece, receive
from hotlap.settings import Count
from hotlap.training.display import Display
from hotlap.training.signals import StopRequest

logger = logging.getLogger(__name__)

PROCESS_BYTES = 500_000_000  # This is about what a process needs to train a small network.
MEMORY_SHARE = 0.8  # A run's estimate is a lower bound, and the machine has other work.
HOST_SECONDS = 60.0  # A worker only passes messages on, so it hangs if it is silent for this long.

Jobs = Annotated[Count, Field(le=1024)] | Literal["auto"]


class Scheduler:
    """Keeps a pool busy with runs. It starts no more at once than `memory` holds, in bytes.

    Once a run has taken a GPU, it also starts no more than `gpu_jobs`.
    """

    def __init__(
        self, pool: JobPool[Any], display: Display, memory: float, remote: bool, gpu_jobs: float = math.inf
    ) -> None:
        self._gpu_jobs, self._most_jobs = gpu_jobs, float(pool.size)
        self._pool, self._display, self._memory, self._remote = pool, display, memory, remote
        self._run_bytes: float | None = None  # This is the most that any run has needed.
        self._warnings: set[str] = set()

    @property
    def pace(self) -> str:
        return "one at a time" if self._pool.size == 1 else f"up to {self._pool.size} at once"

    @property
    def has_built_a_run(self) -> bool:
        return self._run_bytes is not None

    def call(self, work: Work) -> Any:
        """Return the result of one job, or raise its error. So the user's environment is made only where runs train."""
        self._pool.start(work)
        while True:
            for _, message in self._pool.poll():
                if isinstance(message, Ended):
                    if message.error is not None:
                        raise message.error
                    return message.result

    def stop(self, job: RunJob) -> None:
        self._pool.stop(job)

    def events(self, jobs: Iterator[RunJob], board: Board) -> Iterator[tuple[RunJob, Advanced | Ended]]:
        """Start each job when there is room for it, and yield its progress and its end.

        After a signal every run saves itself, and the signal is then raised. Runs that it cut short yield no end.
        """
        pool, signals = self._pool, StopRequest()
        signals.deferring = True
        with signals.listening(), self._display.live(board.panel):
            while True:
                while not signals.is_requested() and self._has_room() and (job := next(jobs, None)) is not None:
                    job.shipped = self._remote
                    pool.start(job)
                    board.show(job.name)
                if not pool.running:
                    break
                for job in pool.running if signals.is_requested() else ():
                    pool.stop(job)
                for job, message in pool.poll():
                    if isinstance(message, Built):
                        self._note(message)
                    elif isinstance(message, Piece):
                        receive(job.folder, message)
                    elif isinstance(message, Warned):
                        self._warn(job, message.message)
                    elif isinstance(message, Advanced):
                        board.show(job.name, message)
                        yield job, message
                    else:
                        ended = message.result is not None or not signals.is_requested()
                        board.remove(job.name, ended)
                        if ended:
                            yield job, message
        if signals.is_requested():
            signals.stop()

    def _note(self, built: Built) -> None:
        self._run_bytes = max(self._run_bytes or 0, built.memory)
        if built.on_gpu:
            self._most_jobs = min(self._most_jobs, self._gpu_jobs)

    def _has_room(self) -> bool:
        """The first run starts alone, so that a mistake is found once, and its memory is known before more start."""
        running = len(self._pool.running)
        if self._run_bytes is None or not running:
            return not running
        return running < self._most_jobs and (running + 1) * self._run_bytes <= self._memory

    def _warn(self, job: RunJob, message: str) -> None:
        if message not in self._warnings:  # Most are the same for every run.
            self._warnings.add(message)
            logger.warning("%s: %s", job.name, message)


@contextmanager
def scheduling(
    config: RunConfig, jobs: Jobs, runs: int, display: Display, cluster: Cluster | None = None
) -> Iterator[Scheduler]:
    """Start the workers for `runs` runs like that of `config`, here or on a cluster."""
    if os.name != "posix":
        raise ConfigError("Seeds and sweeps need Linux or macOS. On Windows, train one run at a time, or use WSL.")
    if torchrun_world_size() > 1:
        raise ConfigError("Seeds and sweeps start their own processes, so run them without torchrun.")
    cores = config.learners * (1 if config.threads == "auto" else config.threads)
    if config.cluster in (None, "local"):
        cores += config.workers * (1 if config.worker_cores == "auto" else config.worker_cores)
    with ExitStack() as stack:
        memory, gpu_jobs, variables = math.inf, math.inf, list[dict[str, str]]()
        if cluster is not None and not cluster.private:
            gpus = config.learners * (config.device == "cuda")
            size = min(runs, max(1, cluster.capacity(cores, gpus)) if jobs == "auto" else jobs)
            workers = cluster.start_workers(_names(size), cores, cores, gpus, HOST_SECONDS, config.max_restarts)
        else:
            variables = _gpu_shares(config)
            if jobs == "auto":
                memory = MEMORY_SHARE * hardware.memory_bytes("cpu")
                gpu_jobs = len(variables) or math.inf
                # With `device=auto`, only the first run shows whether they take a GPU.
                most = gpu_jobs if config.device == "cuda" else math.inf
                jobs = max(1, int(min(usable_cores() // cores, memory / PROCESS_BYTES, most)))
            size = min(runs, jobs)
            cores = max(1, usable_cores() // size)
            if cluster is None:
                workers = LocalWorkerGroup(_names(size), cores, HOST_SECONDS)
            else:
                workers = cluster.start_workers(_names(size), cores, 0, 0, HOST_SECONDS, config.max_restarts)
        stack.callback(workers.close, 0)
        own = [variables[number % len(variables)] if variables else {} for number in range(size)]
        yield Scheduler(JobPool(workers, own, [RunJob.__module__]), display, memory, cluster is not None, gpu_jobs)


def _gpu_shares(config: RunConfig) -> list[dict[str, str]]:
    """Return the variables that show a worker only its own GPUs, for as many workers as there are GPUs for."""
    if hardware.choose_device(config.device) != "cuda":
        return []
    gpus, each = visible_gpus(), config.learners
    starts = range(0, max(1, len(gpus) - each + 1), each)
    return [{VISIBLE: ",".join(gpus[start : start + each])} for start in starts]


def _names(size: int) -> list[str]:
    return [f"The worker for job {number}" for number in range(1, size + 1)]
