"""The task: walk at a commanded velocity."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import ContinuousAction, Group, Spec
from hotlap.tasks.locomotion.camera import Camera
from hotlap.tasks.locomotion.config import CONTROL_SECONDS, WalkConfig
from hotlap.tasks.locomotion.motion import Motion, base_axes
from hotlap.tasks.locomotion.observations import Sensors
from hotlap.tasks.locomotion.rewards import weighted_terms
from hotlap.tasks.locomotion.robots.robot import Robot
from hotlap.tasks.locomotion.simulation.simulator import Simulator
from hotlap.tasks.locomotion.simulation.walker import Walker

MAX_TILT = np.radians(60)


class WalkEnv(Env):
    """Each slot's robot is rewarded for following a commanded velocity. Actions are joint targets in radians."""

    frames_per_second = 1 / CONTROL_SECONDS
    multithreaded = True

    def __init__(self, robot: Robot, config: WalkConfig, slots: int) -> None:
        self.config, self.walker = config, (walker := Walker(robot, config))
        self.simulator = Simulator(walker, config.physics, slots)
        self._scale = config.action_scale * walker.reach
        self._episode_steps = round(config.episode_seconds / CONTROL_SECONDS)
        self._rng = np.random.default_rng(0)
        # With the simulator's state and the generator, this is everything that a step depends on.
        self._memory = {
            "age": np.zeros(slots, np.int64),
            "clock": np.zeros(slots),
            "command": np.zeros((slots, 3)),
            "action": np.zeros((slots, len(walker.joints))),
            "soles": np.zeros((slots, len(walker.feet.bodies), 3)),
            "variation": np.tile([walker.friction, 1.0, 1.0, 1.0], (slots, 1)),
        }
        if config.latency[1]:
            periods = 1 + math.ceil(config.latency[1] / CONTROL_SECONDS)
            self._memory |= {"delay": np.zeros(slots), "targets": np.zeros((slots, periods, len(walker.joints)))}

        self._sensors = Sensors(self._motion())
        self.layout = self._sensors.layout
        low, high = map(tuple, walker.limits.T)
        self.spec = Spec(
            slots=slots,
            observations={name: Group(shape=(size,)) for name, size in self._sensors.sizes.items()},
            action=ContinuousAction(
                shape=walker.home.shape, low=low, high=high, offset=tuple(walker.home), scale=tuple(self._scale)
            ),
            deployment=self._deployment(),
        )

    def _deployment(self) -> dict[str, Any]:
        """Return what a controller on the real robot needs to build observations and apply actions."""
        walker = self.walker
        return {
            "control_hz": 1 / CONTROL_SECONDS,
            "joints": walker.joints,
            **walker.servos.deployment(),
            "home": walker.home.tolist(),
            "reach": walker.reach.tolist(),
            "action_scale": self.config.action_scale,
            "gait_hz": self.config.gait_hz,
            "observation_terms": {
                group: {name: [span.start, span.stop] for name, span in terms.items()}
                for group, terms in self.layout.items()
            },
        }

    def reset(self, seed: int) -> Step:
        self._rng, slots, ranges = np.random.default_rng(seed), self.spec.slots, self.config.randomize
        if ranges.enabled:
            low, high = zip(self.walker.frictions, ranges.base_mass, ranges.kp, ranges.kd, strict=True)
            self._memory["variation"] = self._rng.uniform(low, high, (slots, 4))
            self.simulator.vary(*self._memory["variation"].T)
        self._restart(np.arange(slots))
        if self.config.stagger:
            self._memory["age"][:] = self._rng.integers(self._episode_steps, size=slots)
        return Step.first(self._observe(self._motion()))

    def step(self, action: Tensor) -> Step:
        memory, targets = self._memory, action.numpy(force=True)
        self._push()
        if "delay" in memory:
            memory["targets"] = np.concatenate([targets[:, None], memory["targets"][:, :-1]], axis=1)
            self.simulator.step_late(memory["targets"], memory["delay"])
        else:
            self.simulator.step(targets)
        before = dict(memory)
        memory["action"] = (targets - self.walker.home) / self._scale
        memory["soles"] = self.simulator.soles()
        memory["clock"] = (memory["clock"] + self.config.gait_hz * CONTROL_SECONDS) % 1
        memory["age"] += 1

        motion = self._motion(before)
        fallen = (motion.gravity[:, 2] > -np.cos(MAX_TILT)) | (motion.height < self.walker.fallen_height)
        timed_out = memory["age"] >= self._episode_steps
        done = fallen | timed_out
        terms = weighted_terms(motion)
        metrics = {
            "velocity_error": np.sqrt(motion.squared_velocity_error),
            "yaw_error": motion.yaw_error,
            "fall_rate": np.where(done, fallen, np.nan),
            **{f"reward/{name}": values for name, values in terms.items()},
        }
        final_obs = self._observe(motion) if timed_out.any() else None

        if self.config.commands.seconds is not None:
            self._draw_commands(self._now_and_then(self.config.commands.seconds))
        if done.any():
            self._restart(np.flatnonzero(done))
        return Step(
            obs=self._observe(self._motion()),
            # The reward is never negative, or falling over would be a way to stop losing.
            reward=torch.from_numpy(CONTROL_SECONDS * np.maximum(sum(terms.values()), 0)).float(),
            terminated=torch.from_numpy(fallen),
            truncated=torch.from_numpy(timed_out),
            valid=torch.ones(len(done), dtype=torch.bool),
            final_obs=final_obs,
            metrics=_tensors(metrics),
        )

    def _observe(self, motion: Motion) -> dict[str, Tensor]:
        return _tensors(self._sensors.observe(motion, self._rng))

    def _motion(self, before: dict[str, np.ndarray] | None = None) -> Motion:
        """Return the robots' state. `before` is the memory of one step ago, for the rates that rewards use."""
        qpos, qvel, now = self.simulator.qpos.copy(), self.simulator.qvel.copy(), self._memory
        before, axes = before or now, base_axes(qpos[:, 3:7])
        return Motion(
            walker=self.walker,
            config=self.config,
            height=qpos[:, 2] - self.simulator.ground,
            velocity=np.einsum("sij,sj->si", axes, qvel[:, :3]),
            angular_velocity=qvel[:, 3:6],  # MuJoCo keeps this one in the base's frame already.
            gravity=np.einsum("sij,j->si", axes, self.walker.down),
            joint_offsets=qpos.take(self.walker.angles, axis=1) - self.walker.home,
            joint_speeds=qvel.take(self.walker.speeds, axis=1),
            action=now["action"],
            previous_action=before["action"],
            command=now["command"],
            clock=now["clock"],
            foot_heights=now["soles"][..., 2],
            foot_velocities=(now["soles"] - before["soles"]) / CONTROL_SECONDS,
            foot_axes=self.simulator.foot_axes(),
            variation=now["variation"],
        )

    def _restart(self, slots: np.ndarray) -> None:
        """Start new episodes near the standing pose. All face the same way, since nothing observed depends on that."""
        count, rng, memory, walker = len(slots), self._rng, self._memory, self.walker
        qpos = np.tile(walker.start, (count, 1))
        qpos[:, walker.angles] += walker.reach * rng.uniform(-0.1, 0.1, (count, len(walker.joints)))
        qvel = np.zeros((count, self.simulator.model.nv))
        qvel[:, : walker.dofs] = rng.uniform(-0.2, 0.2, (count, walker.dofs))
        memory["soles"][slots] = self.simulator.place(slots, qpos, qvel)
        memory["age"][slots], memory["action"][slots] = 0, 0
        memory["clock"][slots] = rng.random(count)
        self._draw_commands(slots)
        if "delay" in memory:
            memory["delay"][slots], memory["targets"][slots] = rng.uniform(*self.config.latency, count), walker.home

    def _draw_commands(self, slots: np.ndarray) -> None:
        commands = self.config.commands
        low, high = zip(commands.forward, commands.sideways, commands.yaw, strict=True)
        moving = self._rng.random((len(slots), 1)) >= commands.standing
        self._memory["command"][slots] = self._rng.uniform(low, high, (len(slots), 3)) * moving

    def _push(self) -> None:
        ranges = self.config.randomize
        if ranges.enabled:
            slots = self._now_and_then(ranges.push_seconds)
            self.simulator.qvel[slots, :2] += self._rng.uniform(-ranges.push_speed, ranges.push_speed, (len(slots), 2))

    def _now_and_then(self, mean_seconds: float) -> np.ndarray:
        """Draw the slots in which an event happens at this step, if it comes every `mean_seconds` on average."""
        return np.flatnonzero(self._rng.random(self.spec.slots) < CONTROL_SECONDS / mean_seconds)

    def state_dict(self) -> dict[str, Any]:
        arrays = {"physics": self.simulator.state, **self._memory}
        return {"rng": self._rng.bit_generator.state, **{name: values.copy() for name, values in arrays.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._memory = {name: state[name].copy() for name in self._memory}
        if self.config.randomize.enabled:
            self.simulator.vary(*self._memory["variation"].T)
        self.simulator.state[:] = state["physics"]

    @cached_property
    def _camera(self) -> Camera:
        return Camera(self.walker)

    def render(self) -> np.ndarray:
        return self._camera.render(self.simulator.qpos[0], self._memory["command"][0])

    def show(self) -> bool:
        return self._camera.show(self.simulator.qpos[0], self._memory["command"][0])

    def close(self) -> None:
        if "_camera" in vars(self):
            self._camera.close()


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in arrays.items()}
