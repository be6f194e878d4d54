"""Episode returns, lengths and successes, kept across rollouts."""

import copy
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotlap.data.small_arrays import Array, cheap_view, count, known_to_be_clear, stacked_as_float64

WINDOW = 100


class Totals(NamedTuple):
    """What a rollout adds to the metrics. These are sums, so that those of several collectors join exactly."""

    episodes: float
    returns: float
    lengths: float
    successes: float = 0
    judged: float = 0  # This is above 0 if the environment says which episodes succeed.
    # Where the first three are the task's own scores, these are the episodes and rewards that the learner got.
    learner_episodes: float = 0
    learner_returns: float = 0
    sums: Mapping[str, Sequence[float]] = {}  # the count and the total of each number that is averaged per iteration


def joined_totals(parts: Iterable[Totals]) -> Totals:
    *numbers, each_sums = zip(*parts, strict=True)
    sums: dict[str, Sequence[float]] = {}
    for part in each_sums:
        for name, (number, total) in part.items():
            before = sums.get(name, (0, 0))
            sums[name] = [before[0] + number, before[1] + total]
    return Totals._make([*map(sum, numbers), sums])


class EpisodeTracker:
    """Averages returns and lengths over the latest rollouts that together finished WINDOW episodes or more."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._unfinished = torch.zeros(2, slots, dtype=torch.float64, device=device)  # returns and lengths so far
        self._recent: deque[list[float]] = deque()  # per rollout: episodes, summed return, summed length, successes
        self._recent_of_learner: deque[list[float]] = deque()  # per rollout: episodes, summed return
        self._episodes, self._judged = 0, False
        self._success_rate: float | None = None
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

    def report(self, totals: Totals) -> dict[str, float | None]:
        """Add a rollout's totals, and return the metrics to log."""
        self._judged |= bool(totals.judged)
        if totals.episodes or totals.learner_episodes:
            self._episodes += int(totals.episodes)
            _slide(self._recent, [totals.episodes, totals.returns, totals.lengths, totals.successes])
            _slide(self._recent_of_learner, [totals.learner_episodes, totals.learner_returns])
            self._average()
        metrics = self._means | {"episodes": self._episodes}
        if self._judged:
            metrics["success_rate"] = self._success_rate
        for name, (number, total) in totals.sums.items():
            metrics[name] = total / number
        return metrics

    def _average(self) -> None:
        self._means, self._success_rate = {"return_mean": None, "length_mean": None}, None
        if self._recent:
            episodes, returns, lengths, successes = map(sum, zip(*self._recent, strict=True))
            self._means = {"return_mean": returns / episodes, "length_mean": lengths / episodes}
            self._success_rate = successes / episodes
        if self._recent_of_learner:
            episodes, returns = map(sum, zip(*self._recent_of_learner, strict=True))
            self._means["learner_return_mean"] = returns / episodes

    def restart(self, shortened: Tensor | None = None) -> None:
        """Forget the episodes in progress. `shortened` [slots] marks the new ones that will be cut short on purpose."""
        self._unfinished.zero_()
        self._shortened = None if shortened is None else shortened.to(self._unfinished.device, copy=True)

    def state_dict(self) -> dict[str, Any]:
        in_progress = copy.deepcopy({"unfinished": self._unfinished, "shortened": self._shortened})
        recent = {"recent": list(self._recent), "recent_of_learner": list(self._recent_of_learner)}
        return in_progress | recent | {"episodes": self._episodes, "judged": self._judged}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["unfinished"].shape == self._unfinished.shape:  # or num_envs has changed, and episodes restart
            self.restart(state["shortened"])
            self._unfinished.copy_(state["unfinished"])
        # Older checkpoints have only the first three numbers of each rollout, and no successes.
        self._recent = deque([*rollout, 0][:4] for rollout in state["recent"])
        self._recent_of_learner = deque(state.get("recent_of_learner", ()))
        self._episodes, self._judged = state["episodes"], state.get("judged", False)
        self._average()


def _slide(window: deque[list[float]], rollout: list[float]) -> None:
    """Add a rollout's numbers, of which the first counts episodes, and drop those that WINDOW no longer needs."""
    if rollout[0]:
        window.append(rollout)
        while sum(each[0] for each in window) - window[0][0] >= WINDOW:
            window.popleft()
