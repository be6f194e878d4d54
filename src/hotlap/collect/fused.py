"""The fused collector: acting and a `TensorEnv`'s step are compiled together, so a whole rollout is one call."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.collect.actor import Named
from hotlap.collect.collector import Collector
from hotlap.collect.staleness import StalenessCheck
from hotlap.envs import guard
from hotlap.envs.tensor.env import TensorEnv, stepper_of
from hotlap.envs.tensor.noise import Noise
from hotlap.nn.policy import Policy


def tensor_collector(env: TensorEnv, policy: Policy, horizon: int, accel: Accelerator, *others: Any) -> Collector:
    """Move the environment to the policy's device, and return a collector for it. Both kinds give the same batches."""
    env.to(accel.device)
    # Offloading and dropping a set's elements both need the host between two steps.
    fuses = accel.compile.mode != "off" and not (accel.offload or policy.config.sets.dropout)
    return (FusedCollector if fuses else Collector)(env, policy, horizon, accel, *others)


class FusedCollector(Collector):
    """Fills the rollout of an ordinary collector all at once.

    The guard can't stop a rollout midway. So a step that fails it gives the environment stand-ins for the action and
    the state, and the error is raised afterwards. As after any interrupted rollout, the state is then never saved.
    """

    env: TensorEnv

    def _allocate(self) -> None:
        super()._allocate()
        self._stepper, self._staleness = stepper_of(self.env), StalenessCheck(self.env)
        # These are the policy's inputs, which each step overwrites for the next.
        self._obs = {name: row.clone() for name, row in self._rollout.obs_at[0].items()}
        self._context = {name: row.clone() for name, row in self._rollout.context_at[0].items()}
        self._compiled_step = self._accel.compile(self._step, "acting with the environment")

    def _step(self, action_noise: Tensor, env_noise: Named) -> tuple[Named, ...]:
        """Act, and step the environment. Return the arguments of `_store` for this one step, each [slots, ...]."""
        stepper = self._stepper
        control, action, extras, fields = self.actor._decide(self._obs, stepper.valid, action_noise, self._context)
        safe = guard.verdict(fields)
        step = stepper.advance(control, Noise(env_noise), safe)
        outcome = {"action": action, "reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
        obs, final_obs = ({name: each[name] for name in self._obs if each} for each in (step.obs, step.final_obs or {}))
        context = {} if step.action_mask is None else {"mask": step.action_mask}
        if "state" in extras:
            context |= {"state": extras.pop("state"), "first": step.terminated | step.truncated}
        if step.final_action_mask is not None:
            outcome["final_mask"] = step.final_action_mask
        _copy(self._obs, obs)
        _copy(self._context, context)
        return outcome | {"safe": safe}, extras, obs, context, final_obs, dict(step.metrics)

    def _fill_rollout(self, generator: torch.Generator) -> None:
        rollout, compiler = self._rollout, self._accel.compile
        rollout.begin()
        _copy(self._obs, rollout.obs_at[0])
        _copy(self._context, rollout.context_at[0])
        self._policy.head.fill_noise(self._noise, generator)
        self._staleness.before_steps(self._horizon)
        results = compiler.repeat(self._compiled_step, (self._noise, self._stepper.noise.take(self._horizon)))
        if not self._staleness.watching and compiler.mode != "off":  # Otherwise, the step has fallen back to eager.
            self._staleness.watch()
        self._store(*results)
        self._after_step()

    def _store(
        self, outcome: Named, extras: Named, obs: Named, context: Named, final_obs: Named, metrics: Named
    ) -> None:
        """Write the results of all steps, each [T, slots, ...]. `obs` and `context` are those after each step."""
        rollout = self._rollout
        for name in ("action", "reward", "terminated", "truncated"):
            getattr(rollout, name).copy_(outcome[name])
        _copy(rollout.extras, extras)
        _copy({name: column[1:] for name, column in rollout.obs.items()}, obs)
        rollout.valid.fill_(True)
        rollout.metrics = metrics
        if rollout.mask is not None:
            rollout.mask[1:] = context["mask"]
        if rollout.state is not None:
            rollout._first[1:] = context["first"]
            rollout._starts[1:] = context["state"][self._segment - 1 :: self._segment]
        if not outcome["safe"].all():
            self._explain_acting(int(outcome["safe"].int().argmin()), context)
        if rollout.state is not None:
            rollout.state.copy_(context["state"][-1])
        if final_obs:
            self._store_finals(final_obs, outcome.get("final_mask"), context.get("state"))

    def _store_finals(self, final_obs: Named, mask: Tensor | None, state: Tensor | None) -> None:
        """Keep what the truncated rows led to. On an accelerator all are kept, so that the host needn't wait."""
        rollout, truncated = self._rollout, self._rollout.truncated.flatten()
        rows = truncated.nonzero()[:, 0] if truncated.is_cpu else torch.arange(len(truncated), device=truncated.device)
        context = {} if state is None else {"state": state}
        if mask is not None and rollout.mask is not None:
            context["mask"] = torch.where(mask.any(-1, keepdim=True), mask, rollout.mask[:-1])
        if len(rows):
            chosen = ({name: each.flatten(0, 1)[rows] for name, each in part.items()} for part in (final_obs, context))
            rollout._finals.append((rows, *chosen))

    def _explain_acting(self, t: int, context: Named) -> NoReturn:
        """Take the decision of step t again, to raise the error that an ordinary collector would have raised there."""
        rollout = self._rollout
        before = rollout.context_at[t] | ({"state": context["state"][t - 1]} if t and "state" in context else {})
        fields = self.actor._decide(rollout.obs_at[t], self._stepper.valid, self._noise[t], before)[-1]
        guard.explain(fields, self._env_steps + t)


def _copy(places: Named, values: Named) -> None:
    for name, place in places.items():
        place.copy_(values[name])
