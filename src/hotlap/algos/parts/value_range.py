"""Keeps the atoms of distributional critics wide enough for the values, which a projection would otherwise clip."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from hotlap.algos.sac_config import SACConfig
from hotlap.distributed.group import LearnerGroup
from hotlap.errors import RunError
from hotlap.nn.critics import TwinCritic

logger = logging.getLogger(__name__)

CHECK_EVERY = 100  # updates
TOLERATED_ERROR = 0.1  # that clipping may leave in the values, as a share of the range
WIDENING = 1.5
NARROWEST = 1e-12  # before any reward, and with no temperature, the range would be zero


class ValueRange:
    """Sets the critics' `stretch`. All sizes are in the critics' units, but for the summed rewards.

    With no `value_range` the atoms follow the returns and the entropy bonus. A fixed range stays as it is while it
    holds the values. After that, one that the user chose stops the run, and one from a recipe or a saved run widens.
    """

    def __init__(self, twins: TwinCritic, config: SACConfig, action_size: int) -> None:
        self._twins, self._config = twins, config
        # The entropy starts at log 2 per dimension at most, and the temperature then steers it to the target.
        self._entropy = action_size * max(math.log(2), abs(config.target_entropy))
        self._follows, self._chosen, self._margin = config.value_range is None, config.range_is_chosen, 1.0
        self._totals = twins.support.new_zeros(3, dtype=torch.float64)  # of all steps: count, rewards, terminations
        self._clipping = twins.support.new_zeros(2)  # since the last check: the value lost, and 1 - discount
        twins.stretch.fill_(1)  # `init` may have copied another run's

    def observe(self, steps: int, reward: Tensor, terminated: Tensor, afresh: bool) -> None:
        """Count a batch's rewards and terminations [T, slots], after forgetting the earlier ones if `afresh`."""
        if afresh:
            self._totals.zero_()
        self._totals[0] += steps
        self._totals[1:] += torch.stack([reward.sum(), terminated.sum()])

    def follow(self, largest_return: Tensor, unit: Tensor, alpha: Tensor) -> None:
        """Fit the atoms to the returns. `largest_return` is the largest discounted sum so far, in the task's units."""
        if not self._follows:
            return
        steps, rewards, ends = self._totals
        steps = steps.clamp(min=1)
        # How many steps a value looks ahead. Values bootstrap, so they may outgrow every sum that has been seen.
        horizon = 1 / (1 - self._config.gamma * (1 - ends / steps)).clamp(min=1 / steps)
        returns = torch.maximum(largest_return, rewards.abs() / steps * horizon) / unit
        bonus = alpha * self._entropy * horizon
        stretch = self._margin * torch.maximum(2 * returns, 1.5 * (returns + bonus)) / self._twins.limit
        self._twins.stretch.copy_(stretch.clamp(min=NARROWEST if self._config.value_range is None else 1))

    def record(self, probabilities: Tensor, positions: Tensor, discount: Tensor) -> None:
        """Within each compiled update, note how much mass [twins, n, atoms] lies at positions beyond the atoms."""
        beyond = (positions.abs() - self._twins.limit).clamp(min=0)
        lost = (probabilities * beyond).sum() / len(probabilities)
        self._clipping.add_(torch.stack([lost, (1 - discount).sum()]))

    def check(self, group: LearnerGroup) -> None:
        """What each target loses is lost again at every step of the horizon, so the error is loss / (1 - discount)."""
        lost, decay = group.all_reduce(self._clipping.clone()).tolist()
        self._clipping.zero_()
        if not lost > TOLERATED_ERROR * self._twins.limit * max(decay, 1):
            return
        if self._chosen:
            raise RunError(
                f"The values reach beyond algo.value_range={self._config.value_range:g}, so the atoms clip them. "
                "Leave the setting out, and the atoms follow the values; or raise it."
            )
        if self._follows:
            self._margin *= WIDENING
        else:
            logger.warning("The values reach beyond algo.value_range, so the atoms follow them from here on.")
        self._follows = True

    def state_dict(self) -> dict[str, Any]:
        return {"mode": [self._follows, self._chosen, self._margin], "totals": self._totals, "clipping": self._clipping}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._follows, self._chosen, self._margin = state["mode"]
        self._totals.copy_(state["totals"])
        self._clipping.copy_(state["clipping"])
