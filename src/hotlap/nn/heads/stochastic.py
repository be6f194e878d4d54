"""Action distributions. A head maps features to parameters [n, width], and does the maths on those parameters.

Sampling takes its noise as an argument, so that eager and compiled code draw the same actions.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hotlap.envs.spec import Action, ContinuousAction, DiscreteAction, MultiDiscreteAction, mask_width
from hotlap.nn.layers import linear
from hotlap.ops.sampling import HALF_LOG_TWO_PI

LOG_STD_RANGE = (-10.0, 4.0)
OUTPUT_GAIN = 0.01  # The first policy is then the same everywhere: centred, or uniform.
# Its probability is exactly 0, like that of -inf, but 0 times its logarithm is not NaN, and the guard lets it pass.
ILLEGAL_LOGIT = -1e14


class BaseHead(nn.Module):
    """The last layer of an actor. Calling it maps features to parameters, such as means or logits."""

    width: int
    """The number of parameters in each row."""

    @property
    def noise_width(self) -> int:
        """The number of random numbers that `sample` needs for each row."""
        return self.width


class ContinuousHead(BaseHead):
    """The base of the heads for a `Box`. The environment gets clip(offset + scale * raw action, low, high)."""

    offset: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    sample: Any
    mode: Any
    log_prob: Any
    entropy: Any

    def __init__(self, action: ContinuousAction) -> None:
        super().__init__()
        self.shape, self.rounds = action.shape, "float" not in action.dtype
        for name in ("offset", "scale", "low", "high"):
            self.register_buffer(name, torch.tensor(getattr(action, name), dtype=torch.float32))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """The bounds stay the spec's, as the weights may be from before the environment's own clipping was known."""
        super()._load_from_state_dict(state | {f"{prefix}low": self.low, f"{prefix}high": self.high}, prefix, *others)

    def empty_actions(self, *rows: int) -> Tensor:
        """Return zeros [*rows, size] with the type and device of raw actions."""
        return self.offset.new_zeros(*rows, len(self.offset))

    def encoded(self, action: Tensor) -> Tensor:
        """Return raw actions as a network's inputs [n, size], which they are already."""
        return action

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        """Fill `noise` [n, noise_width] with the standard normal numbers that `sample` takes."""
        noise.normal_(generator=generator)

    def control(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what the environment receives, and the values for the guard, unclipped so that infinity shows."""
        scaled = self.offset + self.scale * action
        control = scaled.clamp(self.low, self.high).reshape(-1, *self.shape)
        return control.round().long() if self.rounds else control, {"action": action, "control": scaled}

    def no_legal_action(self, mask: Tensor) -> Tensor:
        """Return false for every row [n], as masks don't apply to continuous actions."""
        return mask.new_zeros(len(mask))


class GaussianHead(ContinuousHead):
    """A diagonal Gaussian over raw actions. Its parameters [n, size] are the mean.

    The log of the standard deviation, `log_std` [size], is learned too, but doesn't depend on the observation.
    """

    def __init__(self, features: int, action: ContinuousAction, initial_std: float) -> None:
        super().__init__(action)
        self.width = len(action.low)
        self.output = linear(features, self.width, OUTPUT_GAIN)
        self.log_std = nn.Parameter(torch.full((self.width,), math.log(initial_std)))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the mean [n, size] for features [n, features]."""
        return self.output(features).float()

    def sample(self, mean: Tensor, noise: Tensor) -> Tensor:
        """Return the raw actions mean + std * noise, [n, size]."""
        return mean + self.bounded_log_std().exp() * noise

    def mode(self, mean: Tensor) -> Tensor:
        """Return the likeliest raw actions [n, size], which are the mean."""
        return mean

    def log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        """Return the log-density [n]: the sum of -((action - mean) / std)^2 / 2 - log std - log(2 pi) / 2."""
        log_std = self.bounded_log_std()
        distance = ((action - mean) * (-log_std).exp()).square().sum(-1)
        return -0.5 * distance - (log_std.sum() + self.width * HALF_LOG_TWO_PI)

    def entropy(self, mean: Tensor) -> Tensor:
        """Return the entropy [n]: the sum of log std + (1 + log(2 pi)) / 2 over the dimensions."""
        return (self.bounded_log_std().sum() + self.width * (0.5 + HALF_LOG_TWO_PI)).expand(len(mean))

    def bounded_log_std(self) -> Tensor:
        """Return `log_std` [size] as the distribution uses it, clipped to lie between -10 and 4."""
        return self.log_std.clamp(*LOG_STD_RANGE)


class CategoricalHead(BaseHead):
    """A choice of one among `width` actions, with the probabilities softmax(logits). Its parameters are the logits."""

    start: Any

    def __init__(self, features: int, action: DiscreteAction | MultiDiscreteAction) -> None:
        super().__init__()
        self.width, self.start = mask_width(action), action.start
        self.output = linear(features, self.width, OUTPUT_GAIN)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the logits [n, width]. Where `mask` is false they are so low that the probability is exactly 0."""
        logits = self.output(features).float()
        return logits if mask is None else torch.where(mask, logits, ILLEGAL_LOGIT)

    def empty_actions(self, *rows: int) -> Tensor:
        """Return zeros [*rows] with the type and device of raw actions."""
        return self.output.bias.new_zeros(rows, dtype=torch.int64)

    def encoded(self, action: Tensor) -> Tensor:
        """Return raw actions as a network's inputs [n, width], with 1 for each class that was chosen."""
        return (action[:, None] == torch.arange(self.width, device=action.device)).float()

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        """Fill `noise` [n, width] with Gumbel noise, -log(-log(u)) for uniform u."""
        noise.uniform_(generator=generator).clamp_(min=1e-30).log_().neg_().log_().neg_()

    def sample(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Return argmax(logits + noise) [n], which for Gumbel noise is an exact sample."""
        return self.mode(logits + noise)

    def mode(self, logits: Tensor) -> Tensor:
        """Return the likeliest actions [n], counted from 0."""
        return self.by_choice(logits).argmax(-1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        """Return the log-probability [n] of the raw actions."""
        log_probs = self.by_choice(logits).log_softmax(-1)
        # Selecting by comparison fuses when compiled; the backward pass of a gather doesn't.
        chosen = action.unsqueeze(-1) == torch.arange(log_probs.shape[-1], device=action.device)
        return torch.where(chosen, log_probs, 0.0).flatten(1).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        """Return the entropy [n], -sum of p log p, to which illegal actions add nothing."""
        log_probs = self.by_choice(logits).log_softmax(-1)
        return -(log_probs.exp() * log_probs).flatten(1).sum(-1)

    def control(self, logits: Tensor, action: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return what the environment receives, and the logits for the guard, since even NaN has an argmax."""
        return action + self.start, {"action logit": logits}

    def no_legal_action(self, mask: Tensor) -> Tensor:
        """Return whether each row [n] of the mask leaves a choice with nothing to choose."""
        return ~mask.any(-1)

    def by_choice(self, logits: Tensor, padding: float = 0.0) -> Tensor:
        """Arrange the logits so that the last dimension has the classes of one choice. Here it has them already."""
        return logits


class MultiCategoricalHead(CategoricalHead):
    """Several independent choices, for a `MultiDiscrete` action. Their logits lie end to end.

    Raw actions are [n, choices], and log-probabilities and entropies are summed over the choices.
    """

    position: Tensor
    exists: Tensor

    def __init__(self, features: int, action: MultiDiscreteAction) -> None:
        super().__init__(features, action)
        classes, self.shape = torch.tensor(action.classes), action.shape
        within = torch.arange(max(action.classes))
        position = ((classes.cumsum(0) - classes)[:, None] + within).clamp(max=self.width - 1)
        del self.start
        tables = {"start": torch.tensor(action.start), "position": position, "exists": within < classes[:, None]}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def empty_actions(self, *rows: int) -> Tensor:
        return super().empty_actions(*rows, len(self.start))

    def encoded(self, action: Tensor) -> Tensor:
        chosen = (action + self.position[:, 0])[..., None] == torch.arange(self.width, device=action.device)
        return chosen.float().sum(1)

    def control(self, logits: Tensor, action: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        control, fields = super().control(logits, action)
        return control.reshape(-1, *self.shape), fields

    def no_legal_action(self, mask: Tensor) -> Tensor:
        return ~self.by_choice(mask, False).any(-1).all(-1)

    def by_choice(self, logits: Tensor, padding: float = 2 * ILLEGAL_LOGIT) -> Tensor:
        """Arrange the logits as [n, choices, most classes]. Padding is less likely even than illegal actions."""
        if self.position.numel() == self.width:
            return logits.unflatten(-1, self.position.shape)
        spread = logits.index_select(-1, self.position.flatten()).unflatten(-1, self.position.shape)
        return spread.masked_fill(~self.exists, padding)


SingleHead = ContinuousHead | CategoricalHead


class MixedHead(BaseHead):
    """A head for each named part of a `Dict` or `Tuple` action. It has their methods, and treats them as independent.

    The parts' parameters lie end to end, and so do their raw actions, all as floats. Log-probabilities and entropies
    are summed over the parts.

    Attributes:
        part_of: The parts' heads, by name.
    """

    def __init__(self, parts: Mapping[str, SingleHead], actions: dict[str, Action]) -> None:
        super().__init__()
        self.part_of = dict(parts)
        self.parts = nn.ModuleList(self.part_of.values())
        self._widths = [part.width for part in self.part_of.values()]
        self._mask_widths = [mask_width(action) for action in actions.values()]
        self._examples = [part.empty_actions(1) for part in self.part_of.values()]
        self.width = sum(self._widths)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        masks = [None] * len(self.parts) if mask is None else mask.split(self._mask_widths, -1)
        return torch.cat([part(features, each) for part, each in zip(self.parts, masks, strict=True)], -1)

    def empty_actions(self, *rows: int) -> Tensor:
        return next(self.parameters()).new_zeros(*rows, sum(example.numel() for example in self._examples))

    def encoded(self, action: Tensor) -> Tensor:
        unused = action.new_zeros(len(action), self.width)
        return torch.cat([part.encoded(each) for part, _, each in self._with(unused, action)], -1)

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        for part, own in self.split(noise):
            part.fill_noise(own, generator)

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        return _joined(part.sample(own, each) for part, own, each in self.split(parameters, noise))

    def mode(self, parameters: Tensor) -> Tensor:
        return _joined(part.mode(own) for part, own in self.split(parameters))

    def log_prob(self, parameters: Tensor, action: Tensor) -> Tensor:
        return torch.stack([part.log_prob(own, each) for part, own, each in self._with(parameters, action)]).sum(0)

    def entropy(self, parameters: Tensor) -> Tensor:
        return torch.stack([part.entropy(own) for part, own in self.split(parameters)]).sum(0)

    def control(self, parameters: Tensor, action: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        controls: dict[str, Tensor] = {}
        fields: dict[str, Tensor] = {}
        for name, (part, own, each) in zip(self.part_of, self._with(parameters, action), strict=True):
            controls[name], own_fields = part.control(own, each)
            fields |= {f"{field} '{name}'": values for field, values in own_fields.items()}
        return controls, fields

    def no_legal_action(self, mask: Tensor) -> Tensor:
        masks = zip(self.part_of.values(), mask.split(self._mask_widths, -1), strict=True)
        return torch.stack([part.no_legal_action(each) for part, each in masks]).any(0)

    def split(self, *tensors: Tensor) -> Iterator[Any]:
        """Yield each part's head, with its columns of each of the tensors [..., width]."""
        return zip(self.part_of.values(), *(tensor.split(self._widths, -1) for tensor in tensors), strict=True)

    def _with(self, parameters: Tensor, action: Tensor) -> Iterator[tuple[SingleHead, Tensor, Tensor]]:
        """Yield each part's head, with its parameters and with its raw actions in their own shape and type."""
        actions = action.split([example.numel() for example in self._examples], -1)
        for (part, own), each, example in zip(self.split(parameters), actions, self._examples, strict=True):
            yield part, own, each.reshape(-1, *example.shape[1:]).to(example.dtype)


Head = SingleHead | MixedHead


def make_stochastic_head(features: int, action: Action | dict[str, Action], initial_std: float) -> Head:
    if isinstance(action, dict):
        return MixedHead({name: _single_head(features, part, initial_std) for name, part in action.items()}, action)
    return _single_head(features, action, initial_std)


def _single_head(features: int, action: Action, initial_std: float) -> SingleHead:
    if isinstance(action, ContinuousAction):
        return GaussianHead(features, action, initial_std)
    if isinstance(action, MultiDiscreteAction):
        return MultiCategoricalHead(features, action)
    return CategoricalHead(features, action)


def _joined(actions: Iterator[Tensor]) -> Tensor:
    return torch.cat([(action if action.ndim > 1 else action[:, None]).float() for action in actions], -1)
