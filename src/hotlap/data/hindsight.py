"""Hindsight experience replay (Andrychowicz et al., 2017): steps are drawn with goals that were reached later.

Rewards depend on the goal, so this keeps single steps and sums returns on the way out. That happens on the host, for
many minibatches at once, and an update gets the same `Transitions` as from plain replay.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotlap.data.batch import Batch
from hotlap.data.goal_endings import GoalEndings
from hotlap.data.replay import Replay, Transitions
from hotlap.data.ring import Ring
from hotlap.data.small_arrays import Array
from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup
from hotlap.envs.adapters.infos import PREFIX
from hotlap.envs.goals.leaks import GoalLeaks
from hotlap.envs.goals.task import Arrays, GoalTask, rows_of
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError

UNFINISHED = -1


class Reached(NamedTuple):
    """What a batch's steps would have been, had each aimed for what it achieved. Invalid rows are zero."""

    goals: dict[str, Tensor]  # These are [T, slots, ...], under the names of the desired goal's groups.
    reward: Tensor  # This is [T, slots].
    value: float  # This is the largest magnitude of the return for reaching such a goal and staying there.


class HindsightReplay(Replay):
    """A replay buffer that relabels `share` of the transitions that it draws, by the `future` strategy.

    Every slot has a row for every step, valid or not. So step i belongs to slot i % slots, and i + slots follows it.

    Attributes:
        reached: What the latest batch achieved, for the statistics of goals and rewards.
    """

    reached: Reached

    def __init__(
        self,
        spec: Spec,
        groups: Iterable[str],
        action: Tensor,
        capacity: int,
        gamma: float,
        n: int,
        task: GoalTask,
        share: float,
        group: LearnerGroup = SINGLE_LEARNER,
    ) -> None:
        kept = dict.fromkeys((*groups, *task.groups, *task.groups.values()))
        super().__init__(spec, kept, action, capacity, gamma, n, group)
        self._task, self._share, self._slots, self._window, self._action = task, share, spec.slots, n, action
        self._settings = {"her": True, "buffer_size": capacity, "slots": spec.slots, "info": list(task.info_names)}
        types = {"row": torch.int64, "successor": torch.int64, "reward": torch.float32}
        # A step `begins` an episode if it doesn't continue its slot's step before, so an invalid one is an episode of
        # its own. A termination is `explained` if `compute_terminated` accounts for it.
        types |= dict.fromkeys(("valid", "begins", "terminated", "explained"), torch.bool)
        types |= {PREFIX + name: torch.float64 for name in task.info_names}
        columns = {name: torch.empty(0, dtype=kind, device="cpu") for name, kind in types.items()}
        self._transitions = Ring({"action": action.cpu(), **columns}, capacity)
        self._endings, self._drawable = GoalEndings(), 0
        self._leaks = GoalLeaks(spec, task.groups, kept.keys() - {*task.groups, *task.groups.values()})
        self._best_at_goal, self._horizon = 0.0, 1.0  # A goal pays so much at most, for so many discounted steps.
        self._goes_on = np.zeros(spec.slots, bool)  # Whether each slot's next step continues its latest.
        # Saved rows must never change, so these two are not saved, and are worked out again from `begins`.
        self._last = np.empty(capacity, np.int64)  # the last step of each step's episode, or UNFINISHED
        self._begun = np.zeros(spec.slots, np.int64)  # the first step of each slot's newest episode

    def __len__(self) -> int:
        return self._drawable

    def add(self, batch: Batch) -> None:
        """Store the steps, which can be drawn at once. Refuse those that would be relabelled wrongly."""
        if not batch.continues or self._latest is None:
            self._latest, self._goes_on = None, np.zeros(self._slots, bool)
        self._leaks.see(batch.obs, batch.valid)
        # Under another goal an episode may not have terminated, so every last observation is kept.
        ended = batch.terminated | batch.truncated
        steps = self._store_observations(replace(batch, terminated=torch.zeros_like(ended), truncated=ended))
        going_on = np.concatenate([self._goes_on[None], steps["valid"] & ~steps["done"]])
        steps |= {"terminated": batch.terminated.numpy(force=True), "begins": ~(going_on[:-1] & steps["valid"])}
        steps |= {PREFIX + name: batch.extras[PREFIX + name].numpy(force=True) for name in self._task.info_names}
        steps = {name: column.reshape(-1, *column.shape[2:]) for name, column in steps.items()}
        steps["explained"], self._goes_on = self._judge(steps), going_on[-1]

        ring, count = self._transitions, len(steps["valid"])
        self._drop_before(max(self._first, ring.written + count - ring.capacity))
        ring.append(steps)
        self._drawable += int(np.count_nonzero(steps["valid"]))
        self._index_episodes(ring.written - count)
        if oldest := self._observations.oldest:  # Steps are in the order of their observations.
            rows, kept = ring.columns["row"], range(self._first, ring.written)
            self._drop_before(self._first + bisect_left(kept, oldest, key=lambda step: rows[step % ring.capacity]))

    def _judge(self, steps: Arrays) -> np.ndarray:
        """Learn from new steps [T * slots] how episodes end, set `reached`, and return their column `explained`."""
        task, valid, explained = self._task, steps["valid"], np.zeros_like(steps["valid"])
        row, successor, reward, ended = (steps[name][valid] for name in ("row", "successor", "reward", "terminated"))
        achieved, info = self._achieved(successor), {name: steps[PREFIX + name][valid] for name in task.info_names}
        explained[valid] = task.explain(achieved, self._desired(row), self._desired(successor), info, reward, ended)
        at_goal, unexplained = task.reward(achieved, achieved, info), ended & ~explained[valid]
        self._endings.observe(reward[~ended], reward[unexplained], at_goal[unexplained])

        def spread(values: np.ndarray) -> Tensor:
            whole = np.zeros((len(valid), *values.shape[1:]), values.dtype)
            whole[valid] = values
            return torch.from_numpy(whole.reshape(-1, self._slots, *values.shape[1:])).to(self._action.device)

        stops = task.terminated(achieved, achieved, info) | self._endings.succeeded(at_goal)
        goals = {name: spread(each) for name, each in achieved.items()}
        horizon = 1 if stops.all() else 1 / max(1 - self._gamma, 1e-3)
        if len(stops):
            self._best_at_goal, self._horizon = max(self._best_at_goal, float(abs(at_goal).max())), horizon
        self.reached = Reached(goals, spread(at_goal), self._best_at_goal * self._horizon)
        return explained

    def _drop_before(self, first: int) -> None:
        self._drawable -= int(np.count_nonzero(self._transitions.span("valid", self._first, first)))
        self._first = first

    def _index_episodes(self, start: int) -> None:
        """Take in the steps from `start` on. Wherever one begins an episode, its slot's previous one has ended."""
        ring, slots = self._transitions, self._slots
        self._last[np.arange(start, ring.written) % ring.capacity] = UNFINISHED
        begins = start + np.flatnonzero(ring.span("begins", start, ring.written))
        begins = begins[np.argsort(begins % slots, kind="stable")]
        slot = begins % slots
        previous = np.where(np.diff(slot, prepend=-1) == 0, np.roll(begins, 1), self._begun[slot])
        np.maximum.at(self._begun, slot, begins)
        lengths = (begins - np.maximum(previous, self._first)) // slots
        last = (begins - slots).repeat(lengths)
        before_last = np.arange(len(last)) - (lengths.cumsum() - lengths).repeat(lengths)
        self._last[(last - before_last * slots) % ring.capacity] = last

    def _following(self, steps: np.ndarray) -> np.ndarray:
        """Return how many stored steps follow each of these [n] in its episode."""
        last = self._last[steps % self._transitions.capacity]
        return (np.where(last == UNFINISHED, self._transitions.written - 1, last) - steps) // self._slots

    def empty(self, count: int) -> Transitions:
        obs, next_obs = map(self._observations.empty, (count, count))
        reward, discount = (self._action.new_empty(count, dtype=torch.float32) for _ in range(2))
        return Transitions(obs, self._action.new_empty(count, *self._action.shape[1:]), reward, discount, next_obs)

    def choose(self, chosen: Tensor, generator: torch.Generator) -> Tensor:
        """Fill `chosen` with numbers that each stand for a step and its goal, and return it.

        A number is step * capacity + ahead. The goal is what the episode had achieved `ahead` steps after the step's
        observation, or the original one if that is 0.
        """
        ring, count = self._transitions, chosen.numel()
        random = np.random.default_rng(int(chosen.new_empty(()).random_(generator=generator)))
        steps, missing = np.empty(count, np.int64), np.arange(count)
        while len(missing):
            steps[missing] = random.integers(self._first, ring.written, len(missing))
            missing = missing[~ring.columns["valid"][steps[missing] % ring.capacity]]
        ahead = random.integers(1, self._following(steps) + 2) * (random.random(count) < self._share)
        return chosen.copy_(torch.from_numpy(steps * ring.capacity + ahead).view_as(chosen))

    def read(self, chosen: Array, out: Transitions) -> None:
        columns, capacity, slots = self._transitions.columns, self._transitions.capacity, self._slots
        steps, ahead = np.divmod(_on_host(chosen), capacity)
        relabelled = ahead > 0
        goals = self._achieved(columns["successor"][(steps + np.maximum(ahead - 1, 0) * slots) % capacity])

        total, discount = np.zeros(len(steps), np.float32), np.ones(len(steps), np.float32)
        following, successor, summing = self._following(steps), np.empty_like(steps), np.arange(len(steps))
        for offset in range(self._window):
            places = (steps[summing] + offset * slots) % capacity
            reward, terminated, new = columns["reward"][places], columns["terminated"][places], relabelled[summing]
            reward[new], terminated[new] = self._outcomes(places[new], rows_of(goals, summing[new]))
            total[summing] += discount[summing] * reward
            discount[summing] *= ~terminated * np.float32(self._gamma)
            successor[summing] = columns["successor"][places]
            if not len(summing := summing[~terminated & (following[summing] > offset)]):
                break

        places, placed = steps % capacity, self._placed
        out.action[:], out.reward[:], out.discount[:] = map(placed, (columns["action"][places], total, discount))
        changed, goals = placed(np.flatnonzero(relabelled)), rows_of(goals, relabelled)
        for rows, obs in ((columns["row"][places], out.obs), (successor, out.next_obs)):
            self._observations.read(placed(rows), obs)
            for name, goal in goals.items():
                obs[name][changed] = placed(goal)

    def _outcomes(self, places: np.ndarray, goals: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Return the rewards [n] that the steps in those rows of the ring earn under `goals`, and if they terminate."""
        columns, task, endings = self._transitions.columns, self._task, self._endings
        achieved = self._achieved(columns["successor"][places])
        info = {name: columns[PREFIX + name][places] for name in task.info_names}
        reward = task.reward(achieved, goals, info)
        # A termination that the original goal did not cause, such as a fall, stands under every goal.
        by_goal = columns["explained"][places] | endings.succeeded(columns["reward"][places])
        stands = columns["terminated"][places] & ~by_goal
        return reward, stands | task.terminated(achieved, goals, info) | endings.succeeded(reward)

    def _achieved(self, rows: np.ndarray) -> Arrays:
        """Return the achieved goals of those observations [n], named and typed as desired ones."""
        types, groups = self._desired(rows[:0]), self._task.groups.items()
        return {name: self._observed(of, rows).astype(types[name].dtype, copy=False) for name, of in groups}

    def _desired(self, rows: np.ndarray) -> Arrays:
        return {name: self._observed(name, rows) for name in self._task.groups}

    def _observed(self, name: str, rows: np.ndarray) -> np.ndarray:
        return _on_host(self._observations.read_column(name, self._placed(rows)))

    def _placed(self, values: np.ndarray) -> Array:
        """Return the values as the kind of array that observations are kept in."""
        in_numpy = isinstance(next(iter(self._observations.columns.values())), np.ndarray)
        return values if in_numpy else torch.from_numpy(values).to(self._action.device)

    def state_dict(self) -> dict[str, Any]:
        own = {"drawable": self._drawable, "goes_on": self._goes_on.tolist(), "endings": self._endings.state_dict()}
        return super().state_dict() | own | {"at_goal": [self._best_at_goal, self._horizon]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["settings"].keys() != self._settings.keys():
            raise ConfigError("The saved replay buffer has algo.her=false. Change config.yaml back.")
        if state["settings"]["info"] != self._settings["info"]:
            raise ConfigError(
                f"The saved replay buffer is for a compute_reward that reads {state['settings']['info']}."
            )
        super().load_state_dict(state)
        self._endings.load_state_dict(state["endings"])
        self._best_at_goal, self._horizon = state["at_goal"]
        self._goes_on, self._begun[:] = np.array(state["goes_on"]), 0
        self._drawable = state["drawable"] if self._transitions.written else 0
        self._index_episodes(self._first)


def _on_host(values: Array) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)
