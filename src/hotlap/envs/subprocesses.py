"""Gymnasium environments that each step in a process of their own."""

import copy
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from hotlap.envs.adapter import saved_state
from hotlap.envs.gym import GymVectorEnv
from hotlap.envs.spec import MASK
from hotlap.errors import RunError

DEADLINE_SECONDS = 600.0
CLOSE_SECONDS = 5.0


class SubprocessEnvs(GymVectorEnv):
    """Gives the same transitions as `GymEnvs`."""

    def __init__(self, make_env: Callable[[], Any], copies: int) -> None:
        with _explained():
            self._pool = AsyncVectorEnv(
                [partial(_Remote, make_env)] * copies,
                shared_memory=False,  # it can't hold every dtype, and leaks if killed
                copy=False,
                autoreset_mode=AutoresetMode.SAME_STEP,
            )
        try:
            super().__init__(self._pool)
        except BaseException:
            self.close()
            raise

    def _reset_all(self, seed: int) -> tuple[Any, Any]:
        with _explained():
            self._pool.reset_async(seed=seed)
            return self._pool.reset_wait(DEADLINE_SECONDS)

    def _step_all(self, actions: Any) -> tuple[Any, ...]:
        with _explained():
            self._pool.step_async(actions)
            return self._pool.step_wait(DEADLINE_SECONDS)

    def state_dict(self) -> dict[str, Any] | None:
        states = self._call("saved_state")
        return None if any(state is None for state in states) else {"envs": list(states)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pool.set_attr("restored_state", state["envs"])

    def _call(self, name: str) -> tuple[Any, ...]:
        with _explained():
            self._pool.call_async(name)
            return self._pool.call_wait(DEADLINE_SECONDS)

    def close(self) -> None:
        """Asks the idle processes to close their environments, and kills what is left."""
        pool, pool.closed = self._pool, True  # Gymnasium's own close waits without a deadline
        for pipe, process in zip(pool.parent_pipes, pool.processes, strict=True):
            if pipe is not None and process.is_alive():
                try:
                    pipe.send(("close", None))
                except OSError:
                    process.kill()
        for process in pool.processes:
            process.join(CLOSE_SECONDS)
            process.kill()
            process.join()


class _Remote(gymnasium.Wrapper):
    """Sends back only what hotlap reads."""

    def __init__(self, make_env: Callable[[], Any]) -> None:
        if multiprocessing.parent_process() is not None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run decides when to stop
            torch.set_num_threads(1)  # a forked thread pool would hang
        super().__init__(make_env())

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        with _with_traceback():
            obs, info = self.env.reset(**arguments)
        return obs, _mask_only(info)

    def step(self, action: Any) -> tuple[Any, ...]:
        with _with_traceback():
            obs, reward, terminated, truncated, info = self.env.step(action)
        kept = copy.deepcopy(obs) if truncated else obs  # the reset that follows may overwrite it
        return kept, getattr(reward, "item", lambda: reward)(), terminated, truncated, _mask_only(info)

    def saved_state(self) -> Any:
        return saved_state(self.env)

    restored_state = property(lambda self: None, lambda self, state: self.env.load_state_dict(state))


def _mask_only(info: dict[str, Any]) -> dict[str, Any]:
    return {MASK: info[MASK]} if info and info.get(MASK) is not None else {}


@contextmanager
def _with_traceback() -> Iterator[None]:
    """Only an error's text survives the way back."""
    try:
        yield
    except Exception:
        name = multiprocessing.current_process().name.rpartition("-")[2]
        raise RunError(f"The environment in subprocess {name} failed.\n{traceback.format_exc()}") from None


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except multiprocessing.TimeoutError:
        raise RunError(f"An environment's subprocess did not answer within {DEADLINE_SECONDS:g} s.") from None
    except (EOFError, ConnectionError):
        raise RunError("An environment's subprocess died. Set subprocesses=false to see why.") from None
