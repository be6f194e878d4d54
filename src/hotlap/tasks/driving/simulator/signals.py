"""Traffic lights and stop signs: what they show, and who obeys them."""

import numpy as np

from hotlap.tasks.driving.maps.stop_lines import LIGHT, PLACED, STOP_SIGN
from hotlap.tasks.driving.simulator.chance import fixed_share
from hotlap.tasks.driving.simulator.geometry import in_frame
from hotlap.tasks.driving.simulator.records import SIGNAL_METRICS, Record, inlined, kernel

DARK, GREEN, YELLOW, RED, SIGN = range(5)  # This is what a stop line shows.
LIGHTS_CROSSED, RED_LIGHTS_MET, RED_LIGHTS_RUN, STOP_SIGNS_CROSSED, STOP_SIGNS_RUN = range(len(SIGNAL_METRICS))
SIDEWAYS = 15.0  # A stop line counts for this many metres to each side, so that no car can drive around it.
HALTED, HALT_WITHIN = 0.5, 5.0  # A stop sign needs a speed below these m/s, with the nose within these metres.
MET_WITHIN = 20.0  # A car has met a red light if it saw it within this many metres.
DRAWS = 5  # Each junction draws its kind, three durations and the start of its cycle.


@kernel
def shown_at(rules: Record, world: Record, line: Record) -> int:
    """Return what a stop line shows now. The roads of a junction get green in turn, each with the one opposite."""
    first, kind = DRAWS * line.junction, line.kind
    if kind == PLACED:
        share = fixed_share(world.signal_seed, first)
        kind = LIGHT if share < rules.lights else STOP_SIGN if share < rules.lights + rules.stop_signs else PLACED
    if kind != LIGHT:
        return SIGN if kind == STOP_SIGN else DARK
    green, yellow = _duration(rules, world, first, 0), _duration(rules, world, first, 1)
    turn = green + yellow + _duration(rules, world, first, 2)
    cycle = line.phases * turn
    time = (world.seconds + cycle * fixed_share(world.signal_seed, first + 4) - line.phase * turn) % cycle
    return GREEN if time < green else YELLOW if time < green + yellow else RED


@inlined
def _duration(rules: Record, world: Record, first: int, part: int) -> float:
    low, high = rules.light_seconds[part, 0], rules.light_seconds[part, 1]
    return low + (high - low) * fixed_share(world.signal_seed, first + 1 + part)


@inlined
def gap_to(line: Record, body: Record) -> float:
    """Return the metres by which a body's nose is short of a stop line."""
    half = body.length / 2
    return in_frame(line, line.x - body.x - half * body.cos, line.y - body.y - half * body.sin)[0]


@inlined
def approach(body: Record, line: int) -> None:
    """Make that stop line a body's next one. -1 is none."""
    if line != body.line:
        body.line, body.has_stopped, body.met_red = line, False, False


@kernel
def check_line(lines: np.ndarray, rules: Record, world: Record, body: Record, gap_before: float) -> None:
    """Follow a body at its next stop line, after a tick that began `gap_before` metres short of it."""
    line = lines[body.line]
    gap = gap_to(line, body)
    if gap > MET_WITHIN or abs(in_frame(line, body.x - line.x, body.y - line.y)[1]) > SIDEWAYS:
        return
    shown, counts = shown_at(rules, world, line), body.signal_counts
    body.has_stopped |= 0 < gap <= HALT_WITHIN and abs(body.speed) < HALTED
    if shown == RED and gap_before > 0 and not body.met_red:
        body.met_red = True
        counts[RED_LIGHTS_MET] += 1
    if gap <= 0 < gap_before:
        ran_sign = shown == SIGN and not body.has_stopped
        counts[LIGHTS_CROSSED] += GREEN <= shown <= RED
        counts[RED_LIGHTS_RUN] += shown == RED
        counts[STOP_SIGNS_CROSSED] += shown == SIGN
        counts[STOP_SIGNS_RUN] += ran_sign
        body.ran_signal |= shown == RED or ran_sign
        approach(body, -1)
