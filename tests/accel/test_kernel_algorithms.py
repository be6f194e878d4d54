"""Whole acting steps and updates of the built-in algorithms, through generated kernels and eagerly."""

from contextlib import ExitStack
from dataclasses import asdict

import pytest
import torch
from gymnasium import spaces
from helpers import needed_by, slow
from test_export import Noise
from test_gradients import ENCODERS, shake, shortened
from torch.utils._pytree import keystr, tree_leaves_with_path
from toys import Aim, Echo, Scripted, box

import hotlap
from hotlap.algos.registry import ALGORITHMS, IMITATION
from hotlap.config.configuring import configure
from hotlap.nn.layers import ACTIVATIONS
from hotlap.training.assembly import assemble

# This is the error allowed in a tensor, as a share of how far it has moved. In bf16, eager code rounds more often.
TOLERANCE = {"fp32": 5e-3, "bf16": 0.25}
BY_VALUES, WITH_REPLAY = ("dqn", "pqn"), ("sac", "fastsac", "td3", "dqn")


def floats_in(tree):
    found = {keystr(path): leaf for path, leaf in tree_leaves_with_path(tree) if isinstance(leaf, torch.Tensor | float)}
    return {name: torch.as_tensor(leaf).detach().double().clone() for name, leaf in found.items()}


def state_of(loop):
    return floats_in({"policy": dict(loop.algorithm.policy.state_dict()), "algorithm": loop.algorithm.state_dict()})


def require_close(found, expected, tolerance, before=None):
    assert expected and found.keys() == expected.keys()
    errors = {}
    for name, right in expected.items():
        finite = right.isfinite()
        assert torch.equal(found[name].isfinite(), finite), name
        start = before[name] if before and before.get(name, right[None]).shape == right.shape else 0
        scale = (right - start)[finite].norm() + 1e-4 * right[finite].norm() + (1e-7 if before else 0.03)
        errors[name] = ((found[name] - right)[finite].norm() / scale).item()
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


def small(name, model=None, **algo):
    """Return settings with odd sizes throughout."""
    usual = {"batch_size": 37, "warmup_steps": 0} if name in WITH_REPLAY else {"epochs": 2, "minibatches": 2}
    usual = {"batch_size": 37} if name == "iql" else usual
    return {"algo": {"name": name, "horizon": 6, **usual, **algo}, "model": {"hidden": [21], **(model or {})}}


def require_same_run(target, settings, precision="fp32", threads=1):
    """Both collect from equal weights, and learn from the eager batch."""
    settings = settings | {"precision": precision, "threads": threads, "device": "cpu"}
    settings = settings if target is with_gaps else {"num_envs": 7} | settings
    with ExitStack() as stack:
        loops = []
        for mode in ("off", "kernels"):
            config, source, modules, _ = configure(target, settings | {"compile": mode})
            loops.append(stack.enter_context(assemble(config, source, modules)))
            shake(loops[-1].algorithm.policy)
        eager, compiled = loops
        before, tolerance = state_of(eager), TOLERANCE[precision]
        for progress in (0.0, 0.5):
            batch, other = (loop.source.next() for loop in loops)
            if precision == "fp32":
                require_close(floats_in(asdict(other)), floats_in(asdict(batch)), tolerance)
            expected, metrics = (floats_in(loop.algorithm.run_iteration(batch, progress)) for loop in loops)
            require_close(metrics, expected, tolerance)
        require_close(state_of(compiled), state_of(eager), tolerance, before)
        assert (compiled.compiler.mode, compiled.compiler.left_to_inductor) == ("kernels", {})
        assert compiled.compiler.graphs >= 2 - compiled.config.offline and metrics["['skipped_updates']"] == 0


@pytest.mark.parametrize("precision", ["fp32", slow("bf16")])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm(name, precision):
    model = {"hidden": [21, 35]} if precision == "bf16" else {}
    teacher = {"teacher": Aim.best} if name == IMITATION else {}
    require_same_run(Echo if name in BY_VALUES else Aim, small(name, model, **teacher) | needed_by(name), precision)


@pytest.mark.slow
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(activation, layer_norm):
    model = {"activation": activation, "layer_norm": layer_norm, "hidden": [21, 21]}
    require_same_run(Aim, small("sac" if layer_norm else "ppo", model))


MIXED = spaces.Dict({"pixels": spaces.Box(0, 255, (5,), "uint8"), "kind": spaces.Discrete(3), "rest": box(2, 2)})
ACTIONS = {
    "unbounded": (box(3), 0),
    "masked": (spaces.Discrete(5), 5),
    "several": (spaces.MultiDiscrete([2, 3, 4]), 0),
    "binary": (spaces.MultiBinary(3), 0),
    "hybrid": (spaces.Tuple([box(2, bound=1), spaces.Discrete(4)]), 4),
}


@pytest.mark.parametrize(
    ("actions", "name"),
    [("hybrid", "ppo"), *(slow(each, "ppo") for each in list(ACTIONS)[:-1]), *(slow("masked", n) for n in BY_VALUES)],
)
def test_every_action_space(actions, name):
    require_same_run(lambda: Noise(MIXED, *ACTIONS[actions]), small(name))


def with_gaps():
    """Some slots are idle at each step, and hold NaN then."""

    def tamper(number, step):
        step.valid[number % 4] = False
        for values in step.obs.values():
            values[number % 4] = torch.nan

    return Scripted(tamper)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_rows_that_do_not_count_may_hold_anything(name):
    require_same_run(with_gaps, small(name))


VARIANTS = {
    "padded": {"minibatches": 4, "normalize_advantage": True, "value_clip": 0.2, "entropy_coef": 0.01},
    "adaptive": {"schedule": "adaptive"},
    "filtered": {"advantage_filter": 0.1},
    "prioritised": {"priority": 0.8, "vtrace": True, "granularity": "trajectory"},
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_of_ppo(variant):
    require_same_run(Aim, small("ppo", **VARIANTS[variant]))


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("encoder", ["sets", "own"])
def test_encoders_that_are_made_of_plain_layers(encoder, precision):
    make_env, model = ENCODERS[encoder]
    require_same_run(make_env, small("ppo", model), precision)


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_wide_networks_on_two_threads(name, precision):
    sizes = {"horizon": 80} if name == "ppo" else {"batch_size": 300, "updates_per_step": 0.05}
    require_same_run(Aim, small(name, {"hidden": [256, 256], "activation": "elu"}, **sizes), precision, threads=2)


@pytest.mark.slow
def test_an_anchor_to_a_frozen_policy():
    hotlap.train(Aim, **small("ppo"), steps=1, compile="off", quiet=True, out="start")
    require_same_run(Aim, small("ppo", anchor=0.5) | {"init": "start"})


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCE)
def test_a_walking_robots_recipe(precision):
    require_same_run("go1-walk", shortened("go1-walk"), precision)


def test_the_guard_in_a_kernel_names_what_is_not_finite():
    def tamper(number, step):
        step.obs["seen"][2, 1] = torch.inf if number == 3 else 0

    with pytest.raises(hotlap.GuardError, match="step 3, slot 2"):
        hotlap.train(lambda: Scripted(tamper), model={"hidden": [21]}, steps=64, compile="kernels", quiet=True)
