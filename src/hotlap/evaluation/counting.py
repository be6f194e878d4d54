"""Which episodes count: in each environment, the first few that begin."""

import numpy as np

from hotlap.envs.spec import Spec


class EpisodeCounter:
    """Follows which steps belong to the episodes that count, until each environment has played its share.

    Episodes belong to players. A player is an environment with all its agents or, if those are independent, one slot.
    """

    def __init__(self, spec: Spec, shares: np.ndarray) -> None:
        """`shares` [environments] is the number of episodes that count in each environment."""
        self.players, self._unbegun = spec.slots if spec.independent_agents else spec.num_envs, shares.copy()
        self._counting, self._waits = np.zeros(self.players, bool), np.zeros(len(shares), int)

    @property
    def complete(self) -> bool:
        return not (self._unbegun.any() or self._counting.any())

    @property
    def longest_wait(self) -> int:
        """The most steps that an unfinished environment has taken since one of its counted episodes ended."""
        return int(self._waits.max())

    def advance(self, valid: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take a step's flags [slots]. Return the slots whose step counts, and the players whose episode it ended."""
        envs, playing = len(self._unbegun), valid.reshape(self.players, -1)
        beginning = (playing.any(1) & ~self._counting).reshape(envs, -1)
        beginning &= beginning.cumsum(1) <= self._unbegun[:, None]
        self._unbegun -= beginning.sum(1)
        self._counting |= beginning.ravel()
        counted = playing & self._counting[:, None]
        ended = counted.any(1) & ~(counted & ~done.reshape(self.players, -1)).any(1)
        self._counting &= ~ended
        unfinished = (self._unbegun > 0) | self._counting.reshape(envs, -1).any(1)
        self._waits = (self._waits + 1) * (unfinished & ~ended.reshape(envs, -1).any(1))
        return counted.ravel(), ended
