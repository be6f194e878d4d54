"""Target networks."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class TargetNetwork:
    """A copy of a network that trails behind it, so that Bellman targets don't move with each step.

    Calling it calls the copy. Only the trainable weights are its own: it shares the normalisers and other buffers.

    Attributes:
        network: The copy, for calling its other methods.
    """

    def __init__(self, network: nn.Module) -> None:
        self._sources = {name: each for name, each in network.named_parameters() if each.requires_grad}
        shared = [*network.buffers(), *(each for each in network.parameters() if not each.requires_grad)]
        # Copied one by one, as a deep copy of a view would take the optimiser's whole vector along.
        own = {id(each): nn.Parameter(each.detach().clone(), requires_grad=False) for each in self._sources.values()}
        self.network: Any = copy.deepcopy(network, memo={id(each): each for each in shared} | own)
        self._weights = {name: own[id(each)] for name, each in self._sources.items()}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.network(*arguments, **keywords)

    @torch.no_grad()
    def follow(self, tau: float | Tensor) -> None:
        """Move each weight the share `tau` of the way to the trained one. Within a compiled step, give a tensor."""
        for own, source in zip(self._weights.values(), self._sources.values(), strict=True):
            if isinstance(tau, Tensor):
                own.add_(tau * (source - own))
            else:
                own.lerp_(source, tau)  # which copies exactly at 1

    def to(self, device: torch.device) -> None:
        self.network.to(device)

    def state_dict(self) -> dict[str, Tensor]:
        return {name: weights.detach() for name, weights in self._weights.items()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, weights in self._weights.items():
            weights.copy_(state[name].view_as(weights))
