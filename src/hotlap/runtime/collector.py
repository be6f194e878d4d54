"""The collector: acts in an environment, behind the guard, and returns checked batches."""

import logging
import math
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.hardware import using_threads
from hotlap.data.batch import Batch
from hotlap.data.randomness import RandomStream, derive_seed
from hotlap.data.rollout import Rollout
from hotlap.envs import guard
from hotlap.envs.protocol import Env, Observations
from hotlap.errors import RunError
from hotlap.nn.policy import Policy
from hotlap.runtime.episodes import EpisodeTracker

logger = logging.getLogger(__name__)


class Collector:
    """The inline source of batches. It shares the learner's policy, so it always acts with the newest weights."""

    def __init__(self, env: Env, policy: Policy, horizon: int, accel: Accelerator, seed: int) -> None:
        slots = env.spec.slots
        self._env, self._policy, self._accel, self._seed = env, policy, accel, seed
        self._rollout = Rollout(env.spec, policy.groups, policy.head.empty_actions(horizon, slots))
        self._episodes = EpisodeTracker(slots, accel.device)
        self._noise_stream = RandomStream(seed, "actions", accel.device)
        self._noise = torch.zeros(horizon, slots, policy.head.width, device=accel.device)
        self._noise_at = self._noise.unbind()
        self._env_steps = 0
        self._between_rollouts = True
        self._act_step = accel.compile(self._act)
        self._reset()

    @torch.no_grad()
    def next(self) -> Batch:
        with using_threads(1) if self._env.multithreaded else nullcontext():
            return self._collect()

    def _collect(self) -> Batch:
        rollout, self._between_rollouts = self._rollout, False
        rollout.begin()
        self._policy.head.fill_noise(self._noise, self._noise_stream.next())
        for t, noise in enumerate(self._noise_at):
            obs, valid = rollout.obs_at[t], rollout.valid_at[t]
            control, action, log_prob, safe = self._act_step(obs, valid, noise)
            if not safe.item():  # the step's only host read
                guard.explain(self._decide(obs, valid, noise)[-1], self._env_steps + t)
            rollout.write_step(t, action, log_prob, guard.step_env(self._env, control, self._env_steps + t + 1))
        batch = self._checked_batch()
        self._env_steps += len(self._noise_at)
        self._between_rollouts = True
        return batch

    def _act(self, obs: Observations, valid: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """The compiled function: normalise, forward, sample, scale, and one verdict on all of it."""
        control, action, log_prob, fields = self._decide(obs, valid, noise)
        return control, action, log_prob, guard.verdict(fields)

    def _decide(
        self, obs: Observations, valid: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
        head = self._policy.head
        obs = {name: guard.blank_invalid(values, valid) for name, values in obs.items()}
        with self._accel.autocast():
            parameters = self._policy(obs)
        action = head.sample(parameters, noise)
        control, fields = head.control(parameters, action)
        return control, action, head.log_prob(parameters, action), guard.observation_fields(obs) | fields

    def _checked_batch(self) -> Batch:
        """Guard what no acting step has seen, and read that verdict and the rollout's statistics in one transfer."""
        rollout = self._rollout
        final_rows, final_obs = rollout.finish()
        valid = rollout.valid[:-1]
        unseen = {"reward": rollout.reward, **guard.observation_fields(rollout.obs_at[-1])}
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
        episodes = self._episodes.report(numbers[: len(totals)])
        return Batch(
            obs=rollout.obs,
            action=rollout.action,
            reward=rollout.reward,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            valid=valid,
            extras={"log_prob": rollout.log_prob},
            final_rows=final_rows,
            final_obs=final_obs,
            steps=int(steps),
            metrics=episodes | {name: mean for name, mean in metrics.items() if name not in episodes},
        )

    def _explain(self, final_rows: Tensor, final_obs: Observations) -> NoReturn:
        """Find the first step of the rollout whose outcome fails the guard."""
        rollout, slots = self._rollout, self._env.spec.slots
        for t, reward in enumerate(rollout.reward):
            here = final_rows // slots == t
            finals = {
                name: torch.zeros_like(rollout.obs[name][0]).index_copy(0, final_rows[here] % slots, values[here])
                for name, values in final_obs.items()
            }
            fields = {"reward": reward, **guard.observation_fields(finals, "final observation")}
            if not guard.verdict(fields):
                guard.explain(fields, self._env_steps + t + 1)
        guard.explain(guard.observation_fields(rollout.obs_at[-1]), self._env_steps + len(rollout.reward))

    def _reset(self) -> None:
        step = self._env.reset(derive_seed(self._seed, "environment", self._env_steps))
        self._rollout.write_observation(-1, step.obs, step.valid)
        self._episodes.restart()

    def state_dict(self) -> dict[str, Any]:
        return {
            "env": self._env.state_dict() if self._between_rollouts else None,
            "env_steps": self._env_steps,
            "obs": self._rollout.obs_at[-1],
            "valid": self._rollout.valid_at[-1],
            "noise": self._noise_stream.uses,
            "episodes": self._episodes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._env_steps, self._noise_stream.uses = state["env_steps"], state["noise"]
        self._episodes.load_state_dict(state["episodes"])
        if state["env"] is not None:
            self._env.load_state_dict(state["env"])
            self._rollout.write_observation(-1, state["obs"], state["valid"])
        elif self._env_steps:
            logger.warning(
                "The checkpoint has no state of the environment, so its episodes restart. All else is restored."
            )
            self._reset()
