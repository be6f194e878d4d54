"""CUDA graphs. Those marked `gpu` need one; the rest use fake tensors, or a stand-in for the recorder."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from helpers import engine, iterate, off_policy, read_metrics, slow, tiny, weights
from test_compile import EVERYTHING, Everything
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from toys import Aim, Echo

import hotlap
from hotlap.accel import cuda_graphs, inductor
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.compiler import Compiler
from hotlap.collect.actor import Actor
from hotlap.nn.policy import build_policy

ENGINES = {
    "ppo": partial(engine, Aim, schedule="adaptive", normalize_advantage=True, advantage_filter=0.1),
    "everything": partial(engine, Everything, **EVERYTHING, horizon=2, priority=0.5, vtrace=True, optimizer="muon"),
    "sac": partial(off_policy, Aim, "sac", schedule="linear"),
    "fastsac": partial(off_policy, Aim, "fastsac", updates_per_step=0.5),
    "dqn": partial(off_policy, Echo, "dqn", cql=0.1, temperature=1.0, top_p=0.9, anchor=0.1),
}


class Listing(Compiler):
    """Runs steps eagerly, and keeps each with the arguments of all its calls."""

    def __init__(self):
        super().__init__("off")
        self.steps = []

    def __call__(self, step):
        self.steps.append((step, calls := []))
        return lambda *arguments: calls.append(arguments) or step(*arguments)


def listing(device):
    accel = Accelerator(device)
    accel.compile = Listing()
    return accel


class OnFakeCuda(torch.fx.Interpreter):
    def get_attr(self, target, args, kwargs):
        return fake_cuda(super().get_attr(target, args, kwargs))

    def call_function(self, target, args, kwargs):
        return target(*args, **tree_map_only(torch.device, lambda _: torch.device("cuda", 0), dict(kwargs)))


def fake_cuda(like):
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cuda")


def require_capturable(step, calls):
    """Autograd refuses fake CUDA tensors in a build without CUDA, so the graph is recorded on the meta device."""
    layouts = {repr(tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), each)) for each in calls}
    assert len(layouts) == 1, "its shapes change"
    arguments = tree_map(lambda tensor: tensor.to("meta"), calls[0])
    with torch.no_grad():
        graph = make_fx(lambda given: step(*given), tracing_mode="fake", _allow_non_fake_inputs=True)(arguments)
    tensors = [each for node in graph.graph.nodes for each in tree_leaves(node.meta.get("val")) if each is not None]
    assert all(isinstance(each, torch.Tensor) for each in tensors), "it reads a value back"
    assert {each.device.type for each in tensors} == {"meta"}, "it uses the host's memory"
    assert all(type(size) is int for each in tensors for size in each.shape), "its shapes depend on values"
    with FakeTensorMode():
        assert all(each.is_cuda for each in tree_leaves(OnFakeCuda(graph).run(tree_map(fake_cuda, arguments))))


@pytest.mark.parametrize("name", ["ppo", slow("everything"), slow("sac"), "fastsac", "dqn"])
def test_every_step_keeps_to_fixed_shapes_on_the_gpu(name, monkeypatch):
    collector, learner = ENGINES[name](accel=(real := listing("cpu")))
    for _ in range(2):
        iterate(collector, learner)
    monkeypatch.setattr("hotlap.ops.randomness.RandomStream.__init__", lambda *_: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # these know no meta device
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    policy = build_policy(learner.policy.spec, learner.policy.config, learner.policy.networks, 0).to("meta")
    Actor(policy, fake := listing("meta"))
    type(learner)(policy, learner.config, fake, 0)
    steps, called = ([*each.compile.steps] for each in (fake, real))
    if isinstance(learner, hotlap.PPO):  # `engine` makes its collector last
        steps.append(steps.pop(0))
    used = [(step, calls) for (step, _), (_, calls) in zip(steps, called, strict=True) if calls]
    assert len(used) >= 2
    for step, calls in used:
        require_capturable(step, calls)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x * x.sum().item(), "reads a value back"),
        (lambda x: x * torch.ones(()), "host's memory"),
        (lambda x: x[x > 0], "nonzero|depend on values"),
    ],
)
def test_that_check_finds_faults(step, message):
    with pytest.raises(Exception, match=message):
        require_capturable(step, [(torch.ones(2),)])


class StandInRecorder:
    """As on a GPU, a replay reads the very tensors that were captured, and writes to the same outputs every time."""

    captures = 0

    def warm_up(self, code, inputs):
        return code(inputs)

    def capture(self, code, inputs):
        StandInRecorder.captures += 1
        inputs = list(inputs)
        outputs = [output.clone() for output in code([each.clone() for each in inputs])]
        return lambda: torch._foreach_copy_(outputs, list(code(inputs))), outputs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(StandInRecorder, "captures", 0)
        monkeypatch.setattr(cuda_graphs, "Recorder", StandInRecorder)
        monkeypatch.setattr(inductor, "shared_library", None)
        monkeypatch.setattr(inductor, "torch_compile", lambda graph, *_: torch.no_grad()(lambda given: graph(*given)))
    return request.param


@pytest.mark.parametrize("name", [slow("ppo"), "sac", slow("dqn")])
def test_replays_follow_new_noise_weights_and_rates(name, device):
    replayed = ENGINES[name](accel=(accel := Accelerator(device, compile_mode="reduce-overhead")))
    eager = ENGINES[name](accel=Accelerator(device))
    for progress in (0, 0.3, 0.6):
        assert iterate(*replayed, progress) == pytest.approx(iterate(*eager, progress), rel=1e-3, abs=1e-5)
    assert_close(replayed[1].policy.state_dict(), eager[1].policy.state_dict(), rtol=1e-3, atol=1e-4)
    captures, before = StandInRecorder.captures, weights(replayed[1].policy)
    iterate(*replayed, progress=1)
    assert torch.equal(weights(replayed[1].policy), before) == (name != "ppo")  # whose rate is adaptive
    assert StandInRecorder.captures == captures and accel.compile.mode == "reduce-overhead"


def test_arguments_are_never_overwritten_and_results_outlive_the_next_replay(device):
    step = Compiler("reduce-overhead")(lambda fixed, moving: (fixed + moving,))
    fixed, given = torch.zeros(2, device=device), [torch.full((2,), float(n), device=device) for n in range(4)]
    results = [step(fixed.add_(10), moving)[0] for moving in (given[0], *given)]
    assert [each[0].item() for each in results] == [10, 20, 31, 42, 53]
    assert [each[0].item() for each in given] == [0, 1, 2, 3] and StandInRecorder.captures <= 2
    assert [step(fixed, given[3].add_(change))[0][0].item() for change in (0, 1)] == [53, 54]


def test_a_step_that_cannot_be_captured_is_refused_with_the_reason(device):
    step = Compiler("max-autotune")(lambda value: (value + 1 if value > 0 else value,))
    with pytest.raises(hotlap.ConfigError, match=r"(?s)can't be captured.*data-dependent"):
        step(torch.ones((), device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
@pytest.mark.parametrize(("name", "workers"), [("ppo", 0), ("ppo", 1), ("fastsac", 0), ("dqn", 0)])
def test_a_captured_run_learns_and_resumes(name, workers, mode):
    settings = tiny(name, lr=0.01, gamma=0.1) | {"device": "cuda", "compile": mode, "workers": workers}
    hotlap.train(Echo if name == "dqn" else Aim, **settings, steps=1600, out="run")
    hotlap.resume("run", steps=3200, quiet=True)
    first, *_, last = (line["return_mean"] for line in read_metrics("run"))
    assert last > (0.8 if name == "dqn" else first / 2)
