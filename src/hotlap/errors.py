"""The errors that hotlap raises on purpose. Their messages stand alone, so the command line shows no traceback."""

import difflib
import importlib.util
import re
import shlex
from collections.abc import Iterable


class HotlapError(Exception):
    """The base class of every error that hotlap raises on purpose."""


class ConfigError(HotlapError, ValueError):
    """The call or the settings have a mistake. The command line exits with status 2."""


class RunError(HotlapError, RuntimeError):
    """Something failed while running. The command line exits with status 1."""


class GuardError(RunError):
    """A number that is not finite was stopped before it reached a simulator or the weights."""


class Lost(RunError):
    """A process died or hung, as opposed to raising an error."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice nearest to a mistyped word or, if none is near, all of them."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def escaped(message: str) -> str:
    """Return a message with its control characters escaped for a terminal, as it may quote someone else's file."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], message)


def require_extra(extra: str, *modules: str) -> None:
    """Raise a `ConfigError` with the command that installs the extra, if one of its modules is missing."""
    for module in modules:
        # A plain folder of that name, such as the `wandb` of earlier runs, is found too, but has no origin.
        if getattr(importlib.util.find_spec(module), "origin", None) is None:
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
