"""Each robot's own physical parameters, which randomisation terms read and change."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from hotlap.envs.tensor.noise import Noise
from hotlap.errors import ConfigError, suggest
from hotlap.tasks.locomotion.anatomy import Anatomy
from hotlap.tasks.locomotion.simulation.scenery import surroundings
from hotlap.tasks.locomotion.simulation.walker import Walker

OWN = ("joint_zeros", "variation")  # These are the task's parameters, and the rest are MuJoCo's.


class Parameters(Mapping[str, Tensor]):
    """The parameters of every robot, by name, each [slots, ...]. Each lookup gives a copy, which a term may change.

    The names are those of the real-valued fields of MuJoCo's `mjModel` and `mjOption`, such as `body_mass`,
    `dof_armature` and `gravity`. There is also `joint_zeros` [slots, joints], which is what each joint's encoder reads
    when its true angle is zero.

    Attributes:
        robot: What never changes about the robot.
    """

    def __init__(self, walker: Walker, model: mujoco.MjModel, robot: Anatomy, slots: int) -> None:
        self.robot, self._model, self._slots = robot, model, slots
        self._nominal = {"joint_zeros": np.zeros(model.nu), "variation": np.array([walker.friction, 1, 1, 1])}
        self.changed: dict[str, Tensor] = {}
        self.shown = _Shown(self)
        # The built-in terms read these. A file may keep the base's mass in bodies that are fixed to it.
        self.in_base = torch.as_tensor(model.body_weldid == walker.base)
        self.kd_is_passive = torch.as_tensor(walker.servos.kd_is_passive)
        self.sole_friction, self.sole_frictions = walker.friction, _sole_frictions(walker, model)

    def __getitem__(self, name: str) -> Tensor:
        if name in self.changed:
            return self.changed[name].clone()
        if name not in self._nominal:
            if (nominal := self._field(name)) is None:
                raise ConfigError(f"MuJoCo's model has no real-valued field '{name}'. {suggest(str(name), self)}")
            self._nominal[name] = nominal
        return torch.as_tensor(np.repeat(self._nominal[name][None], self._slots, 0))

    def __iter__(self) -> Iterator[str]:
        names = (name for name in (*dir(self._model), *dir(self._model.opt)) if not name.startswith("_"))
        return iter([*OWN, *(name for name in names if self._field(name) is not None)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _field(self, name: str) -> np.ndarray | None:
        value = np.asarray(getattr(self._model, name, getattr(self._model.opt, name, None)))
        return value.astype(float) if value.dtype.kind == "f" else None

    def draw(self, terms: Mapping[str, Callable[..., Any]], noise: Noise) -> None:
        """Start again from the robot as it is described, and apply the terms in order. Their keys are for messages."""
        self.changed = {}
        for key, term in terms.items():
            if not isinstance(changes := term(self, noise), Mapping):
                raise ConfigError(f"{key} must return a dict of the parameters that it changes, by name.")
            for name, values in changes.items():
                shape = self[name].shape
                if not (isinstance(values, Tensor) and values.shape == shape and values.isfinite().all()):
                    raise ConfigError(f"{key} must return '{name}' as a tensor {list(shape)} of finite numbers.")
                self.changed[name] = values.double()
        self.shown.refresh()

    @property
    def for_mujoco(self) -> dict[str, Tensor]:
        return {name: values for name, values in self.changed.items() if name not in OWN}


class _Shown(dict[str, Tensor]):
    """The parameters as other terms see them: in float32, and in tensors that stay in place for a compiled step."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, self._parameters[name].float())

    def refresh(self) -> None:
        for name, values in self.items():
            values.copy_(self._parameters[name])


def _sole_frictions(walker: Walker, model: mujoco.MjModel) -> dict[str, Tensor]:
    """Mark, in each field that has any, the sliding frictions of the feet and of what they may step on."""
    feet = np.isin(model.body_weldid[model.geom_bodyid], model.body_weldid[walker.feet.bodies])
    geoms = [*np.flatnonzero(feet), *surroundings(model)]
    pairs = np.isin(model.pair_geom1, geoms) & np.isin(model.pair_geom2, geoms)
    overrides = bool(model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_OVERRIDE))
    chosen = {
        "geom_friction": np.isin(np.arange(model.ngeom), geoms)[:, None] & (np.arange(3) < 1),
        "pair_friction": pairs[:, None] & (np.arange(5) < 2),
        "o_friction": overrides & (np.arange(5) < 2),
    }
    return {name: torch.as_tensor(marks) for name, marks in chosen.items() if marks.any()}
