"""The built-in termination terms, each booleans [slots]."""

import math

from torch import Tensor

from hotlap.tasks.locomotion.state import State
from hotlap.tasks.locomotion.terms.settings import Termination


def tilted(state: State, degrees: float = 60) -> Tensor:
    return state.gravity[:, 2] > -math.cos(math.radians(degrees))


def too_low(state: State, height: float | None = None) -> Tensor:
    return state.height < (state.robot.fallen_height if height is None else height)


FALLS = {"tilted": Termination(function=tilted), "too_low": Termination(function=too_low)}
