"""What the ordinary and the turn-based collector share: resetting, checking first steps, saving and restoring."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.compiler import Compiler
from hotlap.collect.actor import Actor
from hotlap.collect.episodes import EpisodeTracker, Totals
from hotlap.data.batch import Batch
from hotlap.envs.adapters.base import Adapter
from hotlap.envs.adapters.rsl_rl import RslRlEnv
from hotlap.envs.checks.findings import Findings, unbounded_actions
from hotlap.envs.checks.first_steps import FirstSteps
from hotlap.envs.protocol import Env, Step
from hotlap.nn.policy import Policy
from hotlap.ops.global_generators import generator_states, restore_generators, seed_generators
from hotlap.ops.randomness import RandomStream, derive_seed

logger = logging.getLogger(__name__)

RESTARTING = (
    "The checkpoint has no state of the environment, so its episodes restart, and so does anything else that it "
    "keeps{}. The learner is restored whole."
)


def position_only(state: dict[str, Any]) -> dict[str, Any]:
    """Return how far a source had come, and any league, for one that must restart its environments."""
    position = {"env": None, "episodes": None, "env_steps": state["env_steps"], "noise": state["noise"]}
    return position | ({"league": league} if (league := first_league(state)) else {})


def first_league(state: dict[str, Any]) -> dict[str, Any] | None:
    """Return any league of a source's first collector, which serves for collectors that are divided otherwise."""
    inner = state.get("workers") or state.get("learners")
    return first_league(inner[0]) if inner else state.get("league")


def _compiler_for(device: str, accel: Accelerator) -> Compiler:
    """Return the compiler for the parts of a simulator on `device`, which need not be the policy's."""
    if device == accel.device.type or accel.compile.mode == "off":
        return accel.compile
    return Compiler("kernels" if device == "cpu" else "default")


class BaseCollector(ABC):
    """Acts in an environment with a policy, and returns a batch of `horizon` steps from each call of `next`.

    In the learner's process it shares the learner's policy, and so always acts with the newest weights.
    """

    _episodes: EpisodeTracker
    synchronized = True  # Only a `ShardedSource` can be out of step with other learners.

    def __init__(
        self,
        env: Env,
        policy: Policy,
        horizon: int,
        accel: Accelerator,
        seed: int,
        segment: int | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Reset the environment, which shows whether it gives action masks, and note that in `policy.spec`.

        Recurrent state is stored every `segment` steps, by default once per rollout. `after_step` is called after each
        step of the environment.
        """
        self.env, self._policy, self._accel, self._seed, self._on_step = env, policy, accel, seed, after_step
        self._horizon, self._segment, self._env_steps = horizon, segment or horizon, 0
        self.finished = Totals(0, 0, 0)  # of the last rollout
        self.actor, self._noise_stream = Actor(policy, accel), RandomStream(seed, "actions", accel.device)
        self._between_rollouts, self._continues = True, False
        env.compile_steps(_compiler_for(env.simulates_on or "cpu", accel))
        self._latest = first_step = self._reset_env()  # subclasses keep this up to date
        policy.spec = policy.spec.model_copy(update={"masked": first_step.action_mask is not None})
        self._allocate()
        self._start_episodes(first_step)
        self._first_steps: FirstSteps | None = FirstSteps(env, policy.groups, policy.config.cnn.groups or ())
        self._first_steps.see(first_step)

    @abstractmethod
    def _allocate(self) -> None:
        """Make the buffers, and the tracker of episodes."""

    @abstractmethod
    def _begin(self, first_step: Step) -> None:
        """Start every episode anew."""

    @abstractmethod
    def _collect(self, generator: torch.Generator) -> Batch:
        """Collect one batch, with all of the policy's randomness drawn from `generator`."""

    @abstractmethod
    def _episode_state(self) -> dict[str, Any]:
        """Return what it takes to continue the episodes in progress, besides the environment's own state."""

    @abstractmethod
    def _continue(self, state: dict[str, Any]) -> None:
        """Restore what `_episode_state` returned."""

    @torch.no_grad()
    def next(self) -> Batch:
        self._between_rollouts = False
        batch = self._collect(self._noise_stream.next())
        if self._first_steps is not None:
            self._judge(self._first_steps)
        self._between_rollouts = self._continues = True
        return batch

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call a method of every environment and return the answers in order. It takes effect in the next batch."""
        return self.env.call_envs(name, args, kwargs)

    def restart_episodes(self) -> None:
        """Reset the environment, and drop the episodes that were in progress."""
        self._latest = self._reset_env()
        self._start_episodes(self._latest)

    def _after_step(self) -> None:
        if self._first_steps is not None and not self._first_steps.over:
            self._first_steps.see(self._latest)
        self._on_step()

    def _judge(self, first_steps: FirstSteps) -> None:
        """Refuse or warn about what the environment's first steps have shown."""
        first_steps.judge()
        if not self._continues and self._policy.networks.action_bounds is None:  # after the first rollout
            unbounded_actions(self.env, findings := Findings())
            for finding in findings:
                logger.warning(" ".join(finding))
        if first_steps.over:
            self._stop_watching()

    def _stop_watching(self) -> None:
        self._first_steps = None
        if isinstance(self.env, Adapter):
            self.env.stop_keeping_unrounded()

    def _start_episodes(self, first_step: Step) -> None:
        self._begin(first_step)
        seed = derive_seed(self._seed, "stagger", self._env_steps)
        self._episodes.restart(self.env.stagger(seed) if isinstance(self.env, RslRlEnv) else None)

    def _reset_env(self) -> Step:
        seed = derive_seed(self._seed, "environment", self._env_steps)
        seed_generators(seed)  # again, as the factory may have seeded them with a constant
        return self.env.reset(seed)

    def state_dict(self) -> dict[str, Any]:
        """A rollout that was interrupted leaves the environment in mid-batch, so its state is then left out."""
        env = self.env.state_dict() if self._between_rollouts else None
        state = {"env": env, "env_steps": self._env_steps, "noise": self._noise_stream.uses}
        if isinstance(self.env, RslRlEnv):
            state["counters"] = self.env.counters()
        if env is not None:
            state |= self._episode_state() | {"generators": generator_states()}
        return state | {"episodes": self._episodes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._env_steps, self._noise_stream.uses = state["env_steps"], state["noise"]
        if self._env_steps:  # the first steps are long past
            self._stop_watching()
        if isinstance(self.env, RslRlEnv):
            self.env.restore_counters(state.get("counters"), self._env_steps)  # a pool has none of its own
        if state["episodes"] is not None:
            self._episodes.load_state_dict(state["episodes"])
        self._continues = state["env"] is not None
        if self._continues:
            self.env.load_state_dict(state["env"])
            self._continue(state)
            restore_generators(state["generators"])
        elif self._env_steps:
            logger.warning(RESTARTING.format(", except its step counters" if isinstance(self.env, RslRlEnv) else ""))
            self.restart_episodes()
