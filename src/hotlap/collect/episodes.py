"""Episode returns and lengths, kept across rollouts."""

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor

from hotlap.data.small_arrays import Array, cheap_view, count, known_to_be_clear, stacked_as_float64

WINDOW = 100


class EpisodeTracker:
    """Averages returns and lengths over the latest rollouts that together finished WINDOW episodes or more."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._unfinished = torch.zeros(2, slots, dtype=torch.float64, device=device)  # returns and lengths so far
        self._recent: deque[list[float]] = deque()  # per rollout: episodes, summed return, summed length
        self._episodes = 0
        self._means: dict[str, float | None] = {"return_mean": None, "length_mean": None}
        # This is [slots], and true where the episode in progress is cut short, so not counted.
        self._shortened: Tensor | None = None

    def totals(self, reward: Array, done: Array, valid: Array) -> list[Array]:
        """Take in a rollout [T, slots], and return the count, summed return and summed length of episodes it ended.

        The arguments are as `cheap_view` gives them, and the results are for `read_numbers`.
        """
        unfinished, terms = cheap_view(self._unfinished), stacked_as_float64([reward, valid])  # [2, T, slots]
        if known_to_be_clear(done):
            unfinished += terms.sum(1)
            return [0, 0, 0]
        terms[:, 0] += unfinished
        ends = done.cumsum(0)
        finished = done | (ends < ends[-1])  # the rows up to a slot's last end
        unfinished[:] = (terms * ~finished).sum(1)
        if self._shortened is not None:
            shortened = cheap_view(self._shortened)
            counted = ~shortened | (ends > done)  # the rows after a shortened episode's end
            shortened &= ~finished[0]
            done, finished = done & counted, finished & counted
        return [count(done), *(terms * finished).sum((1, 2))]

    def report(self, totals: list[float]) -> dict[str, float | None]:
        """Add a rollout's `totals`, which are on the host by now, and return the metrics to log."""
        if totals[0]:
            self._episodes += int(totals[0])
            self._recent.append(totals)
            while sum(rollout[0] for rollout in self._recent) - self._recent[0][0] >= WINDOW:
                self._recent.popleft()
            self._average()
        return self._means | {"episodes": self._episodes}

    def _average(self) -> None:
        self._means = dict.fromkeys(self._means)
        if self._recent:
            episodes, returns, lengths = map(sum, zip(*self._recent, strict=True))
            self._means = {"return_mean": returns / episodes, "length_mean": lengths / episodes}

    def restart(self, shortened: Tensor | None = None) -> None:
        """Forget the episodes in progress. `shortened` [slots] marks the new ones that will be cut short on purpose."""
        self._unfinished.zero_()
        self._shortened = None if shortened is None else shortened.to(self._unfinished.device, copy=True)

    def state_dict(self) -> dict[str, Any]:
        in_progress = copy.deepcopy({"unfinished": self._unfinished, "shortened": self._shortened})
        return in_progress | {"recent": list(self._recent), "episodes": self._episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["unfinished"].shape == self._unfinished.shape:  # or num_envs has changed, and episodes restart
            self.restart(state["shortened"])
            self._unfinished.copy_(state["unfinished"])
        self._recent, self._episodes = deque(state["recent"]), state["episodes"]
        self._average()
