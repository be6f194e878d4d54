"""The collector for turn-based games: one forward pass decides at every table, for whichever seat is to act."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.data.batch import Batch, Memories
from hotlap.data.held import Arrays, HeldRows
from hotlap.data.joining import side_by_side
from hotlap.data.randomness import RandomStream, derive_seed
from hotlap.envs import guard
from hotlap.envs.protocol import Control, Env
from hotlap.envs.tables import Tables
from hotlap.nn.policy import Policy
from hotlap.nn.sets import drop_elements
from hotlap.runtime.actor import Actor, Named
from hotlap.runtime.collector import RESTARTING, Collector
from hotlap.runtime.episodes import EpisodeTracker

logger = logging.getLogger(Collector.__module__)

NOISE_STEPS = 32  # drawn at once


class TurnCollector:
    """Rows are held until their game ends, so some in each batch were chosen before the last update."""

    def __init__(
        self,
        env: Tables,
        policy: Policy,
        horizon: int,
        accel: Accelerator,
        seed: int,
        segment: int | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.env, self._policy, self._accel, self._seed, self._after_step = env, policy, accel, seed, after_step
        self._horizon, self._segment, self._env_steps = horizon, segment or horizon, 0
        self.finished: list[float] = []
        self._restart()
        policy.spec = policy.spec.model_copy(update={"masked": self._view.action_mask is not None})
        self.actor, self._valid = Actor(policy, accel), self._view.valid.to(accel.device)
        self._episodes = EpisodeTracker(env.spec.slots, torch.device("cpu"))
        self._noise_stream = RandomStream(seed, "actions", accel.device)
        self._noise = torch.zeros(NOISE_STEPS, env.spec.slots, policy.head.noise_width, device=accel.device)
        self._between_rollouts = True

    def _restart(self) -> None:
        slots, seats = self.env.spec.slots, self.env.tables[0].seats
        self._view = self.env.reset(derive_seed(self._seed, "environment", self._env_steps))  # always up to date
        self._held, self._continues = HeldRows(slots, seats), False
        self._states = np.zeros((slots, seats, sum(self._policy.state_widths)), np.float32)

    @torch.no_grad()
    def next(self) -> Batch:
        env, generator, self._between_rollouts = self.env, self._noise_stream.next(), False
        noises, games, results = self._noises(generator), 0, np.zeros(len(env.results))
        while self._held.ready <= self._horizon:
            guard.step_env(env, self._decide(next(noises), generator), self._env_steps + 1)
            self._env_steps += 1
            for slot, returns in env.endings:
                self._require_finite(slot, returns or ())
                self._held.finish(slot, returns)
                self._states[slot] = 0
                if returns is not None:
                    games, results = games + 1, results + env.results[:, slot]
            self._after_step()
        batch = self._batch(self._held.take(self._horizon))
        means = dict(zip(env.tables[0].result_names, (results / games).tolist(), strict=True)) if games else {}
        metrics = batch.metrics | means | {"deadlocks": env.deadlocks, "decisions": env.decisions}
        batch = side_by_side([batch], self._accel.device, self._accel.offload)
        batch.metrics, self._between_rollouts, self._continues = metrics, True, True
        return batch

    def _noises(self, generator: torch.Generator) -> Iterator[Tensor]:
        while True:
            self._policy.head.fill_noise(self._noise, generator)
            yield from self._noise

    def _decide(self, noise: Tensor, generator: torch.Generator) -> Control:
        """For every table. Holds the decisions."""
        env, policy, seated = self.env, self._policy, (np.arange(len(noise)), self.env.seat)
        obs = {name: self._view.obs[name] for name in policy.groups}
        drop_elements(obs, policy.config.sets.dropout, generator)
        context = {} if self._view.action_mask is None else {"mask": self._view.action_mask}
        if policy.memories:
            context["state"] = torch.from_numpy(self._states[seated])
        control, action, extras = self.actor.act(
            self.to_device(obs), self._valid, noise, self.to_device(context), self._env_steps
        )
        values = self.to_host({**extras, "action": action})
        if policy.memories:
            self._states[seated] = values["state"]
        if env.spec.recorded:
            values["action"] = np.array([table.recorded_move() for table in env.tables])
        values |= {name: each.numpy() for name, each in context.items()}
        self._held.add(env.seat.tolist(), env.earned, values | {f"obs/{k}": each.numpy() for k, each in obs.items()})
        return control

    def to_device(self, tensors: Named) -> Named:
        return {name: values.to(self._accel.device) for name, values in tensors.items()}

    def to_host(self, tensors: Named) -> Arrays:
        return {name: values.numpy(force=True) for name, values in tensors.items()}

    def _require_finite(self, slot: int, returns: Any) -> None:
        for each in returns:
            if not abs(each) <= guard.LIMIT:
                rewards = torch.zeros(len(self._valid), dtype=torch.float64).index_fill(0, torch.tensor(slot), each)
                guard.explain({"reward": rewards}, self._env_steps)

    def _batch(self, arrays: Arrays) -> Batch:
        rows = {name: torch.from_numpy(values) for name, values in arrays.items()}
        obs, mask = {name: rows[f"obs/{name}"] for name in self._policy.groups}, rows.get("mask")
        reward, terminated = rows["reward"][:-1].float(), rows["terminated"][:-1]
        valid, memories = torch.ones_like(terminated), None
        if "state" in rows:
            starts = rows["state"][:: self._segment].contiguous()
            memories = Memories(first=rows["first"], starts=starts, final=starts[0, :0])
        self.finished = self._episodes.totals(reward, terminated, valid).tolist()
        return Batch(
            obs=obs,
            action=rows["action"][:-1],
            reward=reward,
            terminated=terminated,
            truncated=~valid,
            valid=valid,
            valid_after=valid[0],
            continues=self._continues,
            extras={name: rows[name][:-1] for name in self._policy.recorded},
            final_rows=torch.zeros(0, dtype=torch.int64),
            final_obs={name: values[0, :0] for name, values in obs.items()},
            steps=valid.numel(),
            metrics=self._episodes.report(self.finished),
            action_mask=mask,
            final_action_mask=None if mask is None else mask[0, :0],
            memories=memories,
        )

    def state_dict(self) -> dict[str, Any]:
        env = self.env.state_dict() if self._between_rollouts else None
        state: dict[str, Any] = {"env": env, "env_steps": self._env_steps, "noise": self._noise_stream.uses}
        state |= {"episodes": self._episodes.state_dict(), "counts": [self.env.deadlocks, self.env.decisions]}
        return state if env is None else state | {"held": self._held.state_dict(), "states": self._states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._env_steps, self._noise_stream.uses = state["env_steps"], state["noise"]
        if "episodes" in state:
            self._episodes.load_state_dict(state["episodes"])
        if state["env"] is not None:
            self.env.load_state_dict(state["env"])
            self._held.load_state_dict(state["held"])
            self._states, self._continues = state["states"], True
        elif self._env_steps:
            logger.warning(RESTARTING)
            self._restart()
            self._episodes.restart()
        self.env.deadlocks, self.env.decisions = state.get("counts", (0, 0))


def make_collector(env: Env, *arguments: Any) -> Collector | TurnCollector:
    return TurnCollector(env, *arguments) if isinstance(env, Tables) else Collector(env, *arguments)
