"""Starting an episode from a seed and reset options of the user's choice.

Adapters reset an environment with a seed alone, and again as soon as an episode ends. So a stand-in goes between the
adapter and the user's environment, and decides what each of those resets really does.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotlap.envs.adapters.aec import AECTable
from hotlap.envs.adapters.envpool import EnvPool, SeededPool
from hotlap.envs.adapters.gym import GymEnvs, GymVectorEnv
from hotlap.envs.adapters.pettingzoo import ParallelEnvs
from hotlap.envs.adapters.rsl_rl import RslRlEnv
from hotlap.envs.adapters.true_scores import recorders_in
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import MASK
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError
from hotlap.ops.global_generators import seed_generators

Options = Mapping[Any, Any] | None


class ChosenEpisodes:
    """Starts one episode after another in the first environment of `env`, which has just one unless it is a batch."""

    def __init__(self, env: Env, with_options: bool) -> None:
        """Refuse an environment that would ignore the seeds, or the options if there will be any."""
        if isinstance(env, RslRlEnv | SeededPool):
            kind = "An rsl_rl VecEnv is never reset" if isinstance(env, RslRlEnv) else "This EnvPool keeps its own seed"
            raise ConfigError(f"{kind}, so it can't play chosen episodes, as seeds, options and comparisons need.")
        self._env, self._begun, self._stand_in = env, 0, _stand_in_for(env)
        if with_options and self._stand_in is None:
            raise ConfigError(
                f"options are for the reset of a Gymnasium or PettingZoo environment, and {type(env).__name__}'s takes "
                "only a seed. Choose its episodes with seeds, and its settings with env.KEY=VALUE."
            )

    def start(self, seed: int, options: Options) -> Step:
        """Begin the next episode. The global generators are seeded too, as the environment may draw from them."""
        seed_generators(seed)
        if isinstance(self._env, Tables):
            self._env.first_seat = self._begun
        if self._stand_in is not None:
            self._stand_in.choose(seed, options)
        self._begun += 1
        step = self._env.reset(seed)
        if isinstance(self._stand_in, _Resting):
            self._stand_in.info = {} if step.action_mask is None else {MASK: np.ones(self._env.spec.mask_width, bool)}
        return step


class _StandIn:
    """The user's environment, whose next reset has the chosen seed and options."""

    def __init__(self, env: Any) -> None:
        self._inner, self._is_due = env, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def choose(self, seed: int, options: Options) -> None:
        self._seed, self._options, self._is_due = seed, options, True

    def reset(self, **keywords: Any) -> Any:
        return self._begin() if self._is_due else self._reset_again(keywords)

    def _begin(self) -> Any:
        self._is_due = False
        return self._inner.reset(seed=self._seed, **self._options_keyword())

    def _reset_again(self, keywords: dict[str, Any]) -> Any:
        return self._inner.reset(**(self._options_keyword() | keywords))

    def _options_keyword(self) -> dict[str, Any]:
        """Each reset gets a copy, as it may change what it is given."""
        return {} if self._options is None else {"options": copy.deepcopy(self._options)}


class _Resting(_StandIn):
    """A Gymnasium environment that is not reset after the chosen episode, just as in the user's own loop.

    The adapter is shown the first observation again, and `info` has a mask so that it asks the environment for none.
    """

    info: Mapping[str, Any] = {}

    def _begin(self) -> Any:
        given = super()._begin()
        self._obs = copy.deepcopy(given[0]) if isinstance(given, tuple | list) else None  # The adapter refuses that.
        self._recorded = self._recorded_episodes()
        return given

    def _reset_again(self, keywords: dict[str, Any]) -> Any:
        if self._recorded is not None and self._recorded == self._recorded_episodes():
            return super()._reset_again(keywords)  # The task's own episode has not ended, as after a lost life.
        return self._obs, self.info

    def _recorded_episodes(self) -> int | None:
        return recorders[-1].episode_count if (recorders := recorders_in(self._inner)) else None


class _RestingAgents(_Resting):
    """The same for a PettingZoo `ParallelEnv`, which seems to have its first agents again while it rests."""

    def _begin(self) -> Any:
        vars(self).pop("agents", None)
        return super()._begin()

    def _reset_again(self, keywords: dict[str, Any]) -> Any:
        self.agents = [name for name in self._inner.possible_agents if name in (self._obs or ())]
        return self._obs, dict.fromkeys(self.agents, self.info)


def _stand_in_for(env: Env) -> _StandIn | None:
    """Put a stand-in in the place of the user's environment, if that is one whose reset takes options."""
    stand_in: _StandIn | None = None
    if isinstance(env, GymEnvs):
        stand_in = env._singles[0].env = _Resting(env._singles[0].env)
    elif isinstance(env, ParallelEnvs):
        env.wrapped = [stand_in := _RestingAgents(env.wrapped[0])]
    elif isinstance(env, GymVectorEnv) and not isinstance(env, EnvPool):
        env.wrapped = [stand_in := _StandIn(env.wrapped[0])]
    elif isinstance(env, Tables) and isinstance(table := env.tables[0], AECTable):
        stand_in = table.env = _StandIn(table.env)
    return stand_in
