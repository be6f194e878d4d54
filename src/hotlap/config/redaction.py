"""What a report or a tracker may show of runs' settings and folders.

A secret can't be recognised, so this works the other way round: a value is shown only if it is known to be harmless.
"""

import getpass
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotlap.algos.ppo_config import PPOConfig

HIDDEN = "(hidden)"
# A report compares these like settings. They hold digests, from which a short secret could be guessed.
ENVIRONMENT, SPACES, INPUT_FILES, DATA_FILES = "environment", "spaces", "input files", "data files"
Settings = Mapping[str, Any]  # by dotted key

# These mark a name or a value as sensitive: the first anywhere in it, and the second as whole words.
SENSITIVE_PARTS = re.compile(
    "secret|passw|passphrase|passcode|pwd|token|cred(?!it)|auth|bearer|cookie|private|licen[cs]e|signature|webhook|"
    "mnemonic|(api|access|app|ssh)key|username|hostname|e-?mail"
)
SENSITIVE_WORDS = re.compile(
    "keys?|pass|pw|pin|otp|jwt|salt|sas|pat|psk|cert|session|users?|login|accounts?|headers?|hosts?|ip|addr|address|"
    "server|proxy|endpoint|ur[il]s?|dsn|conn|connection|[sp]k|gh[opsu]|hf|xox[abp]"
)
QUANTITIES = re.compile("n|num|max|min|count|size|len|length|dim|steps|seconds|reward|cost|penalty|rate|prob|scale")
# Such as `stairs`, `CartPole`, `Town03`, `AAPL`, `v1` or `8x8`, but not a random mix of letters and digits.
WORD = r"(?:[^\W\d_][^\W\d_A-Z]{0,13}(?:[A-Z][a-z]{2,13}){0,3}|[A-Z]{2,7})\d{0,2}|\d{1,4}(?:[a-zA-Z]\d{0,2})?"
PLAIN = re.compile(rf"(?:{WORD})(?:[-_ ](?:{WORD}))?|\d{{4}}-\d\d-\d\d|")
PLAIN_KEY = re.compile(rf"_*(?:{WORD})(?:[-_ /]+(?:{WORD}))*_*")
FILE_TYPE = re.compile(r"\.(csv|tsv|txt|jsonl?|ya?ml|toml|xml|mjcf|urdf|xodr|np[yz]|parquet|h5|pt|onnx)$", re.I)
CODE_NAME = re.compile(r"[\w.<>-]*(:[\w.<>/-]+)*")  # such as `tanh`, `gym:ALE/Pong-v5` or `package.module:Class`
HOME = re.compile(r"^(.*?/)??(home|Users)/[^/]+|^/root(?![^/])")


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings. A group stays one value if its name is sensitive or its keys are data, such as URLs."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        opens = isinstance(value, dict) and (not prefix or (not _sensitive(key) and all(map(_plain_key, value))))
        flat |= dotted(value, f"{prefix}{key}.") if opens else {prefix + key: value}
    return flat


def shown_settings(runs: Sequence[Settings]) -> dict[str, list[str]]:
    """Return each key's text for each run. Values that differ have different texts, even where they are hidden."""
    table: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for run in runs for key in run):
        values = [json.dumps(run[key], sort_keys=True) if key in run else None for run in runs]
        differs = len(set(values) - {None}) > 1
        texts: dict[str, str] = {}
        for run, value in zip(runs, values, strict=True):
            if value is not None and value not in texts:
                texts[value] = _shown(key, run, differs)
        numbered = dict(zip(texts, distinct(list(texts.values())), strict=True))
        name = key if all(map(_plain_key, key.split("."))) else f"{key.partition('.')[0]}.{HIDDEN} #{len(table)}"
        table[name] = ["" if value is None else numbered[value] for value in values]
    return table


def shown_values(run: Settings) -> dict[str, Any]:
    """Return what `shown_settings` shows of one run, with the numbers, flags and lists that it shows as themselves."""
    return {
        name: value if text == json.dumps(value, ensure_ascii=False) else text
        for (name, (text,)), value in zip(shown_settings([run]).items(), run.values(), strict=True)
    }


def distinct(texts: Sequence[str]) -> list[str]:
    """Number the texts that occur more than once."""
    totals = Counter(texts)
    numbers = {text: itertools.count(1) for text in totals}
    return [f"{text} #{next(numbers[text])}" if totals[text] > 1 else text for text in texts]


def run_names(folders: Sequence[Path]) -> list[str]:
    """Name each run by its path below the working folder, or else by as few of its last parts as tell it apart."""
    paths = [Path(_without_home(str(folder))) for folder in folders]
    names = []
    for folder, path in zip(folders, paths, strict=True):
        if path == folder and not path.is_absolute() and ".." not in path.parts:
            names.append(str(path))
            continue
        others, count = [other.parts for other in paths if other != path], 1
        while count < len(path.parts) and any(other[-count:] == path.parts[-count:] for other in others):
            count += 1
        names.append(str(Path(*path.parts[-count:])))
    return distinct(names)


