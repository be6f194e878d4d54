"""The operations that are recorded as several simpler ones. Those fuse again, so splitting them costs nothing.

Each function has the name and the arguments of an ATen operator. It returns NotImplemented for a case that
`recording` should try itself.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Dims = list[int] | int | None

COMPOSITES: dict[str, Callable[..., Any]] = {
    "lift_fresh": lambda x: x.clone(),  # The step may change this constant, and the next call needs it as it was.
    "fill": lambda x, value: (
        torch.empty_like(x).copy_(value) if isinstance(value, Tensor) else torch.full_like(x, value)
    ),
    "zero": torch.zeros_like,
    "add": lambda x, y, alpha=1: NotImplemented if alpha == 1 else x + alpha * _promoted(y, x),
    "sub": lambda x, y, alpha=1: NotImplemented if alpha == 1 else x - alpha * _promoted(y, x),
    "rsub": lambda x, y, alpha=1: torch.sub(y, x, alpha=alpha),
    "addcmul": lambda x, y, z, value=1: x + (_promoted(y, x) if value == 1 else value * _promoted(y, x)) * z,
    "addcdiv": lambda x, y, z, value=1: x + value * _promoted(y, z) / z,
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x: NotImplemented if x.is_floating_point() else x.clone()),
    "round": lambda x, **digits: NotImplemented if x.is_floating_point() or digits else x.clone(),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "logaddexp": lambda x, y: torch.stack(torch.broadcast_tensors(x, y)).logsumexp(0),
    "sign": lambda x: x.clone() if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "sgn": lambda x: x.sign(),
    "isnan": lambda x: x != x,
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "logical_xor": lambda x, y: x.bool() ^ y.bool(),
    "logical_not": lambda x: ~x.bool(),
    "clamp_min": lambda x, low: x.clamp(min=low),
    "clamp_max": lambda x, high: x.clamp(max=high),
    "masked_fill": lambda x, mask, value: torch.where(mask, x.new_empty(()).fill_(value), x),
    "hardshrink": lambda x, limit=0.5: torch.where(x.abs() <= limit, 0, x),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high).to(x.dtype),
    "hardtanh_backward": lambda grad, x, low, high: torch.where((x <= low) | (x >= high), 0, grad),
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: torch.where(x > 0, grad, grad * slope),
    "silu": lambda x: x * x.sigmoid(),
    "silu_backward": lambda grad, x: grad * (gate := x.sigmoid()) * (1 + x * (1 - gate)),
    "mish": lambda x: x * aten.softplus(x).tanh(),
    "mish_backward": lambda grad, x: grad * ((gate := aten.softplus(x).tanh()) + x * x.sigmoid() * (1 - gate * gate)),
    "softplus": lambda x, beta=1, limit=20: torch.where(x * beta > limit, x, (x * beta).exp().log1p() / beta),
    "softplus_backward": lambda grad, x, beta, limit: torch.where(x * beta > limit, grad, grad * (x * beta).sigmoid()),
    "log_sigmoid_forward": lambda x: (x.clamp(max=0) - (-x.abs()).exp().log1p(), torch.zeros_like(x)),
    "log_sigmoid_backward": lambda grad, x, _: grad * (-x).sigmoid(),
    "mse_loss": lambda x, y, how=1: _reduced((x - y).square(), how),
    "mse_loss_backward": lambda grad, x, y, how: _spread(grad, x, how) * 2 * (x - y),
    "huber_loss_backward": lambda grad, x, y, how, delta: _spread(grad, x, how) * (x - y).clamp(-delta, delta),
    "_softmax": lambda x, dim, _: (powers := (x - x.amax(dim, True)).exp()) * powers.sum(dim, True).reciprocal(),
    "_softmax_backward_data": lambda grad, y, dim, dtype: (y * (grad - (grad * y).sum(dim, True))).to(dtype),
    "_log_softmax": lambda x, dim, _: (below := x - x.amax(dim, True)) - below.exp().sum(dim, True).log(),
    "_log_softmax_backward_data": lambda grad, y, dim, dtype: (grad - y.exp() * grad.sum(dim, True)).to(dtype),
    "any": lambda x, dim=None, keepdim=False: _truth(torch.amax, x, dim, keepdim),
    "all": lambda x, dim=None, keepdim=False: _truth(torch.amin, x, dim, keepdim),
    "argmax": lambda x, dim=None, keepdim=False: _first_extreme(torch.amax, x, dim, keepdim),
    "argmin": lambda x, dim=None, keepdim=False: _first_extreme(torch.amin, x, dim, keepdim),
    "max": lambda x, *dim: (x.amax(*dim), x.argmax(*dim)) if dim else x.amax(),
    "min": lambda x, *dim: (x.amin(*dim), x.argmin(*dim)) if dim else x.amin(),
    "nansum": lambda x, dim=None, keepdim=False, dtype=None: torch.where(x != x, 0, x).sum(dim, keepdim, dtype=dtype),
    "std": lambda x, *dim, **options: aten.var.correction(x, *dim, **options).sqrt(),
    "var_mean": lambda x, dim=None, keepdim=False, **how: (var(x, dim, keepdim=keepdim, **how), x.mean(dim, keepdim)),
    "std_mean": lambda x, *dim, **options: ((both := aten.var_mean.correction(x, *dim, **options))[0].sqrt(), both[1]),
    "dot": lambda x, y: (x * y).sum(dtype=x.dtype),
    "mv": lambda x, y: (x * y).sum(-1, dtype=x.dtype),
    "addmm": lambda bias, x, y, beta=1, alpha=1: x @ y + bias if beta == alpha == 1 else NotImplemented,
    "baddbmm": lambda bias, x, y, beta=1, alpha=1: x.bmm(y) + bias if beta == alpha == 1 else NotImplemented,
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "scatter": lambda x, *others, **options: x.clone().scatter_(*others, **options),
    "scatter_add": lambda x, *others: x.clone().scatter_add_(*others),
    "index_select": lambda x, dim, index: x.gather(dim, _along(index, x, dim)),
    "index_copy_": lambda x, dim, index, values: x.scatter_(dim, _along(index, x, dim), values),
    "index_copy": lambda x, *others: x.clone().index_copy_(*others),
    "index_fill": lambda x, dim, index, value: index_put(
        x, [*[None] * (dim % x.ndim), index], x.new_empty(()).fill_(value)
    ),
    "index_add": lambda x, dim, index, values, alpha=1: x.scatter_add(dim, _along(index, x, dim), alpha * values),
}
# PyTorch's own kernels for these call other operators and read no memory, so they are recorded as they run.
BY_PYTORCH = {"isinf", "repeat", "constant_pad_nd", "slice_backward", "diagonal_backward", "embedding"}
BY_PYTORCH |= {"binary_cross_entropy_with_logits", "_foreach_lerp_", "_foreach_add_", "_foreach_mul_", "_foreach_copy_"}


def composite(function: Callable[..., Any]) -> Callable[..., Any]:
    COMPOSITES[function.__name__.removesuffix("_")] = function
    return function


@composite
def clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    for bound, limit in ((low, torch.maximum), (high, torch.minimum)):
        if bound is not None:
            x = limit(x, _tensor(bound, x))
    return x


@composite
def pow_(x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or abs(exponent) not in (1, 2, 3, 0.5):
        return NotImplemented
    x = x.to(torch.result_type(x, exponent))
    power = x.sqrt() if abs(exponent) == 0.5 else math.prod([x] * int(abs(exponent) - 1), start=x.clone())
    return power if exponent > 0 else power.reciprocal()


@composite
def xlogy(x: Any, y: Any) -> Tensor:
    y = _tensor(y, x)
    return torch.where((y == y) & (x == 0), 0, x * y.log())


@composite
def div(x: Tensor, y: Any, rounding_mode: str | None = None) -> Tensor:
    return torch.floor_divide(x, y) if rounding_mode == "floor" else NotImplemented


@composite
def remainder(x: Any, y: Any) -> Tensor:
    rest = torch.fmod(_tensor(x, y), y)
    return torch.where((rest != 0) & ((rest < 0) ^ (_promoted(y, x) < 0)), rest + y, rest)


@composite
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """Measure from the nearer end, so that a weight of 1 copies exactly."""
    weight = _tensor(weight, start)
    return torch.where(weight.abs() < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start))


@composite
def nan_to_num(x: Tensor, nan: Any = None, high: Any = None, low: Any = None) -> Tensor:
    if not x.is_floating_point():
        return x.clone()
    largest = torch.finfo(x.dtype).max
    finite = torch.where(x == -math.inf, -largest if low is None else low, torch.where(x != x, nan or 0, x))
    return torch.where(x == math.inf, largest if high is None else high, finite)


@composite
def elu(x: Tensor, alpha: float = 1, scale: float = 1, steepness: float = 1) -> Tensor:
    if alpha == scale == steepness == 1:
        return NotImplemented
    return scale * torch.where(x > 0, x, alpha * (steepness * x).expm1())


@composite
def elu_backward(grad: Tensor, alpha: float, scale: float, steepness: float, is_result: bool, x: Tensor) -> Tensor:
    if is_result and alpha == scale == steepness == 1:
        return torch.where(x <= 0, grad * (x + 1), grad)
    slope = x + alpha * scale if is_result else alpha * scale * (steepness * x).exp()
    return grad * torch.where(x <= 0, steepness * slope, scale)


@composite
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf()) if approximate == "none" else NotImplemented


@composite
def gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate != "none":
        return NotImplemented
    return grad * (0.5 * (1 + (x * math.sqrt(0.5)).erf()) + x * (-0.5 * x * x).exp() * (2 * math.pi) ** -0.5)


@composite
def huber_loss(x: Tensor, y: Tensor, how: int = 1, delta: float = 1.0) -> Tensor:
    error = (x - y).abs()
    return _reduced(torch.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), how)


@composite
def smooth_l1_loss(x: Tensor, y: Tensor, how: int = 1, beta: float = 1.0) -> Tensor:
    return huber_loss(x, y, how, beta) / beta if beta else NotImplemented


@composite
def smooth_l1_loss_backward(grad: Tensor, x: Tensor, y: Tensor, how: int, beta: float) -> Tensor:
    return _spread(grad, x, how) * ((x - y) / beta).clamp(-1, 1) if beta else NotImplemented


@composite
def nll_loss_forward(x: Tensor, target: Tensor, weight: Any, how: int, ignored: int) -> tuple[Tensor, Tensor]:
    index, share = _classes(x, target, weight, ignored)
    losses = torch.where(target == ignored, 0, -x.gather(-1, index).squeeze(-1) * share)
    return losses if how == 0 else losses.sum() / (share.sum() if how == 1 else 1), share.sum()


@composite
def nll_loss_backward(grad: Tensor, x: Tensor, target: Tensor, weight: Any, how: int, ignored: int, total: Any) -> Any:
    index, share = _classes(x, target, weight, ignored)
    slope = torch.where(target == ignored, 0, -share * (grad / total if how == 1 else grad))
    return torch.zeros_like(x).scatter_(-1, index, slope.unsqueeze(-1))


@composite
def embedding_dense_backward(grad: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    rows = grad.masked_fill((index == padding).unsqueeze(-1), 0).reshape(index.numel(), grad.size(-1))
    return NotImplemented if by_frequency else grad.new_zeros(count, grad.size(-1)).index_add(0, index.flatten(), rows)


@composite
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


@composite
def var(x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    """Centring twice takes out the rounding of the mean, so that equal values have a variance of exactly 0."""
    x = x - x.mean(dim, True)
    total = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    return total / max(x.numel() // max(total.numel(), 1) - (1 if correction is None else correction), 0)


@composite
def logsumexp(x: Tensor, dim: Sequence[int], keepdim: bool = False) -> Tensor:
    x = _promoted(x, 1.0)
    top = x.amax(dim, True).nan_to_num(math.nan, 0, 0)
    result = (x - top).exp().sum(dim, True).log() + top
    return result if keepdim else result.squeeze(tuple(dim))


@composite
def linalg_vector_norm(x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if dtype or order not in (1, 2):
        return NotImplemented
    return (x * x).sum(dim, keepdim).sqrt() if order == 2 else x.abs().sum(dim, keepdim)


@composite
def native_layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> tuple[Tensor, ...]:
    dims, wide = tuple(range(-len(shape), 0)), x.to(torch.promote_types(x.dtype, torch.float32))
    middle = wide.mean(dims, True)
    gain = ((wide - middle).square().mean(dims, True) + epsilon).rsqrt()
    y = (wide - middle) * gain
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype).contiguous(), middle, gain


@composite
def native_layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], middle: Tensor, gain: Tensor, weight: Any, bias: Any, wanted: Any
) -> tuple[Tensor | None, ...]:
    dims, grad = tuple(range(-len(shape), 0)), grad.to(gain.dtype)
    y, scaled = (x - middle) * gain, grad if weight is None else grad * weight
    centered = scaled - scaled.mean(dims, True)
    along = (scaled * y).mean(dims, True)
    return (
        ((centered - y * along) * gain).to(x.dtype) if wanted[0] else None,
        (grad * y).sum_to_size(shape).to(weight.dtype) if wanted[1] else None,
        grad.sum_to_size(shape).to(bias.dtype) if wanted[2] else None,
    )


@composite
def cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Each pass doubles the span that an element has summed."""
    sums, span = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64), copy=True), 1
    while (rest := sums.size(dim) - span) > 0:
        sums.narrow(dim, span, rest).add_(sums.narrow(dim, 0, rest).clone())
        span *= 2
    return sums


