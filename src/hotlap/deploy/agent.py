"""A trained policy, ready to use."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.config.modules import Modules, importable_names
from hotlap.config.saved import read_config
from hotlap.config.trust import record
from hotlap.config.trust.refusal import refusal
from hotlap.deploy.run_folders import open_one_run
from hotlap.envs import guard
from hotlap.envs.adapters.base import native_actions
from hotlap.envs.layouts import flat_layout, parts_of
from hotlap.envs.masks import flat_masks
from hotlap.envs.protocol import Control, Observations
from hotlap.envs.spec import MASK, Spec
from hotlap.errors import ConfigError
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.heads.action_values import ActionValueHead
from hotlap.nn.heads.bounded import BoundedHead
from hotlap.nn.heads.stochastic import Head
from hotlap.nn.policy import Policy
from hotlap.ops.randomness import derive_seed
from hotlap.store.folder import PathLike, RunFolder

EVALUATION_EPSILON = 0.05  # that of Mnih et al. (2015), for a user's algorithm that has no `epsilon_end`


class Agent:
    """A trained policy that acts on the CPU, with its normalisers frozen. `hotlap.load` and `hotlap.train` return one.

    Observations are raw and batched as a Gymnasium `VectorEnv` batches them: an array, or dicts and tuples of arrays.

    Attributes:
        folder: The run folder that the agent came from.
    """

    def __init__(self, policy: Policy, folder: Path, encoder: EncoderSource | None = None) -> None:
        self._policy = policy.eval().requires_grad_(False)
        self._state: Tensor | None = None  # the memory, which loses the critic's part once that has missed a step
        self._generator: torch.Generator | None = None
        self.folder, self._encoder = folder, encoder

    def act(self, obs: Any, mask: Any = None, first: Any = None, *, deterministic: bool = True) -> Any:
        """Return a batch of actions for `env.step`.

        A policy with memory keeps it from call to call, row by row. A batch of another size begins afresh.

        Args:
            obs: A batch of n observations.
            mask: The legal actions [n, actions]. It defaults to `obs["action_mask"]`, and an agent that was trained
                with masks needs one.
            first: For a policy with memory, the rows [n] that begin an episode.
            deterministic: Whether to take the most likely action. If false, actions are drawn as in training: from
                the policy's distribution, with TD3's noise, or with the epsilon that DQN or PQN had reached. A
                checkpoint from the warm-up, in which training acts at random, draws as if that were over, and an
                epsilon of 1 gives way to `algo.epsilon_end`.
        """
        policy, parts = self._policy, self._parts(obs)
        tensors = self._tensors(parts, policy.actor_groups)
        rows = len(next(iter(tensors.values())))
        legal, (state, first) = self._mask(mask, obs, rows), self._memory(first, rows)
        choose = None if deterministic else self._sample
        control, next_state = guarded_control(policy, tensors, state, first, legal, choose=choose)
        if state is not None and state.shape[1] == sum(policy.state_widths) and set(policy.groups) <= set(parts):
            next_state = policy.forward_with_value(self._tensors(parts, policy.groups), state, first)[2]
        self._state = next_state
        return native_actions(policy.spec, control)

    def seed(self, seed: int) -> None:
        """Draw the actions of `act(deterministic=False)` from a generator of the agent's own, with this seed.

        Until this is called they come from PyTorch's global generator, which `torch.manual_seed` seeds.
        """
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ConfigError(f"A seed is a whole number from 0 up, not {seed!r}.")
        self._generator = torch.Generator().manual_seed(derive_seed(int(seed), "sampling"))

    def value(self, obs: Any, first: Any = None, mask: Any = None) -> np.ndarray:
        """Return the critic's estimate [n] of the discounted return, in the environment's reward units.

        The arguments are those of `act`. With memory, call this before acting on `obs`; it leaves the memory as it is.
        A critic of actions, as in SAC and DQN, gives the value of the deterministic action.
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
        """Return the weights, the normalisers and the action scaling, by name."""
        return dict(self._policy.state_dict())

    def _sample(self, parameters: Tensor) -> Tensor:
        """Draw raw actions from the head's parameters [n, width]."""
        head = self._head_after_warmup()
        noise = torch.empty(len(parameters), head.noise_width)
        head.fill_noise(noise, self._generator or torch.default_generator)
        return head.sample(parameters, noise)

    def _head_after_warmup(self) -> Head:
        """Return the policy's head, or a changed copy if it was saved while it still acted at random."""
        head = self._policy.head
        if isinstance(head, ActionValueHead) and head.epsilon == 1:
            head = copy.deepcopy(head)
            head.epsilon.fill_(self._last_epsilon)
        elif any(isinstance(part, BoundedHead) and part.warming_up for part in head.modules()):
            head = copy.deepcopy(head)
            for part in head.modules():
                if isinstance(part, BoundedHead):
                    part.warming_up.fill_(False)
        return head

    @cached_property
    def _last_epsilon(self) -> float:
        return float(getattr(read_config(RunFolder(self.folder)).algo, "epsilon_end", EVALUATION_EPSILON))

    def _parts(self, obs: Any) -> dict[str, Any]:
        """Split a batch of observations into the policy's named groups."""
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


def load(run: PathLike, *, checkpoint: str | int = "last", modules: Any = None) -> Agent:
    """Load a run's policy. This needs no environment, and runs no code from the folder.

    Args:
        run: The run folder.
        checkpoint: `last`, `best` for the one with the highest score, or the step of one that the run has kept.
        modules: The run's own encoder, if it has one: the class, the module, or `{"encoder": ...}`.
    """
    folder, encoder = open_one_run(run), Modules.given(modules).encoder
    return Agent(folder.checkpoints.load(checkpoint).policy(encoder), folder.path, encoder)


def load_trusting_config(run: PathLike, checkpoint: str, modules: Any) -> Agent:
    """Like `load`, but import the encoder that config.yaml names, if the user's record shows that it is theirs."""
    folder, given = open_one_run(run), Modules.given(modules)
    saved = read_config(folder)
    for entry in importable_names(saved, ["encoder"] * (given.encoder is None)).items():
        if not record.knows(folder.read_marker().id, entry):
            raise refusal("eval", folder.path, dict([entry]))
    return load(run, checkpoint=checkpoint, modules={"encoder": given.or_named_in(saved, "encoder").encoder})


def require_masks(trained: Spec, given: bool, who: str = "The policy") -> None:
    """Refuse to act without masks after training with them, as the policy never learned to avoid illegal actions."""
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
    choose: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Control, Tensor | None]:
    """Return the action as the environment takes it, and the actor's next state. Refuse non-finite numbers.

    `choose` turns the head's parameters into raw actions, and by default takes the most likely ones.
    """
    parameters, state = policy(obs, state, first, mask)
    control, action_fields = policy.head.control(parameters, (choose or policy.head.mode)(parameters))
    fields = policy.input_fields(obs, mask, valid) | action_fields
    if len(parameters) and not guard.verdict(fields):
        guard.explain(fields, step)
    return control, state


def _tensor(values: Any) -> Tensor:
    # np.array copies, which also takes care of read-only arrays and negative strides.
    return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
