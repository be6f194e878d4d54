"""Reading the runs of earlier formats, so that the rest of hotlap reads today's alone.

Each function turns what an older release saved into what today's would have saved. None changes a file.

| Format | What it added |
|---|---|
| 1 | PPO, with one collector in the learner's process |
| 2 | SAC, DQN, imitation, masks, memory, turn-based games, worker processes and periodic evaluation |
| 3 | Several learners, and each worker's share of the slots |
| 4 | Inputs, an id, atoms that stretch, the global generators, and an algorithm's state by the names of its parts |
"""

import copy
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hotlap.algos.base import Algorithm
from hotlap.algos.plain import PlainAlgorithm
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.ops.global_generators import generator_states, seeded_generators
from hotlap.ops.randomness import derive_seed

FORMAT = 4

# Formats 1 to 3 wrote these defaults, which are now null, into config.yaml even where they had no effect.
FORMER_DEFAULTS = {"algo": {"value_range": 20.0}, "env": {"randomize": {"friction": [0.5, 1.2]}}}

# The walking tasks of those formats were as these settings make today's. Format 1 had none of them.
WALKING_RECIPES = ("go1-walk", "go2-walk", "g1-walk", "g1-walk-gpu")
FORMER_WALKING = {"noise": 0.0, "latency": [0.0, 0.0], "observe_velocity": True, "observe_state": False}
FORMER_WALKING |= {"history": 1, "sensor_delay": [0.0, 0.0], "clock_stops": True}
FORMER_RANDOMIZATION = {"center_of_mass": 0.0, "joint_zeros": 0.0}

HEAD_AND_CRITIC = {"value": ("stochastic", "value"), "soft": ("squashed", "twin"), "q": ("action_values", "none")}
PPO_KEYS = {"optimizer", "shuffles", "running_return", "updates"}
REWARD_PEAKS = 8  # the number of reward sizes that PPO remembers in format 4


def migrate_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return a run's config.yaml, with the values that it had for settings that didn't exist yet."""
    env = values.get("env")
    if values.get("target") not in WALKING_RECIPES or not isinstance(env, dict) or "history" in env:
        return values
    if isinstance(randomize := env.get("randomize", {}), dict):
        env = env | {"randomize": FORMER_RANDOMIZATION | randomize}
    return values | {"env": copy.deepcopy(FORMER_WALKING) | env}


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's manifest. Its `format` is 3 for any older one, and tells the other functions to act."""
    if "format" in manifest:
        return manifest
    networks = dict(manifest.get("design", {}))
    networks["head"], networks["critic"] = HEAD_AND_CRITIC[networks.pop("kind", "value")]
    return {"evaluated": False, "blocks": {}} | manifest | {"format": 3, "networks": networks}


def migrate_weights(weights: dict[str, Tensor], format: int) -> dict[str, Tensor]:
    """Return a policy's weights. Older critics had fixed atoms, which is a stretch of one."""
    layers = [name for name in weights if name.startswith("twins.layers.")]
    if format == FORMAT or not layers:
        return weights
    atoms = weights[max(layers, key=lambda name: int(name.split(".")[2]))].shape[-1]
    return weights | {"twins.stretch": torch.ones(())} if atoms > 1 else weights


def migrate_training(training: dict[str, Any], format: int, spec: Spec, algorithm: Algorithm) -> dict[str, Any]:
    """Return the state of training, for an algorithm whose policy already has the checkpoint's weights.

    Older optimisers saved flat vectors in the order of the parameters, so only the policy can name their parts.
    """
    if format == FORMAT:
        return training
    progress = {"evaluated": False} | training["progress"]
    progress.pop("log_size", None)
    # The checkpoint doesn't hold the run's seed, but its weights tell it from other runs just as well.
    seed = zlib.crc32(b"".join(each.numpy(force=True).tobytes() for each in algorithm.policy.head.parameters()))
    return {
        "progress": progress,
        "algorithm": _algorithm(training["algorithm"], algorithm, progress["step"]),
        "source": _source(training["source"], spec, seed),
    }


def _source(old: dict[str, Any], spec: Spec, seed: int) -> dict[str, Any]:
    """Convert the state of a collector, of a pool of workers, or of the sources of several learners."""
    new = dict(old)
    if "episodes" in old:
        new["episodes"] = old["episodes"] | {"shortened": None}
    for key in ("workers", "learners"):
        if old.get(key):
            new[key] = [_source(each, spec, derive_seed(seed, key, number)) for number, each in enumerate(old[key])]
    if "workers" in old and "shares" not in old:  # format 2 divided the environments evenly
        count = len(old["workers"] or ())
        new["shares"] = [len(range(number, spec.num_envs, count)) * spec.agents for number in range(count)]
    if "workers" in old:  # the batch that was under way was not saved
        new["ahead"] = None
    if old["env"] is not None:
        with seeded_generators(seed):  # their states were not saved, so each collector gets new streams of its own
            new["generators"] = generator_states()
    if "obs" in old:
        new.setdefault("context", {})
    return new


def _algorithm(old: Any, algorithm: Algorithm, step: int) -> Any:
    policy = algorithm.policy
    if policy.networks.critic != "value":  # only SAC and DQN had other networks than PPO's
        return _off_policy(old, policy)
    has_ppo = False

    def converted(state: Any) -> Any:
        """Convert PPO's state wherever it is, as a user's class may have added keys to it or put it inside its own."""
        nonlocal has_ppo
        if isinstance(state, dict) and state.keys() >= PPO_KEYS and _is_flat_adam(state["optimizer"]):
            has_ppo = True
            return state | _ppo(state, policy, step)
        if isinstance(state, dict):
            return {key: converted(each) for key, each in state.items()}
        return type(state)(map(converted, state)) if isinstance(state, list | tuple) else state

    new = converted(old)
    if isinstance(algorithm, PlainAlgorithm):
        # Only PPO kept up the normalisers. A class that learned without them must go on seeing the same inputs.
        return {"plain": new, "keeps_statistics": has_ppo or step == 0}
    return new


def _ppo(old: dict[str, Any], policy: Policy, step: int) -> dict[str, Any]:
    counts = torch.stack([old["updates"], torch.zeros_like(old["updates"])])
    parts = {
        "_gradient_step": {"counts": counts, "optimizer": _adam(old["optimizer"], dict(policy.named_parameters()))},
        "_estimator": {"running_return": old["running_return"], "reward_peaks": torch.zeros(REWARD_PEAKS)},
        "_sampler": {key: old[key] for key in ("shuffles", "average_maximum") if key in old},
        "_anchor": _frozen_policy(old.get("anchor")),
        "_teacher": _frozen_policy(old.get("teacher")),
    }
    return {"parts": parts, "numbers": {"steps_taken": step}}


def _frozen_policy(old: Any) -> Any:
    """Convert the state of an anchor or a teacher. A teacher that is a function has no weights."""
    has_weights = isinstance(old, dict) and old.keys() == {"weights", "state"}
    return old | {"weights": migrate_weights(old["weights"], 3)} if has_weights else old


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


def _is_flat_adam(state: Any) -> bool:
    return isinstance(state, dict) and "beta_powers" in state


def _adam(old: dict[str, Tensor], parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    return {**old, **{key: _by_name(old[key], parameters) for key in ("mean", "mean_square")}}


def _by_name(flat: Tensor, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    sizes = {name: each.numel() for name, each in parameters.items() if each.requires_grad}
    if sum(sizes.values()) != len(flat):
        raise ConfigError("The encoder trains other parameters than it did in this run. Freeze the same ones as then.")
    return dict(zip(sizes, flat.split(list(sizes.values())), strict=True))
