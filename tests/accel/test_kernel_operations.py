"""Each operation of the generated kernels against eager PyTorch's, forward and backward."""

import itertools
import math
import operator
from functools import partial

import pytest
import torch
from helpers import slow
from kernel_checks import SPECIAL, built, flags, listed, normal, require_same, seeded, special, whole, with_gradients
from torch import distributions as dist
from torch.nn import functional as F

from hotlap.accel.kernels import recording
from hotlap.accel.kernels.composites import BY_PYTORCH, COMPOSITES
from hotlap.accel.kernels.lowering import LOWERED

aten = torch.ops.aten


def unary(names, among=torch):
    return {name: lambda x, *_, f=getattr(among, name): f(x) for name in names.split()}  # noqa: B008


def binary(names):
    return {name: lambda x, y, *_, f=getattr(torch, name): f(x, y) for name in names.split()}  # noqa: B008


def differentiated(cases):
    return {name: with_gradients(case) for name, case in cases.items()}


SMOOTH = {
    **unary("neg reciprocal abs sqrt rsqrt exp expm1 log log1p log2 log10 tanh erf sigmoid relu square sign"),
    **unary("sin cos tan asin acos atan atanh floor ceil trunc round nan_to_num"),
    **unary("elu selu silu mish softplus logsigmoid leaky_relu hardtanh relu6 softsign", F),
    **binary("add sub mul div maximum minimum rsub atan2 remainder xlogy"),
    **{f"pow {n}": lambda x, y, z, n=n: x**n for n in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5)},
    "powers of tensors": lambda x, y, z: (x**y, 2**x),
    "alpha": lambda x, y, z: (x.add(y, alpha=2), x.sub(y, alpha=0.5), torch.rsub(x, 2, alpha=3), x.add(2, alpha=3)),
    "numbers": lambda x, y, z: (1 - x, 2 / y, z / 3, x % 0.75, x.fmod(-2), torch.xlogy(2, y), torch.xlogy(x, 0.5)),
    "addcmul": lambda x, y, z: (x.addcmul(y, z), x.addcmul(y, z, value=-0.5)),
    "addcdiv": lambda x, y, z: x.addcdiv(y, z, value=2),
    "clamp": lambda x, y, z: (x.clamp(-1, 0.5), x.clamp(1, -1), x.clamp_min(0), x.clamp_max(0), x.clamp(y, z)),
    "where": lambda x, y, z: (torch.where(x > y, y, z), torch.where(z > 0, 1.5, x), x.masked_fill(y > 0, -math.inf)),
    "elu with settings": lambda x, y, z: (F.elu(x, 0.5), F.elu_(y * 1), F.elu_(z * 1, 2.0)),
    "softplus with settings": lambda x, y, z: F.softplus(x, 2, 1.5),
    "nan_to_num with settings": lambda x, y, z: x.nan_to_num(1, 2, 3),
    "mse": lambda x, y, z: F.mse_loss(x, y, reduction="none"),
    "huber": lambda x, y, z: F.huber_loss(x, y, reduction="none", delta=0.7),
    "smooth_l1": lambda x, y, z: F.smooth_l1_loss(x, y, reduction="none", beta=0.7),
    "lerp": lambda x, y, z: (x.lerp(y, 0.01), x.lerp(y, 0.9), x.lerp(y, z)),
    "logaddexp": lambda x, y, z: torch.logaddexp(x, y),
    "binary cross-entropy": lambda x, y, z: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
}
STEPPED = {
    **unary("sgn isnan isinf isfinite logical_not"),
    **binary("eq ne lt le gt ge fmod floor_divide logical_and logical_or logical_xor"),
    "hardshrink": lambda x, y, z: F.hardshrink(x),
    "floored": lambda x, y, z: (x.div(y, rounding_mode="floor"), x // 0.75, torch.remainder(2.5, x)),
    "logic": lambda x, y, z: ((x > 0) & (y > 0), (x > 0) | ~(y > 0), (x > 0) ^ (z > 0), (x > 0) == (y > 0)),
    "casts": lambda x, y, z: (x.bool(), (x > 0).float(), x.double(), x.nan_to_num(0, 9, -9).long(), (x > y).long()),
}
# At an infinity, PyTorch's own result for this depends on the CPU.
GELU = {"gelu": lambda x, y, z: F.gelu(x)}


def three(make, *shape, **options):
    return lambda: [make(*shape, **options) for _ in range(3)]


def every_pairing(dtype=torch.float32):
    return torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 3)[torch.randperm(len(SPECIAL) ** 3)].T.clone()


