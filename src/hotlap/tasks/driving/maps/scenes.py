"""Reading the recorded scenes of GPUDrive and PufferDrive, and those of Nocturne, from which their format comes."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from scipy.spatial import KDTree

from hotlap.tasks.driving.config import ROAD_TYPES
from hotlap.tasks.driving.maps.roadmap import MapError, MapSize, RoadMap, Track, distances_along, points_at

MISSING = -10_000.0
MAX_OBJECTS = 1024
MAX_CONTAINERS = 1_500_000  # This limits JSON objects and lists, each of which takes far more memory than its text.
PARKED = 2.0  # A vehicle whose goal is within this many metres of its start counts as parked.
X, Y, Z, HEADING, VX, VY, VALID = range(7)  # These are the columns of a track's log.

Size = Annotated[float, Field(le=100)]
TypeName = Annotated[str, AfterValidator(lambda name: name.strip().lower().removeprefix("type_"))]


class Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, revalidate_instances="always")


@dataclass(slots=True)
class Point:
    x: float
    y: float
    z: float | None = None

    def coordinates(self) -> tuple[float, float, float]:
        """Return x, y and z, with NaN for a height that the file does not give."""
        return self.x, self.y, math.nan if self.z is None or self.z == MISSING else self.z


Points = Annotated[list[Point], Field(fail_fast=True)]


class SceneObject(Part):
    type: TypeName = "vehicle"
    length: Size
    width: Size
    position: Points = Field(min_length=1)
    velocity: Points
    heading: list[float] = Field(fail_fast=True)
    valid: list[bool] = Field(fail_fast=True)
    goal: Point | None = Field(None, alias="goalPosition")
    mark_as_expert: bool = False


class SceneRoad(Part):
    type: TypeName
    geometry: Points


class Scene(Part):
    metadata: Any = None
    roads: list[SceneRoad] = Field(fail_fast=True)
    objects: list[SceneObject] = Field(default_factory=list, max_length=MAX_OBJECTS, fail_fast=True)


def read_scene(path: Path, recorder_alone: bool = False) -> RoadMap:
    """With `recorder_alone`, only the car that recorded the scene gets a goal."""
    scene, lines = _parse(path), defaultdict(list)
    for road in scene.roads:
        points = [point.coordinates() for point in road.geometry if point.x != MISSING]
        if road.type in ROAD_TYPES and len(points) > (road.type == "lane"):
            lines[road.type].append(np.array(points))
    if "lane" not in lines:
        raise MapError("it has no lanes")
    all_lines = [line for kind in lines.values() for line in kind]

    logs = [(each, _log(number, each)) for number, each in enumerate(scene.objects)]
    logs = [(each, log) for each, log in logs if log[:, VALID].any()]
    seen = [log[log[:, VALID] > 0] for _, log in logs]
    size = MapSize()
    size.add_length(sum(distances_along(line)[-1] for line in all_lines))
    _fill_heights(lines["lane"], [*all_lines, *(log for _, log in logs)])
    if seen and _in_degrees(np.concatenate(seen)):
        for _, log in logs:
            log[:, HEADING] = np.radians(log[:, HEADING])

    goals = [_goal(each, log) for each, log in logs]
    moving = [goal and math.dist(goal[:2], log[0, :2]) > PARKED for goal, (_, log) in zip(goals, logs, strict=True)]
    # Parked cars would score for nothing, so they are scenery, unless there is no other.
    driven = [moves or not any(moving) for moves in moving]
    if recorder_alone:
        driven = [each is _recorder(scene) for each, _ in logs]
    tracks = [
        Track(log, each.length, each.width, goal if drives else None)
        for (each, log), goal, drives in zip(logs, goals, driven, strict=True)
    ]
    places = [log[log[:, VALID] > 0, :3] for _, log in logs] + [np.array([goal]) for goal in goals if goal]
    size.enclose(np.concatenate(all_lines + places))
    return RoadMap(str(path), dict(lines), tracks)


def _parse(path: Path) -> Scene:
    def compact(fields: dict[str, Any]) -> Any:
        """Most objects are points, which take a third of the memory as a `Point`."""
        return Point(**fields) if fields.keys() in ({"x", "y"}, {"x", "y", "z"}) else fields

    content = path.read_bytes()
    if (count := content.count(b"{") + content.count(b"[")) > MAX_CONTAINERS:
        raise MapError(f"it has {count:,} points, objects and lists, and the limit is {MAX_CONTAINERS:,}")
    try:
        return Scene.model_validate(json.loads(content, object_hook=compact))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top level"
        raise MapError(f"it is not a GPUDrive scene ({where}: {first['msg']})") from None
    except (ValueError, RecursionError) as error:
        raise MapError(f"it is cut off, or is not JSON ({error})") from None


def _recorder(scene: Scene) -> SceneObject:
    number: Any = scene.metadata.get("sdc_track_index") if isinstance(scene.metadata, dict) else None
    if isinstance(number, bool) or number not in range(len(scene.objects)):
        raise MapError("its metadata.sdc_track_index does not say which of its objects recorded it")
    return scene.objects[int(number)]


def _log(number: int, logged: SceneObject) -> np.ndarray:
    """Return an object's states [frames, 7], with those that the file marks as missing made invalid."""
    columns = (logged.position, logged.heading, logged.velocity, logged.valid)
    if len({len(column) for column in columns}) > 1:
        raise MapError(f"objects.{number} has lists of different lengths for position, heading, velocity and valid")
    rows = zip(logged.position, logged.heading, logged.velocity, logged.valid, strict=True)
    log = np.array([(*at.coordinates(), heading, v.x, v.y, valid) for at, heading, v, valid in rows])
    log[(log[:, [X, HEADING]] == MISSING).any(1), VALID] = False
    if log[:, VALID].any() and min(logged.length, logged.width) <= 0:
        raise MapError(f"objects.{number} needs a length and a width above zero")
    log[log[:, VX] == MISSING, VX : VY + 1] = 0
    return log


