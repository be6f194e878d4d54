"""A step's reward, as a sum of terms with the car's own weights."""

from hotlap.tasks.driving.simulator.records import (
    AGAINST_LANE,
    CENTRE_BIAS,
    JERK,
    SPEED_LIMIT,
    SPEEDING,
    STOP_LINE,
    TERMS,
    TIME,
    VELOCITY,
    Record,
    inlined,
)

GOAL, PROGRESS, COLLISION, OFFROAD, COMFORT, WRONG_WAY, CENTRING, REVERSING = range(len(TERMS))
PROGRESS_UNIT = 50.0  # m
IMPACT_COST = 0.05  # per m/s
HARSH, HARSH_JERK = 3.0, 5.0  # m/s² and m/s³
UNDER_WAY = 2.5  # m/s


@inlined
def running_reward(car: Record, gained: float, seconds: float) -> float:
    """Return the reward for progress, less the costs per second, of a step that `gained` metres on the goal."""
    weights, traits = car.weights, car.traits
    cost = weights[COMFORT] * ((abs(car.along) > HARSH) + (abs(car.across) > HARSH)) + traits[JERK] * car.jerks
    cost += weights[WRONG_WAY] * max(-car.lane_cos, 0.0) + traits[AGAINST_LANE] * max(-car.speed * car.lane_cos, 0.0)
    cost += weights[CENTRING] * abs(car.lane_offset - traits[CENTRE_BIAS]) + weights[REVERSING] * (car.speed < 0)
    cost += traits[SPEEDING] * max(car.speed - traits[SPEED_LIMIT], 0.0) + traits[TIME]
    cost -= traits[VELOCITY] * max(car.lane_cos, 0.0) * (car.speed > UNDER_WAY)
    return weights[PROGRESS] * gained / PROGRESS_UNIT - cost * seconds


@inlined
def charge_incidents(car: Record) -> float:
    """Return the cost of the car's new incidents. Each kind costs once in a trip."""
    impact = IMPACT_COST * abs(car.speed)
    cost = (car.weights[COLLISION] + impact) * (car.collided and not car.charged_collision)
    cost += car.weights[OFFROAD] * (car.offroad and not car.charged_offroad)
    cost += (car.traits[STOP_LINE] + impact) * (car.ran_signal and not car.charged_signal)
    car.charged_collision, car.charged_offroad, car.charged_signal = car.collided, car.offroad, car.ran_signal
    return cost
