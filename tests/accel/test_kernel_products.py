"""Matrix products, and the tiles and threads that they bring, for each kind of CPU."""

import copy
from functools import partial

import pytest
import torch
from helpers import slow
from kernel_checks import built, flags, normal, on_machine, require_same, seeded, whole, with_gradients
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from hotlap.accel.kernels import tiling
from hotlap.accel.kernels.machine import this_machine
from hotlap.accel.kernels.recording import record
from hotlap.accel.kernels.simplifying import simplify

HERE = this_machine()
MACHINES = {
    "this": {},
    "without AMX": {"flags": tuple(flag for flag in HERE.flags if "AMX" not in flag)},
    "AVX2": {"lanes": 8, "bf16": False, "flags": ("-mavx2", "-mfma")},
    "portable": {"lanes": 4, "bf16": False, "flags": ()},
}


@pytest.fixture
def machine(request):
    """Takes a machine's name and its threads. Three threads get small tiles, so that each has several."""
    name, threads = request.param
    changes = MACHINES[name]
    if changes.get("lanes", 0) > HERE.lanes or (name == "without AMX" and changes["flags"] == HERE.flags):
        pytest.skip(f"this CPU can't stand in for the machine '{name}'")
    with on_machine(32 if threads == 3 else tiling.TILE, threads=threads, **changes):
        yield


def on_machines(*quick):
    others = [("this", 1), ("this", 2), ("this", 3), ("without AMX", 3), ("AVX2", 3), ("portable", 2)]
    chosen = [each if each in quick else slow(each) for each in others]
    return pytest.mark.parametrize("machine", chosen, indirect=True, ids=lambda each: f"{each[0]}-{each[1]}")


def small(*shape):
    """Sums of products of these are exact in float32, and each is exact in bf16, so no mistake can pass as rounding."""
    return whole(-2, 3, *shape).float()


SIDES = [(2, 2, 2), (17, 3, 5), (33, 47, 13), (130, 17, 67), (64, 64, 64), (12, 131, 49), (259, 33, 35)]


@on_machines(("this", 3))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_products_of_odd_sizes_are_exact(machine, dtype):
    def products(x, w, g, dtype):
        """These are those of a layer: forward, back to its input, and back to its weights. Then each the other way."""
        x, w, g = (x + 0).to(dtype), w.to(dtype), (g + 0).to(dtype)
        return [each.float() for each in (x @ w, g @ w.mT, x.mT @ g, w.mT @ x.mT, g.mT @ x)]

    def make():
        sides = [((), *each) for each in SIDES] + [((2,), 37, 19, 21), ((3,), 16, 32, 48), ((40,), 5, 3, 4)]
        shapes = [(*batch, *each) for batch, n, i, o in sides for each in ((n, i), (i, o), (n, o))]
        return [small(*shape) for shape in shapes]

    def step(*factors, dtype):
        return [each for at in range(0, len(factors), 3) for each in products(*factors[at : at + 3], dtype)]

    run, factors = built(partial(step, dtype=dtype), seeded(make, 0)), seeded(make, 1)
    assert_close(run(factors), step(*factors, dtype=torch.float32), rtol=0, atol=0)


