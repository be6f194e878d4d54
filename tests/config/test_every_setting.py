"""Changes each setting in turn. The keys and their other values come from the config classes, so new ones are tried."""

import functools
import multiprocessing
import tempfile
import typing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import slow
from pydantic import BaseModel, TypeAdapter, ValidationError
from toys import box

import hotlap
from hotlap.algos.registry import CONFIGS
from hotlap.config.configuring import configure
from hotlap.config.overrides import as_tree, merge
from hotlap.config.run_config import Imitation, RunConfig

SENSES = {"speed": box(3, bound=1), "camera": spaces.Box(0, 255, (6, 5, 5), np.uint8)}
SENSES |= {"near": spaces.Box(0, 1, (3, 2), int), "far": spaces.Box(0, 1, (3, 2), int), "tiles": box(2, 3, bound=1)}


class Drifter(gym.Env):
    """Random observations, and rewards that depend on the action."""

    def __init__(self, discrete=False, senses=False, pay=1.0):
        self.observation_space = spaces.Dict(SENSES if senses else {"speed": SENSES["speed"], "near": box(2, bound=1)})
        self.action_space, self.pay = spaces.Discrete(3) if discrete else box(1, bound=1), pay

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        obs, self.age = self.observation_space.sample(), self.age + 1
        return obs, self.pay * float(np.sum(action) + obs["speed"][0]), False, self.age == 6, {}


def teacher(obs):
    return (obs["speed"][:, 0] > 0).astype(int)


def contrary_teacher(obs):
    return 1 - teacher(obs)


# High rates and low limits, so that every clip binds within two iterations.
PPO = {"horizon": 8, "epochs": 2, "minibatches": 2, "lr": 0.05, "max_grad_norm": 0.1}
BC = PPO | {"teacher": teacher}
REPLAY = {"horizon": 8, "batch_size": 8, "warmup_steps": 8, "buffer_size": 64, "lr": 0.05, "updates_per_step": 0.5}
DQN = REPLAY | {"name": "dqn", "target_every": 2, "epsilon_steps": 40, "max_grad_norm": 0.1}
SWITCHED_ON = {"schedule": "adaptive", "granularity": "trajectory", "priority": 0.5, "vtrace": True}
ENCODERS = {"memory": "gru", "memory_size": 4, "cnn": {"groups": ["camera"], "features": 4}}
ENCODERS |= {"sets": {"groups": ["near", "far"]}, "resnet": {"groups": ["tiles"], "blocks": 1, "channels": 4}}
MIRROR = {"augment": True, "observations": {"speed": {"signs": -1}, "near": {"signs": 1}}, "action": {"signs": 1}}
SMALL_PAY = {"discrete": True, "pay": 0.01}  # Huber's loss has the same gradient for all errors above 1
RUNS = {
    "ppo": {"algo": PPO},
    "ppo with extensions": {"algo": PPO | {"symmetry": MIRROR, "rnd": {"weight": 1.0}}},
    "sac with symmetry": {"algo": REPLAY | {"name": "sac", "symmetry": MIRROR}},
    "discrete ppo": {"algo": PPO, "env": {"discrete": True}},
    "ppo with everything": {
        "algo": PPO | SWITCHED_ON | {"optimizer": "adamw", "lr": 0.005, "clip": 0.01, "target_kl": 1e-4},
        "model": ENCODERS,
        "env": {"senses": True, "discrete": True},
    },
    "bc": {"algo": BC | {"name": "bc"}, "env": {"discrete": True}},
    "imitate": {"algo": PPO, "imitate": {"steps": 32, "algo": BC}, "env": {"discrete": True}},
    "sac": {"algo": REPLAY | {"name": "sac"}},
    "fastsac": {"algo": REPLAY | {"name": "fastsac"}},
    "td3": {"algo": REPLAY | {"name": "td3", "target_noise": 1.0}},
    "pqn": {"algo": PPO | {"name": "pqn", "epsilon_share": 1.0}, "env": {"discrete": True}},
    "dqn": {"algo": DQN, "env": SMALL_PAY},
    "boltzmann dqn": {"algo": DQN | {"temperature": 1.0, "monte_carlo": True}, "env": SMALL_PAY},
}
QUICK = {"discrete ppo": ("model.",), "bc": ("algo.",), "ppo": ("algo.", "worker_", "learner_", "cluster_", "eval_")}