class Scrubber:
    """Takes runs' sensitive values out of other text, such as a folder's name or an error's message."""

    def __init__(self, runs: Sequence[Settings]) -> None:
        found = {
            text
            for run in runs
            for key, value in run.items()
            if key == "cluster" or _is_users_own(key, run)
            for text in _sensitive_texts(value, _sensitive(key))
        }
        self.secrets = sorted((text for text in found if len(text) >= 6), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        return text


def _sensitive_texts(value: Any, under_sensitive_key: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _sensitive_texts(each, under_sensitive_key or _sensitive(key))
    elif isinstance(value, list):
        for each in value:
            yield from _sensitive_texts(each, under_sensitive_key)
    elif isinstance(value, str | int) and under_sensitive_key:
        yield str(value)
    elif isinstance(value, str) and not _plain_key(value):
        yield value


def _shown(key: str, run: Settings, differs: bool) -> str:
    value = run[key]
    if key in (SPACES, INPUT_FILES, DATA_FILES):
        return "kind"
    if key == ENVIRONMENT:
        name = value.rpartition(" ")[0]
        return name if all(map(CODE_NAME.fullmatch, name.split(" "))) and name else "function"
    if key == "branch" and (found := re.fullmatch(r"(.+)(:(?:\d+|best|last))", str(value))):
        return (_file_name(found[1]) or HIDDEN) + found[2]
    if key.startswith("earlier.") and isinstance(value, dict):  # A stage that `dotted` left whole has its `env` inside.
        return HIDDEN
    if _is_users_own(key, run):
        # A recipe's words are mostly choices from a list. Other text is shown only where it tells runs apart.
        recipe = key.startswith("env.") and ":" not in (run.get("target") or ":")
        harmless = _harmless(value, key, words=differs or recipe)
        named = (differs or recipe) and not _sensitive(key)
    else:
        texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
        harmless = value in (None, "local", "auto") if key == "cluster" else all(map(CODE_NAME.fullmatch, texts))
        named = key != "cluster"
    if harmless:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return (named and isinstance(value, str) and _file_name(value)) or HIDDEN


def _is_users_own(key: str, run: Settings) -> bool:
    """Whether a setting goes to code that is not hotlap's, and so may hold anything."""
    stage = found[0] if (found := re.match(r"earlier\.[^.]+\.", key)) else ""
    section, _, name = key.removeprefix(stage or "imitate.").partition(".")
    own_algorithm = section == "algo" and ":" in run.get(f"{stage}algo.name", "")
    return section == "env" or (own_algorithm and name not in PPOConfig.model_fields)


def _harmless(value: Any, key: str, words: bool) -> bool:
    if value is None or isinstance(value, bool):
        return True
    if isinstance(value, int | float):
        last = _words(key.rpartition(".")[2])
        if any(map(QUANTITIES.fullmatch, last)):  # such as max_tokens or key_reward
            return True
        identifier = abs(value) >= 1e5 and len(f"{abs(value):.0f}".strip("0")) > 3 and "seed" not in last
        return not (identifier or _sensitive(key))
    if isinstance(value, list):
        return all(_harmless(each, key, words) for each in value)
    if isinstance(value, dict):
        return all(_plain_key(name) and _harmless(each, f"{key}.{name}", words) for name, each in value.items())
    return words and not _sensitive(key) and _plain(value)


def _file_name(text: str) -> str | None:
    """Return the last part of a path, if that is plain."""
    folder, _, name = _without_home(text).rstrip("/").rpartition("/")
    stem = FILE_TYPE.sub("", name)
    is_path = not re.search(r"//|[?@=]|..:", text) and (stem != name or re.match(r"[/~.]|.:", text))
    return f"{'…/' if folder else ''}{name}" if is_path and stem and _plain(stem) else None


def _without_home(path: str) -> str:
    """Replace a home folder with `~`, as its name is its user's."""
    path, home = path.replace("\\", "/"), Path("~").expanduser().as_posix()
    if home != "/" and f"{path}/".startswith(f"{home}/"):
        return "~" + path.removeprefix(home)
    with suppress(KeyError, OSError):  # a container's user may have no name
        path = re.sub(rf"^/(.*/)?{re.escape(getpass.getuser())}(?![^/])", "~", path)
    return HOME.sub("~", path)


def _plain(text: str) -> bool:
    return len(text) <= 24 and bool(PLAIN.fullmatch(text)) and not _sensitive(text)


def _plain_key(key: str) -> bool:
    return len(key) <= 48 and bool(PLAIN_KEY.fullmatch(key))


def _sensitive(text: str) -> bool:
    return bool(SENSITIVE_PARTS.search(text.lower())) or any(map(SENSITIVE_WORDS.fullmatch, _words(text)))


def _words(text: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)]
