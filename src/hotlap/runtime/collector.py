"""The collector: acts in an environment, behind the guard, and returns checked batches."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.hardware import using_threads
from hotlap.data.batch import Batch
from hotlap.data.offload import on_device
from hotlap.data.randomness import RandomStream, derive_seed
from hotlap.data.rollout import Rollout
from hotlap.envs import guard
from hotlap.envs.protocol import Env, Observations, Step
from hotlap.errors import RunError
from hotlap.nn.policy import Policy
from hotlap.nn.sets import drop_elements
from hotlap.runtime.actor import Actor
from hotlap.runtime.episodes import EpisodeTracker

logger = logging.getLogger(__name__)

RESTARTING = "The checkpoint has no state of the environment, so its episodes restart. All else is restored."


class Collector:
    """Inline, it shares the learner's policy, and so always acts with the newest weights."""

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
        """Recurrent state is stored every `segment` steps, by default once per rollout."""
        self._after_step = after_step
        self.finished: list[float] = []  # the last rollout's episodes: their count, summed return and summed length
        self.env, self._policy, self._accel, self._seed = env, policy, accel, seed
        self._env_steps = 0
        slots, first_step = env.spec.slots, self._reset_env()
        if first_step.action_mask is not None and not env.spec.mask_width:
            raise RunError("The environment gives an action_mask, but its actions are continuous.")
        policy.spec = policy.spec.model_copy(update={"masked": first_step.action_mask is not None})
        actions, state = policy.head.empty_actions(horizon, slots), policy.initial_state(slots)
        self._rollout = Rollout(
            policy.spec, policy.groups, actions, policy.recorded, state, segment or horizon, accel.offload
        )
        self._rollout.start_episodes(first_step)
        self._episodes = EpisodeTracker(slots, accel.device)
        self._noise_stream = RandomStream(seed, "actions", accel.device)
        self._noise = torch.zeros(horizon, slots, policy.head.noise_width, device=accel.device)
        self._noise_at = self._noise.unbind()
        self._between_rollouts, self._continues = True, False
        self.actor = Actor(policy, accel)

    @torch.no_grad()
    def next(self) -> Batch:
        with using_threads(1) if self.env.multithreaded else nullcontext():
            return self._collect()

    def _collect(self) -> Batch:
        rollout, self._between_rollouts = self._rollout, False
        rollout.begin()
        generator, dropout = self._noise_stream.next(), self._policy.config.sets.dropout
        self._policy.head.fill_noise(self._noise, generator)
        for t, noise in enumerate(self._noise_at):
            inputs = (self._obs_at(t), rollout.valid_at[t], noise, rollout.context_at[t])
            control, action, extras = self.actor.act(*inputs, self._env_steps + t)
            rollout.write_step(t, action, extras, guard.step_env(self.env, control, self._env_steps + t + 1))
            drop_elements(rollout.obs_at[t + 1], dropout, generator)  # in the rollout, so that learning sees the same
            self._after_step()
        batch = self._checked_batch()
        self._env_steps += len(self._noise_at)
        self._between_rollouts = self._continues = True
        return batch

    def _obs_at(self, t: int) -> Observations:
        obs = self._rollout.obs_at[t]
        return on_device(obs, self._accel.device) if self._accel.offload else obs

    def _checked_batch(self) -> Batch:
        """Guard what no acting step has seen, and read that verdict and the rollout's statistics in one transfer."""
        rollout = self._rollout
        final_rows, final_obs, final_mask, memories = rollout.finish()
        valid, final_obs = rollout.valid[:-1], on_device(final_obs, self._accel.device)
        unseen = {"reward": rollout.reward, **guard.observation_fields(self._obs_at(-1))}
        if len(final_rows):
            unseen |= guard.observation_fields(final_obs, "final observation")
        without_final_obs = (rollout.truncated & ~rollout.terminated).flatten().index_fill(0, final_rows, False)
        scalars = [guard.verdict(unseen), without_final_obs.any(), valid.sum()]
        scalars += [torch.where(valid, values, torch.nan).nanmean() for values in rollout.metrics.values()]
        totals = self._episodes.totals(rollout.reward, rollout.terminated | rollout.truncated, valid)
        numbers = torch.cat([totals, torch.stack([scalar.double() for scalar in scalars])]).tolist()

        safe, lacks_final_obs, steps, *means = numbers[len(totals) :]
        if not safe:
            self._explain(final_rows, final_obs)
        if lacks_final_obs:
            raise RunError("The environment truncated an episode without giving final_obs.")
        metrics = {name: mean for name, mean in zip(rollout.metrics, means, strict=True) if math.isfinite(mean)}
        self.finished = numbers[: len(totals)]
        episodes = self._episodes.report(self.finished)
        return Batch(
            obs=rollout.obs,
            action=rollout.action,
            reward=rollout.reward,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            valid=valid,
            valid_after=rollout.valid_at[-1],
            continues=self._continues,
            extras=rollout.extras,
            final_rows=final_rows,
            final_obs=final_obs,
            steps=int(steps),
            metrics=episodes | {name: mean for name, mean in metrics.items() if name not in episodes},
            action_mask=rollout.mask,
            final_action_mask=final_mask,
            memories=memories,
        )

    def _explain(self, final_rows: Tensor, final_obs: Observations) -> NoReturn:
        """Find the first step of the rollout whose outcome fails the guard."""
        rollout, slots = self._rollout, self.env.spec.slots
        for t, reward in enumerate(rollout.reward):
            here = final_rows // slots == t
            finals = {
                name: values.new_zeros(rollout.obs[name][0].shape).index_copy(0, final_rows[here] % slots, values[here])
                for name, values in final_obs.items()
            }
            fields = {"reward": reward, **guard.observation_fields(finals, "final observation")}
            if not guard.verdict(fields):
                guard.explain(fields, self._env_steps + t + 1)
        guard.explain(guard.observation_fields(rollout.obs_at[-1]), self._env_steps + len(rollout.reward))

    def _reset_env(self) -> Step:
        return self.env.reset(derive_seed(self._seed, "environment", self._env_steps))

    def state_dict(self) -> dict[str, Any]:
        return {
            "env": self.env.state_dict() if self._between_rollouts else None,
            "env_steps": self._env_steps,
            **self._rollout.state_dict(),
            "noise": self._noise_stream.uses,
            "episodes": self._episodes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._env_steps, self._noise_stream.uses = state["env_steps"], state["noise"]
        if "episodes" in state:
            self._episodes.load_state_dict(state["episodes"])
        if state["env"] is not None:
            self.env.load_state_dict(state["env"])
            self._rollout.load_state_dict(state)
            self._continues = True
        elif self._env_steps:
            logger.warning(RESTARTING)
            self._rollout.start_episodes(self._reset_env())
            self._episodes.restart()
