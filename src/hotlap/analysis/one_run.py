"""`check` and `profile` try a single run, whatever `train` would make of the same call."""

from collections.abc import Mapping
from typing import Any

from hotlap.config.overrides import SettingsFile, yaml_path
from hotlap.errors import ConfigError

OF_SEVERAL_RUNS = ("seeds", "jobs")


def target_of_one_run(command: str, target: object, settings: Mapping[str, Any]) -> object:
    """Refuse `seeds` and `jobs` as arguments. A file may have them for `train`, so there they are set aside."""
    if given := [key for key in OF_SEVERAL_RUNS if key in settings]:
        raise ConfigError(
            f"{command} tries a single run, so leave out {' and '.join(given)}. To choose its seed, give seed=N."
        )
    if (path := yaml_path(target)) is None or (file := SettingsFile.read(path)).keys().isdisjoint(OF_SEVERAL_RUNS):
        return target
    return SettingsFile({key: value for key, value in file.items() if key not in OF_SEVERAL_RUNS})
