"""How much work a policy is, and of which kind."""

from typing import Any

import torch
from torch import Tensor, nn

from hotlap.nn.critics import TwinLinear
from hotlap.nn.encoders.sets import SetInput
from hotlap.nn.memory import Memory
from hotlap.nn.policy import Policy


def is_mlp(policy: Policy) -> bool:
    """Tell whether the policy, with any encoder of the user's, is made of linear layers and LayerNorms."""
    weighted = (each for each in policy.encoders.modules() if next(each.parameters(recurse=False), None) is not None)
    plain = all(isinstance(each, nn.Linear | nn.LayerNorm) for each in weighted)
    return plain and not policy.memories


def largest_set(policy: Policy) -> int:
    """Return the most elements that a set encoder reads in a row, or 0 if none reads a set."""
    return max((each.shape[0] for each in policy.inputs if isinstance(each, SetInput)), default=0)


@torch.no_grad()
def row_cost(policy: Policy) -> tuple[int, int]:
    """Return the multiplies and the layers' outputs that one row takes, through both the actor and the critic."""
    rows, multiplies, activations = 2, 0, 0

    def count(layer: nn.Module, _: object, output: Tensor) -> None:
        nonlocal multiplies, activations
        weight = layer.get_parameter("weight")
        multiplies += output.numel() * (weight.shape[1] if isinstance(layer, TwinLinear) else weight[0].numel())
        activations += output.numel()

    kinds = (nn.Linear, TwinLinear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    hooks = [layer.register_forward_hook(count) for layer in policy.modules() if type(layer) in kinds]
    groups = {name: policy.spec.observations[name] for name in policy.groups}
    like = next(policy.parameters())
    obs = {name: like.new_zeros(rows, *group.shape, dtype=group.torch_dtype) for name, group in groups.items()}
    everything: Any = {"value": policy.forward_with_value, "twin": policy.value, "none": policy}[policy.networks.critic]
    everything(obs, policy.initial_state(rows))
    for hook in hooks:
        hook.remove()
    recurrent = sum(memory.recurrent.numel() for memory in policy.modules() if isinstance(memory, Memory))
    return multiplies // rows + recurrent, activations // rows
