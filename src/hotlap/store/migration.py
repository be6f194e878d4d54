"""Reading the runs of earlier formats. Nothing else in hotlap knows that there were any.

Each function turns what an older release saved into what today's would have saved. It changes no file.

| Format | What it added |
|---|---|
| 1 | PPO |
| 2 | SAC and DQN, with their networks described in the checkpoint |
| 3 | Collectors, learners, imitation and turn-based games |
| 4 | Inputs, an id, a format in each checkpoint, and an algorithm's state by the names of its parts and parameters |
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy

FORMAT = 4

HEAD_AND_CRITIC = {"value": ("stochastic", "value"), "soft": ("squashed", "twin"), "q": ("action_values", "none")}
PPO_KEYS = {"optimizer", "shuffles", "running_return", "updates"}
REPLAY_KEYS = {"optimizers", "tensors", "replay", "counters"}
RECURRENCES = 8  # the reward sizes that PPO remembers


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's manifest. `format` says what `migrate_training` has left to do."""
    if "format" in manifest:
        return manifest
    networks = dict(manifest.get("design", {}))
    networks["head"], networks["critic"] = HEAD_AND_CRITIC[networks.pop("kind", "value")]
    return manifest | {"format": 3, "networks": networks}


def migrate_training(training: dict[str, Any], format: int, policy: Policy) -> dict[str, Any]:
    """Return the state of training. Older optimisers saved one flat vector, in the order of the policy's parameters."""
    if format == FORMAT:
        return training
    old, step = training["algorithm"], training["progress"]["step"]
    found: list[bool] = []

    def converted(state: Any) -> Any:
        """A subclass may have added keys to PPO's state, or put it inside its own."""
        if isinstance(state, dict) and state.keys() >= PPO_KEYS:
            found.append(True)
            return state | _ppo(state, policy, step)
        return {key: converted(each) for key, each in state.items()} if isinstance(state, dict) else state

    if isinstance(old, dict) and old.keys() >= REPLAY_KEYS:
        return training | {"algorithm": _off_policy(old, policy)}
    new = converted(old)
    if not found:
        # A plain class learned on observations that nobody normalised for it, and must go on seeing the same.
        new = {"plain": old, "keeps_statistics": step == 0}
    return training | {"algorithm": new}


def _ppo(old: dict[str, Any], policy: Policy, step: int) -> dict[str, Any]:
    counts = torch.stack([old["updates"], torch.zeros_like(old["updates"])])
    parts = {
        "_gradient_step": {"counts": counts, "optimizer": _adam(old["optimizer"], dict(policy.named_parameters()))},
        "_estimator": {"running_return": old["running_return"], "reward_peaks": torch.zeros(RECURRENCES)},
        "_sampler": {key: old[key] for key in ("shuffles", "average_maximum") if key in old},
        "_anchor": old.get("anchor"),
        "_teacher": old.get("teacher"),
    }
    return {"parts": parts, "numbers": {"steps_taken": step}}


def _off_policy(old: dict[str, Any], policy: Policy) -> dict[str, Any]:
    tensors, optimizers, (draws, steps, minibatches) = old["tensors"], old["optimizers"], old["counters"]

    def update(name: str, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"counts": tensors[name][[0, 2]], "optimizer": _adam(optimizers[name], parameters)}

    returns = {name: tensors[name] for name in ("running_return", "largest_return")}
    parts = {"replay": old["replay"], "_draws": draws, "_rewards": returns | {"largest_rewards": []}}
    if policy.networks.critic == "twin":
        parts["target"] = _by_name(tensors["targets"], dict(policy.twins.named_parameters()))
        parts["critic_step"] = update("critic", policy.critic_parameters())
        parts["actor_step"] = update("actor", policy.actor_parameters())
        parts["log_alpha"] = tensors["log_alpha"]
        parts["alpha_optimizer"] = _adam(optimizers["alpha"], {"log_alpha": torch.zeros(1, requires_grad=True)})
    else:
        parts["target"] = _by_name(tensors["targets"], dict(policy.named_parameters()))
        parts["critic_step"] = update("critic", dict(policy.named_parameters()))
        anchor = {name.removeprefix("anchor."): each for name, each in tensors.items() if name.startswith("anchor.")}
        parts["anchor"] = anchor or None
    return {"parts": parts, "numbers": {"steps_taken": steps, "minibatches_drawn": minibatches}}


def _adam(old: dict[str, Tensor], parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    return {**old, **{key: _by_name(old[key], parameters) for key in ("mean", "mean_square")}}


def _by_name(flat: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    sizes = {name: each.numel() for name, each in parameters.items() if each.requires_grad}
    if sum(sizes.values()) != len(flat):
        raise ConfigError("The encoder trains other parameters than it did in this run. Freeze the same ones as then.")
    return dict(zip(sizes, flat.split(list(sizes.values())), strict=True))
