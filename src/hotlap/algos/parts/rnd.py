"""Random network distillation (Burda et al., 2019): a bonus for states that a predictor has not learned yet."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.hardware import using_threads
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.samplers import Sampler
from hotlap.algos.parts.update import Named, Update
from hotlap.data.batch import Batch
from hotlap.data.flat_rollout import FlatRollout, Layout, Rows
from hotlap.envs.protocol import Observations
from hotlap.errors import ConfigError
from hotlap.nn.normalizer import ReturnScale, pooled
from hotlap.nn.novelty import NoveltyNetworks
from hotlap.nn.policy import Policy
from hotlap.ops.masked import masked_mean
from hotlap.ops.randomness import derive_seed
from hotlap.ops.returns import episode_sums


class RND:
    """Pays weight * |target(s') - predictor(s')| for a step that leads to s', and then trains the predictor on s'.

    Nothing follows a termination, so that step earns no bonus. `config` is PPO's, and the predictor takes as many
    epochs and minibatches as the policy does.
    """

    def __init__(self, policy: Policy, config: Any, accel: Accelerator, seed: int) -> None:
        if accel.offload:
            raise ConfigError("algo.rnd keeps a rollout's states on the device, so it can't go with algo.cpu_offload.")
        self._config, self._accel, slots, rnd = config, accel, policy.spec.slots, config.rnd
        seed = derive_seed(seed, "rnd")
        with torch.random.fork_rng(devices=[]), using_threads(1):  # The weights then follow from the seed alone.
            torch.default_generator.manual_seed(seed)
            self.networks = NoveltyNetworks(policy, rnd.groups, rnd.hidden, rnd.features)
        self.networks.load_state_dict(accel.group.broadcast(self.networks.state_dict))
        self.networks.to(accel.device)
        self._scale, self._running_return = ReturnScale().to(accel.device), torch.zeros(slots, device=accel.device)
        self._layout = Layout(slots, config.horizon * slots, 1, False, accel.max_inputs)
        self._sampler = Sampler(config, self._layout, accel, seed)
        self._gradient_step = Update(self._row_losses, Adam(self.networks.predictor, rnd.lr), accel)
        self._counting_step = accel.compile_alone(self._count, "counting states for RND")
        self._comparing_step = accel.compile(self._compare, "measuring novelty")
        self._paying_step = accel.compile_alone(self._pay, "paying the bonus")
        self.metrics: Named = {}

    @torch.no_grad()
    def rewarded(self, batch: Batch) -> Batch:
        """Return the batch with the bonus added to a copy of its rewards, and learn the states that it reached."""
        states, reached = self._next_states(batch)
        self._counting_step(states, reached)
        steps = _steps_at_once(states, self._accel.max_inputs)
        spans = [slice(start, start + steps) for start in range(0, len(reached), steps)]
        pieces = [self._comparing_step({name: each[span] for name, each in states.items()}) for span in spans]
        target, error = (torch.cat(each) for each in zip(*pieces, strict=True))
        bonus, mean = self._paying_step(error, reached, batch.terminated | batch.truncated | ~reached, batch.valid)

        visited = replace(batch, obs=states, extras={}, action_mask=None, memories=None)
        self._sampler.start(FlatRollout(visited, {"target": target, "used": reached}, self._layout))
        for _ in range(self._config.epochs):
            self._gradient_step.for_each(self._sampler.epoch(0.0))
        self.metrics = {"rnd/bonus": mean, "rnd/loss": self._gradient_step.drain()[0]["error"]}
        return replace(batch, reward=batch.reward + bonus)

    def _next_states(self, batch: Batch) -> tuple[Observations, Tensor]:
        """Return the state that each step led to, and whether [T, slots] there is one.

        The states are [T + 1, slots, ...] like a batch's observations, and their last row means nothing.
        """
        states = {name: batch.obs[name].roll(-1, 0) for name in self.networks.input_of}
        rows = batch.final_rows
        for name, values in states.items() if len(rows) else ():
            # `final_rows` may also have rows that terminated.
            flat, truncated = values.flatten(0, 1), batch.truncated.flatten()[rows].view(-1, *[1] * (values.ndim - 2))
            flat[rows] = torch.where(truncated, batch.final_obs[name], flat[rows])
        stays = torch.cat([batch.valid[1:], batch.valid_after[None]])
        return states, batch.valid & ~batch.terminated & (batch.truncated | stays)

    def _count(self, states: Observations, reached: Tensor) -> tuple[()]:
        with pooled(self.networks, self._accel.group):
            self.networks.observe({name: values[:-1] for name, values in states.items()}, reached)
        self.networks.refresh_normalizers()
        return ()

    def _compare(self, states: Observations) -> tuple[Tensor, Tensor]:
        """Return the target's features [steps, slots, features], and the predictor's distance from them."""
        inputs = self.networks.prepared({name: values.flatten(0, 1) for name, values in states.items()})
        with self._accel.autocast():
            target, predicted = self.networks.target(inputs), self.networks.predictor(inputs)
        slots = self._layout.slots
        return target.unflatten(0, (-1, slots)), (target - predicted).square().sum(-1).sqrt().view(-1, slots)

    def _pay(self, error: Tensor, reached: Tensor, ended: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bonus [T, slots], and its mean over the valid rows of all learners."""
        config, group, bonus = self._config, self._accel.group, torch.where(reached, error, 0.0)
        if config.rnd.normalize_bonus:
            returns, carry = episode_sums(bonus, ended, self._running_return, config.gamma)
            self._running_return.copy_(carry)
            self._scale.update(returns, valid, group)
            bonus = bonus / self._scale.unit
        bonus = config.rnd.weight * bonus
        return bonus, masked_mean(bonus, valid, group.all_reduce)

    def _row_losses(self, rows: Rows) -> tuple[Tensor, Named]:
        error = (self.networks.predictor(self.networks.prepared(rows.obs)) - rows.columns["target"]).square().mean(-1)
        return error, {"error": error}

    def state_dict(self) -> dict[str, Any]:
        return {
            "novelty_networks": self.networks.state_dict(),
            "groups": ", ".join(self.networks.input_of),
            "update": self._gradient_step.state_dict(),
            "sampler": self._sampler.state_dict(),
            "scale": self._scale.state_dict(),
            "running_return": self._accel.group.all_gather_rows(self._running_return),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["novelty_networks"])
        self._gradient_step.load_state_dict(state["update"])
        self._gradient_step.optimizer.lr.fill_(self._config.rnd.lr)  # A branch may have another.
        self._sampler.load_state_dict(state["sampler"])
        self._scale.load_state_dict(state["scale"])
        self._accel.group.load_own_rows(self._running_return, state["running_return"])


def _steps_at_once(states: Observations, max_inputs: int) -> int:
    """Return the most steps that divide the horizon and have at most `max_inputs` observed numbers, or else one."""
    horizon = len(next(iter(states.values()))) - 1
    most = max(1, min(horizon, max_inputs // sum(each[0].numel() for each in states.values())))
    return next(steps for steps in range(most, 0, -1) if horizon % steps == 0)
