"""Requests that carry the user's code to other processes."""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import gymnasium

from hotlap.distributed.messages import encode
from hotlap.errors import ConfigError

UNPICKLABLE = (pickle.PicklingError, TypeError, ValueError, RuntimeError)


def portable(what: str, method: str, *arguments: Any) -> memoryview:
    """`what` names the user's part of the arguments, for the message."""
    return encode_user_code(what, (method, arguments))


def encode_user_code(what: str, message: Any) -> memoryview:
    """Encode a message that holds objects of the user's. `what` names them if they can't be sent."""
    try:
        return encode(message)
    except UNPICKLABLE as error:
        raise ConfigError(
            f"The {what} is sent to other processes, but it holds something that can't be: "
            f"{error}. Make that inside it instead."
        ) from None


def preparation(seeds: Iterable[int]) -> list[memoryview]:
    """A first request for each seed. A script may have called `gymnasium.register`, and workers don't run it."""
    registry = {}
    for name, spec in gymnasium.registry.items():
        with suppress(*UNPICKLABLE):
            registry[name] = bytes(encode(spec))
    return [encode(("prepare", (registry, seed))) for seed in seeds]
