"""Calling a method of the user's environments by its name, as a curriculum does."""

import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hotlap.distributed.messages import Encoder, decode, encode, encode_by_reference, encode_user_code
from hotlap.distributed.outcomes import outcome_of
from hotlap.envs.adapters.wrappers import layers
from hotlap.errors import ConfigError, Lost

# A collector would not notice these calls, and would record transitions that never happened.
RESERVED = ("reset", "step", "close")
MAX_HISTORY_BYTES = 64_000_000


def find_method(env: Any, name: str) -> Callable[..., Any] | None:
    """Return the method from the outermost wrapper that has it, or else from the environment itself."""
    found = (getattr(layer, name, None) for layer in [*layers(env), getattr(env, "unwrapped", env)])
    return next(filter(callable, found), None)


def call_each(envs: Iterable[Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Call the method of each environment and return the answers. If one lacks the method, none is called."""
    if name in RESERVED:
        raise ConfigError(f"call_envs can't call '{name}', because the run resets, steps and closes its environments.")
    methods = []
    for env in envs:
        if (method := find_method(env, name)) is None:
            kind = type(getattr(env, "unwrapped", env)).__name__
            raise ConfigError(f"The environment, {kind}, has no method '{name}', and neither has any of its wrappers.")
        methods.append(method)
    return [method(*args, **kwargs) for method in methods]


def encode_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], encoder: Encoder = encode) -> bytes:
    """Pack a call for another process."""
    return bytes(encode_user_code(f"call of '{name}'", (name, args, kwargs), encoder))


def encode_call_for_children(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    """Pack a call for subprocesses. The script's classes travel as the factory's did, or would be doubled."""
    forked = multiprocessing.get_start_method() == "fork"
    return encode_call(name, args, kwargs, encode_by_reference if forked else encode)


def call_copy(call: bytes, env: Any) -> bytes:
    """Make an encoded call of one environment in a subprocess, and return the outcome."""
    return outcome_of(lambda: call_each([env], *decode(call)), encode_by_reference)


class CallHistory:
    """The calls so far, which an environment that replaces a lost one repeats to reach the same point of a curriculum.

    Every call is kept, since only the user knows which ones set a level and which ones raise it.
    """

    def __init__(self) -> None:
        self._calls: list[bytes] = []
        self._size = 0

    def add(self, call: bytes) -> None:
        self._size += len(call)
        if self._size > MAX_HISTORY_BYTES:
            self._calls.clear()
        else:
            self._calls.append(call)

    def calls(self) -> list[bytes]:
        """Return the encoded calls, oldest first, unless they were too many to keep."""
        if self._size > MAX_HISTORY_BYTES:
            raise Lost(
                "An environment was lost, and a new one can't catch up, because the arguments of call_envs have passed "
                f"{MAX_HISTORY_BYTES // 10**6} MB in all and are no longer kept."
            )
        return self._calls
