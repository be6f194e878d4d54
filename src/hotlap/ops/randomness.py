"""Independent, resumable random streams, all derived from the run's seed."""

import zlib

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    """Return a 31-bit seed for one purpose. It is unrelated to those of other purposes, indices and run seeds."""
    numbers = (seed, zlib.crc32(purpose.encode()), index)
    # NumPy splits the numbers into words of 32 bits. That is half of the cost, and is spared if they are words already.
    entropy = np.array(numbers, np.uint32) if 0 <= seed | index < 2**32 else numbers
    return np.random.SeedSequence(entropy).generate_state(1).item() >> 1


class RandomStream:
    """A source of random numbers that a resumed run continues exactly.

    Keep it as an attribute of an algorithm, and it is checkpointed. It seeds its generator afresh for each use, so its
    whole state is one count, which can be restored on any device. Draw outside the compiled loss, and pass the noise
    in: `torch.randn(shape, generator=stream.next(), device=accel.device)`.

    Args:
        seed: The seed that the algorithm was given.
        purpose: Any name. Streams with one seed and different purposes are independent.
        device: Where the numbers are drawn, usually `accel.device`.

    Attributes:
        uses: How often `next` has been called.
    """

    def __init__(self, seed: int, purpose: str, device: torch.device) -> None:
        self._seed, self._purpose = seed, purpose
        self._generator = torch.Generator(device)
        self.uses = 0

    def next(self) -> torch.Generator:
        """Return the generator, seeded for its next use. This also reseeds the one that earlier calls returned."""
        self.uses += 1
        return self._generator.manual_seed(derive_seed(self._seed, self._purpose, self.uses))

    def state_dict(self) -> int:
        """Return the number of uses so far."""
        return self.uses

    def load_state_dict(self, uses: int) -> None:
        """Continue after that number of uses."""
        self.uses = uses
