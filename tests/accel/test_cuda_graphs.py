"""CUDA graphs. Those marked `gpu` need one; the rest use fake tensors, or a stand-in for the recorder."""

from contextlib import nullcontext

import pytest
import torch
from helpers import iterate, read_metrics, slow, tiny, weights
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
from hotlap.accel.trace import trace
from hotlap.algos.registry import ALGORITHMS
from hotlap.collect.actor import Actor
from hotlap.collect.collector import Collector
from hotlap.collect.turns import make_collector
from hotlap.envs.adapters.adapt import adapt
from hotlap.envs.tensor.classic import TASKS
from hotlap.nn.memory import Memory
from hotlap.nn.policy import build_policy

ON_POLICY = {"horizon": 8, "epochs": 2, "minibatches": 2}
OFF_POLICY = {"horizon": 8, "batch_size": 16, "warmup_steps": 0, "buffer_size": 1000}
FALLING = {"start": 0.3, "end": 0.001}
# Each case has an algorithm, an environment and settings.
CASES = {
    "ppo": ("ppo", Aim, ON_POLICY | {"schedule": "adaptive", "normalize_advantage": True, "advantage_filter": 0.1}),
    "scheduled": ("ppo", Aim, ON_POLICY | {"schedule": "linear", "lr": 0.02, "clip": FALLING, "entropy_coef": FALLING}),
    "everything": ("ppo", Everything, ON_POLICY | {"horizon": 2, "priority": 0.5, "vtrace": True, "optimizer": "muon"}),
    "bc": ("bc", Aim, ON_POLICY),
    "pqn": ("pqn", Echo, ON_POLICY),
    "sac": ("sac", Aim, OFF_POLICY | {"schedule": "linear"}),
    "fastsac": ("fastsac", Aim, OFF_POLICY | {"updates_per_step": 0.5}),
    "td3": ("td3", Aim, OFF_POLICY),
    "iql": ("iql", Aim, OFF_POLICY),
    "dqn": ("dqn", Echo, OFF_POLICY | {"cql": 0.1, "temperature": 1.0, "top_p": 0.9, "anchor": 0.1}),
}


def build(case, accel):
    """Return the case's collector and algorithm, and the settings as the algorithm's constructor takes them."""
    name, make_env, settings = CASES[case]
    env, config = adapt(make_env, 4), ALGORITHMS[name].Config(**settings)
    model = hotlap.ModelConfig(hidden=(16,), **(EVERYTHING["model"] if make_env is Everything else {}))
    policy = build_policy(env.spec, model, config.networks, 0).to(accel.device)
    config = config.resolved_for(policy, 1000)
    collector = Collector(env, policy, config.horizon, accel, 0, config.needs.segment_length)
    learner = ALGORITHMS[name](policy, config, accel, 0)
    if config.needs.offline:
        learner.preload([collector.next()])
    return collector, learner, config


class Listing(Compiler):
    """Runs steps eagerly, and keeps each with the arguments of all its calls."""

    def __init__(self):
        super().__init__("off")
        self.steps = []

    def __call__(self, step, name=None):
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


def test_every_built_in_algorithm_has_a_case():
    assert {name for name, *_ in CASES.values()} == set(ALGORITHMS)


