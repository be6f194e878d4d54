"""Recipes: an environment with the settings that train it, found through the `hotlap.recipes` entry points."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

from pydantic import BaseModel

from hotlap.envs.protocol import Env
from hotlap.errors import ConfigError, suggest

ENTRY_POINT_GROUP = "hotlap.recipes"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A named target. Keep its module light and import the simulator inside `make_env`, as `hotlap list` loads it."""

    description: str
    make_env: Callable[[Any, int], Env]  # (an env_config instance, num_envs)
    env_config: type[BaseModel]  # checks the `env.*` settings
    settings: Mapping[str, Any] = field(default_factory=dict)  # defaults for any key of a run
    evaluation: Mapping[str, Any] = field(default_factory=dict)  # the `env.*` settings that eval and play change
    # By algorithm, for when the user chooses another than that of `settings`, whose `algo` section is then left out.
    alternatives: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    teachers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # for algo.teacher; the first by default
    envs_per_worker: int | None = None  # with `workers`, in place of the `num_envs` of `settings`


@dataclass(frozen=True, kw_only=True)
class GymRecipe:
    """`gym:ID` with settings of its own."""

    description: str
    id: str
    settings: Mapping[str, Any]
    needs: tuple[str, ...] = ()  # modules of the `classic` extra


def recipe_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def load_recipe(name: str) -> Recipe | GymRecipe:
    found = entry_points(group=ENTRY_POINT_GROUP)
    if name not in found.names:
        raise ConfigError(
            f"Unknown recipe '{name}'. {suggest(name, found.names)} "
            "A target may also be gym:ID, envpool:ID, package.module:factory or FILE.yaml."
        )
    return found[name].load()
