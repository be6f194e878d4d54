"""The random numbers of a `TensorEnv`, which are drawn ahead because a compiled step can't draw any."""

import math
from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from hotlap.errors import ConfigError
from hotlap.ops.randomness import derive_seed

DRAWS = {"uniform": torch.rand, "normal": torch.randn}
BLOCK_NUMBERS = 16_384  # About this many are drawn at once, as seeding a generator costs as much as thousands of them.


class Noise:
    """The source of random numbers that hotlap passes to a `TensorEnv`. They follow from the run's seed.

    Each call gives new, independent numbers for every environment. Make the same calls in every step.
    """

    def __init__(self, numbers: Mapping[str, Tensor]) -> None:
        self._numbers = numbers  # These are one step's numbers by distribution, each [num_envs, width].
        self._used: Counter[str] = Counter()

    def uniform(self, *shape: int, low: float | Tensor = 0.0, high: float | Tensor = 1.0) -> Tensor:
        """Return float32 numbers [num_envs, *shape] that are spread evenly from `low` up to `high`."""
        return low + (high - low) * self._take("uniform", shape)

    def normal(self, *shape: int, mean: float | Tensor = 0.0, std: float | Tensor = 1.0) -> Tensor:
        """Return float32 numbers [num_envs, *shape] from a normal distribution."""
        return mean + std * self._take("normal", shape)

    def _take(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        if not all(isinstance(size, Integral) and size > 0 for size in shape):
            raise ConfigError(
                f"noise.{kind} takes the sizes of one environment's numbers, as in noise.{kind}(2, 3), but got "
                f"{', '.join(map(repr, shape))}. Give its other arguments by name."
            )
        first = self._used[kind]
        self._used[kind] += math.prod(shape)
        return self._columns(kind, first, self._used[kind]).reshape(-1, *shape)

    def _columns(self, kind: str, first: int, end: int) -> Tensor:
        if kind not in self._numbers or end > self._numbers[kind].shape[1]:
            raise ConfigError(
                f"The environment takes more numbers from noise.{kind} than it did at first. Take the same in every "
                "step, and multiply those that are not wanted yet by zero."
            )
        return self._numbers[kind][:, first:end]


class CountingNoise(Noise):
    """Gives whatever is asked for, to find out how many numbers a step takes."""

    def __init__(self, slots: int, device: torch.device) -> None:
        super().__init__({})
        self._spread = torch.linspace(0.1, 0.9, slots, device=device)[:, None]

    @property
    def widths(self) -> dict[str, int]:
        return dict(self._used)

    def _columns(self, kind: str, first: int, end: int) -> Tensor:
        return self._spread.repeat(1, end - first)


class NoiseStream:
    """The numbers of consecutive steps, which are the same whether they are taken one step or one rollout at a time.

    They are drawn in blocks that each have a seed of their own, so the whole state is a seed and a count of steps.
    """

    def __init__(self, widths: Mapping[str, int], slots: int, device: torch.device) -> None:
        self._widths, self._slots, self._device = widths, slots, device
        self._block_steps = max(1, BLOCK_NUMBERS // (slots * max(1, sum(widths.values()))))
        self._seed, self._steps, self._drawn_index = 0, 0, -1
        self._drawn: dict[str, Tensor] = {}

    def take(self, steps: int) -> dict[str, Tensor]:
        """Return the numbers of the next steps by distribution, each [steps, slots, width]."""
        pieces, end = [], self._steps + steps
        while self._steps < end:
            index, first = divmod(self._steps, self._block_steps)
            count = min(end - self._steps, self._block_steps - first)
            pieces.append({kind: values[first : first + count] for kind, values in self._block(index).items()})
            self._steps += count
        return {kind: torch.cat([piece[kind] for piece in pieces]) for kind in self._widths}

    def _block(self, index: int) -> dict[str, Tensor]:
        if index != self._drawn_index:
            generator = torch.Generator(self._device).manual_seed(derive_seed(self._seed, "noise", index))
            self._drawn = {
                kind: DRAWS[kind](self._block_steps, self._slots, width, generator=generator, device=self._device)
                for kind, width in self._widths.items()
            }
            self._drawn_index = index
        return self._drawn

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "steps": self._steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, self._steps, self._drawn_index = state["seed"], state["steps"], -1
