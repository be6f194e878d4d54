"""Telling an exported policy once and for all how to behave, if its task has a conditioning group."""

import math
from collections.abc import Mapping
from typing import Any

from hotlap.config.overrides import as_tree
from hotlap.config.redaction import dotted
from hotlap.envs.spec import CONDITIONING
from hotlap.errors import ConfigError, suggest
from hotlap.nn.policy import Policy


def told_values(policy: Policy, env: Mapping[str, Any]) -> dict[str, float]:
    """Return every value of the conditioning by its key: those in `env`, and the usual ones for the rest."""
    described: Any = policy.spec.deployment.get(CONDITIONING)
    if not described or CONDITIONING not in policy.actor_groups:
        raise ConfigError(
            "export takes env.* settings only for a policy that is conditioned on them, as drive-city's is."
        )
    ranges = {each["key"]: each["range"] for each in described}
    values = {each["key"]: min(max(each["usual"], each["range"][0]), each["range"][1]) for each in described}
    for key, value in dotted(as_tree(env)).items():
        if key not in ranges:
            raise ConfigError(f"The policy is not conditioned on env.{key}. {suggest(key, ranges)}")
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise ConfigError(f"An export is told one number for env.{key}, not {value!r}.")
        low, high = ranges[key]
        if not low <= value <= high:
            raise ConfigError(f"env.{key}={value:g} is outside the range that was trained, {low:g} to {high:g}.")
        values[key] = value
    return values


def conditioning_row(policy: Policy, values: Mapping[str, float]) -> list[float]:
    """Return what the policy observes of those values."""
    described: Any = policy.spec.deployment[CONDITIONING]
    return [(values[each["key"]] - each["centre"]) / each["unit"] for each in described]
