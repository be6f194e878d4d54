"""The requests that a managed process answers, and the one that makes a new interpreter resemble this one."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import gymnasium

from hotlap.distributed.messages import UNPICKLABLE, decode, encode
from hotlap.ops.global_generators import seed_generators

Message = tuple[str, Any, tuple[Any, ...]]


def run_function(function: Callable[..., Any], *arguments: Any) -> Message:
    """Ask for the result of `function(*arguments)`."""
    return "function", function, arguments


def host_object(make: Callable[..., Any], *arguments: Any) -> Message:
    """Ask the process to keep the object `make(server, *arguments)`, for later requests to call."""
    return "host", make, arguments


def call_method(name: str, *arguments: Any) -> Message:
    """Ask for the result of a method of the hosted object."""
    return "method", name, arguments


def preparation(seeds: Iterable[int]) -> list[memoryview]:
    """Return a request for each seed, which seeds the global generators and copies Gymnasium's registry.

    The user's script may have called `gymnasium.register`, and a new interpreter doesn't run that script.
    """
    registry = {}
    for name, spec in gymnasium.registry.items():
        with suppress(*UNPICKLABLE):
            registry[name] = bytes(encode(spec))
    return [encode(run_function(_prepare, registry, seed)) for seed in seeds]


def _prepare(registry: dict[str, bytes], seed: int) -> None:
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name, entry in registry.items():
        with suppress(Exception):  # an entry that can't be imported matters only if it is made
            gymnasium.registry[name] = decode(entry)
    seed_generators(seed)
