"""A trained policy, ready to use."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.config.modules import Modules, importable_names
from hotlap.config.saved import read_config
from hotlap.config.trust import record
from hotlap.config.trust.refusal import refusal
from hotlap.envs import guard
from hotlap.envs.adapters.base import native_actions
from hotlap.envs.layouts import flat_layout, parts_of
from hotlap.envs.masks import flat_masks
from hotlap.envs.protocol import Control, Observations
from hotlap.envs.spec import MASK, Spec
from hotlap.errors import ConfigError
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.policy import Policy
from hotlap.store.folder import PathLike, RunFolder


class Agent:
    """Acts deterministically, on the CPU, with its statistics frozen. `hotlap.load` and `hotlap.train` return one.

    Observations are raw and batched as a Gymnasium `VectorEnv` batches them: an array, or dicts and tuples of arrays.
    """

    def __init__(self, policy: Policy, folder: Path, encoder: EncoderSource | None = None) -> None:
        self._policy = policy.eval().requires_grad_(False)
        self._state: Tensor | None = None  # without the critic's part once that has missed a step
        self.folder, self._encoder = folder, encoder

    def act(self, obs: Any, mask: Any = None, first: Any = None) -> Any:
        """Actions for `env.step`. `mask` [n, actions] marks the legal ones; it defaults to obs["action_mask"].

        An agent that was trained with masks needs one. A policy with memory keeps it from call to call, row by row.
        `first` [n] marks the rows that begin an episode, and a batch of another size begins afresh.
        """
        policy, parts = self._policy, self._parts(obs)
        tensors = self._tensors(parts, policy.actor_groups)
        rows = len(next(iter(tensors.values())))
        legal, (state, first) = self._mask(mask, obs, rows), self._memory(first, rows)
        control, next_state = guarded_control(policy, tensors, state, first, legal)
        if state is not None and state.shape[1] == sum(policy.state_widths) and set(policy.groups) <= set(parts):
            next_state = policy.forward_with_value(self._tensors(parts, policy.groups), state, first)[2]
        self._state = next_state
        return native_actions(policy.spec, control)

    def value(self, obs: Any, first: Any = None, mask: Any = None) -> np.ndarray:
        """The critic's estimate of the discounted return, in the environment's reward units: [n].

        With memory, ask before acting on `obs`. Asking changes nothing. SAC and DQN value the action that `act` takes.
        """
        policy = self._policy
        tensors = self._tensors(self._parts(obs), policy.value_groups)
        rows = len(next(iter(tensors.values())))
        state, first = self._memory(first, rows)
        legal = self._mask(mask, obs, rows) if policy.networks.head == "action_values" else None
        if state is not None and state.shape[1] < sum(policy.state_widths):
            raise ConfigError(f"The critic has memory, so each `act` needs its groups: {', '.join(policy.groups)}.")
        return (policy.value(tensors, state, first, legal) * policy.return_scale.unit).numpy()

    def state_dict(self) -> dict[str, Tensor]:
        """Weights, normalisers and action scaling."""
        return dict(self._policy.state_dict())

    def _parts(self, obs: Any) -> dict[str, Any]:
        policy, layout = self._policy, self._policy.spec.observation_layout
        if isinstance(obs, Mapping):  # by the space's own keys, or by the groups' names
            return parts_of(layout if isinstance(layout, dict) else {}, obs) | parts_of(flat_layout(policy.groups), obs)
        if not isinstance(layout, list):
            return {groups[0]: obs for groups in (policy.actor_groups, policy.critic_groups) if len(groups) == 1}
        if not (isinstance(obs, tuple) or (isinstance(obs, list) and all(hasattr(each, "shape") for each in obs))):
            raise ConfigError("A batch of Tuple observations is a tuple of batches, with one for each of its parts.")
        return parts_of(layout, obs)

    def _tensors(self, parts: Mapping[str, Any], groups: Sequence[str]) -> Observations:
        tensors = {}
        for name in groups:
            if name not in parts:
                raise ConfigError(f"Observation '{name}' is missing. Pass a dict with: {', '.join(groups)}.")
            group, values = self._policy.spec.observations[name], _tensor(parts[name])
            if values.ndim == 0 or values.shape[1:] != group.shape:
                wanted = ", ".join(map(str, ("n", *group.shape)))
                raise ConfigError(
                    f"Observation '{name}' must be a batch of shape ({wanted}), not {tuple(values.shape)}."
                )
            tensors[name] = values.long() if group.classes and not values.is_floating_point() else values.float()
        sizes = {name: len(values) for name, values in tensors.items()}
        if len(set(sizes.values())) > 1:
            raise ConfigError(f"The observations have different numbers of rows: {sizes}.")
        return tensors

    def _mask(self, mask: Any, obs: Any, rows: int) -> Tensor | None:
        if mask is None and self._policy.spec.mask_width and isinstance(obs, Mapping):
            mask = obs.get(MASK)
        if mask is None:
            if self._policy.spec.masked:
                raise ConfigError(
                    "This agent was trained with action masks, and without one it could choose an illegal action. "
                    f'Pass mask=, or put it in the observation as "{MASK}".'
                )
            return None
        if not self._policy.spec.mask_width:
            raise ConfigError("A mask needs discrete actions.")
        legal = torch.from_numpy(flat_masks(self._policy.spec, mask.cpu() if isinstance(mask, Tensor) else mask, rows))
        if (stuck := self._policy.head.no_legal_action(legal)).any():
            raise ConfigError(f"The mask has no legal action in row {int(stuck.int().argmax())}.")
        return legal

    def _memory(self, first: Any, rows: int) -> tuple[Tensor | None, Tensor | None]:
        if not self._policy.memories:
            return None, None
        if first is not None and (first := _tensor(first).bool()).shape not in ((), (rows,)):
            raise ConfigError(f"`first` must have the shape ({rows},), not {tuple(first.shape)}.")
        if self._state is None or len(self._state) != rows or (first is not None and first.all()):
            return self._policy.initial_state(rows), None
        return self._state, None if first is None else first.expand(rows)


def load(run: PathLike, *, checkpoint: str = "last", modules: Any = None) -> Agent:
    """The `last` or `best` policy of a run. It needs no environment, and runs no code from the folder.

    A run with its own encoder needs that again, as `modules`: the class or module, or {"encoder": ...}.
    """
    folder, encoder = RunFolder.open(run), Modules.given(modules).encoder
    return Agent(folder.checkpoints.load(checkpoint).policy(encoder), folder.path, encoder)


def load_trusting_config(run: PathLike, checkpoint: str, modules: Any) -> Agent:
    """Like `load`, but import the encoder that config.yaml names, if the user's record shows that it is theirs."""
    folder, given = RunFolder.open(run), Modules.given(modules)
    saved = read_config(folder)
    for entry in importable_names(saved, ["encoder"] * (given.encoder is None)).items():
        if not record.knows(folder.read_marker().id, entry):
            raise refusal("eval", folder.path, dict([entry]))
    return load(run, checkpoint=checkpoint, modules={"encoder": given.or_named_in(saved, "encoder").encoder})


def require_masks(trained: Spec, given: bool, who: str = "The policy") -> None:
    """A policy never learns to avoid the actions that masks kept from it."""
    if trained.masked and not given:
        raise ConfigError(f"{who} was trained with action masks, but this environment gives no action_mask.")


@torch.no_grad()
def guarded_control(
    policy: Policy,
    obs: Observations,
    state: Tensor | None = None,
    first: Tensor | None = None,
    mask: Tensor | None = None,
    valid: Tensor | None = None,
    step: int | None = None,
) -> tuple[Control, Tensor | None]:
    """The most likely action, as the environment takes it, and the actor's next state."""
    parameters, state = policy(obs, state, first, mask)
    control, action_fields = policy.head.control(parameters, policy.head.mode(parameters))
    fields = policy.input_fields(obs, mask, valid) | action_fields
    if len(parameters) and not guard.verdict(fields):
        guard.explain(fields, step)
    return control, state


def _tensor(values: Any) -> Tensor:
    # np.array copies, which also takes care of read-only arrays and negative strides.
    return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
