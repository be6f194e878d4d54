"""Episode returns and lengths, kept across rollouts."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

WINDOW = 100


class EpisodeTracker:
    """Averages returns and lengths over the latest rollouts that together finished WINDOW episodes or more."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._unfinished = torch.zeros(2, slots, dtype=torch.float64, device=device)  # returns and lengths so far
        self._recent: deque[list[float]] = deque()  # per rollout: episodes, summed return, summed length
        self._episodes = 0
        self._shortened: Tensor | None = (
            None  # [slots], true where the episode in progress is cut short, so not counted
        )

    def totals(self, reward: Tensor, done: Tensor, valid: Tensor) -> Tensor:
        """Take in a rollout [T, slots], and return the count, summed return and summed length of episodes it ended."""
        terms = torch.stack([reward, valid]).double()  # [2, T, slots]
        terms[:, 0].add_(self._unfinished)
        finished = done.flip(0).cumsum(0).flip(0) > 0  # the rows up to a slot's last end
        self._unfinished = (terms * ~finished).sum(1)
        if self._shortened is not None:
            counted = ~self._shortened | (done.cumsum(0) > done)  # the rows after a shortened episode's end
            self._shortened = self._shortened & ~finished[0]
            done, finished = done & counted, finished & counted
        return torch.cat([done.sum()[None], (terms * finished).sum((1, 2))])

    def report(self, totals: list[float]) -> dict[str, float | None]:
        """Add a rollout's `totals`, which are on the host by now, and return the metrics to log."""
        if totals[0]:
            self._episodes += int(totals[0])
            self._recent.append(totals)
            while sum(rollout[0] for rollout in self._recent) - self._recent[0][0] >= WINDOW:
                self._recent.popleft()
        if not self._recent:
            return {"return_mean": None, "length_mean": None, "episodes": 0}
        count, returns, lengths = map(sum, zip(*self._recent, strict=True))
        return {"return_mean": returns / count, "length_mean": lengths / count, "episodes": self._episodes}

    def restart(self, shortened: Tensor | None = None) -> None:
        """Forget the episodes in progress. `shortened` [slots] marks the new ones that will be cut short on purpose."""
        self._unfinished.zero_()
        self._shortened = None if shortened is None else shortened.to(self._unfinished.device)

    def state_dict(self) -> dict[str, Any]:
        in_progress = {"unfinished": self._unfinished, "shortened": self._shortened}
        return in_progress | {"recent": list(self._recent), "episodes": self._episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["unfinished"].shape == self._unfinished.shape:  # or num_envs has changed, and episodes restart
            self.restart(state["shortened"])
            self._unfinished.copy_(state["unfinished"])
        self._recent, self._episodes = deque(state["recent"]), state["episodes"]