def spread(*shape, dtype):
    return 2 * normal(*shape, dtype=dtype)


ROWS = {
    "sum": lambda x, y: (x.sum(), x.sum(0), x.sum((0, 2), True), x.sum(-1), x.sum(1, dtype=torch.float64)),
    "mean": lambda x, y: (x.mean(), x.mean(1), x.mean((-1, 0), True), x.nansum(1), x.nanmean(-1)),
    "amax": lambda x, y: (x.amax(1), x.amin((0, 2)), x.max(), x.min()),
    "max": lambda x, y: (*x.max(-1), *x.min(1, True), x.argmax(), x.argmin(0), x.argmax(keepdim=True)),
    "any": lambda x, y: ((x > 1).any(), (x > -1).all(-1), (x > 1).any(0, True), (x > 0).sum(1), x.all((0, 1))),
    "var": lambda x, y: (x.var(), x.std(-1), x.var((0, 1), correction=0, keepdim=True), x.std(1, False)),
    "var_mean": lambda x, y: (
        *torch.var_mean(x, 1, correction=0),
        *torch.std_mean(y),
        *torch.std_mean(x, 0, True, True),
    ),
    "softmax": lambda x, y: (x.softmax(-1), y.softmax(0)),
    "log_softmax": lambda x, y: (x.log_softmax(-1), y.log_softmax(1)),
    "logsumexp": lambda x, y: (x.logsumexp(-1), y.logsumexp((0, 1), True)),
    "norm": lambda x, y: (x.norm(), y.norm(1, -1), F.normalize(x, dim=-1), F.cosine_similarity(x, y, -1)),
    "layer_norm": lambda x, y: (F.layer_norm(x, x.shape[-1:], y[0, 0], y[1, 1]), F.layer_norm(y, y.shape[1:])),
    "rms_norm": lambda x, y: F.rms_norm(x, x.shape[-1:], y[0, 0]),
    "cumsum": lambda x, y: (x.cumsum(-1), y.cumsum(0), (x > 0).cumsum(1)),
    "sort": lambda x, y: (*x.sort(stable=True), *y.sort(dim=1, descending=True, stable=True)),
    "topk": lambda x, y: (x.topk(3).values, y.topk(2, 1, False).values),
    "losses": lambda x, y: [
        loss(x, y, reduction=how)
        for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.l1_loss)
        for how in ("mean", "sum")
    ],
}
PRODUCTS = {
    "vectors": lambda x, y: (x[0, 0] @ y[0, 0], x[0] @ y[0, 0], x[0, :, 0] @ y[0], torch.outer(x[0, 0], y[0, :, 0])),
    "linear": lambda x, y: (F.linear(x[0], y[0], y[1, :, 0]), F.linear(x, y[1])),
    "batched": lambda x, y: (torch.baddbmm(y[:, :1, :5], x, y.mT), torch.einsum("bij,bik->bjk", x, y)),
}
MOVES = {
    "cat": lambda x, y: (torch.cat([x, y[:, :2], x[:, :0]], 1), torch.cat([x[0], x.new_zeros(0), y[0].double()])),
    "stack": lambda x, y: (torch.stack([x, y], -1), torch.stack([x.sum(), y[0, 0, 0]])),
    "slices": lambda x, y: (x[1], x[:, 1::2, 3:], y[..., -1], x[0].diagonal(), *y.split(7, -1), *x.unbind(0)),
    "reshape": lambda x, y: (x.mT.reshape(-1), y.permute(2, 0, 1).contiguous(), x[:, :1].expand(-1, 4, -1)),
    "flip": lambda x, y: (x.flip(-1), y.flip(0, 1) + x, x.roll(2), y.roll((-20, 1), (-1, 0))),
    "repeat": lambda x, y: (x.repeat(1, 2, 1), y[0, 0].repeat(2, 2), x[0].repeat_interleave(2, 0)),
    "pad": lambda x, y: (F.pad(x, (1, 2), value=3.0), F.pad(y, (-1, 2, 0, -2))),
    "fills": lambda x, y: (
        *(torch.zeros(3), torch.ones(2, dtype=torch.bool), torch.full((2,), 7), torch.scalar_tensor(2.5)),
        *(torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, -math.inf)),
        *(x.new_zeros(2), x.new_ones(2), x.new_full((2,), 0.1), torch.tensor([1.0, 2.0]).add_(x[0, 0, :2].detach())),
    ),
    "unfilled": lambda x, y: (
        *(torch.empty(3).fill_(2), torch.empty_like(x).copy_(y), x.new_empty(3).zero_()),
        *(torch.empty_strided((2, 3), (1, 2)).fill_(x[0, 0, 0]), x.new_empty_strided((2,), (3,)).fill_(1)),
    ),
    "tables": lambda x, y: (torch.arange(19) * x, torch.linspace(-1, 1, 19) + y, torch.eye(5) @ x[0]),
}


