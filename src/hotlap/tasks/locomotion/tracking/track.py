"""The task: follow a motion clip."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hotlap.envs.protocol import Step
from hotlap.envs.spec import ContinuousAction, Spec
from hotlap.envs.tensor.noise import Noise
from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS
from hotlap.tasks.locomotion.legged import LeggedEnv, Named
from hotlap.tasks.locomotion.simulation.simulator import Simulator
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.state import rotation_matrices, squared_norm
from hotlap.tasks.locomotion.terms.settings import Observation
from hotlap.tasks.locomotion.tracking import starts, terms
from hotlap.tasks.locomotion.tracking.camera import GhostCamera
from hotlap.tasks.locomotion.tracking.clip import Clip, load_clip, lowest_limb
from hotlap.tasks.locomotion.tracking.config import TrackConfig
from hotlap.tasks.locomotion.tracking.feedforward import feedforward_targets
from hotlap.tasks.locomotion.tracking.state import Bodies, Reference, TrackState

# A robot that can't sense its position must drift in a long clip, so drift is forgiven with this time constant.
FORGIVING_SECONDS = 2.0
# An episode starts up to this far from the clip: in each joint's angle, and in each velocity.
START_RADIANS, START_SPEED = 0.03, 0.2
START_LIFT = 0.01  # The robot is raised by this many metres, or the changed angles would push a foot into the floor.
ALONG_THE_FLOOR = ("forgiven", "center_error", "center_error_rate")  # These entries of the memory are [slots, 2].
TOUCHING = 0.03  # A limb that comes this near to the floor, in metres, may need to rest on it.


class TrackEnv(LeggedEnv):
    """Each slot's robot is rewarded for following a clip. Actions are offsets in radians from the clip's targets."""

    config: TrackConfig
    reward_terms = terms.REWARDS
    termination_terms = terms.TERMINATIONS
    starts_on_ground = False  # An episode may start in the middle of a jump.

    def _make_simulator(self) -> Simulator:
        config, walker = self.config, self.walker
        if config.motion is None:
            raise ConfigError(
                "This task needs a clip to follow. Give env.motion=FILE, a CSV file with a row for each frame: the "
                f"base's x, y and z, its quaternion as xyzw, and {len(walker.joints)} joint angles. "
                "In Python, hotlap.locomotion.write_example_clip(FILE) writes one to try."
            )
        if walker.has_scenery:
            raise ConfigError("A clip is followed on a flat floor, but env.model has scenery. Give the robot alone.")
        clip, simulator = load_clip(Path(config.motion), config.fps, walker), super()._make_simulator()
        limb, clearance, seconds = lowest_limb(clip, model := simulator.model, walker)
        if clearance < TOUCHING and config.physics == "fast" and not config.model:
            raise ConfigError(
                f"env.motion has {limb} on the floor at {seconds:.3g} s, and in the fast physics only soles touch it. "
                "Give env.physics=reference."
            )
        ids = np.flatnonzero(model.body_rootid == walker.base)
        shares = model.body_mass[ids] / model.body_mass[ids].sum()
        self._bodies = Bodies(torch.as_tensor(ids), _floats(shares), _floats(model.body_ipos[ids]))
        self._qpos, self._qvel = _floats(clip.qpos), _floats(clip.qvel)
        self.clip, self._steps = _as_reference(clip, walker, self._bodies.ids), len(clip.qpos)
        return simulator

    def state(self, memory: Named | None = None) -> TrackState:
        simulator = self.simulator
        shared = self.robot, self.config, simulator.readings, memory or self.memory, self.parameters.shown
        return TrackState(self.clip, self._bodies, *shared, simulator.ground_heights)

    def _task_memory(self) -> Named:
        return {
            "frame": torch.zeros(self.slots, dtype=torch.int64),
            **{name: torch.zeros(self.slots, 2) for name in ALONG_THE_FLOOR},
            "failures": starts.no_failures(self._steps),
        }

    def _observation_terms(self) -> dict[str, Observation]:
        return terms.OBSERVATIONS

    def _start(self, state: TrackState, noise: Noise) -> Named:
        config, robot = self.config, self.robot
        frame = starts.draw_starts(
            self.memory["failures"] * (config.starts == "failures"), noise.uniform(2), self._steps
        )
        if config.starts == "beginning":
            frame = torch.zeros_like(frame)
        qpos, qvel, amount = self._qpos[frame], self._qvel[frame], config.start_noise
        angles = self.clip.joint_angles[frame]
        moved = angles + START_RADIANS * noise.uniform(len(robot.joints), low=-amount, high=amount)
        moved = torch.minimum(torch.maximum(moved, robot.joint_ranges[:, 0]), robot.joint_ranges[:, 1])
        qpos = torch.cat([qpos[:, :2], qpos[:, 2:3] + START_LIFT * amount, qpos[:, 3:]], 1)
        return {
            "qpos": qpos.scatter_add(1, robot.qpos_columns.expand_as(moved), moved - angles),
            "qvel": qvel + START_SPEED * noise.uniform(qvel.shape[1], low=-amount, high=amount),
            "targets": self.clip.joint_targets[frame][:, None].expand_as(self.memory["targets"]),
            "frame": frame,
            **{name: torch.zeros_like(self.memory[name]) for name in ALONG_THE_FLOOR},
        }

    def step(self, action: Tensor) -> Step:
        return super().step(action.to(self.device) + self.robot.home)

    def _actions_center(self) -> Tensor:
        return self.clip.joint_targets[self.memory["frame"]]

    def _advance(self, state: TrackState) -> Named:
        memory = self.memory
        state = self.state(memory | {"frame": state.frame + 1})
        return {
            "frame": state.frame,
            "forgiven": memory["forgiven"] + state.position_error[:, :2] * (CONTROL_SECONDS / FORGIVING_SECONDS),
            "center_error": state.center_error,
            "center_error_rate": (state.center_error - memory["center_error"]) / CONTROL_SECONDS,
        }

    def _truncated(self, state: TrackState) -> Tensor:
        return super()._truncated(state) | (state.frame >= self._steps - 1)

    def _carry_on(self, state: TrackState, fallen: Tensor, done: Tensor, noise: Noise) -> Named:
        return {"failures": starts.with_failures(self.memory["failures"], state.frame, fallen, self._steps)}

    def _metrics(self, state: TrackState, fallen: Tensor, done: Tensor) -> Named:
        last = self._steps - 1
        # An episode that the time limit cuts short has neither completed the clip nor failed to.
        decided = fallen | (state.frame >= last)
        return super()._metrics(state, fallen, done) | {
            "completion_rate": torch.where(decided, (~fallen).float(), torch.nan),
            "progress": torch.where(decided, state.frame / last, torch.nan),
            "joint_error": state.joint_errors.abs().mean(1),
            "body_error": state.squared_body_errors.sqrt().mean(1),
            "foot_error": terms.foot_errors(state).abs().amax(1),
            "orientation_error": squared_norm(state.orientation_error).sqrt(),
            "velocity_error": squared_norm(state.velocity_error).sqrt(),
            "drift": squared_norm(state.drift).sqrt(),
        }

    def reference_table(self) -> dict[str, np.ndarray]:
        """Return all that a controller needs of the clip, with a row for each control step."""
        state = self.state({"frame": torch.arange(self._steps)})
        table = {name: getattr(terms, name)(state) for name in terms.FROM_THE_CLIP}
        table |= {"joint_angles": self.clip.joint_angles, "quaternion": self.clip.quaternion}
        return {name: values.numpy(force=True).copy() for name, values in table.items()}

    def _spec(self) -> Spec:
        spec, widths = super()._spec(), np.ptp(self.walker.limits, axis=1)
        offsets = ContinuousAction(
            shape=widths.shape,
            low=tuple(-widths),
            high=tuple(widths),
            offset=(0.0,) * len(widths),
            scale=tuple(self.walker.action_scale * self.walker.reach),
        )
        return spec.model_copy(update={"action": offsets})

    def _symmetry(self) -> dict[str, Any]:
        return {"no_mirror": "The mirror image of a clip is another clip."}

    def _deployment(self) -> dict[str, Any]:
        return super()._deployment() | {
            "action_added_to": "reference_targets",
            "clip_steps": self._steps,
            "clip_terms": list(terms.FROM_THE_CLIP),
        }

    @cached_property
    def _camera(self) -> GhostCamera:
        return GhostCamera(self.walker)

    def _view(self) -> tuple[np.ndarray, ...]:
        ghost = self._qpos[self.memory["frame"][0]].clone()
        ghost[:2] += self.memory["forgiven"][0]
        return self.simulator.qpos[0], ghost.numpy(force=True)


def _as_reference(clip: Clip, walker: Walker, tracked: Tensor) -> Reference:
    qpos, qvel, heights = _floats(clip.qpos), _floats(clip.qvel), _floats(clip.soles[..., 2])
    axes, below_base = rotation_matrices(qpos[:, 3:7]), qpos[:, :3] * torch.tensor([1, 1, 0])
    targets = _floats(feedforward_targets(clip, walker))
    reference = {
        "position": qpos[:, :3],
        "quaternion": qpos[:, 3:7],
        "world_velocity": qvel[:, :3],
        "velocity": (axes * qvel[:, :3, None]).sum(1),
        "angular_velocity": qvel[:, 3:6],
        "gravity": _floats(walker.down) @ axes,
        "joint_angles": qpos[:, walker.angles],
        "joint_speeds": qvel[:, walker.speeds],
        # A target is held for a whole step, and arrives a little late, so it is that of the step's end.
        "joint_targets": torch.cat([targets[1:], targets[-1:]]),
        "body_offsets": _floats(clip.positions)[:, tracked] - below_base[:, None],
        "center_of_mass": _floats(clip.center),
        "foot_positions": _floats(clip.soles),
        "foot_heights": heights,
        "foot_lifts": -functional.max_pool1d(-heights.T, kernel_size=7, stride=1, padding=3).T,
    }
    return Reference(**{name: values.contiguous() for name, values in reference.items()})


def _floats(values: np.ndarray) -> Tensor:
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32)
