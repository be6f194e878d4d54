"""Starting one policy from the weights of another, which another algorithm may have trained."""

from typing import Any

import torch
from torch import Tensor

from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.nn.heads.bounded import BoundedHead
from hotlap.nn.heads.stochastic import GaussianHead
from hotlap.nn.networks import Networks
from hotlap.nn.policy import Policy

TEMPERATURE = 0.1  # Action values are logits times this, unless DQN's settings name a temperature.
# The new run keeps its own exploration, and the bounds of its own environment.
NOT_COPIED: tuple[str, ...] = ("epsilon", "warming_up", "noise_std", ".low", ".high")
ALGORITHMS_BY_HEAD = {
    "stochastic": "ppo, bc or iql",
    "action_values": "dqn or pqn",
    "squashed": "sac or fastsac",
    "deterministic": "td3",
}


def temperature_of(policy: Policy) -> float:
    return policy.networks.temperature or TEMPERATURE


def can_start_from(source: Networks, networks: Networks, branching: bool) -> bool:
    """Tell whether weights carry over. Logits and action values convert exactly.

    A Gaussian's mean converts to a bounded head only roughly, which will do for a start, and not for a branch.
    """
    if source.head == networks.head or not (source.is_bounded or networks.is_bounded):
        return True
    return source.head == "stochastic" and not branching


def rescales_actions(trained: Spec, given: Spec) -> bool:
    """Tell whether the offset or the scale of actions differs, and not merely because it follows from other bounds."""

    def fields(spec: Spec, *names: str) -> list[dict[str, Any]]:
        return [part.model_dump(include=set(names)) for part in spec.action_parts.values()]

    same_bounds = fields(trained, "low", "high") == fields(given, "low", "high")
    return same_bounds and fields(trained, "offset", "scale") != fields(given, "offset", "scale")


@torch.no_grad()
def copy_weights(source: Policy, policy: Policy, branching: bool = False) -> None:
    """Copy weights into `policy`, so that it acts as `source` does. A critic that differs in shape stays as it is.

    When `branching`, an environment that declares another offset or scale of its actions gets those.
    """
    key, not_copied = "branch" if branching else "init", NOT_COPIED
    if branching and rescales_actions(source.spec, policy.spec):
        not_copied += (".offset", ".scale")
    if not can_start_from(source.networks, policy.networks, branching):
        old, new = (ALGORITHMS_BY_HEAD[each.networks.head] for each in (source, policy))
        raise ConfigError(
            f"{key}: a run of {old} can't start one of {new}, whose outputs mean something else. "
            "algo=bc with algo.teacher=RUN can imitate any run."
        )
    if source.actor_groups != policy.actor_groups or source.config.activation != policy.config.activation:
        raise ConfigError(f"{key}: model.actor_groups and model.activation must be those of that run.")
    given = source.state_dict() | _converted(source, policy)
    for name in source.input_of.keys() & policy.input_of.keys():
        if (source.input_of[name].normalizer is None) != (policy.input_of[name].normalizer is None):
            raise ConfigError(f"{key}: model.normalize_obs must be that of that run.")
        policy.input_of[name].load_state_dict(source.input_of[name].state_dict())
    bounding = policy.networks.is_bounded and not source.networks.is_bounded
    theirs, ours = (_actor_shapes(each, with_head=not bounding) for each in (source, policy))
    if different := sorted(name for name in theirs.keys() | ours.keys() if theirs.get(name) != ours.get(name)):
        raise ConfigError(
            f"{key}: that run's network differs from this one's in '{different[0]}'. Leave model.* as that run has it, "
            "or imitate it with algo=bc and algo.teacher=RUN."
        )
    own = {name: values for name, values in policy.state_dict().items() if not name.endswith(not_copied)}
    fitting = {name: given[name] for name in own if name in given and given[name].shape == own[name].shape}
    same_critic = source.config.shared == policy.config.shared and source.critic_groups == policy.critic_groups
    critic = {name for name in own if name.startswith(("critic.", "twins.", "value_head."))}
    left_out = set() if same_critic and critic <= fitting.keys() else critic
    for name, values in fitting.items():
        if name not in left_out and not name.startswith(("inputs.", "head.") if bounding else "inputs."):
            own[name].copy_(values)
    if bounding:
        policy.return_scale.unit.fill_(1)  # The critics start afresh.
        for gaussian, bounded in zip(source.head_parts, policy.head_parts, strict=True):
            assert isinstance(gaussian, GaussianHead) and isinstance(bounded, BoundedHead)
            bounded.start_from(gaussian)


def _actor_shapes(policy: Policy, with_head: bool) -> dict[str, torch.Size]:
    parts: dict[str, torch.nn.Module] = {"actor": policy.actor, "memory": policy.memories[:1]}
    parts |= {"head": policy.head} if with_head else {}
    parts |= {f"encoder {number}": encoder for number, encoder in enumerate(policy.actor_encoders)}
    named = {f"{part}.{name}": each for part, module in parts.items() for name, each in module.named_parameters()}
    return {name: each.shape for name, each in named.items() if not name.startswith("head.state_value")}


def _converted(source: Policy, policy: Policy) -> dict[str, Tensor]:
    """Return the head's weights converted between logits with a value, and action values: Q = temperature * logits."""
    if source.networks.head == policy.networks.head or policy.networks.is_bounded:
        return {}
    given, to_q = source.state_dict(), policy.networks.head == "action_values"
    scale = temperature_of(policy) if to_q else 1 / temperature_of(source)
    converted = {name: scale * values for name, values in given.items() if name.startswith("head.output.")}
    for part in ("weight", "bias"):
        if to_q and source.config.shared and source.networks.critic == "value":
            converted[f"head.state_value.{part}"] = source.return_scale.unit * given[f"value_head.{part}"]
        elif not to_q and source.networks.dueling:
            converted[f"value_head.{part}"] = given[f"head.state_value.{part}"]
    return converted | ({"return_scale.unit": torch.ones(())} if to_q else {})