@on_machines()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_is_not_finite_reaches_only_its_own_row_and_column(machine, dtype):
    def step(x, w, dtype):
        y = (x.to(dtype) @ w.to(dtype)).float()
        return [y, (x.T.to(dtype) @ y.sign().to(dtype)).float()]

    x, w = seeded(lambda: [small(75, 19), small(19, 21)], 0)
    x[74, 18], x[3, 0], w[18, 20] = torch.nan, torch.inf, -torch.inf
    found = built(partial(step, dtype=dtype), [x, w])([x, w])
    assert_close(found, step(x, w, torch.float32), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(not HERE.bf16, reason="needs a CPU with bf16")
def test_bf16_products_round_their_factors_to_nearest():
    x, w = seeded(lambda: [normal(40, 32), normal(32, 24)], 0)
    (found,) = built(lambda x, w: [(x.bfloat16() @ w.bfloat16()).float()], [x, w])([x, w])
    assert_close(found, x.bfloat16().float() @ w.bfloat16().float())
    assert (found - x @ w).abs().max() > 1e-3


LOSSES = {
    "rows apart": lambda y, valid: y.log_softmax(-1)[:, 0],
    "mean and deviation": lambda y, valid: ((y - y.mean(0)) / (y.std(0) + 0.1)).exp()[:, 1] - y[:, 0] / y.std(),
    "masked": lambda y, valid: torch.where(valid, y.square().sum(1), 0) * len(y) / valid.sum(),
    "neighbours": lambda y, valid: (y[1:] - y[:-1]).square().sum(1).cumsum(0) / len(y),
    "reversed": lambda y, valid: (y * y.flip(0) * y.roll(3, 0)).sum(1),
    "all pairs": lambda y, valid: (y @ y.T).log_softmax(1).diagonal(),
    "best row": lambda y, valid: (y - y.amax(0)).square().mean(1) + y[y[:, 0].argmax().view(1)].sum(),
    "ranked": lambda y, valid: y[:, 0].sort().values * y[:, 1] + y.topk(2).values.sum(1),
    "reshaped": lambda y, valid: y.reshape(y.shape[::-1]).softmax(0)[0].square(),
}


def trained(layers, x, valid, loss):
    """Return the loss and the gradients, and take a step along those."""
    value = loss(layers(x), valid).mean()
    gradients = torch.autograd.grad(value, list(layers.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(layers.parameters(), gradients, strict=True):
            parameter.sub_(gradient, alpha=0.01)
    return [value.detach(), *gradients]


def require_same_training(rows, widths, names):
    def make():
        inner = [nn.Linear(*widths[:2]), nn.LayerNorm(widths[1]), nn.ELU(inplace=True), nn.Linear(*widths[1:3])]
        return [nn.Sequential(*copy.deepcopy(inner), nn.Tanh(), nn.Linear(*widths[2:])) for _ in names]

    def step(networks, x, valid):
        return [
            each for net, name in zip(networks, names, strict=True) for each in trained(net, x, valid, LOSSES[name])
        ]

    ours, again, theirs = (seeded(make, 0) for _ in range(3))
    batches = [seeded(lambda: [normal(rows, widths[0]), flags(rows)], seed) for seed in range(3)]
    runs = [built(partial(step, networks), batches[0]) for networks in (ours, again)]
    for batch in batches[1:]:
        found = runs[0](batch)
        assert_close(found, step(theirs, *batch), rtol=1e-3, atol=2e-5)
        assert_close(runs[1](batch), found, rtol=0, atol=0)


@on_machines(("this", 2))
def test_training_with_as_many_rows_as_units_matches_eager_and_repeats_bit_for_bit(machine):
    require_same_training(48, (48, 48, 48, 48), ["mean and deviation"])


@pytest.mark.slow
@on_machines()
@pytest.mark.parametrize(("rows", "widths"), [(203, (5, 33, 19, 3)), (32, (32, 32, 32, 32))], ids=["odd", "square"])
def test_losses_that_mix_rows(machine, rows, widths):
    require_same_training(rows, widths, list(LOSSES))


@pytest.mark.slow
def test_a_penalty_on_a_gradient_is_differentiated_again():
    def penalty(activation):
        def case(x, first, second):
            (slope,) = torch.autograd.grad((activation(x @ first) @ second).sum(), x, create_graph=True)
            return (slope.norm(dim=1) - 1).square()

        return with_gradients(case)

    activations = [torch.tanh, torch.relu, F.elu, F.silu, F.leaky_relu, lambda y: F.layer_norm(y, [21]).sigmoid()]
    cases = dict(enumerate(map(penalty, activations)))
    require_same(cases, lambda: [normal(37, 5), normal(5, 21) / 2, normal(21, 1) / 4], rtol=1e-3, atol=1e-4)


@on_machines(("this", 3))
def test_long_vectors_are_shared_between_threads(machine):
    length = tiling.LONG_VECTOR + 1037
    cases = {
        "scaled": lambda x, keep, i: x * (x.norm() / length) + x.flip(0),
        "reduced": lambda x, keep, i: (x.amax(), x.argmin(), keep.all(), keep.any(), keep.sum(), i.amin(), i.sum()),
        "shifted": lambda x, keep, i: ((y := x * 2)[1:] - y[:-1], torch.where(keep, y, x.double()) > 0),
        "looked up": lambda x, keep, i: ((x + 1)[i], torch.zeros_like(x).scatter_add(0, i, keep.float())),
        "in place": lambda x, keep, i: x.copy_(x.roll(1)).add_(x.mean()),
    }
    require_same(cases, lambda: [normal(length), flags(length), whole(0, length, length)])


def test_a_long_sum_is_about_as_accurate_as_pytorchs():
    x = seeded(lambda: [torch.rand(1 << 21) + 1], 0)
    found = built(lambda x: [x.sum(), x.view(-1, 2).sum(0).sum(), x.view(-1, 16).mean(0).sum() * (1 << 17)], x)(x)
    assert_close(torch.stack(found).double(), x[0].double().sum().expand(3), rtol=1e-4, atol=0)


@on_machines(("this", 3))
def test_layers_over_small_sets_stay_in_their_tiles_and_give_contiguous_results(machine):
    def pooled(sets, first, bias, second):
        hidden = F.linear(sets, first, bias).relu()
        return F.linear(hidden, second).amax(1), hidden.view(len(sets), -1)

    def make():
        return normal(150, 6, 5), normal(7, 5), normal(7), normal(9, 7)

    require_same({"sets": with_gradients(pooled)}, make, atol=2e-4)
    phases = tiling.into_phases(simplify(record(pooled, make()).statements), this_machine())
    assert [(phase.rows.count, phase.rows.tile) for phase in phases if phase.rows] == [(150, tiling.SET_TILE)]
