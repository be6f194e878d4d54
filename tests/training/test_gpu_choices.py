"""What a run chooses where there are GPUs. PyTorch is only told that there are, and nothing is put on one."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import TINY, engine, iterate, tiny
from toys import Aim

import hotlap
from hotlap.accel import hardware, inductor
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.gpus import gpu_switches
from hotlap.distributed.cluster import Cluster
from hotlap.errors import ConfigError, RunError
from hotlap.experiments.jobs import Built
from hotlap.experiments.scheduling import Scheduler
from hotlap.training import assembly, launching, resolving, sources

LARGE = {"model.hidden": (512, 512), "num_envs": 16, "algo.horizon": 512, "algo.minibatches": 1}


class Decided(Exception):
    """Ends a run once its choices are known."""


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs with bf16, beside a CPU without it."""
    for name, answer in {"is_available": True, "device_count": 4, "current_device": 2}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda device: device == "cuda")
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 80e9)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: None)


def resolved(target, **settings):
    """Return a run's device and precision, and the precision in which its collectors would act."""

    def resolve(config, placement, target, policy, *others):
        config = resolving.resolve(config, placement, target, policy, *others)
        raise Decided(config.device, config.precision, resolving.resolve_acting(config, placement, policy, 1)[0])

    with mock.patch.object(assembly, "resolve", resolve), pytest.raises(Decided) as decided:
        hotlap.train(target, **settings)
    device, precision, acting = decided.value.args
    return device, precision, acting["precision"]


@pytest.mark.parametrize(
    ("target", "settings", "expected"),
    [
        ("gym:CartPole-v1", {}, ("cpu", "fp32")),
        ("gym:CartPole-v1", {"device": "cuda"}, ("cuda", "tf32")),
        ("gym:CartPole-v1", {"device": "cuda", "precision": "fp32"}, ("cuda", "fp32")),
        ("gym:CartPole-v1", {"compile": "reduce-overhead"}, ("cuda", "tf32")),
        ("gym:CartPole-v1", LARGE | {"compile": "kernels"}, ("cpu", "fp32")),
        ("gym:CartPole-v1", LARGE, ("cuda", "bf16")),
        ("batched:CartPole-v1", {}, ("cuda", "tf32")),
        ("go1-walk", {"num_envs": 8}, ("cpu", "fp32")),
    ],
)
def test_auto_keeps_a_small_network_beside_its_simulator(target, settings, expected, gpus):
    assert resolved(target, **settings)[:2] == expected


def test_collectors_act_in_the_learners_precision(gpus):
    assert resolved("gym:CartPole-v1", **LARGE, workers=1) == ("cuda", "tf32", "fp32")
    assert resolved("gym:CartPole-v1", **LARGE, workers=1, precision="bf16") == ("cuda", "bf16", "bf16")


def test_tf32_is_for_a_gpu_and_only_while_its_run_lasts():
    with pytest.raises(ConfigError, match="precision=tf32 has no effect"):
        hotlap.train(Aim, **TINY, device="cpu", precision="tf32")
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    for precision in ("tf32", "fp32"):
        with gpu_switches(precision):
            assert matmul.allow_tf32 == (precision == "tf32") and cudnn.deterministic
        assert (torch.get_float32_matmul_precision(), cudnn.deterministic) == ("highest", False)


def test_a_programs_own_use_of_the_newer_switch_is_kept():
    with gpu_switches("fp32"):  # This outer one tidies up after the test.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with gpu_switches("bf16"):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(("on_gpu", "room"), [(True, False), (False, True)])
def test_seeds_wait_for_a_gpu_only_if_they_train_on_one(on_gpu, room):
    scheduler = Scheduler(SimpleNamespace(size=8, running=[1, 2]), None, 1e12, False, gpu_jobs=2)
    scheduler._note(Built(1e9, on_gpu))
    assert scheduler._has_room() == room


def test_inductor_times_no_kernel_unless_it_is_asked_to(monkeypatch):
    asked = []
    monkeypatch.setattr(
        torch, "compile", lambda _, **choices: asked.append(choices.get("options", choices.get("mode")))
    )
    for mode in ("default", "max-autotune-no-cudagraphs"):
        inductor.torch_compile(None, [], mode)
    assert asked == [{"deterministic": True}, "max-autotune-no-cudagraphs"]


def test_torchrun_processes_that_train_apart_take_their_own_gpus(gpus, monkeypatch):
    taken = []
    monkeypatch.setattr(launching, "torchrun_world_size", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device", lambda index: nullcontext(taken.append(index)))
    for rank in (1, 7):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        resolved("gym:CartPole-v1", learners=1)
    assert taken == [1, 3]


@pytest.mark.parametrize(("visible", "given"), [(None, "2,3,0,1"), ("GPU-a,GPU-b, GPU-c", "GPU-c,GPU-a,GPU-b")])
def test_collectors_take_their_learners_gpu(visible, given, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    monkeypatch.setattr(sources, "LocalWorkerGroup", mock.Mock(side_effect=Decided))
    with pytest.raises(Decided):
        hotlap.train(Aim, **TINY, workers=1, worker_device="cuda")
    assert sources.LocalWorkerGroup.call_args.args[3] == {"CUDA_VISIBLE_DEVICES": given}


@pytest.mark.parametrize(("visible", "gpu", "index"), [("GPU-a,GPU-b", "GPU-b", 1), ("4,5", "4", 0), ("", 3, 3)])
def test_a_gpu_that_ray_names_by_uuid_is_found(visible, gpu, index):
    """This Ray is a stand-in, whose actors run in place."""

    def remote(kind):
        actor = SimpleNamespace(gpu=SimpleNamespace(remote=kind().gpu))
        return SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda: actor))

    ray = mock.Mock(remote=remote, get=lambda result, timeout: result, get_gpu_ids=lambda: [gpu])
    with (
        mock.patch.dict(sys.modules, {"ray": ray, "ray.util.scheduling_strategies": ray}),
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=visible),
        Cluster.reserved_gpu(SimpleNamespace(timeout=1)) as found,
    ):
        assert found == index


def test_a_minibatch_with_many_activations_is_taken_in_pieces():
    learned, passes = [], []
    for limit in (10**6, 200):
        (accel := Accelerator()).max_activations = limit
        collector, ppo = engine(Aim, accel=accel)
        batch_sizes = set()
        objective = ppo._objective
        ppo._objective = lambda rows, seen=batch_sizes, own=objective: seen.add(len(rows.value)) or own(rows)
        iterate(collector, ppo)
        learned.append(ppo.policy.state_dict()), passes.append(batch_sizes)
    # A row has 16 + 2 outputs in the actor and 16 + 1 in the critic, so five rows fit, and 16 make four pieces of four.
    assert passes == [{16}, {4}]
    torch.testing.assert_close(*learned, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "key"), [("ppo", "raise algo.minibatches"), ("sac", "Lower algo.batch_size")])
def test_running_out_of_memory_names_what_to_lower(name, key, monkeypatch):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free. See the docs")
    monkeypatch.setattr("hotlap.algos.base.Algorithm.run_iteration", mock.Mock(side_effect=error))
    with pytest.raises(RunError, match=f"(?s)ran out of memory.*{key}.*2.00 GiB. GPU 0 has 1 GiB free$"):
        hotlap.train(Aim, **tiny(name), steps=100)
