"""The tests here share a few shapes, since each new one takes seconds to build."""

import dataclasses
import logging
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    TINY,
    TINY_ARGUMENTS,
    assert_same_state,
    engine,
    finish,
    iterate,
    read_metrics,
    start,
    wait_for_iterations,
    weights,
)
from torch import nn
from torch.testing import assert_close
from toys import Aim, Echo, Scripted, box

import hotlap
from hotlap.accel import cache, hardware, inductor
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.compiler import Compiler
from hotlap.accel.fingerprint import fingerprint
from hotlap.accel.rewrites import CPU_REWRITES, elu
from hotlap.accel.trace import trace
from hotlap.nn.cost import is_mlp, largest_set
from hotlap.nn.policy import Policy


class Everything(gym.Env):
    """A camera, nested spaces, mixed actions and masks."""

    camera = spaces.Box(0, 255, (8, 12, 2), np.uint8)
    observation_space = spaces.Dict({"camera": camera, "rest": spaces.Tuple([box(2, bound=1), Echo.action_space])})
    action_space = spaces.Tuple([box(1, bound=1), spaces.MultiDiscrete([2, 3])])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[::4]

    def step(self, action):
        rng = self.np_random
        obs = {
            "camera": rng.integers(0, 256, self.camera.shape, np.uint8),
            "rest": (rng.random(2), rng.integers(-1, 2)),
        }
        mask = np.array([1, rng.integers(2), rng.integers(2), 0, 1])
        return obs, rng.random(), rng.random() < 0.1, rng.random() < 0.1, {"action_mask": mask}


EVERYTHING = {"model": {"memory": "lstm", "memory_size": 8, "cnn": {"layers": [[4, 4, 2]], "features": 8}}}


def compiled_engine(make_env=Aim, **settings):
    accel = Accelerator(compile_mode="default")
    return (*engine(make_env, accel=accel, **settings), accel.compile)


