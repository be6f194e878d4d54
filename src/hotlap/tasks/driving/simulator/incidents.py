"""Collisions, whose fault they are, and the time to the next. The last two are as PufferDrive defines them."""

import math

import numpy as np

from hotlap.tasks.driving.simulator.geometry import (
    CORNERS,
    box_touches,
    boxes_overlap,
    corner,
    in_frame,
    norm,
    on_level,
)
from hotlap.tasks.driving.simulator.records import DRIVING, Record, Scratch, inlined, kernel
from hotlap.tasks.driving.simulator.tables import Segments, boxes_at, others_than
from hotlap.tasks.driving.simulator.vectors import LANES, first_lane, smallest, where

STANDING = 0.2  # m/s
BEHIND = math.cos(math.radians(150))  # A direction with a smaller cosine to a car's heading is straight behind it.
IN_LANE = 1.0  # A car is in its lane within this many metres of the middle.
LONGEST_TIME, FARTHEST = 5.0, 50.0  # The time to a collision is at most these seconds, to a body within these metres.


@kernel
def mark_collisions(bodies: np.ndarray, scratch: Scratch, count: int) -> None:
    """Set `collided` on each driving car that overlaps any of the `count` bodies in the scratch table."""
    for own in range(count):
        car = bodies[scratch.slots[own]]
        if car.status != DRIVING or car.collided:
            continue
        for start in range(0, count, LANES):
            touching = boxes_overlap(car, boxes_at(scratch.bodies, start), 0.0) & others_than(own, start)
            while touching:
                other = bodies[scratch.slots[start + first_lane(touching)]]
                car.collided, car.at_fault = True, car.at_fault | is_at_fault(car, other)
                # A collision of two cars that are both scored is one infraction, and not two.
                car.collision_share = max(car.collision_share, 0.5 if other.status == DRIVING else 1.0)
                touching &= touching - 1


@kernel
def is_at_fault(car: Record, other: Record) -> bool:
    """Judge a car's collision by the first of these rules that applies."""
    if norm(car.vx, car.vy) <= STANDING:
        return False
    if norm(other.vx, other.vy) <= STANDING:
        return True
    ahead, left = in_frame(car, other.x - car.x, other.y - car.y)
    if ahead < BEHIND * norm(ahead, left):
        return False
    x, y = corner(car, 0.5, -0.5)
    bumper = Segments(car.x + x, car.y + y, other.z, -car.sin, car.cos, car.width, 0.0, 0.0)
    return box_touches(other, bumper) or car.lane_cos <= 0 or abs(car.lane_offset) > IN_LANE


@inlined
def time_to_collision(car: Record, table: np.ndarray, count: int) -> float:
    """Return the least time to any body: the distance of the nearest corners, over the speed at which centres close.

    Bodies that are straight behind or that face the other way are left out. The car itself closes at no speed.
    """
    least = LONGEST_TIME
    for start in range(0, count, LANES):
        others = boxes_at(table, start)
        x, y = others.x - car.x, others.y - car.y
        distance = math.sqrt(x * x + y * y)
        closing = (x * (car.vx - others.vx) + y * (car.vy - others.vy)) / max(distance, 1e-3)
        counted = on_level(car, others.z) & (distance <= FARTHEST) & (closing > 1e-3)
        counted &= in_frame(car, x, y)[0] >= BEHIND * distance
        counted &= in_frame(car, others.cos, others.sin)[0] >= BEHIND
        # No corners are nearer than this, so the others need no measuring.
        counted &= distance - (car.length + car.width + others.length + others.width) / 2 < least * closing
        if counted:
            square = distance + 1e9
            for ahead, left in CORNERS:
                # In the car's frame, the nearest of its own corners is the one in the same quadrant.
                out_x, out_y = corner(others, ahead, left)
                along, across = in_frame(car, x + out_x, y + out_y)
                along, across = abs(along) - car.length / 2, abs(across) - car.width / 2
                square = min(square, along * along + across * across)
            least = min(least, smallest(where(counted, math.sqrt(square) / closing, LONGEST_TIME)))
    return least