@composite
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> tuple[Tensor, ...]:
    return tuple(each.narrow(dim, 0, k).contiguous() for each in x.sort(dim, largest))


@composite
def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape, dtype = list(max(parts, key=Tensor.dim).shape), parts[0].dtype
    for part in parts:
        dtype = torch.promote_types(dtype, part.dtype)
    parts = [part for part in parts if part.ndim == len(shape)]  # PyTorch lets an empty vector join any shape.
    shape[dim] = sum(lengths := [part.size(dim) for part in parts])
    result = torch.empty(shape, dtype=dtype)
    for place, part in zip(result.split(lengths, dim), parts, strict=True):
        place.copy_(part)
    return result


@composite
def select_backward(grad: Tensor, shape: Sequence[int], dim: int, position: int) -> Tensor:
    (result := grad.new_zeros(shape)).select(dim, position).copy_(grad)
    return result


@composite
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        moved = shift % max(x.size(dim), 1)
        x = torch.cat(x.split([x.size(dim) - moved, moved], dim)[::-1], dim)
    return x


@composite
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    if (found := _flat_index(x, indices)) is None:
        return NotImplemented
    dim, position = found
    return (
        x.flatten(dim, len(indices) - 1)
        .index_select(dim, position.flatten())
        .view(*x.shape[:dim], *position.shape, *x.shape[len(indices) :])
    )