def two_blocks(make=normal):
    return [make(3, 5, 19), make(3, 5, 19)]


LOOKUPS = {
    "gather": lambda x, y, i: (x.gather(1, i), x.gather(0, i[:4]), x.take_along_dim(i[:, :1], 1)),
    "scatter": lambda x, y, i: (x.scatter(1, i[:, :1], y[:, :1]), x.scatter(1, i, 2.0), x.scatter_add(0, i, y[:, :3])),
    "index_select": lambda x, y, i: (x.index_select(0, i[:, 0]), y.index_select(-1, i[0].int())),
    "index_add": lambda x, y, i: x.index_add(0, i[:, 0], y, alpha=2),
    "index_fill": lambda x, y, i: x.index_fill(-1, i[0] - 3, 2.0),
    "index_copy": lambda x, y, i: x.index_copy(0, (i[0, 0] + torch.arange(3)) % 9, y[:3]),
    "index": lambda x, y, i: (x[i], x[:, -i[0]], y[torch.arange(9), i[:, 0]], x[i[:, :1], i - 7], x[[0, 2]]),
    "index_put": lambda x, y, i: (x.index_put((torch.arange(9), i[:, 0]), y[:, 0]), x.index_put((i,), y[0], True)),
    "masked": lambda x, y, i: (
        x.index_put((y > 0,), torch.tensor(-1.0)),
        x.index_put((i[:, 0] > 3,), torch.tensor(2.0), True),
    ),
    "embedding": lambda x, y, i: (F.embedding(i, x), F.embedding(i[:, 0], y, padding_idx=2)),
    "one_hot": lambda x, y, i: (F.one_hot(i, 8), F.one_hot(i[:, 0], num_classes=7) * x),
    "cross-entropy": lambda x, y, i: (
        *(F.cross_entropy(x, i[:, 0], reduction=how, ignore_index=2) for how in ("none", "mean", "sum")),
        F.cross_entropy(x, i[:, 1], y[0].detach().abs(), label_smoothing=0.1),
        F.cross_entropy(x, y.softmax(-1)),
        F.cross_entropy(x[0], i[0, 0]),
        F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
        F.binary_cross_entropy_with_logits(x, y.sigmoid(), y[0].detach().abs(), pos_weight=y[1].detach().abs()),
    ),
}


def tables():
    return [normal(9, 7), normal(9, 7), whole(0, 7, 9, 3)]


def described(kind, value, *pairs):
    one, other = (kind(**parameters, validate_args=False) for parameters in pairs)
    return one.log_prob(value), one.entropy(), dist.kl_divergence(one, other)


def squashed(x, y, i):
    base = dist.Independent(dist.Normal(x, y.exp(), validate_args=False), 1, validate_args=False)
    return dist.TransformedDistribution(base, dist.TanhTransform(), validate_args=False).log_prob((x + y).tanh() * 0.9)


