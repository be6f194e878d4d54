"""Sources of batches that were recorded earlier."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.config import Needs
from hotlap.collect.actor import Actor, Named
from hotlap.data.batch import Batch, Memories
from hotlap.data.recorded.tape import Tape
from hotlap.distributed.group import SINGLE_LEARNER
from hotlap.envs.protocol import Observations
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy


class RecordedSource:
    """Reads a tape round and round. `slots` counts those of all learners, and each learner reads its own.

    The slots start spread over the whole tape, each at a random place within its share. So a batch mixes many
    episodes, and different moments of them, and every row is read equally often.
    """

    synchronized = True

    def __init__(self, tape: Tape, policy: Policy, needs: Needs, accel: Accelerator, slots: int, seed: int) -> None:
        self._tape, self._policy, self._needs = tape, policy, needs
        self._group = accel.group if needs.divides_envs else SINGLE_LEARNER
        starts = (np.arange(slots) + np.random.RandomState(seed).random_sample(slots)) * len(tape) / slots
        self._starts, self._slots = starts.astype(np.int64)[self._group.shard_slice(slots)], slots
        self._read = 0  # These are the steps that each slot has read.
        self._state = policy.initial_state(len(self._starts))
        self._first = torch.ones(len(self._starts), dtype=torch.bool, device=accel.device)
        self.actor, self._record_step = Actor(policy, accel), accel.compile(self._record, "acting")

    @torch.no_grad()
    def next(self) -> Batch:
        steps = self._needs.rollout_steps
        places = self._starts + self._read + np.arange(steps + 1)[:, None]
        batch = self._tape.batch(places, np.ones(places.shape, bool), continues=self._read > 0)
        batch.steps_elsewhere = steps * self._slots - batch.steps
        if self._policy.recorded and not self._needs.replay_rows:
            self._add_what_acting_records(batch)
        if self._needs.offloads:
            batch.obs = {name: values.cpu() for name, values in batch.obs.items()}
        self._read += steps
        return batch

    def _add_what_acting_records(self, batch: Batch) -> None:
        """Run the policy along the batch, for the recorded actions' log-probabilities, and any values and memory."""
        steps, slots = batch.valid.shape
        span = 1 if self._policy.memories or self._policy.encoders else steps  # An MLP takes all steps at once.
        first = torch.cat([self._first[None], batch.terminated | batch.truncated])
        records: list[Named] = []
        for start in range(0, steps, span):
            rows = slice(start, start + span)
            context = {} if batch.action_mask is None else {"mask": batch.action_mask[rows].flatten(0, 1)}
            if self._state is not None:
                context |= {"state": records[-1]["state"] if records else self._state, "first": first[start]}
            obs = {name: values[rows].flatten(0, 1) for name, values in batch.obs.items()}
            (record,) = self._record_step(obs, batch.action[rows].flatten(0, 1), context)
            records.append({name: values.clone() for name, values in record.items()})
        for name in self._policy.recorded:
            batch.extras[name] = torch.cat([each[name] for each in records]).view(steps, slots)
        if self._state is not None:
            states = torch.stack([self._state, *(each["state"] for each in records)])
            final = states[1:].flatten(0, 1)[batch.final_rows]
            batch.memories = Memories(
                first=first, starts=states[:: self._needs.segment_length].contiguous(), final=final
            )
            self._state, self._first = records[-1]["state"], first[-1]

    def _record(self, obs: Observations, action: Tensor, context: Named) -> tuple[Named]:
        parameters, extras = self.actor.forward(obs, context)
        return (extras | {"log_prob": self._policy.head.log_prob(parameters, action)},)

    def call_envs(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        raise ConfigError(f"This run learns only from data, so it has no training environment to call '{name}' of.")

    def state_dict(self) -> dict[str, Any]:
        memory = {} if self._state is None else {"state": self._state, "first": self._first}
        return {"read": self._read} | {name: self._group.all_gather_rows(rows) for name, rows in memory.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._read = state["read"]
        if self._state is not None:
            self._group.load_own_rows(self._state, state["state"])
            self._group.load_own_rows(self._first, state["first"])
