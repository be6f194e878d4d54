"""The errors that hotlap raises on purpose. Their messages stand alone, so the command line shows no traceback."""

import difflib
import importlib.util
import shlex
from collections.abc import Iterable


class HotlapError(Exception):
    """Base of hotlap's own errors."""


class ConfigError(HotlapError, ValueError):
    """A mistake in the call or the config (exit status 2)."""


class RunError(HotlapError, RuntimeError):
    """A failure while running (exit status 1)."""


class GuardError(RunError):
    """A number that is not finite, stopped before it reached a simulator or the weights."""


class Lost(RunError):
    """A process that died or hung, as opposed to one that raised an error."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word or, if none is near, all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"This needs {module}, from the '{extra}' extra (hotlap[{extra}]). "
                f'In a clone of hotlap, run: pip install ".[{extra}]"'
            )


def pass_again(what: str, name: str, key: str) -> str:
    """Return the message for a run that needs its own encoder, algorithm or teacher to be given again."""
    given, kind = ("{'teacher': ...}", "function") if what == "teacher" else ("...", "Class")
    argument = shlex.quote(f"{key}={f'package.module:{kind}' if name.startswith('<') else name}")
    return (
        f"This run has its own {what}, {name}, and a run folder holds no code. Pass it again: modules={given} in "
        f"Python, or {argument} on the command line."
    )
