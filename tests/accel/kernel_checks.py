"""Comparing generated kernels with eager PyTorch. Each build takes a while, so many cases share one step."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.testing import assert_close

from hotlap.accel.kernels import kernel, machine, tiling

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, torch.inf, -torch.inf, torch.nan]


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype)


def whole(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape).to(dtype)


def flags(*shape):
    return torch.rand(shape) < 0.5


def special(*shape, dtype=torch.float32):
    return torch.tensor(SPECIAL, dtype=dtype)[whole(0, len(SPECIAL), *shape)]


def seeded(make, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return list(make())


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def with_gradients(function):
    """Add the gradients of the float arguments to the results. Each element of a result has its own weight."""

    def differentiated(*arguments):
        arguments = [each.detach().requires_grad_(each.is_floating_point()) for each in arguments]
        results = listed(function(*arguments))
        smooth = [each for each in results if each.requires_grad]
        weights = [torch.linspace(-1, 2, each.numel(), dtype=each.dtype).view(each.shape) for each in smooth]
        wanted = [each for each in arguments if each.requires_grad]
        # Given the weights as `grad_outputs`, autograd would take a second to import SymPy.
        loss = sum((each * weight).sum() for each, weight in zip(smooth, weights, strict=True))
        gradients = torch.autograd.grad(loss, wanted, allow_unused=True) if smooth else ()
        return [each.detach() for each in (*results, *gradients) if each is not None]

    return differentiated


def built(step, arguments):
    """Return the step's kernel, with NaN in all its working memory, so that reading what was never written shows."""
    made = kernel.Kernel(step, arguments)
    made._memory.fill_(255)
    return made


def require_same(cases, make, rtol=2e-5, atol=2e-5):
    """Check functions of the tensors from `make`, given by name. The kernel runs on other values than it recorded."""
    names = []

    def step(*arguments):
        results = {name: listed(case(*arguments)) for name, case in cases.items()}
        names[:] = [f"{name}, result {n}" for name, each in results.items() for n in range(len(each))]
        return [result for each in results.values() for result in each]

    run, faults = built(step, seeded(make, 0)), {}
    for seed in (1, 2):
        ours, theirs = seeded(make, seed), seeded(make, seed)
        found, expected = run(ours) + ours, step(*theirs) + theirs
        for name, one, other in zip(names + [f"argument {n}" for n in range(len(ours))], found, expected, strict=True):
            try:
                assert_close(one, other, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as error:
                faults[name] = f"{name}: {' '.join(str(error).split())}"
    assert not faults, "\n".join(faults.values())
    return run


@contextmanager
def on_machine(tile=tiling.TILE, **changes):
    """Generate kernels for this machine with those fields changed. Its threads share even the smallest work."""
    with (
        mock.patch.object(kernel, "this_machine", return_value=machine.this_machine()._replace(**changes)),
        mock.patch.multiple(tiling, TILE=tile, STEPS_PER_THREAD=1, FEWEST_ROWS=1),
    ):
        yield
