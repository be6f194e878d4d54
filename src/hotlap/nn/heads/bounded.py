"""Heads whose raw actions pass through tanh, so that a critic of actions sees them between -1 and 1."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from hotlap.envs.spec import CLIPS, UNBOUNDED, ContinuousAction, Spec
from hotlap.errors import ConfigError
from hotlap.nn.heads.stochastic import ContinuousHead, GaussianHead, MixedHead
from hotlap.nn.layers import linear
from hotlap.nn.networks import Networks
from hotlap.ops.sampling import squashed_gaussian

LOG_STD_RANGE = (-5.0, 1.0)
# The first spread keeps out of the last hundredth at each end, where the sigmoid would hardly learn.
FIRST_LOG_STD_RANGE = (-4.94, 0.94)
# Of all tanh(k * x), this k is the nearest to x from -1 to 1, by least squares.
NEAREST_SLOPE = 1.23


class BoundedHead(ContinuousHead):
    """The base of the heads whose raw actions lie between -1 and 1.

    The first `size` parameters of a row, one for each dimension of the action, are its mode before the tanh.
    """

    output: nn.Linear
    warming_up: Tensor
    """Whether actions are drawn uniformly. Set it with `policy.set_exploration(warming_up=...)`."""

    def __init__(self, action: ContinuousAction, bounds: np.ndarray) -> None:
        super().__init__(action)
        self.scale.mul_(torch.from_numpy(bounds))
        self.size = len(action.low)
        self.register_buffer("warming_up", torch.tensor(False))

    def sample(self, parameters: Tensor, noise: Tensor) -> Tensor:
        """Draw raw actions [n, size] from standard normal noise. During the warm-up they are uniform."""
        normal = noise[:, : self.size]
        uniform = (normal * math.sqrt(0.5)).erf()
        return torch.where(self.warming_up, uniform, self._explore(parameters, normal))

    def mode(self, parameters: Tensor) -> Tensor:
        """Return the deterministic raw actions [n, size], which have a gradient."""
        return parameters[:, : self.size].tanh()

    def control(self, parameters: Tensor, action: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Scale raw actions for the environment. The guard gets them from before the tanh, which hides an infinity."""
        control, fields = super().control(parameters, action)
        return control, {"action": parameters[:, : self.size], "control": fields["control"]}

    @torch.no_grad()
    def start_from(self, source: GaussianHead) -> None:
        """Act nearly as a Gaussian head does on the same features, but for the bend of the tanh."""
        gain = torch.where(self.scale != 0, NEAREST_SLOPE / self.scale, 0.0)
        self.output.weight[: self.size] = (gain * source.scale)[:, None] * source.output.weight
        self.output.bias[: self.size] = gain * (source.offset - self.offset + source.scale * source.output.bias)

    def _explore(self, parameters: Tensor, normal: Tensor) -> Tensor:
        raise NotImplementedError


class SquashedHead(BoundedHead):
    """SAC's policy: a = tanh(mean + std * noise), with a spread that depends on the state (Haarnoja et al., 2018).

    `policy.sample` draws actions from it together with their log-density.
    """

    def __init__(self, features: int, action: ContinuousAction, bounds: np.ndarray, initial_std: float) -> None:
        super().__init__(action, bounds)
        self.width = 2 * self.size
        self.output = linear(features, self.width, gain=0.01)
        self._set_spread(torch.tensor(math.log(initial_std), dtype=torch.float64))

    def start_from(self, source: GaussianHead) -> None:
        super().start_from(source)
        self._set_spread(source.bounded_log_std())

    @torch.no_grad()
    def _set_spread(self, log_std: Tensor) -> None:
        low, high = LOG_STD_RANGE
        self.output.bias[self.size :] = ((log_std - low) / (high - low)).float().logit(0.01)

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the parameters [n, 2 * size]: the mean, and then log std, which a sigmoid keeps between -5 and 1."""
        mean, spread = self.output(features).float().chunk(2, -1)
        low, high = LOG_STD_RANGE
        return torch.cat([mean, low + (high - low) * spread.sigmoid()], -1)

    def _explore(self, parameters: Tensor, normal: Tensor) -> Tensor:
        mean, log_std = parameters.chunk(2, -1)
        return squashed_gaussian(mean, log_std, normal)[0]


class DeterministicHead(BoundedHead):
    """TD3's policy: a = tanh(output). While collecting, it takes clip(a + noise_std * noise, -1, 1) instead."""

    noise_std: Tensor
    """The spread of that Gaussian noise. Set it with `policy.set_exploration(noise_std=...)`."""

    def __init__(self, features: int, action: ContinuousAction, bounds: np.ndarray) -> None:
        super().__init__(action, bounds)
        self.width = self.size
        self.output = linear(features, self.width, gain=0.01)
        self.register_buffer("noise_std", torch.zeros(()))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the parameters [n, size], which are the actions before the tanh."""
        return self.output(features).float()

    def _explore(self, parameters: Tensor, normal: Tensor) -> Tensor:
        return (self.mode(parameters) + self.noise_std * normal).clamp(-1, 1)


def make_bounded_head(features: int, spec: Spec, networks: Networks, initial_std: float) -> BoundedHead | MixedHead:
    actions, bounds = continuous_parts(spec), _bounds(spec, networks.action_bounds)
    parts: dict[str, BoundedHead] = {
        name: SquashedHead(features, action, bounds[name], initial_std)
        if networks.head == "squashed"
        else DeterministicHead(features, action, bounds[name])
        for name, action in actions.items()
    }
    return MixedHead(parts, spec.action) if isinstance(spec.action, dict) else parts["action"]


def continuous_parts(spec: Spec) -> dict[str, ContinuousAction]:
    """Return the parts of the action by name, or refuse an action that has a discrete one."""
    parts = {name: part for name, part in spec.action_parts.items() if isinstance(part, ContinuousAction)}
    if others := set(spec.action_parts) - set(parts):
        raise ConfigError(
            f"SAC needs continuous actions, as does TD3, but '{min(others)}' is discrete. Use algo=ppo or dqn."
        )
    return parts


def _bounds(spec: Spec, given: tuple[float, ...] | None) -> dict[str, np.ndarray]:
    """Return how many of its own raw units each dimension of each part reaches to either side."""
    parts = continuous_parts(spec)
    clips = spec.deployment.get(CLIPS)  # Such a limit may lie far beyond any useful action.
    for name, part in parts.items():
        if given is None and (clips or np.abs([part.low, part.high]).max() >= UNBOUNDED):
            raise ConfigError(
                f"SAC needs finite action bounds, as does TD3, and '{name}' lacks some. Give the action space its "
                "real bounds, or say how far actions may reach with algo.action_bounds."
            )
    edges = np.cumsum([len(part.low) for part in parts.values()])
    if given is not None and len(given) not in (1, edges[-1]):
        raise ConfigError(f"algo.action_bounds needs one number, or {edges[-1]}, not {len(given)}.")
    bounds = np.resize(given or 1.0, edges[-1])
    unbounded = np.concatenate([np.abs([part.low, part.high]).max(0) >= UNBOUNDED for part in parts.values()])
    if given is not None and len(given) == 1 and unbounded.any():
        bounds[~unbounded] = 1
    return dict(zip(parts, np.split(bounds, edges[:-1]), strict=True))
