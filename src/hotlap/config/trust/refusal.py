"""The refusal of a run that is not known to be the user's, with the call that would open it."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from hotlap.config.modules import SETTINGS
from hotlap.config.overrides import as_tree
from hotlap.errors import ConfigError

_CALLS = "If you trust them, name them in the call:\n  "
# Text that KEY=VALUE reads as itself. Its colon, dot or slash rules out words such as `off` and `null`.
_PLAIN = re.compile(r"[A-Za-z_/][\w/-]*[:./][\w:./-]*\w|\d+(\.\d+){3}:\d+", re.ASCII)


class UntrustedRun(ConfigError):
    """A run names something that the user has not vouched for. `words` are the KEY=VALUE arguments that would."""

    words: Sequence[str] = ()

    def repeating(self, arguments: Sequence[str]) -> ConfigError:
        """Return the same refusal for a command line, which it repeats with those words added."""
        call = ["hotlap", *arguments, *(word for word in self.words if word not in arguments)]
        return ConfigError(f"{str(self).partition(_CALLS)[0]}{_CALLS}{shlex.join(call)}")


def refusal(command: str, run: Path, unnamed: Mapping[str, Any]) -> UntrustedRun:
    """Return the error for `eval` or `resume`. The keys of `unnamed` are modules' roles and settings' dotted keys."""
    words, calls = words_for(unnamed), [_python_call(command, run, unnamed)]
    if unnamed.get("target", "") is not None:
        calls.insert(0, shlex.join(["hotlap", command, str(run), *words]))
    error = UntrustedRun(
        f"There is no record that you trained {run} with the code, arguments or address that its config.yaml names, "
        "and opening it would use them. What you name to `resume` is recorded, even for a finished run. "
        + _CALLS
        + "\n  ".join(calls)
    )
    error.words = words
    return error


def words_for(unnamed: Mapping[str, Any]) -> list[str]:
    """Return the KEY=VALUE arguments that name these things."""
    words = []
    for key, value in unnamed.items():
        if isinstance(value, dict) and all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in value):
            words += [f"{key}.{name}={_as_value(each)}" for name, each in value.items()]
        elif value is not None:  # a function without a name has no command line
            words.append(f"{'.'.join(SETTINGS.get(key, [key]))}={_as_value(value)}")
    return words


def refusal_of_seeds(folder: Path, unnamed: Mapping[str, Any]) -> UntrustedRun:
    """Return the error for resuming a folder in which some seeds have yet to start. The keys are dotted."""
    words = words_for(unnamed)
    error = UntrustedRun(
        f"There is no record that you started {folder} with the code, arguments or address that it names, and starting "
        f"its other seeds would use them. {_CALLS}{shlex.join(['hotlap', 'resume', str(folder), *words])}"
    )
    error.words = words
    return error


def _python_call(command: str, run: Path, unnamed: Mapping[str, Any]) -> str:
    arguments = [ascii(str(run))]
    if "target" in unnamed:
        arguments.append("make_env" if unnamed["target"] is None else ascii(unnamed["target"]))
    keywords = {
        "env": unnamed.get("env"),
        "imitate": unnamed.get("imitate.env") and {"env": unnamed["imitate.env"]},
        "modules": {role: unnamed[role] for role in SETTINGS if role in unnamed},
        "cluster": unnamed.get("cluster"),
        "eval_env": unnamed.get("eval_env"),
        **as_tree({key: value for key, value in unnamed.items() if key.startswith("earlier.")}),
    }
    arguments += [f"{name}={value!a}" for name, value in keywords.items() if value]
    return f"hotlap.{'evaluate' if command == 'eval' else command}({', '.join(arguments)})"


class _EscapingDumper(yaml.SafeDumper):
    """Double quotes keep text on one line, and escape all that could move a terminal's cursor or hide a word."""


_EscapingDumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def _as_value(value: Any) -> str:
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    # Inside a list, a number gets no mark for the document's end.
    return yaml.dump([value], Dumper=_EscapingDumper, default_flow_style=True, width=math.inf).strip()[1:-1]
