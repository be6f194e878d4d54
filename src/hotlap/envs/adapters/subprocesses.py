"""Gymnasium environments that each step in a process of their own.

Gymnasium's AsyncVectorEnv waits without a deadline while it starts and closes, and can't say which process died.
"""

import atexit
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector.utils import CloudpickleWrapper

from hotlap.distributed.outcomes import answers_in
from hotlap.envs.adapters.base import saved_state
from hotlap.envs.adapters.gym import GymEnvs, Outcome, SingleEnv
from hotlap.envs.calls import call_copy, encode_call
from hotlap.envs.global_generators import generator_states, restore_generators, seed_generators
from hotlap.errors import HotlapError, RunError

DEADLINE_SECONDS = 600.0
CLOSE_SECONDS = 5.0


class SubprocessEnvs(GymEnvs):
    """Gives the same transitions as `GymEnvs`. `example` is read for its spaces, and is neither stepped nor closed."""

    def __init__(self, make_env: Callable[[], Any], example: gymnasium.Env, copies: int) -> None:
        super().__init__([example] * copies)
        self._workers: list[_Worker] = []
        atexit.register(self.close)  # or multiprocessing would wait for them at exit
        try:
            for slot in range(copies):
                self._workers.append(_Worker(make_env, slot, self.spec.mask_width))
            self._answers()
        except BaseException:
            self.close()
            raise

    def _reset_each(self, seeds: Sequence[int]) -> Iterable[tuple[Any, Any]]:
        return self._call(_reset, seeds)

    def _step_each(self, actions: Sequence[Any]) -> Iterable[Outcome]:
        return self._call(SingleEnv.step, actions)

    def state_dict(self) -> dict[str, Any] | None:
        if any(worker.busy for worker in self._workers):
            return None
        states = self._call(_save, [None] * self.spec.slots)
        if any(state is None for state in states):
            return None
        return {"envs": states, "generators": self._call(_save_generators, [None] * self.spec.slots)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._call(_load, state["envs"])
        if "generators" in state:
            self._call(_load_generators, state["generators"])

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return answers_in(self._call(_call_copy, [encode_call(name, args, kwargs)] * self.spec.slots))

    def _call(self, function: Callable[[Any, Any], Any], arguments: Iterable[Any]) -> list[Any]:
        for worker, argument in zip(self._workers, arguments, strict=True):
            worker.send((function, argument))
        return self._answers()

    def _answers(self) -> list[Any]:
        deadline = time.monotonic() + DEADLINE_SECONDS
        return [worker.receive(deadline) for worker in self._workers]

    def close(self) -> None:
        """Gives the processes a moment to close their environments, and kills what is left."""
        atexit.unregister(self.close)
        workers, self._workers = self._workers, []
        try:
            for worker in workers:
                worker.send(None)
            deadline = time.monotonic() + CLOSE_SECONDS
            for worker in workers:
                worker.finish(deadline)
        finally:
            for worker in workers:
                worker.kill()


class _Worker:
    def __init__(self, make_env: Callable[[], Any], slot: int, mask_width: int) -> None:
        self._name, self.busy = f"The environment in subprocess {slot}", True
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            seed = np.random.randint(2**31)
            arguments = (CloudpickleWrapper(make_env), seed, mask_width, theirs)  # so that lambdas pickle too
            self._process = multiprocessing.Process(
                target=_serve, args=arguments, name=f"hotlap-env-{slot}", daemon=True
            )
            self._process.start()

    def send(self, request: Any) -> None:
        self.busy = True
        with suppress(ConnectionError):  # `receive` reports a dead process
            self._pipe.send_bytes(pickle.dumps(request))  # `send` would move tensors to shared memory

    def receive(self, deadline: float) -> Any:
        try:
            # A simulator that the environment started may hold the pipe open, so silence doesn't prove life.
            while not self._pipe.poll(0.1):
                if not (self._process.is_alive() or self._pipe.poll()):
                    raise EOFError
                if time.monotonic() > deadline:
                    raise RunError(f"{self._name} did not answer within {DEADLINE_SECONDS:g} s.")
            failure, answer = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join(1)
            code = self._process.exitcode
            how = f"from signal {-code}" if code is not None and code < 0 else f"with exit status {code}"
            raise RunError(f"{self._name} died {how}.") from None
        if failure:
            raise RunError(f"{self._name} failed. {failure}")
        self.busy = False
        return answer

    def finish(self, deadline: float) -> None:
        """Reads on until the process ends, since an unread answer could block it."""
        with suppress(EOFError, ConnectionError):
            while self._pipe.poll(max(deadline - time.monotonic(), 0)):
                self._pipe.recv_bytes()

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()


def _serve(make_env: Callable[[], Any], seed: int, mask_width: int, pipe: Any) -> None:
    _set_up_process(seed)
    try:
        with closing(make_env()) as env:
            single = SingleEnv(env, mask_width)
            pipe.send_bytes(pickle.dumps((None, None)))
            while (request := pickle.loads(pipe.recv_bytes())) is not None:
                function, argument = request
                try:
                    answer = pickle.dumps((None, function(single, argument)))
                except Exception as error:  # told before closing, which may fail or hang too
                    answer = _failure(error)
                pipe.send_bytes(answer)
    except Exception as error:
        with suppress(ConnectionError):
            pipe.send_bytes(_failure(error))


def _failure(error: Exception) -> bytes:
    """As text, since not every exception survives pickling."""
    return pickle.dumps((str(error) if isinstance(error, HotlapError) else traceback.format_exc().rstrip(), None))


def _set_up_process(seed: int) -> None:
    # Signals often reach the whole process group. The run decides when to stop, and saves these environments first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    multiprocessing.current_process().daemon = False  # so that the environment may start processes too
    torch.set_num_threads(1)  # a forked thread pool would hang
    seed_generators(seed)  # or forked copies would all draw the same numbers


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _reset(single: SingleEnv, seed: int) -> tuple[Any, Any]:
    seed_generators(seed)
    return single.reset(seed)


def _call_copy(single: SingleEnv, call: bytes) -> bytes:
    return call_copy(call, single.env)


def _save_generators(*_: Any) -> dict[str, Any]:
    return generator_states()


def _load_generators(_: SingleEnv, states: dict[str, Any]) -> None:
    restore_generators(states)


def _save(single: SingleEnv, _: None) -> Any:
    return saved_state(single.env)


def _load(single: SingleEnv, state: Any) -> None:
    single.env.load_state_dict(state)