@pytest.mark.parametrize("name", [slow(each) if each in ("everything", "sac", "bc") else each for each in CASES])
def test_every_step_keeps_to_fixed_shapes_on_the_gpu(name, monkeypatch):
    collector, learner, config = build(name, real := listing("cpu"))
    for _ in range(2):
        iterate(collector, learner)
    monkeypatch.setattr("hotlap.ops.randomness.RandomStream.__init__", lambda *_: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # these know no meta device
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    policy = build_policy(learner.policy.spec, learner.policy.config, learner.policy.networks, 0).to("meta")
    Actor(policy, fake := listing("meta"))
    twin = type(learner)(policy, config, fake, 0)
    for attribute, update in twin._all_updates.items():  # An update learns the form of its rows at its first call.
        called = learner._all_updates[attribute]
        update._unpack, update._total_rows = called._unpack, called._total_rows
        update._others = update.added.parameters()
    steps, called = ([*each.compile.steps] for each in (fake, real))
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
        monkeypatch.setattr(inductor, "torch_compile", lambda graph, *_: torch.no_grad()(lambda given: graph(*given)))
    return request.param


@pytest.mark.parametrize("name", [slow("ppo"), slow("scheduled"), "sac", slow("dqn")])
def test_replays_follow_new_noise_weights_and_rates(name, device):
    replayed = build(name, accel := Accelerator(device, compile_mode="reduce-overhead"))[:2]
    eager = build(name, Accelerator(device))[:2]
    for progress in (0, 0.3, 0.6):
        assert iterate(*replayed, progress) == pytest.approx(iterate(*eager, progress), rel=1e-3, abs=1e-5)
    assert_close(replayed[1].policy.state_dict(), eager[1].policy.state_dict(), rtol=1e-3, atol=1e-4)
    captures, before = StandInRecorder.captures, weights(replayed[1].policy)
    iterate(*replayed, progress=1)
    assert torch.equal(weights(replayed[1].policy), before) == (replayed[1].config.schedule == "linear")
    assert StandInRecorder.captures == captures and accel.compile.mode == "reduce-overhead"


def test_arguments_are_never_overwritten_and_results_outlive_the_next_replay(device):
    step = Compiler("reduce-overhead")(lambda fixed, moving: (fixed + moving,))
    fixed, given = torch.zeros(2, device=device), [torch.full((2,), float(n), device=device) for n in range(4)]
    results = [step(fixed.add_(10), moving)[0] for moving in (given[0], *given)]
    assert [each[0].item() for each in results] == [10, 20, 31, 42, 53]
    assert [each[0].item() for each in given] == [0, 1, 2, 3] and StandInRecorder.captures <= 2
    assert [step(fixed, given[3].add_(change))[0][0].item() for change in (0, 1)] == [53, 54]


def test_a_tensor_envs_whole_rollout_is_one_graph(device, monkeypatch):
    replays, capture = [], cuda_graphs.Recorder.capture

    def counted(recorder, code, inputs):
        replay, outputs = capture(recorder, code, inputs)
        return lambda: replays.append(replay()), outputs

    def collector(mode):
        env = TASKS["Pendulum-v1"](TASKS["Pendulum-v1"].Config(max_episode_steps=11), 5)
        policy = build_policy(env.spec, hotlap.ModelConfig(hidden=(16,)), hotlap.PPOConfig().networks, 0)
        return make_collector(env, policy.to(device), 8, Accelerator(device, compile_mode=mode), 0), policy

    monkeypatch.setattr(cuda_graphs.Recorder, "capture", counted)
    (replayed, policy), (eager, twin) = collector("reduce-overhead"), collector("off")
    for _ in range(4):
        ours, theirs = replayed.next(), eager.next()
        for name in ("obs", "action", "reward", "truncated", "final_rows", "final_obs"):
            assert_close(getattr(ours, name), getattr(theirs, name), rtol=1e-3, atol=1e-3)
        for each in (*policy.parameters(), *twin.parameters()):
            each.data.add_(0.05)
    assert len(replays) == 3 and StandInRecorder.captures <= 1  # The first rollout warms up.


@pytest.mark.parametrize("kind", ["lstm", slow("gru")])
def test_a_recurrent_layer_stays_one_loop(kind, device, monkeypatch):
    monkeypatch.setattr("hotlap.accel.loops._loops_natively", lambda _: False)
    memory = Memory(kind, 3, 4).to(device)

    def step(inputs, state, first):
        with torch.enable_grad():
            outputs, last = memory(inputs, state, first)
            return outputs.detach(), last, *torch.autograd.grad(outputs.square().sum(), list(memory.parameters()))

    def arguments(steps):
        generator = torch.Generator().manual_seed(steps)
        drawn = [torch.randn(shape, generator=generator) for shape in ((steps * 2, 3), (2, memory.state_width))]
        return [each.to(device) for each in (*drawn, torch.rand(steps, 2, generator=generator) < 0.3)]

    short, long = (len(trace(step, arguments(steps), {})[0].graph.nodes) for steps in (4, 128))
    assert short == long < 100
    compiled = Compiler("reduce-overhead")(step)
    for stance in ("default", "fail_on_recompile", "fail_on_recompile"):  # Nothing may compile during a capture.
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*arguments(6)), step(*arguments(6)), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_inductor_builds_the_loop_of_a_gpu(monkeypatch):
    monkeypatch.setattr("hotlap.accel.launched_loops._compiled", {})
    monkeypatch.setattr(cuda_graphs, "Recorder", StandInRecorder)
    test_a_recurrent_layer_stays_one_loop("lstm", "cpu", monkeypatch)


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
