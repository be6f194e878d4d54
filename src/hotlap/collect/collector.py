"""The collector: acts in an environment, behind the guard, and returns checked batches."""

import math
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from hotlap.accel.hardware import using_threads
from hotlap.collect.actor import BoundStep, Named
from hotlap.collect.base import BaseCollector
from hotlap.collect.endings import Endings
from hotlap.collect.episodes import EpisodeTracker
from hotlap.data.batch import Batch
from hotlap.data.joining import OWN_METRICS, apart_from
from hotlap.data.offload import on_device
from hotlap.data.rollout import Rollout
from hotlap.data.small_arrays import cheap_view, count, read_numbers
from hotlap.envs import guard
from hotlap.envs.adapters.base import Adapter
from hotlap.envs.adapters.infos import PREFIX
from hotlap.envs.adapters.rsl_rl import RslRlEnv
from hotlap.envs.protocol import ABSENT, Control, Observations, Step
from hotlap.errors import RunError
from hotlap.nn.encoders.sets import drop_elements


class Collector(BaseCollector):
    """Steps every slot `horizon` times, and writes the transitions into one rollout buffer that it reuses."""

    def _allocate(self) -> None:
        policy, device, shape = self._policy, self._accel.device, (self._horizon, self.env.spec.slots)
        if policy.spec.masked and not policy.spec.mask_width:
            raise RunError("The environment gives an action_mask, but its actions are continuous.")
        actions, state = policy.head.empty_actions(*shape), policy.initial_state(shape[1])
        # Relabelling needs the goals even if the policy doesn't read them, and what `compute_reward` reads of `info`.
        goals, kept = (self.env.goal_groups, self.env.kept_info) if isinstance(self.env, Adapter) else ((), {})
        self._infos = {PREFIX + name: (latest, np.empty(shape)) for name, latest in kept.items()}
        groups, offload = policy.groups + goals, self._accel.offload
        self._in_place = self.env.observes_in_place and device.type == "cpu"
        self._rollout = Rollout(
            policy.spec, groups, actions, policy.recorded, state, self._segment, offload, self._in_place
        )
        self._rollout.keeps_terminal_obs = bool(goals)
        columns = (self._rollout.reward, self._rollout.terminated, self._rollout.truncated, self._rollout.acted)
        self._outcomes = [cheap_view(column) for column in columns]
        self._episodes = EpisodeTracker(shape[1], device)
        self._endings = Endings(*shape, device)
        self._noise = torch.zeros(*shape, policy.head.noise_width, device=device)
        self._noise_at = self._noise.unbind()

    def _begin(self, first_step: Step) -> None:
        self._rollout.start_episodes(first_step)

    def _collect(self, generator: torch.Generator) -> Batch:
        with using_threads(1) if self.env.multithreaded else nullcontext():
            self.actor.begin_rollout()
            self._fill_rollout(generator)
            batch = self._checked_batch()
        self._env_steps += self._horizon
        return batch

    def _fill_rollout(self, generator: torch.Generator) -> None:
        rollout, dropout = self._rollout, self._policy.config.sets.dropout
        rollout.begin()
        self._endings.begin()
        self._policy.head.fill_noise(self._noise, generator)
        # The next step overwrites the control, which an environment may keep. Adapters make a copy of their own.
        may_keep_control = not isinstance(self.env, Adapter)
        for t, bound in enumerate(self._bound_steps):
            control, action, extras = self.actor.act(*self._inputs_at(t), self._env_steps + t, bound)
            if may_keep_control:
                control = _copied(control)
            if self._in_place:
                self.env.observe_into(rollout.obs_at[t + 1])
            self._latest = guard.step_env(self.env, control, self._env_steps + t + 1)
            stand_ins = self.env.stand_ins if isinstance(self.env, RslRlEnv) else ()
            rollout.write_step(t, action, extras, self._latest, stand_ins)
            self._endings.write_step(t, self._latest)
            for latest, column in self._infos.values():
                column[t], latest[:] = np.where(np.isfinite(latest), latest, ABSENT), ABSENT
            drop_elements(rollout.obs_at[t + 1], dropout, generator)  # in the rollout, so that learning sees the same
            self._after_step()
        if self._in_place:
            self.env.observe_into({})  # A reset or a restored state must not write into the batch.

    @cached_property
    def _bound_steps(self) -> list[BoundStep | None]:
        """The acting step for each row of the rollout. Offloaded observations visit the device in new tensors."""
        return [None if self._accel.offload else self.actor.bind(*self._inputs_at(t)) for t in range(self._horizon)]

    def _inputs_at(self, t: int) -> tuple[Observations, Tensor, Tensor, Named]:
        return self._obs_at(t), self._rollout.valid_at[t], self._noise_at[t], self._rollout.context_at[t]

    def _obs_at(self, t: int) -> Observations:
        obs = self._rollout.obs_at[t]
        return on_device(obs, self._accel.device) if self._accel.offload else obs

    def _checked_batch(self) -> Batch:
        """Guard what no acting step has seen, and read that verdict and the rollout's statistics in one transfer."""
        rollout = self._rollout
        final_rows, final_obs, final_mask, memories = rollout.finish()
        final_obs = on_device(final_obs, self._accel.device)
        reward, terminated, truncated, valid = self._outcomes
        unseen = [*self._obs_at(-1).values(), *(final_obs.values() if len(final_rows) else ())]
        safe = guard.within_limit(reward)
        for values in filter(Tensor.is_floating_point, unseen):
            safe = safe & guard.within_limit(cheap_view(values))
        bootstraps = (truncated & ~terminated).ravel()
        lacking = count(bootstraps) - count(bootstraps[cheap_view(final_rows)])  # the rows without a final observation
        averages = [torch.where(rollout.acted, values, torch.nan).nanmean() for values in rollout.metrics.values()]
        with np.errstate(invalid="ignore"):  # An infinite reward is for the guard to report.
            done = terminated | truncated
            totals, endings = self._episodes.totals(reward, done, valid), self._endings.sums(done)
        numbers, first = read_numbers([*totals, *endings, safe, lacking, count(valid), *averages]), len(totals)

        safe, lacking, steps, *means = numbers[first + len(endings) :]
        if not safe:
            self._explain(final_rows, final_obs)
        if lacking:
            raise RunError("The environment truncated an episode without giving final_obs.")
        metrics = {name: mean for name, mean in zip(rollout.metrics, means, strict=True) if math.isfinite(mean)}
        self.finished = self._endings.totals(numbers[:first], numbers[first : first + len(endings)])
        if isinstance(self.env, Adapter) and (sums := self.env.info_sums.take()):
            self.finished = self.finished._replace(sums=sums)
        episodes = self._episodes.report(self.finished)
        return Batch(
            obs=rollout.obs,
            action=rollout.action,
            reward=rollout.reward,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            valid=rollout.acted,
            valid_after=rollout.valid_at[-1],
            continues=self._continues,
            extras=rollout.extras | {name: torch.from_numpy(column) for name, (_, column) in self._infos.items()},
            final_rows=final_rows,
            final_obs=final_obs,
            steps=int(steps),
            metrics=episodes | apart_from(OWN_METRICS.union(episodes), metrics) if metrics else episodes,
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

    def _episode_state(self) -> dict[str, Any]:
        return self._rollout.state_dict()

    def _continue(self, state: dict[str, Any]) -> None:
        self._rollout.load_state_dict(state)


def _copied(control: Control) -> Control:
    return {name: part.clone() for name, part in control.items()} if isinstance(control, dict) else control.clone()
