"""The walking task on rough ground, with its curriculum and its height scan."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hotlap.config.imports import function_name
from hotlap.envs.mirror import Reflection
from hotlap.envs.tensor.noise import Noise
from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import CONTROL_SECONDS, WalkConfig
from hotlap.tasks.locomotion.legged import Named
from hotlap.tasks.locomotion.robots.robot import Robot
from hotlap.tasks.locomotion.simulation.simulator import Simulator
from hotlap.tasks.locomotion.state import WalkState, squared_norm
from hotlap.tasks.locomotion.terms.settings import Observation
from hotlap.tasks.locomotion.terrain.camera import TileCamera
from hotlap.tasks.locomotion.terrain.ground import STARTS, Ground
from hotlap.tasks.locomotion.terrain.scan import RoughState, height_scan
from hotlap.tasks.locomotion.terrain.simulators import ScenerySimulator, TileSimulator
from hotlap.tasks.locomotion.walk import WalkEnv

# A robot that makes these shares of the distance that it was told to walk goes up a level, or down one.
GOOD_PROGRESS, POOR_PROGRESS = 0.75, 0.5
SHORTEST_TRIAL = 1.0  # An episode whose commands add up to fewer metres says nothing about the robot.


def make_rough_env(robot: Robot, config: WalkConfig, slots: int) -> WalkEnv:
    """Return the environment for a task that has terrain, a scan, or both."""
    return (ScanningEnv if config.terrain.is_flat or config.terrain.scene else RoughEnv)(robot, config, slots)


class ScanningEnv(WalkEnv):
    """Walking on a floor or among the shapes of an MJCF file, with a height scan if the settings ask for one."""

    state_class = RoughState

    def _make_simulator(self) -> Simulator:
        self._require_one_ground()
        if self.walker.has_scenery or self.config.terrain.scene:
            return ScenerySimulator(self.walker, self.config, self.slots)
        return super()._make_simulator()

    def _require_one_ground(self) -> None:
        if self.walker.has_scenery and not self.config.terrain.is_flat:
            raise ConfigError(
                "env.model has scenery of its own, and env.terrain would put other ground in the same place. "
                "Take the scenery out of the file, or set env.terrain.kind=flat."
            )

    def _observation_terms(self) -> dict[str, Observation]:
        scan = Observation(function=height_scan, group="scan", noise=self.config.scan.noise)
        return super()._observation_terms() | ({"height_scan": scan} if self.config.scan.enabled else {})

    def _reflection(self, name: str) -> Reflection | None:
        term = self.terms.sensors.terms[name]
        if term.function != function_name(height_scan):
            return super()._reflection(name)
        rows, columns = self.config.scan.shape
        return Reflection(order=tuple(np.arange(rows * columns).reshape(rows, columns)[:, ::-1].ravel().tolist()))


class RoughEnv(ScanningEnv):
    """Walking on tiles. Each robot has a kind of ground and a level of difficulty.

    With the curriculum a robot keeps its kind, and its level follows how well it walks. Else an episode draws both.
    """

    simulator: TileSimulator

    def _make_simulator(self) -> Simulator:
        self._require_one_ground()
        terrain, walker = self.config.terrain, self.walker
        self.ground = ground = Ground(terrain)
        self._shares = torch.tensor([ground.kinds.index(kind) for kind in terrain.kinds])
        footprint = np.linalg.norm(walker.feet.places[:, :2], axis=1).max() + 0.25 * walker.standing_height
        self._starts = torch.as_tensor(ground.starts(footprint, 0.4 * walker.standing_height)).float().flatten(0, 1)
        self._has_curriculum = terrain.curriculum and ground.levels > 1
        return TileSimulator(walker, self.config.physics, self.slots, ground)

    def _task_memory(self) -> Named:
        # The simulator shares the first two. `progress` has the metres walked along the commands, and those asked for.
        return super()._task_memory() | {
            "kind": self.simulator.kind.zero_(),
            "level": self.simulator.level.zero_(),
            "has_level": torch.zeros(self.slots, dtype=torch.bool),
            "progress": torch.zeros(self.slots, 2),
        }

    def _start(self, state: WalkState, noise: Noise) -> Named:
        """Start at one of the tile's places, facing any way. The robot is then moved up or down onto the ground."""
        start, memory, levels = super()._start(state, noise), self.memory, self.ground.levels
        kind = self._shares[_below(len(self._shares), noise)]
        level = _below((levels + 1) // 2 if self._has_curriculum else levels, noise)
        if self._has_curriculum:
            kind = torch.where(memory["has_level"], memory["kind"], kind)
            level = torch.where(memory["has_level"], memory["level"], level)
        place, half_yaw = self._starts[kind * STARTS + _below(STARTS, noise)], noise.uniform(1, high=math.pi)
        height = self.ground.heights(place, kind, level)[:, None] + self.robot.standing_height
        zero = torch.zeros_like(half_yaw)
        return start | {
            "qpos": torch.cat([place, height, half_yaw.cos(), zero, zero, half_yaw.sin(), start["qpos"][:, 7:]], 1),
            "kind": kind,
            "level": level,
            "has_level": torch.ones_like(memory["has_level"]),
            "progress": torch.zeros_like(memory["progress"]),
        }

    def _advance(self, state: WalkState) -> Named:
        speed = squared_norm(state.command[:, :2]).sqrt()
        along = (state.velocity[:, :2] * state.command[:, :2]).sum(1) / speed.clamp(min=1e-6)
        progress = self.memory["progress"] + CONTROL_SECONDS * torch.stack([along, speed], 1)
        return super()._advance(state) | {"progress": progress}

    def _carry_on(self, state: WalkState, fallen: Tensor, done: Tensor, noise: Noise) -> Named:
        """Apply legged_gym's curriculum, with distances measured along the path, as commands may lead in circles."""
        changes = super()._carry_on(state, fallen, done, noise)
        if not self._has_curriculum:
            return changes
        (walked, asked), levels = self.memory["progress"].unbind(1), self.ground.levels
        judged = done & (asked >= SHORTEST_TRIAL)
        down = fallen | (judged & (walked < POOR_PROGRESS * asked))
        up = judged & ~fallen & (walked > GOOD_PROGRESS * asked)
        level = (self.memory["level"] + up.long() - down.long()).clamp(min=0)
        # A robot that passes the last level goes to any, so that the easy ones are not forgotten.
        return changes | {"level": torch.where(level < levels, level, _below(levels, noise))}

    def _metrics(self, state: WalkState, fallen: Tensor, done: Tensor) -> Named:
        metrics, kind, level = super()._metrics(state, fallen, done), self.memory["kind"], self.memory["level"]
        names = [name.rpartition(":")[2] for name in self.ground.kinds]  # A user's kind is known by its function.
        names = names if len(set(names)) == len(names) else self.ground.kinds
        parts = {name: kind == index for index, name in enumerate(names) if len(names) > 1}
        if self._has_curriculum:
            metrics["terrain_level"] = level.float()
        elif self.ground.levels > 1:
            parts |= {f"level_{index}": level == index for index in range(self.ground.levels)}
        return metrics | {
            f"{name}_{part}": torch.where(chosen, metrics[name], torch.nan)
            for name in ("fall_rate", "velocity_error")
            for part, chosen in parts.items()
        }

    @cached_property
    def _camera(self) -> TileCamera:
        return TileCamera(self.walker, self.simulator)


def _below(count: int, noise: Noise) -> Tensor:
    """Draw a whole number [slots] from 0 to `count` - 1."""
    return noise.uniform(high=count).long().clamp(max=count - 1)
