"""The settings of `eval` and `play`."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from hotlap.config.modules import by_role, take_modules
from hotlap.config.overrides import as_tree
from hotlap.errors import ConfigError
from hotlap.settings import Count, Integer, Settings, validate


class EvalSettings(Settings):
    """The settings that `eval` and `play` take."""

    episodes: Count
    seed: Integer = Field(default=0, ge=0)
    env: dict[str, Any] = Field(default_factory=dict)
    opponent: str | None = None
    target: str | None = None  # in place of the run's


def read_settings(values: Mapping[str, Any], make_env: object, modules: Any) -> tuple[EvalSettings, dict[str, Any]]:
    """Check the settings. Return them, and by role the user's code that they or `modules` give."""
    tree = as_tree(values)
    modules = by_role(modules) | take_modules(tree)
    settings = validate(EvalSettings, tree)
    if make_env is not None and settings.target is not None:
        raise ConfigError("The environment is given twice, as make_env and as target. Give one of them.")
    return settings, modules
