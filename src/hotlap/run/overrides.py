"""Settings as people write them (YAML files, KEY=VALUE, keyword arguments), turned into one plain tree."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic import BaseModel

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


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise ConfigError(f"Can't read {source}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"Can't read {source}: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise ConfigError(f"Can't read {source}: it is nested more than {MAX_DEPTH} deep.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a config file.")
    values = _parse(content, str(path))
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold settings as 'key: value' lines, such as 'target: go1-walk'.")
    return as_tree(values)


def dump_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE arguments, where a later one wins. Values are YAML, except for the path given as `out`."""
    layers = []
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not (key and equals and text):
            raise ConfigError(f"Expected KEY=VALUE, such as steps=1e6, but got '{argument}'.")
        layers.append(as_tree({key: text if key == "out" else _parse(text, f"the value of '{key}'")}))
    return merge(*layers)


def as_tree(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts of plain values, from dotted keys, typed configs, arrays, and `algo="ppo"`."""
    visited = 0

    def plain(value: Any, depth: int) -> Any:
        nonlocal visited
        visited += 1  # YAML aliases can make a tiny file endless
        if depth > MAX_DEPTH or visited > MAX_VALUES:
            raise ConfigError(f"Settings may be nested {MAX_DEPTH} deep and hold {MAX_VALUES:,} values at most.")
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        if isinstance(value, Mapping):
            tree: dict[str, Any] = {}
            for key, item in value.items():
                head, dot, rest = str(key).partition(".")
                item = plain({rest: item} if dot else item, depth + 1)
                _merge_into(tree, {head: _section(head, item) if depth == 0 else item})
            return tree
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return plain(values, 0)


def _section(key: str, value: Any) -> Any:
    if key in ("algo", "model", "env") and value is None:  # a heading whose lines are all commented out
        return {}
    return {"name": value} if key == "algo" and isinstance(value, str | type) else value


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key. None of them is changed."""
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
