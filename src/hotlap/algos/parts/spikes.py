"""Telling a stray reward from a large one that belongs to the task."""

import torch
from torch import Tensor

from hotlap.distributed.group import SINGLE_LEARNER, LearnerGroup

RECURRENCES = 8  # a size of reward that this many steps have reached belongs to the task
HEADROOM = 10.0


class SpikeLimit:
    """One reward of a million would set the scale of returns for good, and all the others would round to nothing.

    So a reward counts for at most HEADROOM times the usual return, which still outweighs everything else, until
    rewards of its size have recurred. From then on it counts in full, however rare it is.
    """

    def __init__(self, device: torch.device) -> None:
        self.peaks = torch.zeros(RECURRENCES, device=device)  # the largest sizes so far, one for each step of all slots

    def limited(self, reward: Tensor, usual_return: Tensor, group: LearnerGroup = SINGLE_LEARNER) -> Tensor:
        """Note the rewards [T, slots], which are zero in invalid rows, and return them limited."""
        sizes = torch.cat([self.peaks, group.all_reduce_max(reward.abs().amax(1))])
        self.peaks.copy_(sizes.topk(RECURRENCES).values)
        # While rewards are still sparse, the smallest one so far stands in for the size that has recurred.
        recurring = torch.where(self.peaks > 0, self.peaks, torch.inf).amin()
        limit = HEADROOM * torch.maximum(recurring, usual_return)
        return reward.clamp(-limit, limit)
