"""Compiled gradients against eager ones. Rounding makes them differ a little, and a fault makes them differ wholly."""

from contextlib import ExitStack

import pytest
import torch
from gymnasium import spaces
from helpers import needed_by, slow, tiny
from test_compile import Everything
from test_export import Noise
from torch import nn
from toys import Aim, Echo, box

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.hardware import using_threads
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.update import Update
from hotlap.algos.registry import ALGORITHMS, IMITATION
from hotlap.config.configuring import configure
from hotlap.config.recipes import recipe_names
from hotlap.training.assembly import assemble

# Of a parameter's gradient. In bf16, near ties of a maximum and the signs of small activations fall either way.
TOLERANCE = {"fp32": 5e-3, "bf16": 0.2}

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
in_each_precision = pytest.mark.parametrize("precision", ["fp32", "bf16"])


@on_each_device
@pytest.mark.parametrize("precision", [slow("fp32"), "bf16"])
def test_the_gradient_of_an_extreme_reaches_its_winners(precision, device):
    """Each extreme has a gradient of 1 to share out, so the sum over the elements counts the extremes."""
    accel, generator = Accelerator(device, precision, "default"), torch.Generator().manual_seed(0)
    values, scale = (torch.randn(shape, generator=generator).to(device) for shape in ((8, 34, 32), (32,)))
    kinds = [
        lambda x: x.amax(1),
        lambda x: x.amin((0, 1)),
        lambda x: x.max(),
        lambda x: x.float().amax(1),
        lambda x: torch.linalg.vector_norm(x.square(), torch.inf, 1),
    ]

    def step(values):
        values, sums = values.to(torch.bfloat16 if precision == "bf16" else torch.float32), []
        for number, extreme in enumerate(kinds):
            x = (values * scale.to(values.dtype) + number).requires_grad_()
            (gradient,) = torch.autograd.grad(extreme(x).sum(), x)
            sums.append((gradient / (2 * x.detach()) if number == 4 else gradient).float().sum())
        return (torch.stack(sums),)

    assert accel.compile(step)(values)[0].tolist() == pytest.approx([256, 32, 1, 256, 256], rel=0.01)
    assert accel.compile.graphs == 1


def test_eager_bf16_sums_a_layer_norms_gradient_over_many_rows():
    """Each of 4,096 rows adds 1 to the gradient of each of 16 biases, so their mean has the norm 4."""
    network = nn.Sequential(nn.Linear(3, 16), nn.LayerNorm(16))
    network[0].requires_grad_(False), network[1].weight.requires_grad_(False)
    step = Update(lambda rows: (network(rows).float().sum(1), {}), Adam(network, 0.0), Accelerator(precision="bf16"))
    step(torch.ones(4096, 3))
    assert step.drain()[0]["grad_norm"].item() == 4


