"""The collector for turn-based games: one forward pass decides at every table, for whichever seat is to act."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.collect.actor import Named
from hotlap.collect.base import BaseCollector, first_league
from hotlap.collect.collector import Collector
from hotlap.collect.episodes import EpisodeTracker, Totals
from hotlap.collect.fused import tensor_collector
from hotlap.data.batch import Batch, Memories
from hotlap.data.decisions import Arrays, DecisionBuffer
from hotlap.data.joining import side_by_side
from hotlap.data.offload import on_device
from hotlap.data.small_arrays import cheap_view, read_numbers
from hotlap.envs import guard
from hotlap.envs.adapters.infos import Sums
from hotlap.envs.protocol import Control, Env, Step
from hotlap.envs.tables import Tables
from hotlap.envs.tensor.env import TensorEnv
from hotlap.nn.encoders.sets import drop_elements

NOISE_STEPS = 32  # the steps whose sampling noise is drawn at once


class TurnCollector(BaseCollector):
    """Packs each seat's decisions into an ordinary batch, in which one seat's game is one episode.

    Decisions are held until their game ends, so some in each batch were made before the last update.
    """

    env: Tables

    def _allocate(self) -> None:
        slots, device = self.env.spec.slots, self._accel.device
        self._valid = torch.ones(slots, dtype=torch.bool, device=device)
        self._episodes = EpisodeTracker(slots, torch.device("cpu"))
        self._noise = torch.zeros(NOISE_STEPS, slots, self._policy.head.noise_width, device=device)

    def _begin(self, first_step: Step) -> None:
        slots, seats = self.env.spec.slots, self.env.tables[0].seats
        self._view, self._held = first_step, DecisionBuffer(slots, seats)  # the view is always up to date
        self._states = np.zeros((slots, seats, sum(self._policy.state_widths)), np.float32)

    def _collect(self, generator: torch.Generator) -> Batch:
        env = self.env
        noises, games, results = self._noises(generator), 0, np.zeros(len(env.results))
        successes = 0.0
        if env.league is not None:
            env.league.begin_batch(self._policy)
        # Each step adds a decision at every table, so `horizon` steps replace what a batch takes. Taking them even if
        # enough are ready keeps a reserve, so that batches take equally long and no collector waits for another.
        enough = self._env_steps + self._horizon
        while self._held.ready <= self._horizon or self._env_steps < enough:
            self._view = guard.step_env(env, self._decide(next(noises), generator), self._env_steps + 1)
            self._env_steps += 1
            for slot, returns in env.endings:
                self._require_finite(slot, returns or ())
                self._held.finish(slot, returns)
                self._states[slot] = 0
                if returns is not None:
                    games, results = games + 1, results + env.results[:, slot]
                    successes += 0 if self._view.success is None else float(self._view.success[slot])
            self._after_step()
        judged = games and self._view.success is not None
        batch = self._batch(self._held.take(self._horizon), {"success_rate": [games, successes]} if judged else {})
        means = dict(zip(env.tables[0].result_names, (results / games).tolist(), strict=True)) if games else {}
        metrics = batch.metrics | means | {"deadlocks": env.deadlocks, "decisions": env.decisions}
        metrics |= {} if env.league is None else env.league.metrics()
        batch = side_by_side([batch], self._accel.device, self._accel.offload)
        batch.metrics = metrics
        return batch

    def _noises(self, generator: torch.Generator) -> Iterator[Tensor]:
        while True:
            self._policy.head.fill_noise(self._noise, generator)
            yield from self._noise

    def _decide(self, noise: Tensor, generator: torch.Generator) -> Control:
        """Choose a move at every table, and hold the decisions until their games end."""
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
        return on_device(tensors, self._accel.device)

    def to_host(self, tensors: Named) -> Arrays:
        return {name: values.numpy(force=True) for name, values in tensors.items()}

    def _require_finite(self, slot: int, returns: Any) -> None:
        for each in returns:
            if not abs(each) <= guard.LIMIT:
                rewards = torch.zeros(len(self._valid), dtype=torch.float64).index_fill(0, torch.tensor(slot), each)
                guard.explain({"reward": rewards}, self._env_steps)

    def _batch(self, arrays: Arrays, sums: Sums) -> Batch:
        """Make a batch of held rows [T + 1, slots, ...], of which the last gives only what follows the batch.

        `sums` has further numbers to log.
        """
        rows = {name: torch.from_numpy(values) for name, values in arrays.items()}
        obs, mask = {name: rows[f"obs/{name}"] for name in self._policy.groups}, rows.get("mask")
        reward, terminated = rows["reward"][:-1].float(), rows["terminated"][:-1]
        valid, memories = torch.ones_like(terminated), None
        if "state" in rows:
            starts = rows["state"][:: self._segment].contiguous()
            memories = Memories(first=rows["first"], starts=starts, final=starts[0, :0])
        episodes, returns, lengths = read_numbers(self._episodes.totals(*map(cheap_view, (reward, terminated, valid))))
        self.finished = Totals(episodes, returns, lengths, sums=self.env.info_sums.take() | sums)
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

    def _episode_state(self) -> dict[str, Any]:
        return {"held": self._held.state_dict(), "states": self._states}

    def _continue(self, state: dict[str, Any]) -> None:
        self._held.load_state_dict(state["held"])
        self._states = state["states"]

    def state_dict(self) -> dict[str, Any]:
        league = {} if self.env.league is None else {"league": self.env.league.save()}
        return super().state_dict() | {"counts": [self.env.deadlocks, self.env.decisions]} | league

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.env.league is not None and (league := first_league(state)):
            self.env.league.restore(league, self._policy)
        restorable = state["env"] is not None and self.env.can_restore(state["env"])
        super().load_state_dict(state if restorable else state | {"env": None})
        self.env.deadlocks, self.env.decisions = state.get("counts", (0, 0))  # a pool has none of its own


def make_collector(env: Env, *arguments: Any) -> BaseCollector:
    """Return the kind of collector that suits the environment. `arguments` are the rest of `BaseCollector`'s."""
    if isinstance(env, TensorEnv):
        return tensor_collector(env, *arguments)
    return TurnCollector(env, *arguments) if isinstance(env, Tables) else Collector(env, *arguments)
