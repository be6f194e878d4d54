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
        """Act, and step the environment. Return its part of the arguments of `write_all_steps`, each [slots, ...]."""
        stepper = self._stepper
        control, action, extras, fields = self.actor.decide(self._obs, stepper.valid, action_noise, self._context)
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
        noise = self._noise, self._stepper.noise.take(self._horizon)
        results = compiler.repeat(self._compiled_step, noise, same_count=True)
        if not self._staleness.watching and compiler.mode != "off":  # Otherwise, the step has fallen back to eager.
            self._staleness.watch()
        outcome, extras, obs, context, final_obs, metrics = results
        rollout.write_all_steps(outcome | extras, obs, context, final_obs, metrics)
        if not outcome["safe"].all():
            self._explain_acting(int(outcome["safe"].int().argmin()), context)
        self._after_step()

    def _explain_acting(self, t: int, context: Named) -> NoReturn:
        """Take the decision of step t again, to raise the error that an ordinary collector would have raised there."""
        rollout = self._rollout
        before = dict(rollout.context_at[t])
        if "state" in context:
            before["state"] = context["state"][t - 1] if t else rollout.first_state
        fields = self.actor.decide(rollout.obs_at[t], self._stepper.valid, self._noise[t], before)[-1]
        guard.explain(fields, self._env_steps + t)


def _copy(places: Named, values: Named) -> None:
    for name, place in places.items():
        place.copy_(values[name])
