"""Finding out from real steps whether reaching the goal ends an episode, where `compute_terminated` doesn't say."""

import math
from typing import Any

import numpy as np

# With dense rewards, one termination may top all other steps by chance, but so many do not.
WITNESSES = 8


class GoalEndings:
    """Takes the goal to end episodes while the best rewards have only ever been paid at terminations.

    Any reward above those of all the steps that went on is then a success, and ends its episode. Until the real goal
    has been reached, nothing shows that, and relabelled episodes go on through their goals.
    """

    def __init__(self) -> None:
        self._going_on = -math.inf  # the best reward of a step that did not terminate
        self._ending: list[float] = []  # the best few of terminations, in falling order

    def observe(self, going_on: np.ndarray, ending: np.ndarray, at_goal: np.ndarray) -> None:
        """Note the rewards of steps that went on, and of unexplained terminations, with what the goal itself pays."""
        self._going_on = float(going_on.max(initial=self._going_on))
        if len(ending):
            counted = ending.repeat(np.where(ending >= at_goal, WITNESSES, 1))
            self._ending = sorted(self._ending + counted.tolist(), reverse=True)[:WITNESSES]

    def succeeded(self, reward: np.ndarray) -> np.ndarray:
        """Return whether steps with these rewards [n] end their episodes by reaching the goal."""
        is_shown = len(self._ending) == WITNESSES and self._ending[-1] > self._going_on
        return (reward > self._going_on) & is_shown

    def state_dict(self) -> dict[str, Any]:
        return {"going_on": self._going_on if self._going_on > -math.inf else None, "ending": list(self._ending)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._going_on = -math.inf if state["going_on"] is None else state["going_on"]
        self._ending = list(state["ending"])
