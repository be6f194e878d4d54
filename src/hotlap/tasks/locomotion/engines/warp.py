"""MuJoCo Warp, which steps all slots at once on a GPU and never makes the host wait."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import mujoco
import mujoco_warp
import numpy as np
import torch
import warp
from torch import Tensor

from hotlap.accel.compiler import garbage_kept
from hotlap.errors import ConfigError, GuardError
from hotlap.tasks.locomotion.engines.engine import DERIVED, Engine, diverged
from hotlap.tasks.locomotion.simulation.scenery import GROUND_GROUP

WHOLE_STATE = int(mujoco.mjtState.mjSTATE_INTEGRATION)
LARGEST_SPEED = 1e10  # MuJoCo takes a simulation with a larger number to have diverged.
# MuJoCo works these fields out from the others, so they too differ from slot to slot once anything is randomised.
CONSTANTS = ("body_subtreemass", "body_invweight0", "dof_invweight0", "actuator_acc0", "meaninertia")
CONSTANTS_OF_TENDONS = ("tendon_invweight0", "tendon_length0")
POSES, FLUID = ("geom_pos", "geom_quat", "body_pos", "body_quat"), ("wind", "density", "viscosity")
_OVERFLOW = mujoco_warp.OverflowType
LOST_CONTACTS = int(_OVERFLOW.NEFC | _OVERFLOW.NJMAX_NNZ | _OVERFLOW.BROADPHASE | _OVERFLOW.NARROWPHASE | _OVERFLOW.CCD)


class WarpEngine(Engine):
    """Restarts are chosen by a mask, so that every call launches the same kernels. On a GPU those are CUDA graphs."""

    def __init__(
        self, model: mujoco.MjModel, slots: int, resting: np.ndarray, device: torch.device, max_contacts: int
    ) -> None:
        super().__init__(model, slots)
        warp.config.log_level = max(warp.config.log_level, warp.LOG_WARNING)
        self._device, self._warp_device, self._max_contacts = device, _warp_device(device), max_contacts
        self._graphs: dict[str, Any] = {}
        self._own_fields: set[str] = set()
        adapted = _adapted(model)
        with warp.ScopedDevice(self._warp_device):
            try:
                self._model = mujoco_warp.put_model(adapted)
            except (NotImplementedError, ValueError) as error:
                raise ConfigError(f"env.backend=warp can't simulate this robot: {error}") from None
            self._model.opt.warn_overflow = False  # `_require_sane` reports it.
            rows = _constraint_rows(model, max_contacts)
            self._data = mujoco_warp.make_data(adapted, nworld=slots, nconmax=max_contacts, njmax=rows)
            self._resting = warp.array(np.tile(resting, (slots, 1)), dtype=float)
            self._restarting = warp.zeros(slots, dtype=bool)
        self._live = {name: self.data(name) for name in ("qpos", "qvel", *DERIVED)}
        self._live["xmat"] = self._live["xmat"].flatten(2)
        self.readings = {name: values.clone() for name, values in self._live.items()}
        self._targets, self._overflow = self.data("ctrl"), self.data("overflow")
        self._faults = torch.zeros(2, slots, dtype=torch.bool, device=device)  # These are divergence and lost contacts.
        self._faults_on_host = torch.zeros_like(self._faults, device="cpu", pin_memory=device.type == "cuda")

    def data(self, name: str) -> Tensor:
        return _as_tensor(getattr(self._data, name))

    def field(self, name: str) -> Tensor:
        if (owner := self._owner(name)) is None:
            raise ConfigError(f"env.backend=warp can't give each robot its own {name}. Don't randomise that.")
        if name not in self._own_fields:
            shared = getattr(owner, name)
            copies = np.repeat(shared.numpy(), self.slots, axis=0)
            setattr(owner, name, warp.array(copies, dtype=shared.dtype, device=self._warp_device))
            self._own_fields.add(name)
            self._graphs.clear()  # They read the shared array.
        return _as_tensor(getattr(owner, name))

    def _owner(self, name: str) -> Any:
        """Return the part of Warp's model that has this field, if it has one with a first dimension for the slots."""
        for owner in (self._model, self._model.opt, self._model.stat):
            kinds = {field.name: field.type for field in dataclasses.fields(owner)}
            if getattr(kinds.get(name), "shape", ())[:1] == ("*",):
                return owner
        return None

    def vary(self, fields: Mapping[str, Tensor]) -> None:
        for name, values in fields.items():
            changed = values.numpy(force=True) != self._nominal(name)
            if name in POSES and changed[:, self._is_fixed(name)].any():
                raise ConfigError(
                    f"env.backend=warp can't vary {name} of what is fixed to the world, such as the floor."
                )
            if self._owner(name) or changed.any():  # A term may hand back, as it was, a field that Warp lacks.
                self.field(name).copy_(values.reshape(self.field(name).shape))
            self._model.has_fluid |= name in FLUID  # Otherwise Warp leaves out the forces of the air.
        if fields:
            for name in CONSTANTS + CONSTANTS_OF_TENDONS * bool(self.model.ntendon):
                self.field(name)
            with self._in_order():
                mujoco_warp.set_const(self._model, self._data)

    def _is_fixed(self, name: str) -> np.ndarray:
        """Mark the bodies, or for a geom's field the geoms, whose poses Warp works out only once."""
        model = self.model
        fixed = (model.body_weldid == 0) & (model.body_mocapid[model.body_rootid] < 0)
        return fixed[model.geom_bodyid] if name.startswith("geom") else fixed

    def _nominal(self, name: str) -> Any:
        return getattr(self.model if hasattr(self.model, name) else self.model.opt, name)

    def step(self, targets: Tensor, delays: Tensor) -> None:
        late = (delays / self.model.opt.timestep).round().long()[:, None, None]  # This is in substeps.
        for substep in range(self.substeps):
            periods = -((substep - late) // self.substeps)  # The targets that act now are this many periods old.
            self._targets.copy_(targets.gather(1, periods.expand(-1, 1, targets.shape[2]))[:, 0])
            self._launch(self._step)
        for name, values in self._live.items():
            self.readings[name].copy_(values)
        sane = (self._live["qvel"].abs() < LARGEST_SPEED).all(1)
        self._faults |= torch.stack([~sane, self._overflow & LOST_CONTACTS != 0])
        # Nothing waits for this copy. The marks stay set, so on a GPU the next step finds them at the latest.
        self._faults_on_host.copy_(self._faults, non_blocking=True)
        self._require_sane()

    def _require_sane(self) -> None:
        unstable, crowded = map(np.flatnonzero, self._faults_on_host.numpy())
        if len(crowded):
            raise GuardError(
                f"MuJoCo Warp had no room for some contacts of slot {crowded[0]}. "
                f"Raise env.max_contacts, which is {self._max_contacts}."
            )
        if len(unstable):
            raise diverged(unstable[0])

    def restart(self, chosen: Tensor, qpos: Tensor, qvel: Tensor, targets: Tensor) -> None:
        _as_tensor(self._restarting).copy_(chosen)
        self._launch(self._rest)
        for place, values in ((self._live["qpos"], qpos), (self._live["qvel"], qvel), (self._targets, targets)):
            place.copy_(torch.where(chosen[:, None], values, place))

    def forward(self, chosen: Tensor) -> None:
        self._launch(self._forward)
        for name, values in self._live.items():
            rows = chosen.reshape(-1, *[1] * (values.ndim - 1))
            self.readings[name].copy_(torch.where(rows, values, self.readings[name]))

    def _step(self) -> None:
        mujoco_warp.step(self._model, self._data)

    def _rest(self) -> None:
        mujoco_warp.set_state(self._model, self._data, self._resting, WHOLE_STATE, self._restarting)

    def _forward(self) -> None:
        """The readings need neither collisions nor the solver, which are most of a step's work."""
        for stage in ("fwd_kinematics", "transmission", "fwd_velocity", "fwd_actuation"):
            getattr(mujoco_warp, stage)(self._model, self._data)

    def rays(self, origins: Tensor, upward: bool, chosen: Tensor) -> tuple[Tensor, Tensor]:
        shape = origins.shape[:2]
        with self._in_order():
            points, normals = warp.empty(shape, dtype=warp.vec3), warp.empty(shape, dtype=warp.vec3)
            directions = warp.full(shape, warp.vec3(0, 0, 1 if upward else -1))
            distances, hit = warp.empty(shape, dtype=float), warp.empty(shape, dtype=int)
            _as_tensor(points).copy_(origins)
            groups, no_body = warp.types.vector(6, float)(*GROUND_GROUP), warp.full(shape[1], -1, dtype=int)
            mujoco_warp.rays(
                self._model, self._data, points, directions, groups, True, no_body, distances, hit, normals
            )
            return _as_tensor(distances).clone(), _as_tensor(normals)[..., 2].clone()

    def save(self) -> np.ndarray:
        with self._in_order():
            mujoco_warp.get_state(self._model, self._data, state := warp.empty_like(self._resting), WHOLE_STATE)
            self._faults_on_host.copy_(self._faults)
            self._require_sane()
            return state.numpy().astype(float)

    def load(self, state: np.ndarray) -> None:
        with self._in_order():
            mujoco_warp.set_state(self._model, self._data, warp.array(state, dtype=float), WHOLE_STATE)

    def _in_order(self) -> Any:
        """Return a context in which Warp's work joins the queue of PyTorch's, so that each sees the other's results."""
        if not self._warp_device.is_cuda:
            return warp.ScopedDevice(self._warp_device)
        return warp.ScopedStream(warp.stream_from_torch(self._device), sync_enter=False)

    def _launch(self, kernels: Callable[[], None]) -> None:
        """Run a method's kernels. On a GPU, its first call also records them as the graph that later ones replay."""
        with self._in_order():
            if graph := self._graphs.get(kernels.__name__):
                warp.capture_launch(graph)
                return
            kernels()
        if self._warp_device.is_cuda:  # PyTorch's default stream can't be recorded, so this uses Warp's own.
            warp.synchronize_device(self._warp_device)
            # Freeing an earlier environment's memory would break the recording.
            with garbage_kept(), warp.ScopedDevice(self._warp_device), warp.ScopedCapture() as capture:
                kernels()
            self._graphs[kernels.__name__] = capture.graph


def _warp_device(device: torch.device) -> Any:
    warp.init()
    if device.type == "cuda" and not warp.is_cuda_available():
        raise ConfigError("env.backend=warp: PyTorch finds a GPU, but Warp can't use its driver. Update that.")
    return warp.device_from_torch(device)


def _as_tensor(array: Any) -> Tensor:
    """Return a tensor that shares the memory of one of Warp's arrays."""
    return warp.to_torch(array)


def _adapted(model: mujoco.MjModel) -> mujoco.MjModel:
    """Return a copy with the nearest options that Warp has. Refuse what it would leave out without a word."""
    for name in ("actuator_damping", "actuator_armature"):
        if getattr(model, name).any():
            raise ConfigError(f"env.backend=warp has no {name}. Give that to the joints of env.model instead.")
    model = copy.copy(model)
    option, flags = model.opt, mujoco.mjtDisableBit
    if option.solver == mujoco.mjtSolver.mjSOL_PGS:
        option.solver, option.ls_iterations = mujoco.mjtSolver.mjSOL_NEWTON, 20
    option.disableflags &= ~(int(flags.mjDSBL_MIDPHASE) | int(flags.mjDSBL_AUTORESET))
    if model.geom_margin.any() or model.pair_margin.any():  # Only Warp's simpler colliders of boxes take a margin.
        option.disableflags |= int(flags.mjDSBL_MULTICCD) | int(flags.mjDSBL_NATIVECCD)
    return model


def _constraint_rows(model: mujoco.MjModel, contacts: int) -> int:
    """Return how many constraints one robot can have, with this many contacts."""
    dimensions = max([*model.geom_condim[(model.geom_contype | model.geom_conaffinity) != 0], *model.pair_dim, 1])
    pyramidal = model.opt.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL
    others = np.count_nonzero(model.dof_frictionloss) + model.jnt_limited.sum() + 6 * model.neq + 2 * model.ntendon
    return int(others + contacts * max(dimensions, 2 * (dimensions - 1) * pyramidal))
