"""`env.kp` and `env.kd`, joint by joint."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from hotlap.errors import ConfigError, suggest
from hotlap.tasks.locomotion.config import LeggedConfig

Gains = tuple[float | None, float | None]  # These are a joint's kp and kd, or None where it keeps its own.


def given_gains(config: LeggedConfig, joints: Sequence[str]) -> list[Gains]:
    """Return the gains that the settings give to each of the driven joints, which are in the actions' order."""
    return list(zip(_by_joint("env.kp", config.kp, joints), _by_joint("env.kd", config.kd, joints), strict=True))


def _by_joint(
    key: str, given: float | Sequence[float] | Mapping[str, float] | None, joints: Sequence[str]
) -> Sequence[float | None]:
    if isinstance(given, Mapping):
        return _by_pattern(key, given, joints)
    if not isinstance(given, Sequence):
        return [given] * len(joints)
    if len(given) != len(joints):
        raise ConfigError(f"{key} needs {len(joints)} numbers, in the order: {', '.join(joints)}.")
    return given


def _by_pattern(key: str, given: Mapping[str, float], joints: Sequence[str]) -> list[float | None]:
    """A joint's own name outranks any pattern. The order of patterns means nothing, so they must agree."""
    chosen: dict[str, str] = {}
    for pattern in (each for each in given if each not in joints):
        if not (matches := [joint for joint in joints if fnmatchcase(joint, pattern)]):
            raise ConfigError(f"{key}: '{pattern}' matches no driven joint. {suggest(pattern, joints)}")
        for joint in matches:
            if joint not in given and given[other := chosen.setdefault(joint, pattern)] != given[pattern]:
                raise ConfigError(
                    f"{key} gives {joint} both {given[other]:g}, by '{other}', and {given[pattern]:g}, by '{pattern}'. "
                    "Narrow one of the patterns, or name the joint itself."
                )
    return [given.get(chosen.get(joint, joint)) for joint in joints]
