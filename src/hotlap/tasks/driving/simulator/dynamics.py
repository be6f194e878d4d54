"""Two bicycle models, with the limits of PufferDrive and GIGAFLOW (Cusumano-Towner et al., 2025)."""

import math

from hotlap.tasks.driving.simulator.geometry import clip
from hotlap.tasks.driving.simulator.records import Record, kernel

SLOWEST, FASTEST = -2.0, 20.0  # m/s
ALONG, ACROSS = (-5.0, 2.5), 4.0  # These limits are in m/s². They and the next three apply only to the jerk model.
WHEELBASE = 0.6  # This is a share of the car's length.
MAX_STEERING = 0.55
MAX_STEERING_RATE = 0.6


@kernel
def move_classic(car: Record, acceleration: float, steering: float, dt: float) -> None:
    """Advance a car by the kinematic bicycle model about its middle (Kong et al., 2015).

    It moves at the slip angle b = atan(tan(steering) / 2) to its heading, which turns at speed cos(b) tan(steering) /
    length.
    """
    speed = clip(car.speed + acceleration * dt, SLOWEST, FASTEST)
    tangent = math.tan(steering)
    slip_cos = 1 / math.sqrt(1 + tangent * tangent / 4)  # The slip angle is atan(tangent / 2).
    slip_sin, turning = slip_cos * tangent / 2, speed * slip_cos * tangent / car.length
    car.along, car.across, car.speed, car.steering = (speed - car.speed) / dt, speed * turning, speed, steering
    _advance(car, speed * dt * slip_cos, speed * dt * slip_sin, turning * dt, dt)


@kernel
def move_jerk(car: Record, along_jerk: float, across_jerk: float, dt: float) -> None:
    """Advance a car whose actions change its accelerations along and across, in m/s³.

    The steering moves towards atan(wheelbase * across / speed^2) at a limited rate, and the car follows that arc.
    """
    along = _without_crossing_zero(car.along, clip(car.along + along_jerk * dt, ALONG[0], ALONG[1]))
    across = _without_crossing_zero(car.across, clip(car.across + across_jerk * dt, -ACROSS, ACROSS))
    speed = _without_crossing_zero(car.speed, clip(car.speed + (car.along + along) / 2 * dt, SLOWEST, FASTEST))
    wheelbase, most = WHEELBASE * car.length, MAX_STEERING_RATE * dt
    wanted = math.atan(wheelbase * across / max(speed * speed, 1e-5))
    car.steering = clip(car.steering + clip(wanted - car.steering, -most, most), -MAX_STEERING, MAX_STEERING)
    curvature, distance = math.tan(car.steering) / wheelbase, (car.speed + speed) / 2 * dt
    car.along, car.across, car.speed = along, speed * speed * curvature, speed
    turn = distance * curvature
    if abs(curvature) < 1e-6:
        _advance(car, distance, 0.0, turn, dt)
    else:
        _advance(car, math.sin(turn) / curvature, (1 - math.cos(turn)) / curvature, turn, dt)


@kernel
def point(body: Record, heading: float) -> None:
    """Set a body's heading, and the cosine and sine that are kept with it."""
    body.heading, body.cos, body.sin = heading, math.cos(heading), math.sin(heading)


@kernel
def _without_crossing_zero(old: float, new: float) -> float:
    """Stop at zero instead of changing sign, so that a few discrete actions can hold a speed or stand still."""
    return 0.0 if old * new < 0 else new


@kernel
def _advance(car: Record, ahead: float, left: float, turn: float, dt: float) -> None:
    """Move a car by `ahead` and `left` metres in its own frame, and turn it by `turn` radians."""
    x, y = ahead * car.cos - left * car.sin, ahead * car.sin + left * car.cos
    car.x, car.y, car.vx, car.vy = car.x + x, car.y + y, x / dt, y / dt
    point(car, car.heading + turn)