def _fill_heights(lanes: list[np.ndarray], tables: list[np.ndarray]) -> None:
    """Put every point that has no height at that of the nearest lane. At zero, a car could be far below its road.

    Each table is [points, 3 or more], and is changed in place. If no lane has a height, the whole scene is flat.
    """
    unknown = [table for table in tables if np.isnan(table[:, Z]).any()]
    if not unknown:
        return
    with_height = [points for lane in lanes if len(points := lane[~np.isnan(lane[:, Z])])]
    if not with_height:
        for table in tables:
            table[:, Z] = 0
        return
    ground = np.concatenate([points_at(lane, np.arange(0, distances_along(lane)[-1] + 1)) for lane in with_height])
    nearest = KDTree(ground[:, :2])
    for table in unknown:
        rows = np.isnan(table[:, Z])
        table[rows, Z] = ground[nearest.query(table[rows, :2].clip(-1e100, 1e100))[1], Z]


def _in_degrees(frames: np.ndarray) -> bool:
    """Guess whether headings are in degrees, from which unit makes things move the way that they face.

    Nocturne gives degrees and GPUDrive gives radians, and neither says so.
    """
    headings, moving = frames[:, HEADING], np.hypot(frames[:, VX], frames[:, VY]) > 1
    if abs(headings).max() <= math.tau + 0.01 and not moving.any():
        return False
    course = np.arctan2(frames[moving, VY], frames[moving, VX])
    as_radians, as_degrees = (abs(np.sin(unit * headings[moving] - course)).sum() for unit in (1, math.pi / 180))
    if abs(headings).max() > math.tau + 0.01:
        return bool(as_degrees <= as_radians)
    # Small numbers are radians, unless degrees fit the movement far better, and nothing would be going backwards.
    forwards = np.cos(np.radians(headings[moving]) - course) > 0
    return bool(forwards.all() and as_degrees + 0.1 * moving.sum() < as_radians / 4)


def _goal(logged: SceneObject, log: np.ndarray) -> tuple[float, float, float] | None:
    """Return the goal of a vehicle that the policy may drive, or None for an object that follows its log."""
    goal = logged.goal
    if logged.type != "vehicle" or logged.mark_as_expert or not log[0, VALID] or goal is None or goal.x == MISSING:
        return None
    x, y, z = goal.coordinates()
    return x, y, log[log[:, VALID] > 0][-1, Z] if math.isnan(z) else z