def require_same_gradients(target, settings, precision, device, monkeypatch, imitating=False):
    """Both learn from one batch at a rate of zero, so Adam's first moments are the same sum of their gradients."""
    made, loops = [], []
    construct = Adam.__init__
    monkeypatch.setattr(Adam, "__init__", lambda self, *a, **k: made.append(self) or construct(self, *a, **k))
    # The estimate of a rollout has no gradient, and would take as long to build as the update.
    monkeypatch.setattr(Accelerator, "compile_alone", lambda self, step: step)
    with ExitStack() as stack:
        for mode in ("off", "default"):
            config, source, modules, _ = configure(target, settings | {"device": device, "precision": precision})
            config = config.imitation() if imitating else config
            algo = config.algo.model_copy(update={"lr": 0.0, "schedule": "constant"})
            config = config.model_copy(update={"compile": mode, "algo": algo, "threads": 1})
            loops.append(stack.enter_context(assemble(config, source, modules)))
        eager, compiled = loops
        stack.enter_context(using_threads(1))
        for loop in loops:
            shake(loop.algorithm.policy)
        for _ in range(3):
            batch = eager.source.next()
            for loop in loops:
                assert loop.algorithm.run_iteration(batch, 0.0)["skipped_updates"] == 0
        assert compiled.compiler.mode == "default" and compiled.compiler.graphs > 0
    for ours, theirs in zip(made[: len(made) // 2], made[len(made) // 2 :], strict=True):
        expected, found = (each.state_dict()["mean"] for each in (ours, theirs))
        whole = torch.cat([each.flatten() for each in expected.values()]).norm()
        assert whole > 0
        for name, right in expected.items():
            assert (found[name] - right).norm() / (right.norm() + 0.01 * whole) < TOLERANCE[precision], name


@torch.no_grad()
def shake(policy):
    """Layers that start at zero would leave those before them no gradient to get wrong."""
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():
        parameter.add_(0.02 * torch.randn(parameter.shape, generator=generator).to(parameter.device))


def shortened(recipe):
    """The recipe's own networks and loss, on little data."""
    config = configure(recipe, {})[0]
    settings = {"num_envs": 8, "workers": 0, "algo": {"horizon": 16}}
    if hasattr(config.algo, "epochs"):
        settings["algo"] |= {"epochs": 1, "minibatches": 1}
    else:
        settings["algo"] |= {"warmup_steps": 64, "buffer_size": 2000, "batch_size": 64, "updates_per_step": 0.25}
    if "towns" in config.env:
        settings |= {"num_envs": 2, "env": {"towns": 1}}
    if config.model.resnet.groups:  # its blocks are all alike, and each takes seconds to build
        settings["model"] = {"resnet": {"blocks": 2}}
    return settings


@pytest.mark.slow
@on_each_device
@in_each_precision
@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe(recipe, precision, device, monkeypatch):
    require_same_gradients(recipe, shortened(recipe), precision, device, monkeypatch)


@pytest.mark.slow
@on_each_device
@in_each_precision
def test_imitation(precision, device, monkeypatch):
    settings = shortened("mahjong") | {"imitate": {"algo": {"horizon": 16, "minibatches": 1}}}
    require_same_gradients("mahjong", settings, precision, device, monkeypatch, imitating=True)


@pytest.mark.slow
@on_each_device
@in_each_precision
@pytest.mark.parametrize("name", sorted(ALGORITHMS.keys() - {IMITATION}))
def test_every_algorithm(name, precision, device, monkeypatch):
    algo = {"horizon": 8} | ({"epochs": 2} if name in ("ppo", "pqn") else {"batch_size": 32})
    algo |= {} if name in ("ppo", "pqn", "iql") else {"warmup_steps": 32}
    settings = {"num_envs": 16, "algo": {"name": name, **algo}, "model": {"hidden": [32]}} | needed_by(name)
    require_same_gradients(Echo if name in ("dqn", "pqn") else Aim, settings, precision, device, monkeypatch)


class Pooling(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(shape[1], 32), nn.LayerNorm(32))

    def forward(self, elements):
        features = self.layers(elements)
        return torch.cat([features.amax(1), features.softmax(1).amin(1), features.logsumexp(1)], -1).float()


TABLE, CAMERA, STEERING = box(12, 6, bound=2), spaces.Box(0, 255, (36, 36, 3), "uint8"), box(2, bound=1)
ENCODERS = {
    "cnn": (lambda: Noise(CAMERA, STEERING), {}),
    "sets": (lambda: Noise(TABLE, STEERING), {"sets": {"groups": ["obs"]}}),
    "resnet": (lambda: Noise(TABLE, STEERING), {"resnet": {"groups": ["obs"], "blocks": 1, "channels": 32}}),
    "own": (lambda: Noise(TABLE, STEERING), {"encoder": Pooling}),
    "gru": (lambda: Noise(TABLE, STEERING), {"memory": "gru"}),
    "lstm": (Everything, {"memory": "lstm"}),
}


@pytest.mark.slow
@on_each_device
@in_each_precision
@pytest.mark.parametrize(("encoder", "name"), [*((each, "ppo") for each in ENCODERS), ("cnn", "sac"), ("own", "sac")])
def test_every_encoder(encoder, name, precision, device, monkeypatch):
    make_env, model = ENCODERS[encoder]
    settings = tiny(name) | {"num_envs": 8, "model": {"hidden": [32], **model}}
    del settings["quiet"]
    require_same_gradients(make_env, settings, precision, device, monkeypatch)
