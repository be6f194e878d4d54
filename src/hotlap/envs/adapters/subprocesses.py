"""Gymnasium environments that each step in a process of their own.

Gymnasium's AsyncVectorEnv waits without a deadline while it starts and closes, and can't say which process died.
"""

import atexit
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from hotlap.distributed.launchers import Child
from hotlap.distributed.messages import decode, encode_by_reference
from hotlap.distributed.outcomes import answers_in
from hotlap.distributed.processes import Process, Processes
from hotlap.distributed.requests import call_method
from hotlap.distributed.serving import Server
from hotlap.envs.adapters.base import saved_state
from hotlap.envs.adapters.gym import GymEnvs, Outcome, SingleEnv
from hotlap.envs.adapters.true_scores import restore_totals, running_totals
from hotlap.envs.calls import call_copy, encode_call_for_children
from hotlap.ops.global_generators import generator_states, restore_generators, seed_generators

DEADLINE_SECONDS = 600.0
CLOSE_SECONDS = 5.0


class SubprocessEnvs(GymEnvs):
    """Gives the same transitions as `GymEnvs`. `example` is read for its spaces, and is neither stepped nor closed."""

    def __init__(self, make_env: Callable[[], Any], example: gymnasium.Env, copies: int) -> None:
        super().__init__([example] * copies)
        self._processes = Processes(self._start(make_env, slot) for slot in range(copies))
        atexit.register(self.close)  # or multiprocessing would wait for them at exit
        try:
            self._processes.answers()
        except BaseException:
            self.close()
            raise

    def _start(self, make_env: Callable[[], Any], slot: int) -> Process:
        make_copy = partial(_HostedCopy, make_env, np.random.randint(2**31), self.spec.mask_width)
        child = Child(f"hotlap-env-{slot}", make_copy)
        return Process(f"The environment in subprocess {slot}", child, DEADLINE_SECONDS)

    def keep_for_hindsight(self, goal_groups: Sequence[str], info_names: Sequence[str]) -> None:
        super().keep_for_hindsight(goal_groups, info_names)
        self._ask("keep_terminal_obs")

    def _reset_each(self, seeds: Sequence[int]) -> Iterable[tuple[Any, Any]]:
        return self._ask("seed_and_reset", seeds)

    def _step_each(self, actions: Sequence[Any]) -> Iterable[Outcome]:
        return self._ask("step", actions)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._processes.idle:  # a step failed or was interrupted
            return None
        states, generators, totals = map(list, zip(*self._ask("save"), strict=True))
        if any(state is None for state in states):
            return None
        return {"envs": states, "generators": generators} | ({} if self._scores is None else {"totals": totals})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Copies that were saved without subprocesses had no generators of their own.
        nothing = [None] * self.spec.slots
        self._ask("load", state["envs"], state.get("generators", nothing), state.get("totals", nothing))

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return answers_in(self._ask("call", [encode_call_for_children(name, args, kwargs)] * self.spec.slots))

    def _ask(self, method: str, *arguments: Iterable[Any]) -> list[Any]:
        """Call a method of every copy. Each of `arguments` has one value for each copy."""
        rows = zip(*arguments, strict=True) if arguments else [()] * self.spec.slots
        self._processes.send(encode_by_reference(call_method(method, *row)) for row in rows)
        return list(map(decode, self._processes.answers()))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._processes.close(CLOSE_SECONDS)


class _HostedCopy(SingleEnv):
    """The environment in one subprocess, with that process's global generators."""

    def __init__(self, make_env: Callable[[], Any], seed: int, mask_width: int, server: Server) -> None:
        seed_generators(seed)  # or forked copies would all draw the same numbers
        super().__init__(server.resources.enter_context(closing(make_env())), mask_width)

    def seed_and_reset(self, seed: int) -> tuple[Any, Any]:
        seed_generators(seed)
        return self.reset(seed)

    def save(self) -> tuple[Any, dict[str, Any], list[Any]]:
        return saved_state(self.env), generator_states(), running_totals(self.env)

    def load(self, state: Any, generators: dict[str, Any] | None, totals: list[Any] | None) -> None:
        self.env.load_state_dict(state)
        if totals is not None:
            restore_totals(self.env, totals)
        if generators is not None:
            restore_generators(generators)

    def call(self, call: bytes) -> bytes:
        return call_copy(call, self.env)
