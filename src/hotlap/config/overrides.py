"""Settings as people write them (YAML files, KEY=VALUE, keyword arguments), turned into one plain tree."""

import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from pydantic import BaseModel

from hotlap.algos.config import AlgorithmConfig
from hotlap.config.recipes import ENTRY_POINT_GROUP
from hotlap.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000

_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?\d[\d_]*|[-+]?\d+(\.\d*)?[eE]\+?\d\d?",
    "float": r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.(?i:inf|nan)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """YAML in which numbers mean what they look like: 3e-4 and 1e6 are not text, 010 is ten, and 1:30 is not 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{pattern})\Z")) for tag, pattern in _SCALARS.items()]
    }

    def construct_decimal(self, node: yaml.ScalarNode) -> int | float:
        text = node.value.replace("_", "")
        if "e" not in text.lower():
            return int(text)
        return int(number) if (number := float(text)).is_integer() and abs(number) < 2**53 else number

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that _Loader, or any other YAML reader, would take for something else."""

    yaml_implicit_resolvers = yaml.SafeDumper.yaml_implicit_resolvers | _Loader.yaml_implicit_resolvers

    def represent_list(self, items: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Dumper.add_representer(list, _Dumper.represent_list)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise ConfigError(f"Can't read {source}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"Can't read {source}: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise ConfigError(f"Can't read {source}: it is nested more than {MAX_DEPTH} deep.") from None


def read_limited(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a config file.")
    return content


def read_yaml(path: Path) -> dict[str, Any]:
    values = parse_yaml(read_limited(path), str(path))
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold settings as 'key: value' lines, such as 'target: go1-walk'.")
    return as_tree(values)


class SettingsFile(dict[str, Any]):
    """What a YAML file for `train` holds: a target and its settings. It can stand in for the file as a target."""

    @classmethod
    def read(cls, path: Path) -> "SettingsFile":
        if (values := read_yaml(path)).get("target") is None and not values.get("data"):
            raise ConfigError(f"{path} names no target. Add a line such as 'target: gym:CartPole-v1'.")
        return cls({"target": None} | values)


def yaml_path(target: object) -> Path | None:
    """Return the path of a target that is a YAML file."""
    if isinstance(target, os.PathLike) or (isinstance(target, str) and target.lower().endswith((".yaml", ".yml"))):
        return Path(target).expanduser()
    return None


def dump_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Turn KEY=VALUE arguments into a tree. Values are YAML, except for the path given as `out`."""
    return _TreeBuilder().build((key, parse_value(key, text)) for key, text in map(split_override, arguments))


def split_override(argument: str) -> tuple[str, str]:
    key, equals, text = argument.partition("=")
    if not (key and equals and text):
        raise ConfigError(f"Expected KEY=VALUE, such as steps=1e6, but got '{argument}'.")
    return key, text


def parse_value(key: str, text: str) -> Any:
    return text if key == "out" else parse_yaml(text, f"the value of '{key}'")


def as_tree(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested dicts of plain values, from dotted keys, typed configs, arrays, and `algo="ppo"`."""
    return _TreeBuilder().build(values.items())


class _Leaf(NamedTuple):
    path: tuple[str, ...]
    value: Any  # an empty dict stands for a section with no keys
    is_default: bool  # it comes from a class of the user's, so a key that is spelled out may replace it


class _TreeBuilder:
    """Reduces every spelling of a key to one path, so that a key with two values is noticed."""

    def __init__(self) -> None:
        self._visited = 0

    def build(self, pairs: Iterable[tuple[Any, Any]], depth: int = 0) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        given: dict[str, Any] = {}
        for key, value in pairs:
            for leaf in self._leaves(tuple(str(key).split(".")), value, depth, False):
                _place(defaults if leaf.is_default else given, leaf)
        return merge(defaults, given)

    def _leaves(self, path: tuple[str, ...], value: Any, depth: int, is_default: bool) -> Iterator[_Leaf]:
        """Yield each value under `path`. `depth` is that of the list that holds this tree, or 0 if none does."""
        value = _section(path[0], value) if depth == 0 and len(path) == 1 else value
        if not isinstance(value, BaseModel | Mapping):
            yield _Leaf(path, self._plain(value, depth + len(path)), is_default)
            return
        self._count(depth + len(path))
        yield _Leaf(path, {}, is_default)
        items, unset = _fields_of(value) if isinstance(value, BaseModel) else (value, set())
        for key, item in items.items():
            yield from self._leaves((*path, *str(key).split(".")), item, depth, is_default or key in unset)

    def _plain(self, value: Any, depth: int) -> Any:
        self._count(depth)
        if isinstance(value, BaseModel | Mapping):  # an item of a list
            return self.build((_fields_of(value)[0] if isinstance(value, BaseModel) else value).items(), depth)
        if isinstance(value, list | tuple):
            return [self._plain(item, depth + 1) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def _count(self, depth: int) -> None:
        self._visited += 1  # YAML aliases can make a tiny file endless
        if depth > MAX_DEPTH or self._visited > MAX_VALUES:
            raise ConfigError(f"Settings may be nested {MAX_DEPTH} deep and hold {MAX_VALUES:,} values at most.")


def _place(tree: dict[str, Any], leaf: _Leaf) -> None:
    for length, key in enumerate(leaf.path, 1):
        value = leaf.value if length == len(leaf.path) else {}
        tree = tree.setdefault(key, value)
        if not (tree is value or (isinstance(tree, dict) and isinstance(value, dict)) or tree == value):
            raise ConfigError(f"'{'.'.join(leaf.path[:length])}' is given twice, with different values. Keep one.")


def _section(key: str, value: Any) -> Any:
    if key in ("algo", "model", "env") and value is None:  # a heading whose lines are all commented out
        return {}
    if key == "imitate" and value is True:
        return {}
    return {"name": value} if key == "algo" and isinstance(value, str | type) else value


def _fields_of(config: BaseModel) -> tuple[dict[str, Any], set[str]]:
    """Return what the user decided in a typed config, and which of those keys have only their class's default."""
    kind, spelled = type(config), set(config.model_fields_set)
    unset = own_fields(kind) - spelled
    if isinstance(config, AlgorithmConfig) and config.name == kind.model_fields["name"].default:
        unset.add("name")
    values = config.model_dump(include=spelled | unset, warnings=False)
    return {
        key: inner if isinstance(inner := getattr(config, key), BaseModel) else values[key] for key in values
    }, unset


def own_fields(kind: type[BaseModel]) -> set[str]:
    """Return the fields that a user's class declares. Their defaults are choices, and so outrank a recipe's."""
    names: set[str] = set()
    for each in kind.__mro__:
        package = each.__module__.partition(".")[0]
        if package == "hotlap" or each is BaseModel or not issubclass(each, BaseModel):
            continue
        declared = set(inspect.get_annotations(each))
        if package in {entry.module.partition(".")[0] for entry in entry_points(group=ENTRY_POINT_GROUP)}:
            # A recipe's settings lie on top of the defaults of its own `env_config`.
            declared &= {name for base in each.__bases__ for name in getattr(base, "model_fields", ())}
        names |= declared
    return names & kind.model_fields.keys()


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in a tree of settings, after its dotted key."""
    for key, value in tree.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Join trees of settings into a new one, in which later layers win, key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        _merge_into(merged, layer)
    return merged


def _merge_into(tree: dict[str, Any], layer: Mapping[str, Any]) -> None:
    for key, value in layer.items():
        if isinstance(value, Mapping):
            if not isinstance(tree.get(key), dict):
                tree[key] = {}
            _merge_into(tree[key], value)
        else:
            tree[key] = value
