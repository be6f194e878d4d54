"""Robots on tiles, and robots among the scenery of a file."""

from pathlib import Path

import mujoco
import numpy as np
import torch
from torch import Tensor

from hotlap.errors import ConfigError
from hotlap.tasks.locomotion.config import WalkConfig
from hotlap.tasks.locomotion.robots.robot import FLOOR
from hotlap.tasks.locomotion.simulation.scenery import (
    DOWN,
    GROUND_GROUP,
    expose_ground,
    in_robot,
    starting_height,
    surroundings,
)
from hotlap.tasks.locomotion.simulation.simulator import Simulator
from hotlap.tasks.locomotion.simulation.walker import Walker
from hotlap.tasks.locomotion.terrain.config import about_the_scene
from hotlap.tasks.locomotion.terrain.contacts import collide_with
from hotlap.tasks.locomotion.terrain.ground import Ground
from hotlap.tasks.locomotion.terrain.pieces import Backstops, Boxes, Field
from hotlap.tasks.locomotion.terrain.scan import scan_points
from hotlap.tasks.locomotion.terrain.scene import add_scene


def reach(walker: Walker) -> float:
    """Return how far from its base a robot that has not fallen can touch the ground, in metres seen from above."""
    model = walker.spec.compile()
    data = mujoco.MjData(model)
    data.qpos = walker.standing
    mujoco.mj_kinematics(model, data)
    shapes = (np.linalg.norm(data.geom_xpos[:, :2], axis=1) + model.geom_rbound)[in_robot(model)[model.geom_bodyid]]
    feet = np.linalg.norm(walker.feet.places[:, :2], axis=1)
    return max(feet.max() + 1.3 * walker.standing_height, shapes.max() + 0.3 * walker.standing_height)


class TileSimulator(Simulator):
    """Each robot walks on its own tile.

    Attributes:
        kind: Each robot's kind of ground [slots], as an index of `ground.kinds`. The environment changes it in place.
        level: Each robot's level of difficulty [slots], likewise.
    """

    def __init__(self, walker: Walker, physics: str, slots: int, ground: Ground) -> None:
        self.ground = ground
        self.kind, self.level = torch.zeros(slots, dtype=torch.int64), torch.zeros(slots, dtype=torch.int64)
        needed = dict.fromkeys(Boxes if tile.stepped else Field for tile in ground.tiles)
        self._pieces: list[Boxes | Field] = [pieces(ground, reach(walker)) for pieces in needed]
        self._backstops = Backstops(ground, walker.feet) if Field in needed else None
        super().__init__(walker, physics, slots)
        for pieces in filter(None, [*self._pieces, self._backstops]):
            pieces.bind(self.engine)

    def _compile(self, walker: Walker, physics: str) -> mujoco.MjModel:
        spec = walker.physics_spec(physics)
        collide_with([geom for pieces in self._pieces for geom in pieces.add_to(spec)], spec, walker.spec)
        if self._backstops:
            self._backstops.add_to(spec, walker.spec)
        # Fast physics would discard the floor, which other code looks up, and the fields that no geom has at first.
        spec.compiler.discardvisual = False
        model = spec.compile()
        for pieces in self._pieces:
            if isinstance(pieces, Field):
                pieces.fill(model)
        return model

    def _before_physics(self) -> None:
        for pieces in self._pieces:
            pieces.move(self._qpos[:, :2], self.kind, self.level)

    def _after_physics(self, chosen: Tensor) -> None:
        super()._after_physics(chosen)
        if self._backstops:
            self._backstops.move(self._sole_balls(), self.kind, self.level)

    def ground_heights(self, points: Tensor) -> Tensor:
        return self.ground.heights(points, self.kind, self.level)


class ScenerySimulator(Simulator):
    """Robots among the shapes of `env.terrain.scene` or `env.model`, which the scan finds with rays.

    The scene is added to `walker`, which then has it as if it were in the robot's own file.
    """

    def __init__(self, walker: Walker, config: WalkConfig, slots: int) -> None:
        self._config = config
        if config.terrain.scene:
            add_scene(walker.spec, Path(config.terrain.scene))
            walker.has_scenery = True
        super().__init__(walker, config.physics, slots)
        if config.scan.enabled:
            self.readings["scanned_heights"] = torch.zeros(slots, int(np.prod(config.scan.shape)))

    def _compile(self, walker: Walker, physics: str) -> mujoco.MjModel:
        if not self._config.terrain.scene:
            return walker.model(physics)
        spec, solid = walker.physics_spec(physics), surroundings(walker.spec.compile())
        pairs = zip(walker.spec.geoms, spec.geoms, strict=True)
        collide_with(
            [geom for original, geom in pairs if original.id in solid or geom.name == FLOOR], spec, walker.spec
        )
        expose_ground(model := spec.compile())
        data = mujoco.MjData(model)
        data.qpos = walker.start
        mujoco.mj_kinematics(model, data)
        data.qpos[2] += _top_of_solid(model, data)  # If a platform is where the robot would be, it starts on top.
        with about_the_scene():
            walker.start[2] = starting_height(model, data, walker.feet.bodies, -walker.feet.places[:, 2].min())
        return model

    def ground_heights(self, points: Tensor) -> Tensor:
        raise ConfigError(
            "state.ground_heights knows tiles and height fields, and not the shapes of an MJCF file. "
            "Use state.foot_heights, state.height or, with env.scan.enabled=true, state.scanned_heights."
        )

    def _after_physics(self, chosen: Tensor) -> None:
        super()._after_physics(chosen)
        if "scanned_heights" in self.readings:
            self._replace("scanned_heights", chosen, self._scan(chosen))

    def _scan(self, chosen: Tensor) -> Tensor:
        """Return the height [slots, points] of what lies below the base's level, or of the top of what is solid there.

        So a wall is seen, and a ceiling is not.
        """
        points, level = scan_points(self._config.scan, self.readings["qpos"]), self._qpos[:, 2:3]
        origins = torch.cat([points, level[..., None].expand(-1, points.shape[1], 1)], 2)
        (down, _), (up, upright) = (self.engine.rays(origins, upward, chosen) for upward in (False, True))
        # A ray that goes up and meets a surface that faces up has started inside a solid.
        return level + torch.where(upright > 0, up, -down)


def _top_of_solid(model: mujoco.MjModel, data: mujoco.MjData) -> float:
    """Return the height of the top of the solid that the base is inside, or 0 if it is in none."""
    normal = np.zeros(3)
    distance = mujoco.mj_ray(model, data, data.qpos[:3], -DOWN, GROUND_GROUP, 1, -1, None, normal)
    return distance + data.qpos[2] if normal[2] > 0 else 0.0
