"""The refusal of runs that can't fit in memory."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import TINY, slow, tiny
from test_every_setting import ENCODERS, Drifter
from test_export import Noise
from torch import nn
from toys import Aim, Scripted, box

import hotlap
from hotlap import ConfigError
from hotlap.accel import hardware
from hotlap.algos.registry import CONFIGS
from hotlap.config import targets
from hotlap.envs.adapters.adapt import adapt
from hotlap.nn.policy import build_policy
from hotlap.nn.sizes import layers_of
from hotlap.training import assembly, memory


@pytest.fixture(autouse=True)
def _one_gigabyte(monkeypatch):
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 1e9)


def never(*_):
    pytest.fail("The refusal comes too late.")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        # Two networks of 2 ** 28 weights, with two moments each, are copied twice for a checkpoint.
        ({"model.hidden": [16384, 16384]}, r"networks needs about 12\.9 GB.*Lower model\.hidden\."),
        ({"model.critic_hidden": [16384, 16384], "algo": "sac"}, r"Lower model\.critic_hidden\."),
        ({"model.memory": "lstm", "model.memory_size": 4096}, r"Lower model\.memory_size\."),
        ({"algo": "sac", "algo.batch_size": 2**20}, r"An update needs.*Lower algo\.batch_size"),
        ({"algo": "dqn", "algo.batch_size": 2**20}, r"An update needs.*Lower algo\.batch_size"),
        ({"algo": "fastsac", "algo.atoms": 1024, "algo.batch_size": 200_000}, r"algo\.batch_size, or algo\.atoms"),
        ({"num_envs": 10**6}, r"Lower num_envs or algo\.horizon"),
        (
            {"num_envs": 4096, "model.hidden": 4096, "algo": "dqn", "algo.batch_size": 2**18},
            r"update needs.*model\.hidden",
        ),
        ({"num_envs": 2000, "subprocesses": True}, r"processes need.*Lower num_envs"),
        ({"num_envs": 64, "workers": 64}, "Lower workers"),
    ],
)
def test_what_the_settings_show_is_refused_before_any_environment_is_made(settings, message):
    with pytest.raises(ConfigError, match=message):
        hotlap.train(never, **settings, precision="fp32", device="cpu")


@pytest.mark.parametrize(
    ("seen", "settings", "message"),
    [
        (box(100_000), {"model.hidden": 1024}, r"Lower model\.hidden"),
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), {"model.cnn.layers": [[512, 1, 1]]}, r"model\.cnn\.layers"),
        (box(4, 34), {"model.resnet": {"groups": "obs", "channels": 2048}}, r"model\.resnet\.channels"),
        (box(1), {"model.hidden": 16384, "algo.horizon": 8192, "algo.minibatches": 64}, "Valuing a rollout"),
    ],
)
def test_what_the_spaces_show_is_refused_before_any_weight_is_made(seen, settings, message, monkeypatch):
    monkeypatch.setattr(assembly, "build_policy", never)
    with pytest.raises(ConfigError, match=message):
        hotlap.train(partial(Noise, seen, box(1)), num_envs=2, **settings, precision="fp32", device="cpu")


def test_copies_stop_being_made_once_their_spaces_or_their_size_show_that_they_cannot_fit(monkeypatch):
    made = []

    def make_env(seen):
        made.append(Noise(seen, box(1)))
        return made[-1]

    with pytest.raises(ConfigError, match="A rollout needs"):
        hotlap.train(partial(make_env, box(10_000)), num_envs=1000)
    assert len(made) == 2
    made.clear()
    monkeypatch.setattr(memory, "resident_bytes", lambda: 200_000_000 * len(made))
    with pytest.raises(ConfigError, match=r"16 copies of the environment need about 3\.2 GB.*Lower num_envs"):
        hotlap.train(partial(make_env, box(1)))
    assert len(made) == 2


@pytest.mark.parametrize("loaded_by", [1, 2, 3])
def test_what_is_loaded_once_is_not_counted_for_every_copy(loaded_by, monkeypatch):
    made = []
    monkeypatch.setattr(memory, "resident_bytes", lambda: 500_000_000 * (len(made) >= loaded_by))
    hotlap.train(lambda: made.append(Aim()) or made[-1], **TINY | {"num_envs": 16}, steps=1)
    assert len(made) == 16


def test_a_users_encoder_counts(monkeypatch):
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 1e7)
    with pytest.raises(ConfigError, match=r"Lower the size of model\.encoder"):
        hotlap.train(Aim, **TINY, **{"model.encoder": nn.Sequential(nn.Linear(2, 10**5), nn.Linear(10**5, 2))})


def test_a_simulator_with_very_many_copies_is_judged_by_a_few(monkeypatch):
    made = []

    def make_env(config, count):
        env = Scripted()
        env.spec = env.spec.model_copy(update={"slots": count})
        made.append(count)
        return env

    recipe = hotlap.config.recipes.Recipe(description="", make_env=make_env, env_config=hotlap.settings.Settings)
    monkeypatch.setattr(targets, "load_recipe", lambda name: recipe)
    monkeypatch.setattr(memory, "resident_bytes", lambda: 50_000 * sum(made))
    with pytest.raises(ConfigError, match=r"40,000 copies of the environment need about 2\.0 GB.*Lower num_envs"):
        hotlap.train("heavy", **TINY | {"num_envs": 40_000})
    assert made == [1, 64, 1024]


@pytest.mark.parametrize("name", ["ppo", "sac", "fastsac", "dqn"])
@pytest.mark.parametrize("model", [{}, {"share_encoders": False}, ENCODERS, {"shared": True, "memory": "lstm"}])
def test_the_count_of_weights_is_just_under_the_true_one(name, model):
    spec, networks = adapt(partial(Drifter, name == "dqn", senses=True), 1).spec, CONFIGS[name]().networks
    model = model if name == "ppo" else model | {"memory": "none", "shared": False}
    policy = build_policy(spec, hotlap.ModelConfig(**model), networks, seed=0)
    counted = sum(layer.weights for layer in layers_of(spec, policy.config, networks))
    assert 0.2 < counted / sum(each.numel() for each in policy.parameters()) <= 1


PEAK = """
import resource, sys, hotlap, toys
from hotlap.training import memory
totals = []
memory._require = lambda device, needs: totals.append(sum(need.size for need in needs))
before = memory.resident_bytes()
hotlap.train(toys.Aim, **eval(sys.argv[1]), steps=1, precision="fp32", compile="off", device="cpu")
print(totals[-1] / (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "settings",
    [
        slow(TINY | {"model": {"hidden": [2048, 2048]}}),
        slow(TINY | {"model": {"hidden": [4096]}, "algo": {"horizon": 2048, "epochs": 1, "minibatches": 1}}),
        slow(tiny("sac", batch_size=2**14, warmup_steps=0, updates_per_step=1 / 8) | {"model": {"hidden": [512]}}),
    ],
)
def test_the_estimate_is_under_the_true_peak_and_not_far_under(settings):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n{PEAK}"
    done = subprocess.run([sys.executable, "-c", script, repr(settings)], capture_output=True, text=True, timeout=300)
    assert 0.15 < float(done.stdout) <= 1, done.stderr