DISTRIBUTIONS = {
    "Normal": lambda x, y, i: described(dist.Normal, y, {"loc": x, "scale": y.exp()}, {"loc": y, "scale": 1.5}),
    "Categorical": lambda x, y, i: described(dist.Categorical, i[:, 0], {"logits": x}, {"probs": y.abs()}),
    "Bernoulli": lambda x, y, i: described(dist.Bernoulli, (y > 0).float(), {"logits": x}, {"logits": y}),
    "squashed Normal": squashed,
}


def changed(change):
    """Make the changes in place to a copy, and return that."""

    def case(x, y):
        change(copy := x * 1, y)
        return copy

    return case


IN_PLACE = {
    "whole": changed(lambda x, y: x.add_(y).mul_(2).clamp_(-1, 3).relu_()),
    "a slice": changed(lambda x, y: (x[:, 1::2].mul_(3), x[1].sub_(y[0]), x[..., 4].zero_(), x.mT[0, 2:9].fill_(2))),
    "assigned": changed(lambda x, y: (operator.setitem(x, 0, y[1, 0]), operator.setitem(x, y > 1, 0.0))),
    "shifted": changed(lambda x, y: x[:, 1:].copy_(x[:, :-1].clone())),
    "flipped": changed(lambda x, y: x.copy_(x.flip(-1))),
    "transposed": changed(lambda x, y: x[0, :, :5].copy_(x[0, :, :5].T.clone())),
    "interleaved": changed(lambda x, y: x[..., 1::2].copy_(x[..., :-1:2])),
    "masked": changed(lambda x, y: x[1:].masked_fill_(y[1:] > 0, 5)),
    "an earlier view": lambda x, y: [(view := (copy := x * 1)[1]) + 0, copy.add_(y), view],
    "an earlier copy": lambda x, y: [(kept := (copy := x * 1).clone()) + 0, copy[1].add_(y[0]), kept],
    "a changed copy": lambda x, y: [(copy := x * 1).clone()[1].add_(y[0]), copy],
}
WITHOUT_GRADIENTS = {
    "out": changed(lambda x, y: (torch.mul(y[0], y[1], out=x[2]), torch.sum(y, 0, out=x[0]))),
    "rows": changed(lambda x, y: x.index_copy_(1, y[0, :, 0].argmax().view(1), y[:, :1])),
    "lists": changed(
        lambda x, y: (
            torch._foreach_lerp_([x[0], x[1]], [y[1], y[2]], 0.1),
            torch._foreach_mul_([x[0], x[2]], 0.5),
            torch._foreach_add_([x[1]], [y[0]], alpha=2),
            torch._foreach_copy_([x[2, 0]], [y[0, 0]]),
        )
    ),
}

GROUPS = {
    "elementwise": (differentiated(SMOOTH | GELU) | STEPPED, three(spread, 37, dtype=torch.float32)),
    "elementwise, not finite": (SMOOTH | STEPPED, every_pairing),
    "rows": (differentiated(ROWS), two_blocks),
    "moves": (differentiated(PRODUCTS | MOVES), two_blocks),
    "lookups": (differentiated(LOOKUPS), tables),
    "distributions": (differentiated(DISTRIBUTIONS), tables),
    "in place": (differentiated(IN_PLACE) | WITHOUT_GRADIENTS, two_blocks),
}


@pytest.mark.parametrize("group", GROUPS)
def test_operations_match_eager_ones(group):
    require_same(*GROUPS[group], rtol=1e-4)


def test_no_operation_is_left_out(monkeypatch):
    seen, dispatch = set(), recording._Recorder.__torch_dispatch__

    def noting(self, op, *others):
        seen.update((name := op.overloadpacket.__name__, name.removesuffix("_")))
        return dispatch(self, op, *others)

    monkeypatch.setattr(recording._Recorder, "__torch_dispatch__", noting)
    for cases, make in GROUPS.values():
        for case in cases.values():
            recording.record(lambda *arguments, case=case: listed(case(*arguments)), seeded(make, 0))
    assert sorted({*COMPOSITES, *BY_PYTORCH, *LOWERED} - seen) == []


