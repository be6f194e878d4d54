"""Scoring a policy on recorded episodes that it never learned from."""

import copy
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch

from hotlap.data.recorded.dataset import Dataset
from hotlap.envs.spec import MASK, ContinuousAction
from hotlap.envs.tables import Tables
from hotlap.nn.policy import Policy

ERROR, ACCURACY = "held_out_error", "held_out_accuracy"
NUMBERS_AT_ONCE, MOST_ROWS = 1 << 22, 4096  # These limit the observed numbers, and the rows, of one forward pass.


class HeldOut:
    """Compares the policy's deterministic actions with the recorded ones, so it serves any algorithm.

    The error is the mean over rows and over the action's elements. A continuous element counts its squared difference,
    in the environment's units, and a choice counts 1 if it differs. The accuracy is the share of choices that agree.
    """

    def __init__(self, data: Dataset, policy: Policy, device: torch.device) -> None:
        """`data` must be fitted to the policy's spaces."""
        self._data, self._device = data, device
        self._policy, self._frozen = policy, copy.deepcopy(policy).eval()
        numbers = sum(data.obs[name][0].size for name in policy.actor_groups)
        self._rows = min(max(1, NUMBERS_AT_ONCE // numbers), MOST_ROWS)

    @torch.no_grad()
    def __call__(self) -> dict[str, float]:
        data, policy = self._data, self._frozen
        policy.load_state_dict(self._policy.state_dict())
        sums, state = dict.fromkeys(data.action, 0.0), None
        for rows, begins in self._pieces():
            obs = {name: self._tensor(data.obs[name][rows]) for name in policy.actor_groups}
            mask = self._tensor(data.obs[MASK][rows]) if policy.spec.masked else None
            state = policy.initial_state(len(rows)) if begins or state is None else state[: len(rows)]
            parameters, state = policy(obs, state, self._tensor(np.full(len(rows), begins)), mask)
            control = policy.head.control(parameters, policy.head.mode(parameters))[0]
            for name, part in policy.spec.action_parts.items():
                own = (control[name] if isinstance(control, dict) else control).reshape(len(rows), -1)
                gap = own - self._tensor(data.action[name][rows])
                sums[name] += float((gap.double().square() if isinstance(part, ContinuousAction) else gap != 0).sum())
        counts = {name: data.steps * column.shape[1] for name, column in data.action.items()}
        results = {ERROR: sum(sums.values()) / sum(counts.values())}
        if choices := [
            name for name, part in policy.spec.action_parts.items() if not isinstance(part, ContinuousAction)
        ]:
            results[ACCURACY] = 1 - sum(sums[name] for name in choices) / sum(counts[name] for name in choices)
        return results

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device)

    def _pieces(self) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield the rows of each forward pass, and whether they begin episodes.

        With memory, episodes go side by side and step by step. The longest come first, so those that go on are always
        the first of the rows.
        """
        starts, lengths = self._data.starts, self._data.lengths
        if not self._policy.memories:
            rows = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
            yield from ((rows[start : start + self._rows], True) for start in range(0, len(rows), self._rows))
            return
        order = np.argsort(-lengths, kind="stable")
        for start in range(0, len(order), self._rows):
            chosen = order[start : start + self._rows]
            for step in range(lengths[chosen[0]]):
                yield starts[chosen[lengths[chosen] > step]] + step, step == 0


def held_out_games(env: Tables) -> Dataset | None:
    """Return the decisions of the recorded games that an environment holds out, with an episode for each seat."""
    episodes: list[list[tuple[np.ndarray, np.ndarray, int]]] = []
    for table in env.held_out_tables():
        seats: dict[int | None, list[tuple[np.ndarray, np.ndarray, int]]] = defaultdict(list)
        while not table.over:
            if table.forced_move() is None:
                obs, info = table.observe()
                seats[table.seat].append((obs, info[MASK], table.recorded_move()))
            table.play(table.recorded_move())
        episodes += seats.values()
    if not episodes:
        return None
    obs, masks, moves = map(np.array, zip(*(row for episode in episodes for row in episode), strict=True))
    lengths = np.array([len(episode) for episode in episodes])
    return Dataset(
        obs={"obs": obs, MASK: masks},
        action={"action": moves[:, None]},
        reward=np.zeros(len(moves)),
        starts=lengths.cumsum() - lengths,
        lengths=lengths,
        terminated=np.ones(len(lengths), bool),
        final_obs={},
        place="decision {}".format,
    )
