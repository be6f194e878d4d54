"""The arguments of a function that makes an environment: those that it takes, and those that it already has."""

import hashlib
import inspect
import json
import re
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any

from hotlap.errors import ConfigError, suggest


def unwrapped(factory: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the function inside any number of `partial`s, and the arguments that they bind, by name."""
    positional: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(factory, partial):
        factory, positional, keywords = factory.func, factory.args + positional, factory.keywords | keywords
    names = [name for name, each in signature_of(factory).parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return factory, dict(zip(names, positional, strict=False)) | keywords


def digest(value: Any) -> str:
    """Hash a value, which may be a secret. Objects' addresses are left out, so that every process gets the same."""
    if isinstance(value, list | tuple):
        text = json.dumps(list(map(digest, value)))
    else:
        text = re.sub(r" at 0x[\da-fA-F]+", "", repr(sorted(map(repr, value)) if isinstance(value, Set) else value))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # a compiled extension's class or function may have none
        return inspect.signature(lambda **_: None)


def check_keywords(env: Mapping[str, Any], owner: str, *functions: Callable[..., Any]) -> None:
    parameters = [parameter for function in functions for parameter in signature_of(function).parameters.values()]
    known = {f"env.{each.name}" for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    for key in (f"env.{name}" for name in env):
        if key not in known:
            hint = suggest(key, known - {"env.id"}) if known else "It takes no arguments."
            raise ConfigError(f"Unknown key '{key}' for {owner}. {hint}") from None
