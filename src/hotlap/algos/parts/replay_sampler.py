"""Drawing minibatches from replay, and the noise that goes with them, into tensors that stay in place."""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.parts.symmetry import Symmetry
from hotlap.data.replay import Replay, Transitions, map_rows
from hotlap.data.small_arrays import Array, cheap_view
from hotlap.nn.policy import Policy
from hotlap.ops.randomness import RandomStream

SAMPLED_NUMBERS = 1 << 18  # observed in the minibatches that are drawn at once; more would leave the CPU's cache
MOST_TOGETHER = 128  # minibatches; drawing more at once would save nothing


class _Room(NamedTuple):
    """Where several minibatches are drawn at once: the start of the sampler's storage, viewed in each way needed."""

    chosen: Tensor  # The transitions' numbers [minibatches, batch size], for all learners.
    own: Array  # This learner's part of those, [minibatches, n].
    arrays: Transitions  # Its rows [minibatches * n, ...], for `Replay.read`.
    tensors: Transitions  # The same rows, as tensors.


class ReplaySampler:
    """Draws this learner's part of each minibatch. Its whole state is that of its random stream.

    Making a tensor costs more than filling a small one, so every tensor is made once and then used again.
    """

    _generator: torch.Generator  # `start` sets this.
    _chosen: Tensor  # The first draw makes these two, with room for the most minibatches that are drawn at once.
    _storage: Transitions

    def __init__(
        self, policy: Policy, batch_size: int, accel: Accelerator, seed: int, symmetry: Symmetry | None
    ) -> None:
        """With `symmetry`, a random half of the rows are mirrored."""
        self._symmetry = symmetry
        self._policy, self._size, self._device = policy, batch_size, accel.device
        self._stream, self._own = RandomStream(seed, "replay", accel.device), accel.group.shard_slice(batch_size)
        self._rows = len(range(batch_size)[self._own])
        numbers = batch_size * sum(math.prod(policy.spec.observations[name].shape) for name in policy.groups)
        self._together = min(max(1, SAMPLED_NUMBERS // numbers), MOST_TOGETHER) if accel.device.type == "cpu" else 8
        self._rooms: dict[int, _Room] = {}  # by the number of minibatches
        self._minibatches: list[Transitions] = []
        # For each call of `normal` within a minibatch, this has the noise of all learners and this learner's part.
        self._noise: list[tuple[Tensor, Tensor]] = []
        self._noise_used = 0

    def start(self) -> None:
        """Begin an iteration, whose numbers then follow from the seed and the count of iterations alone."""
        self._generator, self._noise_used = self._stream.next(), 0

    def minibatches(self, replay: Replay, count: int, scale: Callable[[Tensor], None]) -> Iterator[Transitions]:
        """Yield `count` minibatches, each valid until the next. `scale` changes rewards in place."""
        for start in range(0, count, self._together):
            drawn = min(self._together, count - start)
            chosen, own, arrays, tensors = self._rooms.get(drawn) or self._make_room(replay, drawn)
            replay.choose(chosen, self._generator)
            replay.read(own.reshape(-1), arrays)
            scale(tensors.reward)
            if self._symmetry is not None:
                coins = torch.rand(chosen.shape, generator=self._generator, device=self._device)
                self._symmetry.mirror_in_place(tensors, coins[:, self._own].flatten() < 0.5)
            for obs, action, reward, discount, next_obs in self._minibatches[:drawn]:
                self._noise_used = 0
                # The dicts are new, so that an algorithm may put other tensors into them, such as augmented images.
                yield Transitions(obs.copy(), action, reward, discount, next_obs.copy())

    def normal(self) -> Tensor:
        """Draw standard normal noise [n, action size], which is valid until the next minibatch."""
        if self._noise_used == len(self._noise):
            whole = torch.empty(self._size, self._policy.action_size, device=self._device)
            self._noise.append((whole, whole[self._own]))
        whole, own = self._noise[self._noise_used]
        self._noise_used += 1
        whole.normal_(generator=self._generator)
        return own

    def _make_room(self, replay: Replay, count: int) -> _Room:
        rows = self._rows
        if not self._rooms:
            self._chosen = torch.empty(self._together, self._size, dtype=torch.int64, device=self._device)
            self._storage = replay.empty(self._together * rows)
        for index in range(len(self._minibatches), count):
            self._minibatches.append(map_rows(itemgetter(slice(index * rows, (index + 1) * rows)), self._storage))
        chosen, storage = self._chosen[:count], map_rows(itemgetter(slice(count * rows)), self._storage)
        self._rooms[count] = _Room(chosen, cheap_view(chosen[:, self._own]), map_rows(cheap_view, storage), storage)
        return self._rooms[count]

    def state_dict(self) -> int:
        return self._stream.state_dict()

    def load_state_dict(self, state: int) -> None:
        self._stream.load_state_dict(state)
