"""The collector that a worker process hosts for a `Pool`."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.gpus import gpu_switches
from hotlap.accel.hardware import keep_freed_memory
from hotlap.collect import base
from hotlap.collect.episodes import Totals
from hotlap.collect.turns import make_collector
from hotlap.data.batch import Batch
from hotlap.distributed import heartbeat
from hotlap.distributed.messages import decode
from hotlap.distributed.outcomes import outcome_of
from hotlap.distributed.serving import Server
from hotlap.envs.protocol import Env
from hotlap.envs.spec import Spec
from hotlap.envs.tables import Tables
from hotlap.nn.policy import Policy


class Worker:
    """The pool calls `open` and `start` once each, and then the other public methods in any order."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._files_read: set[str] | None = set()  # None once the set-up is over
        sys.addaudithook(self._count_file)

    def open(self, opened: Callable[[], AbstractContextManager[Env]]) -> tuple[Spec, int | None]:
        """Make the environment, and return its spec and its agents' time limit."""
        self._env = self._server.resources.enter_context(opened())
        return self._env.spec, self._env.agent_time_limit

    def start(self, policy: Policy, horizon: int, segment: int, seed: int, accel: dict[str, Any], threads: int) -> bool:
        """Make the collector, which resets the environment, and return whether that gives action masks."""
        torch.set_num_threads(threads)
        keep_freed_memory()
        accelerator = Accelerator(**accel)
        if accelerator.device.type == "cuda":
            self._server.resources.enter_context(gpu_switches(accel["precision"]))
        accelerator.compile.announce = self._server.report
        policy.spec = policy.spec.model_copy(update={"slots": self._env.spec.slots})
        self._policy = policy
        self._weights = list(policy.to(accelerator.device).acting_state().values())
        self._collector = make_collector(self._env, policy, horizon, accelerator, seed, segment, self._server.beat)
        return policy.spec.masked

    def collect(self, weights: list[Tensor]) -> tuple[Batch, Totals]:
        """Collect one rollout with these weights, and return it with the totals of the episodes that ended in it."""
        self._files_read = None
        for own, new in zip(self._weights, weights, strict=True):
            own.copy_(new)  # in place, where the compiled step reads them
        return self._collector.next(), self._collector.finished

    def call_envs(self, call: bytes) -> bytes:
        """Make an encoded call of the environments' method, and return its outcome."""
        return outcome_of(lambda: self._env.call_envs(*decode(call)))

    def catch_up(self, env_state: dict[str, Any] | None, calls: list[bytes], league: dict[str, Any] | None) -> None:
        """Bring a replacement's environment to where the lost one was in its curriculum."""
        if isinstance(self._env, Tables):
            if league is not None and self._env.league is not None:
                self._env.league.restore(league, self._policy)
            env_state = env_state if env_state and self._env.can_restore(env_state) else None
        if env_state is not None:
            self._env.load_state_dict(env_state)
        for call in calls:
            self._env.call_envs(*decode(call))
            heartbeat.beat()
        if env_state is not None or calls or league:
            self._collector.restart_episodes()

    def save(self) -> dict[str, Any]:
        return self._collector.state_dict()

    def load(self, state: dict[str, Any]) -> None:
        base.logger.disabled = True  # the pool warns once for all workers if episodes restart
        self._collector.load_state_dict(state)

    def _count_file(self, event: str, arguments: tuple[Any, ...]) -> None:
        """During set-up, opening one more file to read is progress, be it a module or a part of a data set.

        Each file counts once, so a loop that polls one still has a deadline.
        """
        if event == "open" and self._files_read is not None:
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_RDWR) and (name := str(path)) not in self._files_read:
                self._files_read.add(name)
                heartbeat.beat()