@pytest.mark.slow
def test_elementwise_operations_in_float64():
    cases = differentiated(SMOOTH | GELU) | STEPPED
    require_same(cases, three(spread, 37, dtype=torch.float64), rtol=1e-10, atol=1e-12)
    require_same(SMOOTH | STEPPED, partial(every_pairing, torch.float64), rtol=1e-10, atol=1e-12)


@pytest.mark.slow
def test_gradients_at_corners_and_at_what_is_not_finite():
    # The slope of PyTorch's own ELU at NaN, once that has run in place, depends on where in the tensor it is.
    require_same(differentiated({k: v for k, v in SMOOTH.items() if k != "elu with settings"}), every_pairing)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.03, 0.5])
def test_rows_with_ties_and_with_what_is_not_finite(share):
    def sprinkled(*shape):
        return torch.where(torch.rand(shape) < share, special(*shape), whole(-3, 4, *shape).float())

    def loosely(case):
        """PyTorch's running moments turn some infinities into NaN."""
        return lambda x, y: [each.nan_to_num(0, 0, 0) + 99 * ~each.isfinite() for each in case(x, y)]

    moments = {name: loosely(ROWS[name]) for name in ("var_mean", "layer_norm")}
    require_same(ROWS | moments | PRODUCTS | MOVES, partial(two_blocks, sprinkled))


