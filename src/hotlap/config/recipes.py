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
class ClosingScores:
    """Ends each run of a recipe by scoring it both in the simulation that it trained in, and in that of evaluation.

    Attributes:
        setting: The `env.*` key that tells the two apart, such as `physics`, which the recipe's `evaluation` changes.
            All other settings are those of evaluation both times.
        tolerances: For each of the task's metrics that is to be shown, the largest gap that gets no warning.
        steps_per_episode: Each score has one episode for this many steps of training, and at most 100. A run that is
            too short for ten is not scored.
    """

    setting: str
    tolerances: Mapping[str, float]
    steps_per_episode: int = 25_000


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """An environment with the settings that train it, which a package registers under a name.

    Keep its module light and import the simulator inside `make_env`, as `hotlap list` loads every recipe.

    Attributes:
        description: The line that `hotlap list` shows.
        make_env: Makes the environment, from an instance of `env_config` and the number of copies.
        env_config: The class that checks the `env.*` settings.
        settings: Defaults for any key of a run, as a YAML file would give them. They may list `stages`.
        evaluation: The `env.*` settings that evaluation and playback change.
        closing_scores: How to check, at the end of a run, that the policy doesn't rely on what evaluation changes.
        alternatives: Settings by an algorithm's name, for when the user chooses that in place of the recipe's own. The
            `algo` section of `settings` is then left out.
        teachers: Functions that `algo.teacher` may name. The first is the default.
        envs_per_worker: With `workers`, this decides the number of environments, in place of `num_envs` in `settings`.
    """

    description: str
    make_env: Callable[[Any, int], Env]
    env_config: type[BaseModel]
    settings: Mapping[str, Any] = field(default_factory=dict)
    evaluation: Mapping[str, Any] = field(default_factory=dict)
    closing_scores: ClosingScores | None = None
    alternatives: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    teachers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    envs_per_worker: int | None = None


@dataclass(frozen=True, kw_only=True)
class GymRecipe:
    """A recipe that is a Gymnasium id with tuned settings."""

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
            "A target may also be gym:ID, batched:ID, atari:GAME, envpool:ID, package.module:factory or FILE.yaml."
        )
    return found[name].load()
