"""Replay: a ring of observations, each stored once, and a ring of n-step transitions that point into it.

Only the learner writes and reads it, between one another, so no reader meets a half-written row.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlap.data.batch import Batch
from hotlap.data.ring import Columns, Ring
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.ops.returns import n_step_returns, whole_returns

MASK_COLUMN = ""  # Masks are kept beside the observations, under a name that no group has.


class Transitions(NamedTuple):
    """A minibatch from replay, in which every tensor is [n, ...] and every row is valid.

    The Bellman target of a row is `reward + discount * V(next_obs)`, whatever `algo.n_step` is and however the episode
    ended.
    """

    obs: Columns
    """The raw observations, by group."""
    action: Tensor
    """The raw action: before scaling and clipping, and with classes counted from 0."""
    reward: Tensor
    """The discounted sum of up to `algo.n_step` rewards. `OffPolicy` hands it over in the critic's units."""
    discount: Tensor
    """The weight of the value of `next_obs`: a power of gamma, or zero if the episode terminated."""
    next_obs: Columns
    """The observations after those steps. At a time limit they are the final ones, from before the reset."""

    @property
    def mask(self) -> Tensor | None:
        """The legal actions [n, actions] at `obs`, if the environment gives masks."""
        return self.obs.get(MASK_COLUMN)

    @property
    def next_mask(self) -> Tensor | None:
        """The legal actions at `next_obs`."""
        return self.next_obs.get(MASK_COLUMN)


def row_bytes(spec: Spec, groups: Iterable[str], action_bytes: int) -> int:
    """Return the bytes of one row of replay. A mask counts if there could be one, as only a reset shows if there is."""
    observed = (spec.observations[name] for name in groups)
    obs = sum(math.prod(group.shape) * group.torch_dtype.itemsize for group in observed)
    return obs + spec.mask_width + action_bytes + 2 * 8 + 2 * 4


