"""The target and settings that several runs share: as the user gave them, and as a folder of runs records them."""

import math
import re
import secrets
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from hotlap.config.branching import find_origin
from hotlap.config.configuring import configure
from hotlap.config.modules import SETTINGS, by_role, name_of
from hotlap.config.overrides import SettingsFile, as_tree, leaves, merge, yaml_path
from hotlap.config.run_config import EVALUATIONS, NO_TARGET, WHOLE_RUN_KEYS, RunConfig
from hotlap.config.stages import settings_by_stage
from hotlap.config.targets import names_no_code
from hotlap.config.trust import record as trust
from hotlap.config.trust.refusal import refusal_of_seeds
from hotlap.errors import ConfigError
from hotlap.store.experiments import Record
from hotlap.store.folder import CONFIG, MARKER

Tree = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """What `train` would be called with. It may hold the user's functions and classes, besides their names."""

    values: Tree
    """The target and the settings, as a YAML file would hold them."""
    working_folder: Path = field(default_factory=Path.cwd)
    """Where relative paths and the user's modules are looked for."""

    @classmethod
    def given(cls, target: object, settings: Mapping[str, Any], own_keys: Sequence[str]) -> tuple[Self, Tree]:
        """Return the call, and those of its settings that are among `own_keys`, which are not for single runs.

        A YAML file is read now, so that editing it doesn't change the runs that have yet to start.
        """
        if "target" in (overrides := as_tree(settings)):
            raise ConfigError("The target is the first argument, not a key.")
        file = {"target": target}
        if path := yaml_path(target):
            of_a_run = path.name == CONFIG and path.with_name(MARKER).is_file()  # It stands for the run's inputs too.
            file = {"target": str(path.absolute())} if of_a_run else SettingsFile.read(path)
        if file["target"] is None:
            file["target"] = NO_TARGET
        own = {key: layer.pop(key) for layer in (file, overrides) for key in own_keys if key in layer}
        return cls(_overridden(file, overrides)), own

    @classmethod
    def recorded(cls, record: Record, folder: Path, named: Tree) -> Self:
        """Return a folder's call, with the code and the settings that the user has `named` anew.

        Anyone may have written the folder. So unless this user started it, `named` must have all that could do harm.
        """
        given = dict(leaves(named))
        values = _overridden(record.call, without(named, ["stages"]))  # Naming those only vouches for them.
        for key, value in leaves(values):
            if isinstance(value, str) and re.fullmatch("<.+:.+>", value):
                raise ConfigError(f"The {key} of {folder} has no name to import it by. Pass it again from Python.")
        if is_known(record):
            return cls(values, Path(record.working_folder))
        if unnamed := {key: value for key, value in risky(record.call) if key not in given}:
            raise refusal_of_seeds(folder, unnamed)
        return cls(values)

    def overridden(self, overrides: Mapping[str, Any]) -> Self:
        return replace(self, values=_overridden(self.values, as_tree(overrides)))

    def given_keys(self) -> list[str]:
        """Return the dotted keys that this call gives to the last stage."""
        return [key for layer in (self.values, *self.values.get("stages", ())[-1:]) for key, _ in leaves(layer)]

    def pinned(self, config: RunConfig) -> Self:
        """Return this call with the step that `config` branches from, as the old run may still be training."""
        if not config.branch or (origin := find_origin(config.branch, self.values["target"])).repeated:
            return self
        return self.overridden({"branch": origin.setting(int(origin.checkpoints.load(origin.choice).path.name))})

    def evaluated(self) -> Self:
        """Return this call with periodic evaluations, if it has none."""
        config = self.config({})
        return self if config.eval_every else self.overridden({"eval_every": math.ceil(config.steps / EVALUATIONS)})

    def arguments(self, overrides: Mapping[str, Any]) -> tuple[object, Tree]:
        """Return the target and the settings for `start_run`, with `overrides` as the last word."""
        settings = merge(self.values)
        target = settings.pop("target")
        if isinstance(target, str) and yaml_path(target) is None:
            return SettingsFile(self.values), as_tree(overrides)
        return target, merge(settings, as_tree(overrides))

    def config(self, overrides: Mapping[str, Any]) -> RunConfig:
        """Return the config of a run, as far as that is known before its environment is made."""
        with self.at_home():
            return configure(*self.arguments(overrides))[0]

    @contextmanager
    def at_home(self) -> Iterator[None]:
        """Work in the folder where the call was made. A cluster's node may have none such."""
        with chdir(self.working_folder if self.working_folder.is_dir() else "."):
            yield

    def named(self) -> Tree:
        """Return the values as JSON can hold them, with names in place of code."""
        return _named(self.values)

    def as_file(self) -> Tree:
        """Return the values of a YAML file for this call. Its target can't be another file."""
        values = self.named()
        if values["target"].startswith("<"):  # As in a run's config.yaml, so that `train` asks for one.
            values["target"] = None
        elif path := yaml_path(values["target"]):
            del values["target"]
            values = _overridden(SettingsFile.read(path), values)
        return values

    def identity(self) -> Tree:
        """Return the fields of a new `Record`."""
        return {"id": secrets.token_hex(16), "call": self.named(), "working_folder": str(self.working_folder)}


