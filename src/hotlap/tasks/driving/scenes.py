"""Reading the recorded scenes of GPUDrive and PufferDrive."""

import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hotlap.tasks.driving.config import ROAD_TYPES
from hotlap.tasks.driving.roadmap import MapError, RoadMap, Track, require_size

MISSING = -10_000.0
MAX_OBJECTS = 1024
PARKED = 2.0  # m from start to goal

Size = Annotated[float, Field(le=100)]


class Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Point(Part):
    x: float
    y: float
    z: float = 0.0


class SceneObject(Part):
    type: str = "vehicle"
    length: Size
    width: Size
    position: list[Point] = Field(min_length=1)
    velocity: list[Point]
    heading: list[float]
    valid: list[bool]
    goal: Point | None = Field(None, alias="goalPosition")
    mark_as_expert: bool = False


class SceneRoad(Part):
    type: str
    geometry: list[Point]


class Scene(Part):
    roads: list[SceneRoad]
    objects: list[SceneObject] = Field(default_factory=list, max_length=MAX_OBJECTS)


def read_scene(path: Path) -> RoadMap:
    try:
        scene = Scene.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise MapError(f"it is not a GPUDrive scene ({where}: {first['msg']})") from None
    except (ValueError, RecursionError) as error:
        raise MapError(f"it is cut off, or is not JSON ({error})") from None

    lines = defaultdict(list)
    for road in scene.roads:
        points = [(point.x, point.y, point.z) for point in road.geometry if point.x != MISSING]
        if road.type in ROAD_TYPES and len(points) > (road.type == "lane"):
            lines[road.type].append(np.array(points))
    if "lane" not in lines:
        raise MapError("it has no lanes")

    logs = [(each, _log(number, each)) for number, each in enumerate(scene.objects)]
    logs = [(each, log) for each, log in logs if log[:, -1].any()]
    goals = [_goal(each, log) for each, log in logs]
    moving = [goal and math.dist(goal[:2], log[0, :2]) > PARKED for goal, (_, log) in zip(goals, logs, strict=True)]
    tracks = [
        # Parked cars would score for nothing, so they are scenery, unless there is no other.
        Track(log, each.length, each.width, goal if moves or not any(moving) else None)
        for (each, log), goal, moves in zip(logs, goals, moving, strict=True)
    ]
    places = [log[log[:, -1] > 0, :3] for _, log in logs] + [np.array([goal]) for goal in goals if goal]
    require_size([line for kind in lines.values() for line in kind] + places)
    return RoadMap(str(path), dict(lines), tracks)


def _log(number: int, logged: SceneObject) -> np.ndarray:
    columns = (logged.position, logged.heading, logged.velocity, logged.valid)
    if len({len(column) for column in columns}) > 1:
        raise MapError(f"objects.{number} has lists of different lengths for position, heading, velocity and valid")
    rows = zip(logged.position, logged.heading, logged.velocity, logged.valid, strict=True)
    log = np.array([(at.x, at.y, at.z, heading, v.x, v.y, valid and at.x != MISSING) for at, heading, v, valid in rows])
    if log[:, -1].any() and min(logged.length, logged.width) <= 0:
        raise MapError(f"objects.{number} needs a length and a width above zero")
    log[log[:, 4] == MISSING, 4:6] = 0
    return log


def _goal(logged: SceneObject, log: np.ndarray) -> tuple[float, float, float] | None:
    goal = logged.goal
    if logged.type != "vehicle" or logged.mark_as_expert or not log[0, -1] or goal is None or goal.x == MISSING:
        return None
    return goal.x, goal.y, goal.z if "z" in goal.model_fields_set else log[log[:, -1] > 0][-1, 2]