@composite
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if len(indices) == 1 and (mask := indices[0]) is not None and mask.dtype == torch.bool and not values.ndim:
        mask = mask[(..., *[None] * (x.ndim - mask.ndim))]
        return torch.where(mask, x + values if accumulate else values, x)
    if (found := _flat_index(x, indices)) is None:
        return NotImplemented
    (dim, position), flat = found, x.flatten(found[0], len(indices) - 1)
    where = _along(position.flatten(), flat, dim)
    values = values.expand(*x.shape[:dim], *position.shape, *x.shape[len(indices) :]).reshape(where.shape)
    return (flat.scatter_add if accumulate else flat.scatter)(dim, where, values).reshape(x.shape)


def _flat_index(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[int, Tensor] | None:
    """Turn whole numbers that index neighbouring axes into the first of those axes, and positions in them flattened."""
    first = next(dim for dim, each in enumerate(indices) if each is not None)
    position: Any = 0
    for each, length in zip(indices[first:], x.shape[first:], strict=False):
        if each is None or each.dtype not in (torch.int32, torch.int64):
            return None
        # One that is out of range must not land on another element.
        position = torch.where((each < -length) | (each >= length), -x.numel(), position * length + each % length)
    return first, position.long()


def _along(index: Tensor, x: Tensor, dim: int) -> Tensor:
    """Spread a vector of positions along `dim` over the other axes of `x`, as `gather` and `scatter` want them."""
    dim %= x.ndim
    return index.long().view(-1, *[1] * (x.ndim - 1 - dim)).expand(*x.shape[:dim], -1, *x.shape[dim + 1 :])


def _tensor(x: Any, other: Any) -> Tensor:
    """Turn a number into a tensor, of the type that it would take on beside the other tensor."""
    return x if isinstance(x, Tensor) else other.new_full((), x, dtype=torch.result_type(x, other))


def _promoted(x: Any, other: Any) -> Any:
    """Bring `x` to the type of the result first, as scaling it in a narrower one could overflow or round."""
    return x.to(torch.result_type(x, other)) if isinstance(x, Tensor) else x


def _classes(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor]:
    """Return each row's class [n, 1] and its weight in the loss [n]. Both are 0 for a row that is ignored."""
    index, counts = target.masked_fill(target == ignored, 0).long().unsqueeze(-1), (target != ignored).to(x.dtype)
    return index, counts if weight is None else counts * weight[index].squeeze(-1)


def _truth(extreme: Callable[..., Tensor], x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if dim == [] or not x.numel():
        return NotImplemented
    result = extreme(x.bool(), () if dim is None else dim, keepdim)
    return result.byte() if x.dtype == torch.uint8 else result


def _first_extreme(extreme: Callable[..., Tensor], x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """Return the position of the first NaN, or else of the first element that equals the extreme."""
    if dim is None:
        return _first_extreme(extreme, x.flatten(), 0, False).view([1] * x.ndim * keepdim)
    exact = torch.float32 if x.size(dim) <= 1 << 24 else torch.int64  # Floats fill the vectors.
    positions = torch.arange(x.size(dim), dtype=exact).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return torch.where((x == extreme(x, dim, True)) | (x != x), positions, x.size(dim)).amin(dim, keepdim).long()


def _reduced(losses: Tensor, how: int) -> Tensor:
    """Apply a loss's `reduction`, which ATen numbers as 0 for none, 1 for the mean and 2 for the sum."""
    return losses if how == 0 else losses.mean() if how == 1 else losses.sum()


def _spread(grad: Tensor, x: Tensor, how: int) -> Tensor:
    return grad / x.numel() if how == 1 else grad
