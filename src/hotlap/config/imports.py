"""A user's code by name, as `package.module:name`."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotlap.errors import ConfigError, suggest


def search_working_folder() -> None:
    """Let imports find the user's modules. An installed command, unlike `python -m`, doesn't look where it started."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_named(name: str, kind: str) -> Callable[..., Any]:
    """Import a function or a class by its name. `kind` says, for messages, what should follow the colon."""
    module_name, _, attributes = name.partition(":")
    if module_name.endswith(".py") or not all(
        part.isidentifier() for part in (*module_name.split("."), *attributes.split("."))
    ):
        raise ConfigError(f"'{name}' is not of the form package.module:{kind}, which has no '.py' and no slashes.")
    search_working_folder()
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Can't import '{name}': no module named '{error.name}'.") from None
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise ConfigError(f"Can't import '{name}': there is no '{attribute}'. {suggest(attribute, public)}")
        found = getattr(found, attribute)
    if not callable(found):
        raise ConfigError(f"'{name}' must be a function or class, not a {type(found).__name__}.")
    return found


def function_name(function: Any) -> str:
    """Return the name by which a function is kept in a run's settings. That of a script's own is `__main__:NAME`."""
    if isinstance(function, str) and ":" in function:
        return function
    if not callable(function):
        raise ValueError("expected a function, or its name as package.module:function")
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not function:
        raise ConfigError(
            f"A run keeps a function by its name, and {function!r} has none that can be imported. Define it with `def` "
            "at the top level of a module, and give any arguments as settings beside it."
        )
    return f"{module}:{name}"


def with_functions_named(values: Any) -> Any:
    """Return a tree of settings with the name of each function in its place."""
    if isinstance(values, dict):
        return {key: with_functions_named(value) for key, value in values.items()}
    if isinstance(values, list):
        return [with_functions_named(value) for value in values]
    return function_name(values) if callable(values) else values


def importable_name(code: Any) -> str | None:
    """Return the name by which another process can import this function or class, if there is one."""
    module, name = getattr(code, "__module__", "__main__"), getattr(code, "__qualname__", "")
    reachable = module != "__main__" and getattr(sys.modules.get(module), name, None) is code
    return f"{module}:{name}" if reachable else None
