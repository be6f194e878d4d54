"""Action distributions. A head maps features to parameters [n, width], and does the maths on those parameters.

Sampling takes its noise as an argument, so that eager and compiled code draw the same actions.
"""

import math

import torch
from torch import Tensor, nn

from hotlap.envs.protocol import ContinuousAction, DiscreteAction
from hotlap.nn.encoders import linear

LOG_STD_RANGE = (-10.0, 4.0)
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
OUTPUT_GAIN = 0.01  # so that the first policy is the same everywhere: centred, or uniform


class GaussianHead(nn.Module):
    """A diagonal Gaussian over raw actions; its parameters are the mean. The spread is learned apart from state."""

    offset: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, features: int, action: ContinuousAction, initial_std: float) -> None:
        super().__init__()
        self.width, self.shape = len(action.low), action.shape
        self.output = linear(features, self.width, OUTPUT_GAIN)
        self.log_std = nn.Parameter(torch.full((self.width,), math.log(initial_std)))
        for name in ("offset", "scale", "low", "high"):
            self.register_buffer(name, torch.tensor(getattr(action, name), dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        return self.output(features).float()

    def empty_actions(self, *rows: int) -> Tensor:
        return self.offset.new_zeros(*rows, self.width)

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        noise.normal_(generator=generator)

    def sample(self, mean: Tensor, noise: Tensor) -> Tensor:
        return mean + self._log_std().exp() * noise

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        log_std = self._log_std()
        distance = ((action - mean) * (-log_std).exp()).square().sum(-1)
        return -0.5 * distance - (log_std.sum() + self.width * HALF_LOG_TWO_PI)

    def entropy(self, mean: Tensor) -> Tensor:
        return (self._log_std().sum() + self.width * (0.5 + HALF_LOG_TWO_PI)).expand(len(mean))

    def control(self, mean: Tensor, action: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """What the environment receives, and the fields to guard. Those are unclipped, as clipping hides infinity."""
        scaled = self.offset + self.scale * action
        return scaled.clamp(self.low, self.high).reshape(-1, *self.shape), {"action": action, "control": scaled}

    def _log_std(self) -> Tensor:
        return self.log_std.clamp(*LOG_STD_RANGE)


class CategoricalHead(nn.Module):
    """One of `width` actions; its parameters are logits."""

    def __init__(self, features: int, action: DiscreteAction) -> None:
        super().__init__()
        self.width, self.start = action.classes, action.start
        self.output = linear(features, self.width, OUTPUT_GAIN)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(features).float()

    def empty_actions(self, *rows: int) -> Tensor:
        return self.output.bias.new_zeros(rows, dtype=torch.int64)

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        """Gumbel noise: the largest noisy logit is an exact sample."""
        noise.uniform_(generator=generator).clamp_(min=1e-30).log_().neg_().log_().neg_()

    def sample(self, logits: Tensor, noise: Tensor) -> Tensor:
        return (logits + noise).argmax(-1)

    def mode(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        # Selecting by comparison fuses when compiled; the backward pass of a gather doesn't.
        chosen = action.unsqueeze(-1) == torch.arange(self.width, device=action.device)
        return torch.where(chosen, logits.log_softmax(-1), 0.0).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum(-1)

    def control(self, logits: Tensor, action: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """What the environment receives, and the fields to guard. Even NaN logits have an argmax."""
        return action + self.start, {"action logit": logits}


Head = GaussianHead | CategoricalHead