def remember(record: Record) -> None:
    """Note that this user started the folder's runs, so that `resume` may use the code that it names."""
    trust.remember(record.id, [_entry(record)], needed=False)


def is_known(record: Record) -> bool:
    return trust.knows(record.id, _entry(record))


def _entry(record: Record) -> trust.Entry:
    return "call", record.model_dump(include={"call", "working_folder", "space", "options"})


def named_in(make_env: object, modules: Any, settings: Mapping[str, Any]) -> Tree:
    """Return the arguments of `resume` as one tree of settings."""
    code = {".".join(SETTINGS[role]): module for role, module in by_role(modules).items()}
    return merge(as_tree(settings), as_tree(code), {} if make_env is None else {"target": make_env})


def _overridden(file: Mapping[str, Any], overrides: Tree) -> Tree:
    """Return one tree that means what a file and its overrides do. An override doesn't simply reach every stage."""
    if "stages" in overrides or not file.keys() & {"stages", "stage"}:
        return merge(file, overrides)
    *earlier, (name, last) = settings_by_stage({}, dict(file), overrides).items()
    before = {
        each: {key: value for key, value in own.given.items() if key not in WHOLE_RUN_KEYS} for each, own in earlier
    }
    if "stage" in file:
        return last.given | {"stage": name, "earlier": before}
    own = {key: value for key, value in last.given.items() if key not in WHOLE_RUN_KEYS}
    stages = [{"name": each} | values for each, values in (*before.items(), (name, own))]
    return {key: last.given[key] for key in WHOLE_RUN_KEYS if key in last.given} | {"stages": stages}


def without(tree: Mapping[str, Any], keys: Container[str], prefix: str = "") -> Tree:
    """Return the tree without those dotted keys. An empty section stays, as `imitate=true` is one."""
    return {
        key: without(value, keys, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in tree.items()
        if prefix + key not in keys
    }


def _named(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _named(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_named, value))
    return name_of(value) if callable(value) else value


def risky(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the settings that name code or an address, or that are passed to code which hotlap doesn't check."""
    target = str(values.get("target"))
    for key, value in leaves(values):
        texts = list(texts_in(value))
        if key in ("target", "eval_env"):
            harmful = bool(texts) and (yaml_path(value) is not None or not names_no_code(str(value)))
        elif "env" in key.split(".")[:-1]:
            harmful = bool(texts) or not names_no_code(target)
        else:
            harmful = bool(texts) and (key in ("cluster", "tracker", "stages") or any(":" in text for text in texts))
        if harmful:
            yield key, value


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)