@pytest.mark.parametrize(
    ("make_env", "settings"),
    [
        pytest.param(Aim, {"schedule": "linear"}, marks=pytest.mark.traced),
        pytest.param(Everything, EVERYTHING, marks=pytest.mark.traced),
        # Wide enough for every rewrite, with padded minibatches.
        pytest.param(
            Echo,
            {
                "schedule": "adaptive",
                "horizon": 130,
                "minibatches": 3,
                "entropy_coef": 0.01,
                "value_clip": 0.2,
                "normalize_advantage": True,
                "model": {"hidden": (32, 32), "activation": "elu"},
            },
            marks=pytest.mark.traced,
        ),
    ],
)
def test_compiled_steps_match_eager_ones_and_compile_once(make_env, settings):
    *fast, compiler = compiled_engine(make_env, **settings)
    slow = engine(make_env, **settings)
    for progress in (0, 0.3, 0.6):
        assert iterate(*fast, progress) == pytest.approx(iterate(*slow, progress), rel=1e-3, abs=1e-5)
        assert (compiler.mode, compiler.graphs) == ("default", 3)  # act, estimate, learn
    assert_close(fast[1].policy.state_dict(), slow[1].policy.state_dict(), rtol=1e-3, atol=1e-4)
    assert_close(fast[1].state_dict(), slow[1].state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.traced
def test_a_rate_of_zero_freezes_compiled_weights():
    collector, ppo, _ = compiled_engine(schedule="linear")
    iterate(collector, ppo, progress=0)
    before = weights(ppo.policy)
    iterate(collector, ppo, progress=1)
    assert torch.equal(weights(ppo.policy), before)


@pytest.mark.traced
def test_pushed_weights_reach_the_compiled_actor_and_its_guard():
    collector, ppo, compiler = compiled_engine()
    assert collector.next().action.mean() < 1
    for bias in (50.0, torch.inf, torch.nan):
        ppo.policy.load_state_dict(ppo.policy.state_dict() | {"head.output.bias": torch.tensor([50.0, bias])})
        if bias == 50:
            assert collector.next().action.min() > 40
        else:
            with pytest.raises(hotlap.GuardError, match="Non-finite action at step 16, slot 0, element 1"):
                collector.next()
    assert (compiler.mode, compiler.graphs) == ("default", 1)


@pytest.mark.parametrize(("first", "second"), [("default", "off"), ("off", "default")])
@pytest.mark.traced
def test_a_run_moves_between_compiled_and_eager(first, second):
    eager = hotlap.train(Aim, **TINY, steps=128, compile="off")
    hotlap.train(Aim, **TINY, steps=64, compile=first, out="mixed")
    mixed = hotlap.resume("mixed", steps=128, compile=second, quiet=True)
    assert_close(mixed.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_second_start_builds_nothing_and_compile_time_is_kept_apart(monkeypatch, capsys):
    hotlap.train(Aim, **TINY, steps=32, compile="default")
    for builder in ("library_path", "shared_library", "torch_compile"):
        monkeypatch.setattr(inductor, builder, lambda *_: pytest.fail("the cache was missed"))
    hotlap.train(Aim, **TINY | {"quiet": False}, steps=96, compile="default", seed=5, out="run")
    assert capsys.readouterr().err.count("includes compiling") == 1
    first, *later = read_metrics("run")
    assert first["compile_seconds"] > 0 and {line["compile_seconds"] for line in later} == {first["compile_seconds"]}
    assert first["steps_per_second"] == pytest.approx(32 / first["seconds"])


@pytest.mark.slow
def test_a_compiled_run_resumes_bit_for_bit_after_kill():
    whole = hotlap.train(Aim, **TINY, steps=6400, compile="default")
    process = start(
        "train", "toys:Aim", *TINY_ARGUMENTS, "steps=6400", "compile=default", "checkpoint_seconds=0", "out=cut"
    )
    wait_for_iterations(process, "cut", 10)
    process.kill()
    assert finish(process).returncode == -signal.SIGKILL
    assert_same_state(hotlap.resume("cut", checkpoint_seconds=60, quiet=True), whole)


@pytest.mark.usefixtures("fallback_allowed")
def test_without_a_compiler_there_is_one_warning_and_an_unharmed_eager_run(tmp_path):
    arguments = ["train", "toys:Aim", *TINY_ARGUMENTS, "steps=96", "compile=default", "out=run"]
    result = finish(start(*arguments, CXX="/no/such/compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache")))
    assert result.returncode == 0
    (warning,) = result.stderr.splitlines()
    assert "continues eagerly" in warning and "C++ compiler" in warning
    assert_same_state(hotlap.load("run"), hotlap.train(Aim, **TINY, steps=96, compile="off"))


@pytest.mark.usefixtures("fallback_allowed")
def test_code_that_fails_halfway_is_undone_and_torch_compile_takes_over(monkeypatch):
    def broken(graph, inputs, mode):
        def code(tensors):
            tensors[-1].fill_(torch.nan)
            raise RuntimeError("an interface changed")

        return code

    monkeypatch.setattr(inductor, "shared_library", broken)
    total, count, compiler = torch.zeros(3), torch.zeros((), dtype=torch.float64), Compiler("default")
    step = compiler(lambda values: (total.add_(values).sum() / count.add_(2),))
    assert [step(torch.ones(3))[0].item() for _ in range(2)] == [1.5, 1.5] and count == 4
    assert (compiler.mode, compiler.graphs) == ("default", 1)
    with pytest.raises(ValueError, match="was compiled for"):
        step(torch.ones(4))


@pytest.mark.usefixtures("fallback_allowed")
def test_a_step_that_reads_the_host_runs_eagerly(caplog):
    total, compiler = torch.zeros(()), Compiler("default")
    step = compiler(lambda value: (total.add_(1 if value > 0 else -1).clone(),))
    with caplog.at_level(logging.WARNING):
        assert [step(torch.tensor(value))[0].item() for value in (1.0, 1.0, -1.0)] == [1, 2, 1]
    assert len(caplog.records) == 1


def test_no_other_test_can_pass_on_a_fallback(monkeypatch):
    with pytest.raises(Exception, match="data-dependent"):
        Compiler("default")(lambda value: (value + 1 if value > 0 else value,))(torch.ones(()))
    monkeypatch.setattr(inductor, "shared_library", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Compiler("default")(lambda value: (value + 7,))(torch.ones(()))


@pytest.mark.slow
def test_nor_can_a_process_that_a_test_starts():
    arguments = ["train", "toys:Aim", *TINY_ARGUMENTS, "steps=96", "compile=default"]
    result = finish(start(*arguments, CXX="/no/such/compiler"))
    assert result.returncode == 1 and "C++ compiler" in result.stderr


def test_tracing_changes_nothing_and_keeps_views_tied_to_their_base():
    flat = torch.arange(4.0)
    tail = flat[2:]

    def step(amount):
        before = tail.sum()
        flat.add_(amount)
        return before, tail.sum()

    graph, state = trace(step, [torch.tensor(1.0)], {})
    assert flat.tolist() == [0, 1, 2, 3] and len(state) == 1
    assert [value.item() for value in graph(torch.tensor(10.0), *state)] == [5, 25]
    assert flat.tolist() == [10, 11, 12, 13]


def test_a_fingerprint_changes_nothing_and_tells_steps_apart():
    def digest(step, first=1.0):
        one, two = torch.full((3,), first), torch.ones(3)
        found = fingerprint(lambda *given: (step(one, two, *given),), [shared := torch.ones(2, 3)[0], shared.view(3)])
        assert one.tolist() == [first] * 3 and two.tolist() == [1] * 3
        return found.digest

    steps = [
        lambda one, two, x, y: one.add_(x) * 2,
        lambda one, two, x, y: one.add_(y) * 2,
        lambda one, two, x, y: one.add_(x) * 3,
        lambda one, two, x, y: one.add_(x) * one,
        lambda one, two, x, y: one.add_(x) * two,
        lambda one, two, x, y: torch.add(x, two, out=one)[1:],
        lambda one, two, x, y: torch.add(x, two, out=one)[:2],
        lambda one, two, x, y: x * torch.tensor([1.0, 2, 3]),
        lambda one, two, x, y: x * torch.tensor([1.0, 2, 4]),
    ]
    assert len(set(map(digest, steps))) == len(steps)
    assert digest(steps[0]) == digest(steps[0], first=5.0)  # values are not part of it


def test_the_polynomial_elu_is_accurate_and_passes_non_finite_values_on():
    x = torch.linspace(-40, 5, 200_001)
    assert_close(elu(x).double(), torch.nn.functional.elu(x.double()), rtol=0, atol=3e-7)
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_close(elu(odd), torch.tensor([torch.nan, torch.inf, -1]), equal_nan=True)


@pytest.mark.parametrize("widths", [(5, 64, 1), (101, 128, 29), (8, 32, 2)])
def test_rewritten_gradients_match(widths):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(*widths[:2]), torch.nn.ELU(inplace=True), torch.nn.Linear(*widths[1:]))

    def step(inputs):
        return torch.autograd.grad(layers(inputs).square().mean(), list(layers.parameters()))

    inputs = torch.randn(512, widths[0])
    graph, state = trace(step, [inputs], CPU_REWRITES)
    assert_close(graph(inputs, *state), step(inputs))


@pytest.mark.parametrize("sides", [(3, 9, 7), (9, 3, 7), (9, 7, 2), (9, 7, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rewritten_thin_products_and_moved_channels_match(sides, dtype):
    def step(left, right, images):
        moved = images.contiguous(memory_format=torch.channels_last)
        return left @ right, left[0] @ right[0], torch.addmm(right[0, 0], left[0], right[0]), moved

    rows, inner, columns = sides
    shapes = ((2, rows, inner), (2, inner, columns), (64, 3, 5, 6))
    inputs = [torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).to(dtype) for shape in shapes]
    graph, state = trace(step, inputs, CPU_REWRITES)
    assert_close(graph(*inputs, *state), step(*inputs), rtol=0, atol=0)


def test_rewritten_bytes_and_few_rows_through_a_large_layer_match():
    def step(images, rows, weight):
        return images.contiguous(memory_format=torch.channels_last), torch.addmm(weight[:, 0], rows, weight.T)

    torch.manual_seed(0)
    inputs = [torch.randint(256, (2, 4, 3, 5)).byte(), *(torch.randint(-3, 4, (n, 2048)).float() for n in (8, 512))]
    graph, state = trace(step, inputs, CPU_REWRITES)
    assert "bitwise_or" in graph.code
    assert "addmm" not in graph.code
    assert_close(graph(*inputs, *state), step(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(("width", "kernel", "stride", "padding"), [(12, 4, 2, 0), (12, 4, 2, 2), (13, 3, 2, 1)])
def test_rewritten_convolution_gradients_match(width, kernel, stride, padding):
    torch.manual_seed(0)
    layer, images = torch.nn.Conv2d(3, 5, kernel, stride, padding), torch.randn(2, 9, width, 3)

    def step(images):
        images = images.detach().requires_grad_()
        return torch.autograd.grad(layer(images.permute(0, 3, 1, 2)).square().mean(), [images, *layer.parameters()])

    graph, state = trace(step, [images], CPU_REWRITES)
    assert_close(graph(images, *state), step(images))


def test_the_cache_ignores_the_temporary_folder_that_pytorch_chooses(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    assert cache.folder() == tmp_path / "hotlap"


def test_bf16_is_scoped_to_the_forward_passes():
    collector, ppo = engine(Scripted, accel=Accelerator(precision="bf16"))
    seen = set()
    ppo.policy.actor.register_forward_hook(lambda *call: seen.add(call[-1].dtype))
    metrics = iterate(collector, ppo)
    assert seen == {torch.bfloat16} and not torch.is_autocast_enabled("cpu")
    assert weights(ppo.policy).dtype == torch.float32
    assert metrics == pytest.approx(iterate(*engine(Scripted)), rel=0.05, abs=0.02)


def test_auto_follows_from_shapes_and_hardware(monkeypatch):
    small = hardware.Workload(acts=6_400, updates=2_000, rows=256, multiplies=9_000, activations=256)
    large = hardware.Workload(acts=24_000, updates=20_000, rows=6_144, multiplies=47_000, activations=512)
    mlp = dataclasses.replace(small, mlp=True)
    monkeypatch.setenv(hardware.EAGER_VARIABLE, "1")
    assert hardware.choose_compile_mode("auto", "cpu", mlp) == "off"
    monkeypatch.delenv(hardware.EAGER_VARIABLE)
    for device, expected in (("cpu", ["off", "kernels", "kernels"]), ("cuda", ["off", "default", "off"])):
        assert [hardware.choose_compile_mode("auto", device, work) for work in (small, large, mlp)] == expected
    sets = [dataclasses.replace(large, mlp=True, set_elements=count) for count in (32, 33)]
    assert [hardware.choose_compile_mode("auto", "cpu", work) for work in sets] == ["kernels", "default"]
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert {hardware.choose_compile_mode("auto", "cpu", work) for work in (large, mlp)} == {"off"}
    assert hardware.choose_threads("auto", small, cores=8) == 1
    for capable, expected in ((True, ["fp32", "bf16"]), (False, ["fp32", "fp32"])):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda capable=capable: {"avx512_bf16": capable})
        assert [hardware.choose_precision("auto", "cpu", work) for work in (small, large)] == expected


@pytest.mark.parametrize(("make_env", "settings"), [(Aim, {}), (Echo, {}), (Everything, EVERYTHING)])
def test_every_tensor_is_made_on_the_runs_device(make_env, settings):
    """With another default device, a tensor made without naming one breaks here as it would on a GPU."""
    collector, ppo = engine(make_env, schedule="adaptive", **settings)
    expected = iterate(*engine(make_env, schedule="adaptive", **settings))
    with torch.device("meta"):
        metrics = ppo.run_iteration(collector.next(), 0.0)
    assert {name: float(value) for name, value in metrics.items()} == expected


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("mode", ["off", "default"])
def test_cuda_learns_and_resumes(mode, precision, caplog):
    hotlap.train(Echo, algo={"horizon": 16}, steps=1500, device="cuda", compile=mode, precision=precision, out="run")
    assert hotlap.resume("run", steps=3000).act([-1, 0, 1]).tolist() == [-1, 0, 1]
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize(
    ("model", "encoder", "expected"),
    [
        ({}, None, (True, False)),
        ({}, lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 4), nn.LayerNorm(4), nn.Tanh()), (True, False)),
        ({}, lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.Flatten()), (False, False)),
        ({"memory": "gru"}, None, (False, False)),
        ({"sets": {"groups": ["obs"]}}, None, (True, 3)),
    ],
)
def test_auto_tells_an_mlp_from_other_networks(model, encoder, expected):
    spec = hotlap.Spec(
        slots=2, observations={"obs": hotlap.Group(shape=(3, 4))}, action=hotlap.DiscreteAction(classes=2)
    )
    named = {"encoder": "own:Encoder", "encoder_groups": ["obs"]} if encoder else {}
    policy = Policy(spec, hotlap.ModelConfig(**model, **named), encoder)
    assert (is_mlp(policy), largest_set(policy)) == expected
