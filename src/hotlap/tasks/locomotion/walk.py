"""The task: walk at a commanded velocity."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.envs.tensor.noise import Noise
from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS, WalkConfig
from hotlap.tasks.locomotion.legged import LeggedEnv, Named, where
from hotlap.tasks.locomotion.migration import migrate_state
from hotlap.tasks.locomotion.robots.robot import Robot
from hotlap.tasks.locomotion.state import WalkState
from hotlap.tasks.locomotion.terms import observations
from hotlap.tasks.locomotion.terms.settings import Observation

AXES = ("forward", "sideways", "yaw")


class WalkEnv(LeggedEnv):
    """Each slot's robot is rewarded for following a commanded velocity."""

    config: WalkConfig
    state_class = WalkState

    def __init__(self, robot: Robot, config: WalkConfig, slots: int) -> None:
        if type(self) is WalkEnv and (config.scan.enabled or not config.terrain.is_flat):
            raise ConfigError(
                "WalkEnv is the flat floor, with no scan. A walking recipe makes the environment for other settings: "
                'derived_recipe("go1-walk", "", {}).make_env(config, slots).'
            )
        super().__init__(robot, config, slots)

    def _task_memory(self) -> Named:
        return {"clock": torch.zeros(self.slots), "command": torch.zeros(self.slots, 3)}

    def _observation_terms(self) -> dict[str, Observation]:
        return observations.for_walking(self.config)

    def _start(self, state: WalkState, noise: Noise) -> Named:
        """Start near the standing pose. All face the same way, since nothing observed depends on that."""
        robot, dofs = self.robot, self.walker.dofs
        offsets = self._scale / self.walker.action_scale * noise.uniform(len(robot.joints), low=-0.1, high=0.1)
        qpos = self._start_pose.scatter_add(1, robot.qpos_columns.expand_as(offsets), offsets)
        scenery = qpos.new_zeros(self.slots, self.simulator.model.nv - dofs)
        qvel = torch.cat([noise.uniform(dofs, low=-0.2, high=0.2), scenery], 1)
        return {"qpos": qpos, "qvel": qvel, "clock": noise.uniform(), "command": self._new_commands(noise)}

    def _advance(self, state: WalkState) -> Named:
        return {"clock": (state.clock + self.robot.gait_hz * CONTROL_SECONDS) % 1}

    def _metrics(self, state: WalkState, fallen: Tensor, done: Tensor) -> Named:
        errors = {"velocity_error": state.squared_velocity_error.sqrt(), "yaw_error": state.yaw_error}
        return errors | super()._metrics(state, fallen, done)

    def _carry_on(self, state: WalkState, fallen: Tensor, done: Tensor, noise: Noise) -> Named:
        if (seconds := self.config.commands.seconds) is None:
            return {}
        return {"command": where(noise.uniform() < CONTROL_SECONDS / seconds, self._new_commands(noise), state.command)}

    def _new_commands(self, noise: Noise) -> Tensor:
        commands = self.config.commands
        drawn = [noise.uniform(low=low, high=high) for low, high in (getattr(commands, axis) for axis in AXES)]
        return torch.stack(drawn, 1) * (noise.uniform(1) >= commands.standing)

    def _deployment(self) -> dict[str, Any]:
        return super()._deployment() | {
            "gait_hz": self.robot.gait_hz,
            "step_height": self.robot.step_height,
            "clock_stops": self.config.clock_stops,
            "commands": {axis: list(getattr(self.config.commands, axis)) for axis in AXES},
        }

    def _view(self) -> tuple[np.ndarray, ...]:
        return self.simulator.qpos[0], self.memory["command"][0].numpy(force=True)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(migrate_state(state, self) if "rng" in state else state)
