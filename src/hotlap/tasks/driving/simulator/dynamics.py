"""Two bicycle models, with the limits of PufferDrive and GIGAFLOW (Cusumano-Towner et al., 2025)."""

import math

from hotlap.tasks.driving.simulator.geometry import clip
from hotlap.tasks.driving.simulator.records import ACCELERATION, STEERING, THROTTLE, TOP_SPEED, Record, inlined, kernel

SLOWEST, FASTEST = -2.0, 20.0  # m/s
ALONG, ACROSS = (-5.0, 2.5), 4.0  # These limits are in m/s². They and the next three apply only to the jerk model.
WHEELBASE = 0.6  # This is a share of the car's length.
MAX_STEERING = 0.55
MAX_STEERING_RATE = 0.6
FULL_THROTTLE = 4.0  # This is the classic model's greatest acceleration, in m/s².
# In the city, braking stops a classic car and holds it in a queue. Only harder braking than this then backs it up.
HOLDING = 3.0


@inlined
def move_car(rules: Record, car: Record, pedal: float, wheel: float) -> None:
    """Advance a car for one tick by its two actions, with its own gains."""
    gains, fastest = car.traits, FASTEST * car.traits[TOP_SPEED]
    if rules.jerk:
        move_jerk(car, pedal * gains[THROTTLE], wheel * gains[STEERING], gains[ACCELERATION], fastest, rules.tick)
    else:
        held = rules.city and (car.speed > 0 or (car.speed == 0 and pedal > -HOLDING))
        acceleration = min(pedal * gains[THROTTLE], FULL_THROTTLE * gains[ACCELERATION])
        move_classic(car, acceleration, wheel * gains[STEERING], 0.0 if held else SLOWEST, fastest, rules.tick)


@kernel
def move_classic(car: Record, acceleration: float, steering: float, slowest: float, fastest: float, dt: float) -> None:
    """Advance a car by the kinematic bicycle model about its middle (Kong et al., 2015).

    It moves at the slip angle b = atan(tan(steering) / 2) to its heading, which turns at speed cos(b) tan(steering) /
    length.
    """
    speed = clip(car.speed + acceleration * dt, slowest, fastest)
    tangent = math.tan(steering)
    slip_cos = 1 / math.sqrt(1 + tangent * tangent / 4)  # The slip angle is atan(tangent / 2).
    slip_sin, turning = slip_cos * tangent / 2, speed * slip_cos * tangent / car.length
    car.along, car.across, car.speed, car.steering = (speed - car.speed) / dt, speed * turning, speed, steering
    _advance(car, speed * dt * slip_cos, speed * dt * slip_sin, turning * dt, dt)


@kernel
def move_jerk(car: Record, along_jerk: float, across_jerk: float, power: float, fastest: float, dt: float) -> None:
    """Advance a car whose actions change its accelerations along and across, in m/s³. `power` scales the greatest.

    The steering moves towards atan(wheelbase * across / speed^2) at a limited rate, and the car follows that arc.
    """
    along = _without_crossing_zero(car.along, clip(car.along + along_jerk * dt, ALONG[0], ALONG[1] * power))
    across = _without_crossing_zero(car.across, clip(car.across + across_jerk * dt, -ACROSS, ACROSS))
    speed = _without_crossing_zero(car.speed, clip(car.speed + (car.along + along) / 2 * dt, SLOWEST, fastest))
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


@inlined
def point(body: Record, heading: float) -> None:
    """Set a body's heading, and the cosine and sine that are kept with it."""
    body.heading, body.cos, body.sin = heading, math.cos(heading), math.sin(heading)


@inlined
def _without_crossing_zero(old: float, new: float) -> float:
    """Stop at zero instead of changing sign, so that a few discrete actions can hold a speed or stand still."""
    return 0.0 if old * new < 0 else new


@inlined
def _advance(car: Record, ahead: float, left: float, turn: float, dt: float) -> None:
    """Move a car by `ahead` and `left` metres in its own frame, and turn it by `turn` radians."""
    x, y = ahead * car.cos - left * car.sin, ahead * car.sin + left * car.cos
    car.x, car.y, car.vx, car.vy = car.x + x, car.y + y, x / dt, y / dt
    point(car, car.heading + turn)
