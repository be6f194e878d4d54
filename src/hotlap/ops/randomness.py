"""Independent, resumable random streams, all derived from the run's seed."""

import zlib

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    """A 31-bit seed, unrelated to those of neighbouring run seeds."""
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), index]).generate_state(1)[0]) >> 1


class RandomStream:
    """Hands out a freshly seeded generator for each use, so its whole state is one count, good on any device."""

    def __init__(self, seed: int, purpose: str, device: torch.device) -> None:
        self._seed, self._purpose = seed, purpose
        self._generator = torch.Generator(device)
        self.uses = 0

    def next(self) -> torch.Generator:
        self.uses += 1
        return self._generator.manual_seed(derive_seed(self._seed, self._purpose, self.uses))

    def state_dict(self) -> int:
        return self.uses

    def load_state_dict(self, uses: int) -> None:
        self.uses = uses