LAYOUTS = {
    "transposed": lambda: normal(19, 5, 3).permute(2, 1, 0),
    "strided": lambda: normal(4, 11, 60)[1:, 1::2, 2:59:3],
    "expanded": lambda: normal(3, 1, 19).expand(3, 5, 19),
    "overlapping": lambda: normal(3, 27).unfold(1, 19, 2),
    "float64": lambda: normal(3, 5, 19, dtype=torch.float64),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operations_on_any_layout(layout):
    cases = {name: case for name, case in (ROWS | PRODUCTS | MOVES).items() if name != "tables"}
    if layout in ("float64", "expanded"):  # The one can't be sorted, and the other is all ties.
        del cases["sort"], cases["topk"]
    require_same(differentiated(cases), lambda: [LAYOUTS[layout](), LAYOUTS[layout]()], rtol=1e-4)


def test_arguments_of_any_layout_and_broadcasting():
    def make():
        shapes = [(), (1,), (19,), (5, 1), (3, 1, 19), (0, 1, 1)]
        return [*(layout() for layout in LAYOUTS.values()), *(normal(*shape) for shape in shapes), flags(19, 5).T]

    cases = {
        "themselves": lambda *given: given,
        "with the first": lambda x, *others: [x * each - 1 for each in others if each.numel()],
        "with one another": lambda *given: [a + b for a, b in itertools.pairwise(given[5:9])],
        "summed": lambda *given: [each.sum(-1) for each in given],
    }
    require_same(cases, make)


def test_empty_tensors_and_those_with_no_dimensions():
    cases = {
        "empty": lambda e, s, x: (e.exp() + 1, e.sum(), e.sum(0), e.mean(), e.amax(1), e.softmax(1), e.flip(0)),
        "empty products": lambda e, s, x: (e @ x.T, e.T @ e, torch.cat([e, x]), e.cumsum(0), x[e[:, 0].long()]),
        "single": lambda e, s, x: (s.sum(), s.mean(0), s.amax(), s.softmax(0), s.argmax(), s.flip(0), s.logsumexp(0)),
        "of length 1": lambda e, s, x: (x[:1].sum(0), x[:1].var(0), x[:1] @ x[:1].T, x[:, :1] @ x[:1], *x[:1].max(0)),
    }
    with pytest.warns(UserWarning, match="degrees of freedom"):
        require_same(cases, lambda: [normal(0, 3), normal(), normal(4, 3)])


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64]
ON_TWO_TYPES = {
    **binary("add sub mul div maximum minimum eq lt ge bitwise_and bitwise_xor logical_or rsub"),
    "by what is not 0": lambda x, y: (x % (z := y.masked_fill(y == 0, 3)), x // z, x.fmod(z)),
    "alpha": lambda x, y: (x.add(y, alpha=3), x.addcmul(y, y, value=3)),
    "where": lambda x, y: (torch.where(x > 0, x, y), x.masked_fill(x > 1, 1.0), x.clamp(min=y)),
    "cast": lambda x, y: (x.abs().to(y.dtype) if x.is_floating_point() else x.to(y.dtype), torch.cat([x, y.view(-1)])),
}
ON_ONE_TYPE = {
    **unary("neg abs sign sqrt exp sigmoid square isnan isinf floor bitwise_not sum any argmax nan_to_num"),
    "a float minus": lambda x, y: 1.0 - x,
    "a whole number minus": lambda x, y: 1 - x,
    "numbers": lambda x, y: (x + 1, x * 0.5, x > 0.5, x == 1, x + True, x / 2, x.clamp(0.5, 7), x**2, x**0.5, x**5),
    "far numbers": lambda x, y: (x < 300, x == -1, x > 2**40, x * 1e-50),
    "reduced": lambda x, y: (x.amax(), x.amin(), x.cumsum(0), x.sum(dtype=torch.float64), x.all(0), x.logsumexp(0)),
    "products": lambda x, y: (x @ x, x.expand(2, -1) @ x, x[:, None] @ x[None]),
    "hardtanh": lambda x, y: F.hardtanh(x, -0.5, 2.5),
}


def eager_takes(case, arguments):
    try:
        case(*arguments)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("first", [torch.uint8, *(slow(each) for each in DTYPES if each != torch.uint8)], ids=str)
def test_types_promote_as_they_do_eagerly(first):
    def make():
        def of(dtype, *shape):
            return flags(*shape) if dtype == torch.bool else (40 * normal(*shape)).clamp(-120, 120).long().to(dtype)

        return [of(first, 21), *(of(dtype, *shape) for shape in ((21,), ()) for dtype in DTYPES)]

    x, *others = seeded(make, 0)
    cases = {
        f"{name} with {y.dtype} {list(y.shape)}": lambda x, *others, case=case, n=n: case(x, others[n])
        for name, case in (ON_ONE_TYPE | ON_TWO_TYPES).items()
        for n, y in enumerate(others)
        if (n == 0 or name in ON_TWO_TYPES) and eager_takes(case, (x, y))
    }
    require_same(cases, make)


def test_large_whole_numbers_stay_exact():
    cases = {
        "arithmetic": lambda x: (x + 1, 1 - x, x * 3, x // 7, x % -1000, x.sum(), x.cumsum(0), x.clamp(max=2**60 + 1)),
        "extremes": lambda x: (x.amax(), x.amin(), x.argmax(), x == x + 1, x.masked_fill(x > 0, 0.0)),
        "rounded": lambda x: (x.floor(), x.ceil(), x.round(), x.trunc()),
    }
    require_same(cases, lambda: [whole(-(2**61), 2**61, 21)], rtol=0, atol=0)


def test_vector_maths_is_accurate_over_the_whole_range():
    """Every 4,099th float32 is tried, and the error is counted in units of the last place of the right result."""
    x = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    limits = {torch.exp: 2, torch.expm1: 3, torch.log: 3, torch.log1p: 5, torch.tanh: 4, torch.sigmoid: 3}
    limits |= {F.elu: 2, torch.sqrt: 0.5, torch.erf: 16, F.softplus: 6, F.logsigmoid: 6}
    found = built(lambda x: [function(x) for function in limits], [x])([x])
    errors = {}
    for function, ours in zip(limits, found, strict=True):
        right = function(x.double())
        finite = right.float().isfinite()
        torch.testing.assert_close(ours[~finite], right[~finite].float(), equal_nan=True)
        # Subnormal results need only be that small.
        last_place = torch.where(right.abs() < 2**-126, 2**-126, (right.abs().log2().floor() - 23).exp2())
        errors[function] = ((ours - right).abs() / last_place)[finite].max().item()
    assert not {function.__name__: error for function, error in errors.items() if not error <= limits[function]}
