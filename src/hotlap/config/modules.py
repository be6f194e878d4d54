"""A user's own encoder, algorithm and teacher. A run keeps only their names, so the code travels beside the config."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from hotlap.algos.config import AlgorithmConfig
from hotlap.algos.registry import ALGORITHMS, DEFAULT, config_class, family_of, is_algorithm
from hotlap.config.imports import import_named, importable_name
from hotlap.config.overrides import merge
from hotlap.config.run_config import RunConfig, unknown_algorithm
from hotlap.errors import ConfigError, pass_again, suggest
from hotlap.nn.encoders.base import EncoderSource

# Each role that a user's code can have, with the section and the key of the setting that names it.
SETTINGS = {"encoder": ("model", "encoder"), "algo": ("algo", "name"), "teacher": ("algo", "teacher")}


@dataclass(frozen=True)
class Modules:
    """The user's code for a run's last stage and its imitation, and by name for each earlier stage."""

    encoder: EncoderSource | None = None
    algo: Any = None
    teacher: Any = None
    eval_env: Callable[..., object] | None = None  # It is None if the setting was given as a name.
    earlier: Mapping[str, "Modules"] = field(default_factory=dict)

    @classmethod
    def given(cls, modules: Any) -> Self:
        """Read `modules=`: a dict by role, or an encoder or an algorithm, or a list of those. Names are imported."""
        return cls(**{role: _code(module) for role, module in by_role(modules).items()})

    def or_named_in(self, config: RunConfig, *roles: str) -> Self:
        """Import those of `roles` that are missing by the names in a saved config, which the caller has checked."""
        names = importable_names(config, (role for role in roles if getattr(self, role) is None))
        return replace(self, **{role: _code(name) for role, name in names.items()})

    def of_stage(self, config: RunConfig) -> "Modules":
        """Return the code of the stage that has this config."""
        return self.earlier.get(str(config.stage), self)

    def algorithm(self, config: AlgorithmConfig) -> Any:
        """Return the class of the algorithm that these settings name."""
        if config.name in ALGORITHMS:
            return ALGORITHMS[config.name]
        if self.algo is None:
            raise ConfigError(pass_again("algorithm", config.name, "algo"))
        return self.algo


def algorithm_in(*layers: Mapping[str, Any]) -> type:
    """Return the class of the algorithm that the last of these trees of settings names. A user's own is imported."""
    sections = [layer["algo"] for layer in layers if isinstance(layer.get("algo"), Mapping)]
    name = merge(*sections).get("name", DEFAULT)
    if callable(name) or (isinstance(name, str) and ":" in name):
        config_class(code := _code(name))  # This refuses what is no algorithm.
        return code
    if not (isinstance(name, str) and name in ALGORITHMS):
        raise unknown_algorithm(name)
    return ALGORITHMS[name]


def shares_tuning(algorithm: type, tuned: type) -> bool:
    """Tell whether `algo.*` settings that were chosen for the second algorithm also suit the first."""
    family = family_of(algorithm)
    return family == family_of(tuned) and (family is not None or issubclass(algorithm, tuned))


def by_role(modules: Any) -> dict[str, Any]:
    """Sort `modules=` by role. Where the role is given, a name stays a name.

    Outside a dict, there are only two roles: a class that `algo=` would accept is the algorithm, and the other item is
    the encoder.
    """
    if isinstance(modules, Mapping):
        for role in modules:
            if role not in SETTINGS:
                raise ConfigError(f"Unknown key {role!r} in `modules`. {suggest(str(role), SETTINGS)}")
        return {role: module for role, module in modules.items() if module is not None}
    roles: dict[str, Any] = {}
    for code in map(_code, [] if modules is None else modules if isinstance(modules, list | tuple) else [modules]):
        role = "algo" if is_algorithm(code) else "encoder"
        if roles.setdefault(role, code) is not code:
            raise ConfigError(
                f"`modules` has two items that could be the {role}, {name_of(roles[role])} and {name_of(code)}. "
                f"Give a dict by role instead, with keys from: {', '.join(SETTINGS)}."
            )
    return roles


def saved_names(config: RunConfig) -> dict[str, str]:
    """Return the names that a config gives the user's code, by role."""
    names = {"encoder": config.model.encoder, "algo": None if config.algo.name in ALGORITHMS else config.algo.name}
    names["teacher"] = config.teacher if names_code(config.teacher) else None
    return {role: name for role, name in names.items() if name}


def importable_names(config: RunConfig, roles: Iterable[str]) -> dict[str, str]:
    """Return the names that a config gives for those roles, where they can be imported."""
    names = saved_names(config)
    return {role: names[role] for role in roles if role in names and not names[role].startswith("<")}


def names_code(value: Any) -> bool:
    """Tell `package.module:name` from the name of a bot and from the path of a run."""
    return isinstance(value, str) and ":" in value and not Path(value).is_absolute()


def take_modules(values: dict[str, Any], roles: Iterable[str] = SETTINGS) -> dict[str, Any]:
    """Remove the user's code, or its names, from a tree of settings, and return it by role."""
    taken = {}
    for role in roles:
        section, key = SETTINGS[role]
        module = values[section].get(key) if isinstance(values.get(section), dict) else None
        if callable(module) or (
            isinstance(module, str) and ":" in module and (role != "teacher" or names_code(module))
        ):
            taken[role] = values[section].pop(key)
            if not values[section]:
                del values[section]
    return taken


def take_eval_env(values: dict[str, Any]) -> Callable[..., object] | None:
    """If `eval_env` in a tree of settings is a function, put its name there, and return the function."""
    if not callable(factory := values.get("eval_env")):
        return None
    values["eval_env"] = name_of(factory)
    return factory


def named_settings(modules: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tree of settings that names this code, which is given by role."""
    return merge(*({SETTINGS[role][0]: {SETTINGS[role][1]: name_of(code)}} for role, code in modules.items()))


def name_of(code: Any) -> str:
    """Return the name under which a run saves this code. Angle brackets mark a name that can't be imported."""
    if isinstance(code, str):
        return code
    if built_in := [name for name, kind in ALGORITHMS.items() if code is kind]:
        return built_in[0]
    kind = code if inspect.isclass(code) or inspect.isroutine(code) else type(code)
    return importable_name(code) or f"<{kind.__module__}:{kind.__qualname__}>"


def _code(module: Any) -> Any:
    if isinstance(module, str) and module.startswith("<"):
        raise ConfigError(f"{module} was given as an object, and can't be imported. Give it again, or its name.")
    if not (isinstance(module, str) or callable(module)):
        raise ConfigError(f"A module is an nn.Module, a class or package.module:Class, not {module!r}.")
    return import_named(module, "Class") if isinstance(module, str) else module
