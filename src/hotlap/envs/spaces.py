"""Gymnasium spaces as specs."""

import numpy as np
from gymnasium import spaces

from hotlap.envs.protocol import ContinuousAction, DiscreteAction, Group, Spec
from hotlap.errors import ConfigError

# The group's name when the observation is not a Dict.
SINGLE_GROUP = "obs"


def spec_from_spaces(observation: spaces.Space, action: spaces.Space, slots: int) -> Spec:
    named = observation.spaces if isinstance(observation, spaces.Dict) else {SINGLE_GROUP: observation}
    groups = {name: _group(name, space) for name, space in named.items()}
    return Spec(slots=slots, observations=groups, action=_action(action))


def _group(name: str, space: spaces.Space) -> Group:
    if isinstance(space, spaces.Box):
        if 0 in space.shape:
            raise ConfigError(f"Observation '{name}' is empty: its shape is {space.shape}.")
        return Group(shape=space.shape, dtype="uint8" if space.dtype == np.uint8 else "float32")
    if isinstance(space, spaces.Discrete):
        return Group(dtype="int64", classes=int(space.n), start=int(space.start))
    raise ConfigError(
        f"Observation '{name}' is a {type(space).__name__} space. hotlap reads Box, Discrete, or a flat Dict of them: "
        "wrap the environment in gymnasium.wrappers.FlattenObservation."
    )


def _action(space: spaces.Space) -> ContinuousAction | DiscreteAction:
    if isinstance(space, spaces.Box) and space.low.size and np.issubdtype(space.low.dtype, np.floating):
        return ContinuousAction.between(space.low, space.high, space.low.dtype.name)
    if isinstance(space, spaces.Discrete):
        return DiscreteAction(classes=int(space.n), start=int(space.start))
    raise ConfigError(
        f"The action space is {space}. hotlap acts in a Box of floats or a Discrete: "
        "convert it with gymnasium.wrappers.TransformAction."
    )
