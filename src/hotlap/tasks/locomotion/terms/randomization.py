"""The built-in randomisation terms. Each takes the robots' parameters and returns those that it changes."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hotlap.envs.tensor.noise import Noise
from hotlap.tasks.locomotion.config import Randomization
from hotlap.tasks.locomotion.state import State
from hotlap.tasks.locomotion.terms.settings import Randomizer

if TYPE_CHECKING:
    from hotlap.tasks.locomotion.simulation.parameters import Parameters

Named = dict[str, Tensor]


def friction(model: "Parameters", noise: Noise, low: float, high: float, in_proportion: bool) -> Named:
    """Set the sliding friction of the feet and the ground. `in_proportion` keeps ice more slippery than the floor."""
    drawn = noise.uniform(low=low, high=high)
    changes = _noted(model, 0, drawn)
    for name, chosen in model.sole_frictions.items():
        own, each = model[name], drawn.reshape(-1, *[1] * chosen.ndim)
        changes[name] = torch.where(chosen, own * each / model.sole_friction if in_proportion else each, own)
    return changes


def base_mass(model: "Parameters", noise: Noise, low: float, high: float) -> Named:
    factor, mass = noise.uniform(1, low=low, high=high), model["body_mass"]
    return _noted(model, 1, factor[:, 0]) | {"body_mass": torch.where(model.in_base, mass * factor, mass)}


def stiffness(model: "Parameters", noise: Noise, low: float, high: float) -> Named:
    """A position actuator's force is gainprm[0] * target + biasprm[1] * angle + biasprm[2] * speed."""
    factor, gain, bias = noise.uniform(1, low=low, high=high), model["actuator_gainprm"], model["actuator_biasprm"]
    gain[..., 0] *= factor
    bias[..., 1] *= factor
    return _noted(model, 2, factor[:, 0]) | {"actuator_gainprm": gain, "actuator_biasprm": bias}


def damping(model: "Parameters", noise: Noise, low: float, high: float) -> Named:
    factor, bias = noise.uniform(1, low=low, high=high), model["actuator_biasprm"]
    bias[..., 2] *= factor
    changes = _noted(model, 3, factor[:, 0]) | {"actuator_biasprm": bias}
    if (passive := model.kd_is_passive).any():  # The joint's damping stands in for these servos' own.
        changes |= {"dof_damping": model["dof_damping"], "actuator_damping": model["actuator_damping"]}
        changes["dof_damping"][:, model.robot.qvel_columns[passive]] *= factor
        changes["actuator_damping"][:, passive] *= factor
    return changes


def center_of_mass(model: "Parameters", noise: Noise, distance: float) -> Named:
    shift, centers = noise.uniform(1, 3, low=-distance, high=distance), model["body_ipos"]
    return {"body_ipos": centers + shift * model.in_base[:, None]}


def joint_zeros(model: "Parameters", noise: Noise, angle: float) -> Named:
    return {"joint_zeros": noise.uniform(len(model.robot.joints), low=-angle, high=angle)}


def push(state: State, noise: Noise, speed: float) -> Tensor:
    kick = noise.uniform(2, low=-speed, high=speed)
    return torch.cat([kick, kick.new_zeros(len(kick), 4)], 1)


def _noted(model: "Parameters", column: int, drawn: Tensor) -> Named:
    """Put what was drawn [slots] into `variation`, for the critic to observe."""
    variation = model["variation"]
    variation[:, column] = drawn
    return {"variation": variation}


def built_in(ranges: Randomization, frictions: tuple[float, float], in_proportion: bool) -> dict[str, Randomizer]:
    """Return the terms that `env.randomize` asks for. Stored runs rely on the first four drawing one number each."""
    terms: dict[str, dict[str, Any]] = {"friction": {"function": friction, "in_proportion": in_proportion}}
    terms |= {"base_mass": {"function": base_mass}, "kp": {"function": stiffness}, "kd": {"function": damping}}
    for term, (low, high) in zip(terms.values(), (frictions, ranges.base_mass, ranges.kp, ranges.kd), strict=True):
        term |= {"low": low, "high": high}
    if ranges.center_of_mass:
        terms["center_of_mass"] = {"function": center_of_mass, "distance": ranges.center_of_mass}
    if ranges.joint_zeros:
        terms["joint_zeros"] = {"function": joint_zeros, "angle": ranges.joint_zeros}
    if ranges.push_speed:
        terms["push_speed"] = {"function": push, "speed": ranges.push_speed, "seconds": ranges.push_seconds}
    return {name: Randomizer.model_validate(term) for name, term in terms.items()}
