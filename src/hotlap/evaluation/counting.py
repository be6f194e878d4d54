"""Which episodes count: in each environment, the first few that begin."""

import numpy as np

from hotlap.envs.spec import Spec


class EpisodeCounter:
    """A player is what has episodes: an environment with all its agents or, if those are independent, one slot."""

    def __init__(self, spec: Spec, owed: np.ndarray) -> None:
        """owed: [environments]"""
        self.players, self._unbegun = spec.slots if spec.independent_agents else spec.num_envs, owed.copy()
        self._counting, self._waits = np.zeros(self.players, bool), np.zeros(len(owed), int)

    @property
    def complete(self) -> bool:
        return not (self._unbegun.any() or self._counting.any())

    @property
    def longest_wait(self) -> int:
        """Steps since an episode that counts last ended, in an environment that still owes one."""
        return int(self._waits.max())

    def advance(self, valid: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes a step's flags [slots]. Returns the slots whose step counts, and the players whose episode it ended."""
        envs, playing = len(self._unbegun), valid.reshape(self.players, -1)
        beginning = (playing.any(1) & ~self._counting).reshape(envs, -1)
        beginning &= beginning.cumsum(1) <= self._unbegun[:, None]
        self._unbegun -= beginning.sum(1)
        self._counting |= beginning.ravel()
        counted = playing & self._counting[:, None]
        ended = counted.any(1) & ~(counted & ~done.reshape(self.players, -1)).any(1)
        self._counting &= ~ended
        owing = (self._unbegun > 0) | self._counting.reshape(envs, -1).any(1)
        self._waits = (self._waits + 1) * (owing & ~ended.reshape(envs, -1).any(1))
        return counted.ravel(), ended
