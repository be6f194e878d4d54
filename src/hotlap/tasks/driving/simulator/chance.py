"""Random numbers, by SplitMix64 (Steele et al., 2014). Each world has its own stream, so threads change no result."""

import numpy as np

from hotlap.tasks.driving.simulator.records import Record, kernel

INCREMENT = 0x9E3779B97F4A7C15


@kernel
def uniform(world: Record, low: float, high: float) -> float:
    world.random += np.uint64(INCREMENT)
    return low + (high - low) * _share(world.random)


@kernel
def pick(world: Record, count: int) -> int:
    """Draw a whole number from 0 to count - 1."""
    return min(int(uniform(world, 0.0, float(count))), count - 1)


@kernel
def fixed_share(seed: int, number: int) -> float:
    """Return the draw of that number from a seed's stream, from 0 to 1. What follows from it needs no storing."""
    return _share(np.uint64(seed) + np.uint64(number) * np.uint64(INCREMENT))


@kernel
def _share(bits: np.uint64) -> float:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
