"""Teachers for imitation: a trained policy, or a function."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.algos.parts.frozen import FrozenPolicy
from hotlap.data.batch import Batch
from hotlap.envs.layouts import flat_layout, nested, parts_of
from hotlap.envs.spec import MASK, Action, ContinuousAction, DiscreteAction, mask_width, require_same_spaces
from hotlap.errors import ConfigError, RunError
from hotlap.nn.imitation import label_of
from hotlap.nn.policy import Policy


class PolicyTeacher(FrozenPolicy):
    """A trained policy, whose deterministic actions are the labels."""

    def __init__(self, teacher: Policy, student: Policy, accel: Accelerator) -> None:
        require_same_spaces(teacher.spec, student.spec, teacher.actor_groups)
        if unread := [name for name in teacher.actor_groups if name not in student.groups]:
            raise ConfigError(
                f"The teacher reads '{unread[0]}', so the student's critic must too. Add it to model.critic_groups."
            )
        super().__init__(teacher, student.spec.slots, accel)
        self._student = student

    def labels(self, batch: Batch) -> Tensor:
        head, parameters = self.policy.head, self.parameters(batch).flatten(0, 1)
        control = head.control(parameters, head.mode(parameters))[0]
        label = label_of(self._student.head, control.values() if isinstance(control, dict) else [control])
        return label.unflatten(0, batch.valid.shape)


class FunctionTeacher:
    """A function of a batch of raw observations, like `Agent.act`. If it has a parameter `mask`, it gets theirs."""

    def __init__(self, function: Callable[..., Any], student: Policy) -> None:
        self._function, self._student = function, student
        self._takes_mask = "mask" in inspect.signature(function).parameters

    def labels(self, batch: Batch) -> Tensor:
        head, valid = self._student.head, batch.valid
        labels = batch.reward.new_zeros(*valid.shape, head.width)
        if not batch.steps:
            return labels
        groups = {name: each[:-1][valid.to(each.device)].numpy(force=True) for name, each in batch.obs.items()}
        mask = None if batch.action_mask is None else batch.action_mask[:-1][valid].numpy(force=True)
        answer = self._function(self._observations(groups, mask), **{"mask": mask} if self._takes_mask else {})
        labels[valid] = label = self._label(answer, batch.steps).to(labels)
        if mask is not None and (self._of_choices(label).numpy(force=True)[~mask] > 0).any():
            raise RunError("The teacher chose an action that the mask forbids. Give it a parameter `mask`.")
        return labels

    def _observations(self, groups: dict[str, np.ndarray], mask: np.ndarray | None) -> Any:
        """Return the groups nested as the environment nests them, if the student reads them all."""
        spec = self._student.spec
        groups |= {MASK: mask} if mask is not None and MASK in spec.observations else {}
        if spec.observation_layout is None or groups.keys() != spec.observations.keys():
            return groups
        return nested(spec.observation_layout, groups)

    def _label(self, answer: Any, rows: int) -> Tensor:
        spec, device = self._student.spec, self._student.return_scale.unit.device
        layout = (spec.action_layout or flat_layout(spec.action)) if isinstance(spec.action, dict) else "action"
        given = {name: torch.as_tensor(values).detach() for name, values in parts_of(layout, answer).items()}
        if isinstance(spec.action, DiscreteAction) and (shares := given["action"]).shape == (rows, spec.mask_width):
            if not ((shares >= 0).all() and torch.allclose(shares.sum(1).float(), torch.ones(()), atol=1e-3)):
                raise RunError("The teacher gave a number for each action, but they are not probabilities.")
            return shares
        controls = (_checked(name, given.get(name), part, rows).to(device) for name, part in spec.action_parts.items())
        return label_of(self._student.head, controls)

    def _of_choices(self, label: Tensor) -> Tensor:
        parts: Iterable[Action] = self._student.spec.action_parts.values()
        spans = [(mask_width(part) or len(getattr(part, "low", ())), mask_width(part) > 0) for part in parts]
        return label[:, [is_choice for width, is_choice in spans for _ in range(width)]]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _checked(name: str, values: Tensor | None, part: Action, rows: int) -> Tensor:
    shape = (rows, *getattr(part, "shape", ()))
    if values is None or values.shape != shape:
        found = "nothing" if values is None else f"the shape {tuple(values.shape)}"
        raise RunError(f"The teacher gets {rows} observations at once, and must give '{name}' as {shape}, not {found}.")
    flat = values.reshape(rows, -1).cpu().double()
    if isinstance(part, ContinuousAction):
        if not flat.isfinite().all():
            raise RunError(f"The teacher's '{name}' is not finite.")
        return flat.clamp(torch.tensor(part.low), torch.tensor(part.high))
    chosen = flat - torch.tensor(part.start)
    if not ((chosen >= 0) & (chosen < torch.tensor(part.classes)) & (chosen == chosen.round())).all():
        raise RunError(f"The teacher's '{name}' is outside the action space.")
    return flat
