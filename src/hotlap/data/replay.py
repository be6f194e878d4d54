"""Replay: a ring of observations, each stored once, and a ring of n-step transitions that point into it.

Only the learner writes and reads it, between one another, so no reader meets a half-written row. The rings are on
the learner's device. What goes into which row is worked out on the host, in NumPy, as that takes many tiny operations.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotlap.data.batch import Batch
from hotlap.data.frames import observation_ring, stored_bytes
from hotlap.data.ring import Columns, Ring
from hotlap.data.small_arrays import Array, cheap_view
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.ops.returns import n_step_returns, whole_returns

MASK_COLUMN = ""  # Masks are kept beside the observations, under a name that no group has.

Steps = dict[str, np.ndarray]  # Each is [steps, slots, ...].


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


def map_rows(change: Callable[[Any], Any], rows: Transitions) -> Transitions:
    """Return the transitions with `change` applied to each of their tensors."""
    obs, next_obs = ({name: change(values) for name, values in each.items()} for each in (rows.obs, rows.next_obs))
    return Transitions(obs, change(rows.action), change(rows.reward), change(rows.discount), next_obs)


def row_bytes(spec: Spec, groups: Iterable[str], action_bytes: int) -> int:
    """Return the bytes of one row of replay. A mask counts if there could be one, as only a reset shows if there is."""
    obs = sum(stored_bytes(spec.observations[name]) for name in groups)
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
        self._settings: dict[str, Any] = {"buffer_size": capacity, "gamma": gamma, "n_step": n}
        observed = {name: spec.observations[name] for name in groups}
        obs = {name: action.new_empty(0, *each.shape, dtype=each.torch_dtype) for name, each in observed.items()}
        if spec.masked:
            obs[MASK_COLUMN] = action.new_empty(0, spec.mask_width, dtype=torch.bool)
        pairs = {"rows": action.new_empty(0, 2, dtype=torch.int64), "sums": action.new_empty(0, 2, dtype=torch.float32)}
        self._observations = observation_ring(spec, obs, capacity)
        self._transitions = Ring({"action": action, **pairs}, capacity)
        self._first = 0  # This is the oldest transition whose observation is still there.
        # These are the rows [slots] of the observations that the next batch starts from.
        self._latest: np.ndarray | None = None
        self._waiting: Steps = {}  # These are the steps whose returns are not complete yet.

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
            steps = {name: np.concatenate([self._waiting[name], column]) for name, column in steps.items()}
        ready, returns = self._complete(steps)
        self._waiting = {name: column[ready:].copy() for name, column in steps.items()} if self._n != 1 else {}
        if ready:
            total, discount, successor = returns
            rows, sums = _paired(steps["row"][:ready], successor, np.int64), _paired(total, discount, np.float32)
            columns = {"action": steps["action"][:ready], "rows": rows, "sums": sums}
            self._transitions.append(_where(steps["valid"][:ready], columns))

    def _complete(self, steps: Steps) -> tuple[int, tuple[np.ndarray, ...]]:
        """Return how many of the first steps have their whole return in every slot, and those returns.

        A step whose episode has outlasted the ring is marked invalid, as its observation is gone.
        """
        outcomes = (steps["reward"], steps["terminated"], steps["done"], steps["successor"], self._gamma)
        if self._n is not None:
            ready = max(len(steps["valid"]) - self._n + 1, 0)
            return ready, n_step_returns(*outcomes, self._n) if ready else ()
        steps["valid"] = steps["valid"] & (steps["row"] >= self._observations.oldest)
        *returns, ended = whole_returns(*outcomes)
        ready = int((ended | ~steps["valid"]).all(1).cumprod().sum())
        return ready, tuple(each[:ready] for each in returns)

    def sample(self, count: int, generator: torch.Generator) -> Transitions:
        """Draw `count` transitions, uniformly and with replacement."""
        chosen, rows = torch.empty(count, dtype=torch.int64, device=generator.device), self.empty(count)
        self.read(cheap_view(self.choose(chosen, generator).to(rows.reward.device)), map_rows(cheap_view, rows))
        return rows

    def empty(self, count: int) -> Transitions:
        """Return room for `count` transitions, for `read`."""
        own, obs, next_obs = self._transitions.empty(count), *map(self._observations.empty, (count, count))
        return Transitions(obs, own["action"], own["sums"].new_empty(count), own["sums"].new_empty(count), next_obs)

    def choose(self, chosen: Tensor, generator: torch.Generator) -> Tensor:
        """Fill `chosen` with the numbers of transitions that are drawn as in `sample`, and return it."""
        return chosen.random_(self._first, self._transitions.written, generator=generator)

    def read(self, chosen: Array, out: Transitions) -> None:
        """Copy the transitions with those numbers [n] into `out`. All have been passed through `cheap_view`."""
        found = self._transitions.read(chosen, {"action": out.action})
        self._observations.read(found["rows"][:, 0], out.obs)
        self._observations.read(found["rows"][:, 1], out.next_obs)
        out.reward[:], out.discount[:] = found["sums"][:, 0], found["sums"][:, 1]

    def _store_observations(self, batch: Batch) -> Steps:
        """Store the batch's observations. Return its steps [T, slots, ...], with row numbers in their place."""
        ring, stored = self._observations, 0 if self._latest is None else 1
        given = (batch.action, batch.reward, batch.terminated, batch.truncated, batch.valid, batch.valid_after)
        action, reward, terminated, truncated, valid, valid_after = [each.numpy(force=True) for each in given]
        present = np.concatenate([valid, valid_after[None]])
        obs, final = batch.obs, batch.final_obs
        if batch.action_mask is not None and batch.final_action_mask is not None:
            obs, final = obs | {MASK_COLUMN: batch.action_mask}, final | {MASK_COLUMN: batch.final_action_mask}
        rows = (present[stored:].cumsum() + (ring.written - 1)).reshape(-1, len(valid_after))
        rows = rows if self._latest is None else np.concatenate([self._latest[None], rows])
        self._latest = rows[-1]
        ring.append(_where(present[stored:], {name: cheap_view(obs[name])[stored:] for name in ring.columns}))

        # An agent that vanishes in mid-episode leaves nothing to bootstrap from.
        terminated = terminated | ~(truncated | present[1:])
        successor = np.where(terminated, rows[:-1], rows[1:])
        if batch.final_rows.numel():
            final_rows = batch.final_rows.numpy(force=True)
            needed = (truncated & ~terminated).flat[final_rows]
            successor.flat[final_rows[needed]] = ring.written + np.arange(np.count_nonzero(needed))
            ring.append(_where(needed, {name: cheap_view(final[name]) for name in ring.columns}))
        steps = {"valid": valid, "row": rows[:-1], "successor": successor, "action": action}
        return steps | {"reward": reward, "terminated": terminated, "done": terminated | truncated}

    def _forget(self, at_most: int) -> None:
        """Drop the transitions whose observations were just overwritten. They are in order, so those come first."""
        if oldest := self._observations.oldest:
            rows = self._transitions.span("rows", self._first, self._first + min(at_most, len(self)))
            self._first += int((rows[:, 0] < oldest).sum())

    def state_dict(self) -> dict[str, Any]:
        """Return the buffer's state. Its rows are read only when a checkpoint needs them."""
        rings = {"observations": self._observations.state_dict(), "transitions": self._transitions.state_dict()}
        return {
            **rings,
            "first": self._first,
            "latest": None if self._latest is None else torch.tensor(self._latest, device="cpu"),
            "waiting": {name: torch.tensor(column, device="cpu") for name, column in self._waiting.items()},
            "settings": self._settings,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore that state. If the checkpoint was saved without the rows, the buffer stays empty."""
        for key, saved in state["settings"].items():
            if self._settings.get(key) != saved:
                raise ConfigError(f"The saved replay buffer has algo.{key}={saved}. Change config.yaml back.")
        if state["observations"]["blocks"] is None:
            return
        self._observations.load_state_dict(state["observations"], self.group)
        self._transitions.load_state_dict(state["transitions"], self.group)
        self._first, self._latest = state["first"], None if state["latest"] is None else state["latest"].numpy()
        self._waiting = {name: column.numpy() for name, column in state["waiting"].items()}


def _paired(first: np.ndarray, second: np.ndarray, dtype: type) -> np.ndarray:
    """Stack two arrays along a new last dimension, several times faster than `np.stack` does small ones."""
    pairs: np.ndarray = np.empty((*first.shape, 2), dtype)
    pairs[..., 0], pairs[..., 1] = first, second
    return pairs


def _where(keep: np.ndarray, columns: dict[str, Array]) -> dict[str, Array]:
    """Return the rows that `keep` marks, with as many leading dimensions as it has flattened into one."""
    if np.count_nonzero(keep) < keep.size:
        return {name: column[keep] for name, column in columns.items()}
    return {name: column.reshape(keep.size, *column.shape[keep.ndim :]) for name, column in columns.items()}