class Replay:
    """Keeps the latest transitions of the batches that it is given, and draws minibatches of them.

    Args:
        spec: The environment's spec, as `policy.spec`.
        groups: The observation groups to keep, as `policy.groups`.
        action: An example action [1, ...] on the device to keep everything on, as `policy.head.empty_actions(1)`.
        capacity: The observations to keep. The last of a truncated episode takes a row, and an invalid one takes none.
        gamma: The discount.
        n: The rewards in a transition, or None for all until the episode ends.
        group: The learners, of which only the first reads a checkpoint's files.
    """

    def __init__(
        self,
        spec: Spec,
        groups: Iterable[str],
        action: Tensor,
        capacity: int,
        gamma: float,
        n: int | None,
        group: LearnerGroup = SINGLE_LEARNER,
    ) -> None:
        self._gamma, self._n, self.group = gamma, n, group
        self._settings = {"buffer_size": capacity, "gamma": gamma, "n_step": n}
        observed = {name: spec.observations[name] for name in groups}
        obs = {name: action.new_empty(0, *each.shape, dtype=each.torch_dtype) for name, each in observed.items()}
        if spec.masked:
            obs[MASK_COLUMN] = action.new_empty(0, spec.mask_width, dtype=torch.bool)
        pairs = {"rows": action.new_empty(0, 2, dtype=torch.int64), "sums": action.new_empty(0, 2, dtype=torch.float32)}
        self._observations, self._transitions = Ring(obs, capacity), Ring({"action": action, **pairs}, capacity)
        self._first = 0  # This is the oldest transition whose observation is still there.
        # These are the rows [slots] of the observations that the next batch starts from.
        self._latest: Tensor | None = None
        self._waiting: Columns = {}  # These are the steps [steps, slots, ...] whose returns are not complete yet.

    def __len__(self) -> int:
        """Return the number of transitions that can be drawn."""
        return self._transitions.written - self._first

    def add(self, batch: Batch) -> None:
        """Store the valid steps. Each can be drawn once the rewards that it sums have all arrived."""
        if not batch.continues:
            self._latest, self._waiting = None, {}
        before = self._observations.written
        steps = self._store_observations(batch)
        self._forget(self._observations.written - before)
        if self._waiting:
            steps = {name: torch.cat([self._waiting[name], column]) for name, column in steps.items()}
        ready, returns = self._complete(steps)
        self._waiting = {name: column[ready:].clone() for name, column in steps.items()} if self._n != 1 else {}
        if ready:
            *sums, last = returns
            columns = {
                "action": steps["action"][:ready],
                "rows": torch.stack([steps["row"][:ready], steps["successor"].gather(0, last)], -1),
                "sums": torch.stack(sums, -1),
            }
            self._transitions.append(_where(steps["valid"][:ready], columns))

    def _complete(self, steps: Columns) -> tuple[int, tuple[Tensor, ...]]:
        """Return how many of the first steps have their whole return in every slot, and those returns.

        A step whose episode has outlasted the ring is marked invalid, as its observation is gone.
        """
        outcomes = (steps["reward"], steps["terminated"], steps["done"], self._gamma)
        if self._n is not None:
            ready = max(len(steps["valid"]) - self._n + 1, 0)
            return ready, n_step_returns(*outcomes, self._n) if ready else ()
        steps["valid"] = steps["valid"] & (steps["row"] >= self._observations.oldest)
        total, discount, last = whole_returns(*outcomes)
        ready = int((~(steps["valid"] & (last == len(last))).any(1)).cumprod(0).sum())
        return ready, (total[:ready], discount[:ready], last[:ready].clamp(max=len(last) - 1))

    def sample(self, count: int, generator: torch.Generator) -> Transitions:
        """Draw `count` transitions, uniformly and with replacement."""
        return self.read(self.choose(count, generator))

    def choose(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw the numbers [count] of such transitions, for `read`."""
        end = self._transitions.written
        return torch.randint(self._first, end, (count,), generator=generator, device=generator.device)

    def read(self, chosen: Tensor) -> Transitions:
        """Return the transitions with the numbers [n] that `choose` drew."""
        found = self._transitions.read(chosen)
        obs, next_obs = map(self._observations.read, found["rows"].unbind(1))
        reward, discount = found["sums"].T.contiguous()
        return Transitions(obs, found["action"], reward, discount, next_obs)

    def _store_observations(self, batch: Batch) -> Columns:
        """Store the batch's observations. Return its steps [T, slots, ...], with row numbers in their place."""
        ring, stored = self._observations, 0 if self._latest is None else 1
        present = torch.cat([batch.valid, batch.valid_after[None]])
        obs, final = dict(batch.obs), dict(batch.final_obs)
        if batch.action_mask is not None and batch.final_action_mask is not None:
            obs[MASK_COLUMN], final[MASK_COLUMN] = batch.action_mask, batch.final_action_mask
        rows = (ring.written - 1 + present[stored:].flatten().cumsum(0)).view(-1, present.shape[1])
        rows = rows if self._latest is None else torch.cat([self._latest[None], rows])
        self._latest = rows[-1]
        ring.append(_where(present[stored:], {name: values[stored:] for name, values in obs.items()}))

        # An agent that vanishes in mid-episode leaves nothing to bootstrap from.
        terminated = batch.terminated | ~(batch.truncated | present[1:])
        successor = torch.where(terminated, rows[:-1], rows[1:])
        if len(batch.final_rows):
            needed = (batch.truncated & ~terminated).flatten()[batch.final_rows]
            places = batch.final_rows[needed]
            successor.view(-1)[places] = ring.written + torch.arange(len(places), device=places.device)
            ring.append(_where(needed, final))
        steps = {"valid": batch.valid, "row": rows[:-1], "successor": successor, "action": batch.action}
        return steps | {"reward": batch.reward, "terminated": terminated, "done": terminated | batch.truncated}

    def _forget(self, at_most: int) -> None:
        """Drop the transitions whose observations were just overwritten. They are in order, so those come first."""
        if self._observations.oldest:
            rows = self._transitions.columns["rows"]
            oldest = torch.arange(self._first, self._first + min(at_most, len(self)), device=rows.device)
            self._first += int((rows[oldest % len(rows), 0] < self._observations.oldest).sum())

    def state_dict(self) -> dict[str, Any]:
        """Return the buffer's state. Its rows are read only when a checkpoint needs them."""
        rings = {"observations": self._observations.state_dict(), "transitions": self._transitions.state_dict()}
        return {
            **rings,
            "first": self._first,
            "latest": self._latest,
            "waiting": self._waiting,
            "settings": self._settings,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore that state. If the checkpoint was saved without the rows, the buffer stays empty."""
        for key, saved in state["settings"].items():
            if self._settings[key] != saved:
                raise ConfigError(f"The saved replay buffer has algo.{key}={saved}. Change config.yaml back.")
        if state["observations"]["blocks"] is None:
            return
        self._observations.load_state_dict(state["observations"], self.group)
        self._transitions.load_state_dict(state["transitions"], self.group)
        device = self._transitions.columns["rows"].device
        self._first, self._latest = state["first"], None if state["latest"] is None else state["latest"].to(device)
        self._waiting = {name: column.to(device) for name, column in state["waiting"].items()}


def _where(keep: Tensor, columns: Columns) -> Columns:
    """Return the rows that `keep` marks, with as many leading dimensions as it has flattened into one."""
    rows = {name: column.flatten(0, keep.ndim - 1) for name, column in columns.items()}
    index = keep.flatten().nonzero().flatten()
    return rows if len(index) == keep.numel() else {name: column[index] for name, column in rows.items()}
