"""What chooses the actions in an evaluation. A baseline function does so too, in `baselines`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from hotlap.deploy.agent import guarded_control, require_masks
from hotlap.deploy.exported import ExportedPolicy
from hotlap.envs import guard
from hotlap.envs.protocol import Control, Env, Observations, Step
from hotlap.envs.spec import ContinuousAction, Spec, mask_width, require_same_spaces
from hotlap.errors import GuardError
from hotlap.nn.policy import Policy


class Player(ABC):
    """Acts in all the slots of an environment, and keeps any memory of their episodes."""

    policy: Policy | None = None
    """The network, if there is one that can take a game's other seats too."""
    one_copy_at_a_time = False
    """Whether it may have a single memory, which the episodes of several copies would mix up."""

    @abstractmethod
    def join(self, env: Env) -> None:
        """Prepare to play in this environment, or refuse it if its spaces don't fit."""

    @abstractmethod
    def act(self, step: Step, valid: Tensor, first: Tensor | None, count: int) -> Control:
        """Return the action [slots, ...] for what `step` shows, after `count` steps since the reset.

        `valid` [slots] marks the slots that hold an agent, and `first` [slots] those whose episode begins. It is None
        straight after a reset, when all do.
        """


class NetworkPlayer(Player):
    """A run's policy, which takes its most likely actions."""

    policy: Policy

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._state: Tensor | None = None

    def join(self, env: Env) -> None:
        require_same_spaces(self.policy.spec, env.spec, self.policy.actor_groups)

    def act(self, step: Step, valid: Tensor, first: Tensor | None, count: int) -> Control:
        require_masks(self.policy.spec, step.action_mask is not None)
        obs = _observed(step, self.policy.actor_groups, valid)
        state = self.policy.initial_state(len(valid)) if first is None else self._state
        control, self._state = guarded_control(self.policy, obs, state, first, mask_of(step), valid, count)
        return control


class ExportPlayer(Player):
    """An exported file. It checks nothing itself, so its inputs and actions are guarded here."""

    def __init__(self, file: ExportedPolicy) -> None:
        self._file = file
        self._state: Tensor | None = None

    def join(self, env: Env) -> None:
        self._spec, self._trained = env.spec, self._file.spec_for(env.spec)

    def act(self, step: Step, valid: Tensor, first: Tensor | None, count: int) -> Control:
        file, mask = self._file, mask_of(step)
        require_masks(self._trained, mask is not None)
        obs, state = _observed(step, file.groups, valid), None
        if file.state_width is not None:
            if first is None or self._state is None:
                state = torch.zeros(len(valid), file.state_width)
            else:
                state = guard.blank_invalid(self._state, ~first)
        outputs, self._state = file(obs, mask, state)
        parts = {
            name: part if part.is_floating_point() else part.long()
            for name, part in zip(self._trained.action_parts, outputs, strict=True)
        }
        fields = guard.observation_fields(obs) | guard.observation_fields(parts, "action")
        if fields and not guard.verdict(fields):
            guard.explain(fields, count)
        return legal_control(self._spec, parts, mask, valid, f"At step {count}, {file.path}")


def mask_of(step: Step) -> Tensor | None:
    return None if step.action_mask is None else step.action_mask.cpu().bool()


def legal_control(spec: Spec, parts: dict[str, Tensor], mask: Tensor | None, valid: Tensor, who: str) -> Control:
    """Put an action's parts [slots, ...] together as the environment takes them, unless the mask forbids one."""
    position = 0  # of the part's entries in the mask [slots, mask_width]
    for name, part in spec.action_parts.items():
        if mask is not None and not isinstance(part, ContinuousAction):
            classes = np.atleast_1d(part.classes)
            columns = parts[name].numpy().reshape(len(mask), -1) - part.start + position + classes.cumsum() - classes
            illegal = valid.numpy() & ~np.take_along_axis(mask.numpy(), columns, 1).all(1)
            if illegal.any():
                chosen = parts[name][illegal.argmax()].tolist()
                raise GuardError(f"{who} chose {chosen} for '{name}', which the environment's action mask forbids.")
        position += mask_width(part)
    return parts if isinstance(spec.action, dict) else parts["action"]


def _observed(step: Step, groups: Iterable[str], valid: Tensor) -> Observations:
    return {name: guard.blank_invalid(step.obs[name].cpu(), valid) for name in groups}
