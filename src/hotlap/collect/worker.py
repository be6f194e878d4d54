"""What a spawned collector or learner runs. It answers each request with "done" or "failed", and then the details."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.hardware import keep_freed_memory
from hotlap.collect import base
from hotlap.collect.turns import make_collector
from hotlap.data.batch import Batch
from hotlap.distributed import heartbeat
from hotlap.distributed.messages import decode, encode
from hotlap.distributed.outcomes import outcome_of
from hotlap.envs.global_generators import seed_generators
from hotlap.envs.protocol import Env
from hotlap.envs.spec import Spec
from hotlap.errors import HotlapError
from hotlap.nn.policy import Policy

HEARTBEAT_SECONDS = 0.2


class Worker:
    """Its public methods are the requests, in the order in which they first come."""

    def __init__(self, tell: Callable[[str], None], resources: ExitStack) -> None:
        self._send, self._resources, self._next_beat, self._state = tell, resources, 0.0, "working"
        self._files_read: set[str] | None = set()  # None once the set-up is over
        resources.enter_context(heartbeat.listening(self._beat))
        sys.addaudithook(self._audit)

    def prepare(self, registry: dict[str, bytes], seed: int) -> None:
        """registry: what the learner's program has registered with Gymnasium."""
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for name, entry in registry.items():
            with suppress(Exception):  # one that can't be imported matters only if it is made
                gymnasium.registry[name] = decode(entry)
        seed_generators(seed)

    def call(self, function: Callable[[], None]) -> None:
        """All that a learner is asked."""
        self._files_read = None
        function()

    def open(self, opened: Callable[[], AbstractContextManager[Env]]) -> tuple[Spec, Any]:
        self._env = self._resources.enter_context(opened())
        return self._env.spec, self._env.agent_time_limit

    def start(self, policy: Policy, horizon: int, segment: int, seed: int, accel: dict[str, Any], threads: int) -> bool:
        """Returns whether the environment gives masks."""
        torch.set_num_threads(threads)
        keep_freed_memory()
        accelerator = Accelerator(**accel)
        accelerator.compile.announce = self._tell
        policy.spec = policy.spec.model_copy(update={"slots": self._env.spec.slots})
        self._weights = list(policy.to(accelerator.device).acting_state().values())
        self._collector = make_collector(self._env, policy, horizon, accelerator, seed, segment, self._beat)
        return policy.spec.masked

    def collect(self, weights: list[Tensor]) -> tuple[Batch, list[float]]:
        self._files_read = None
        for own, new in zip(self._weights, weights, strict=True):
            own.copy_(new)  # in place, where the compiled step reads them
        return self._collector.next(), self._collector.finished

    def call_envs(self, call: bytes) -> bytes:
        return outcome_of(lambda: self._env.call_envs(*decode(call)))

    def catch_up(self, env_state: dict[str, Any] | None, calls: list[bytes]) -> None:
        """Bring a replacement's environment to where the lost one was in its curriculum."""
        if env_state is not None:
            self._env.load_state_dict(env_state)
        for call in calls:
            self._env.call_envs(*decode(call))
            heartbeat.beat()
        if env_state is not None or calls:
            self._collector.restart_episodes()

    def save(self) -> dict[str, Any]:
        return self._collector.state_dict()

    def load(self, state: dict[str, Any]) -> None:
        base.logger.disabled = True  # the learner says it once for all
        self._collector.load_state_dict(state)

    def _tell(self, state: str) -> None:
        self._state = state
        self._send(state)

    def _beat(self) -> None:
        """Renew the deadline, after a step of the environment or a piece of its set-up."""
        # Compiling has a longer deadline of its own, and another thread could write into the middle of an answer.
        due = (now := time.monotonic()) >= self._next_beat
        if due and self._state == "working" and threading.current_thread() is threading.main_thread():
            self._next_beat = now + HEARTBEAT_SECONDS
            self._send("working")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """During set-up, opening one more file to read is progress, be it a module or a part of a data set.

        Each file counts once, so a loop that polls one still has a deadline.
        """
        if event == "open" and self._files_read is not None:
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_RDWR) and (name := str(path)) not in self._files_read:
                self._files_read.add(name)
                heartbeat.beat()


def serve(pipe: Connection) -> None:
    def send(state: str, *details: Any) -> None:
        for message in [memoryview(state.encode()), *map(encode, details)]:
            pipe.send_bytes(message)

    with ExitStack() as resources, suppress(EOFError, ConnectionError):  # the learner closes the pipe to say stop
        worker = Worker(send, resources)
        while True:
            request = pipe.recv_bytes()
            try:
                method, arguments = decode(request)
                send("working")
                send("done", getattr(worker, method)(*arguments))
            except BaseException as error:  # as text, since not every exception survives pickling
                known = isinstance(error, HotlapError)
                send("failed", (type(error), str(error)) if known else (None, traceback.format_exc().rstrip()))
                return


def _die_with_learner() -> subprocess.Popen[bytes]:
    """Standard input ends when the learner does. A process watches it, as a hung environment could block a thread."""
    watcher = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"])  # the whole group, with any simulator in it
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return watcher


def main() -> None:
    pipe, stack_file = map(int, sys.argv[1:])
    _watcher = _die_with_learner()
    for descriptor in (pipe, stack_file):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_file, all_threads=False)
    serve(Connection(pipe))
    sys.stdout.flush()
    os._exit(0)  # unloading PyTorch would keep the learner waiting


if __name__ == "__main__":
    main()