# For the settings whose types don't suggest a value, or suggest one that so short a run wouldn't notice.
VALUES = {
    "env": {"pay": -1.0},
    "opponent": "random",
    "init": "no such run",
    "branch": "no such run",
    "eval_env": "test_every_setting:Drifter",
    "steps": 80,
    "threads": 2,
    "num_envs": 1,
    "compile": "default",
    "checkpoint_seconds": 0,
    "algo.teacher": contrary_teacher,
    "algo.buffer_size": 48,
    "algo.max_grad_norm": 0.001,
    "algo.target_kl": 10.0,
    "algo.value_clip": 0.001,
    "algo.value_range": 1000.0,
    "algo.advantage_filter": 0.5,
    "algo.symmetry.observations": {"near": {"order": [1, 0]}},
    "algo.symmetry.action.order": [1, 0],
    "algo.symmetry.action.signs": -1,
    "algo.symmetry.action.flip": 1,
    "algo.rnd.groups": ["speed"],
    "model.encoder": torch.nn.Flatten,
    "model.actor_groups": ["speed"],
    "model.critic_groups": ["speed"],
    "model.encoder_groups": ["speed"],
    "model.cnn.groups": ["near"],
    "model.cnn.channels": "last",
    "model.cnn.layers": [[4, 3, 2]],
    "model.sets.groups": ["near"],
    "model.sets.types": {"near": 2},
    "model.sets.dropout": {"near": 0.5},
    "model.resnet.groups": ["far"],
}
TESTED_ELSEWHERE = {
    "target": "It is the first argument.",
    "stage": "It is a name that a run records.",
    "earlier": "It holds other stages' settings, which test_stages.py changes.",
    "device": "Its other values are the same here, or need a GPU.",
    "cluster": "Ray is started only by test_cluster.py.",
    "data": "It is a file, which test_data.py gives.",
    "algo.name": "Each algorithm has its own runs here.",
    "algo.cpu_offload": "It promises the same results, which test_samplers.py checks.",
}


def keys_of(kind, prefix=""):
    for name, field in kind.model_fields.items():
        within = () if typing.get_origin(field.annotation) is dict else typing.get_args(field.annotation)
        sections = [each for each in (field.annotation, *within) if is_section(each)]
        if sections:
            yield from keys_of(sections[0], f"{prefix}{name}.")
        else:
            yield prefix + name


def is_section(kind):
    return isinstance(kind, type) and issubclass(kind, BaseModel) and kind is not hotlap.Schedule


def cases():
    for run, settings in RUNS.items():
        keys = [*keys_of(CONFIGS[settings["algo"].get("name", "ppo")], "algo."), *keys_of(hotlap.ModelConfig, "model.")]
        if run == "ppo":
            keys += [key for key in keys_of(RunConfig) if "." not in key]
        if run == "imitate":
            keys = [*keys_of(Imitation, "imitate."), "algo.anchor", "model.initial_std"]
        if run in ("ppo with extensions", "sac with symmetry"):
            keys = [key for key in keys if key.startswith(("algo.symmetry.", "algo.rnd."))]
        for key in keys:
            if key.removeprefix("imitate.") not in TESTED_ELSEWHERE:
                marks = [] if key.startswith(QUICK.get(run, ())) else [pytest.mark.slow]
                yield pytest.param(run, key, marks=marks, id=f"{run}-{key}")


def settings_of(run):
    return merge({"num_envs": 2, "steps": 48, "compile": "off", "threads": 1, "model": {"hidden": [8]}}, RUNS[run])


def other_value(run, key):
    if (plain := key.removeprefix("imitate.")) in VALUES:
        return VALUES[plain]
    *sections, name = key.split(".")
    section = functools.reduce(getattr, sections, configure(Drifter, settings_of(run))[0])
    field, now = type(section).model_fields[name], getattr(section, name)
    kind = TypeAdapter(field.rebuild_annotation())
    choices = kind.json_schema().get("enum", [])
    numbers = [now // 2 if isinstance(now, int) else now / 2] if type(now) in (int, float) and now else []
    for value in [*reversed(choices), *numbers, 0.25, 2, not now, [4]]:
        try:
            if kind.validate_python(value) not in (now, "auto"):
                return value
        except ValidationError:
            continue
    if key.endswith("algo.anchor"):  # imitation allows only 0
        return 1.0
    pytest.fail(f"Add another value of {key} to VALUES.")


def outcome(settings):
    """The weights, and what a run shows of the settings that are not meant to change those."""
    seen = []

    def watch(metrics):
        seen.append((sorted(metrics), metrics["compile_seconds"] > 0, torch.get_num_threads()))
        seen.append(len(multiprocessing.active_children()))

    with tempfile.TemporaryDirectory(dir=".") as folder:
        agent = hotlap.train(Drifter, **settings, out=folder, quiet=True, callback=watch)
        seen.append(len(list(Path(folder, "checkpoints").iterdir())))
    return {name: values.tolist() for name, values in agent.state_dict().items()}, seen


@functools.cache
def unchanged(run):
    return outcome(settings_of(run))


@pytest.mark.parametrize("run", [each if each in QUICK else slow(each) for each in RUNS])
def test_a_run_with_no_change_has_the_same_outcome(run):
    assert outcome(settings_of(run)) == unchanged(run)


@pytest.mark.parametrize(("run", "key"), list(cases()))
def test_a_changed_setting_changes_the_run_or_is_refused(run, key):
    settings = merge(settings_of(run), as_tree({key: other_value(run, key)}))
    try:
        assert outcome(settings) != unchanged(run), f"{key} changed nothing, and was not refused."
    except hotlap.ConfigError as error:
        of_mirror = ".symmetry." in key and "mirror" in str(error)
        assert key.rpartition(".")[2] in str(error) or of_mirror or key in ("init", "branch")
