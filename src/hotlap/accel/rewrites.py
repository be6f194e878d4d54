"""Cheaper forms of a few operations, substituted while a step is traced for the CPU.

Each returns NotImplemented for the cases that it leaves alone.
"""

import sys
from functools import reduce
from operator import add, or_
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

TILE = 32  # A matmul kernel covers about this many floats at once.
THIN = 4  # A matrix with a side of at most this is multiplied by plain loops.
FEW_ROWS, MANY_WEIGHTS = 16, 1 << 20


def _thin_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiply matrices that have a thin side by plain loops, which fuse. A library call would be mostly overhead."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if min(rows, inner, columns) > THIN:
        return NotImplemented
    dtype, left, right = left.dtype, left.float(), right.float()
    if inner <= THIN:
        right = right.flatten().view(right.shape)
        return reduce(add, (left[..., k : k + 1] * right[..., k : k + 1, :] for k in range(inner))).to(dtype)
    if columns <= THIN:
        return torch.stack([(left * right[..., None, :, k]).sum(-1) for k in range(columns)], -1).to(dtype)
    return torch.stack([(left[..., k, :, None] * right).sum(-2) for k in range(rows)], -2).to(dtype)


def _mm(left: Tensor, right: Tensor) -> Tensor:
    """Rewrite a matrix product that is thin, is an outer product, or has a width that doesn't fill the vectors."""
    (rows, inner), columns = left.shape, right.shape[1]
    if left.dtype == torch.bfloat16 and 1 < min(rows, inner, columns) <= THIN:
        return _thin_product(left, right)
    if inner == 1:  # An outer product, as in the value head's backward pass, fuses with whatever reads it.
        return left * right
    if inner > rows > columns and rows % TILE == 0 and columns % TILE:
        # This is the gradient of a weight with an odd input width, such as 101. Once it is transposed, the even width
        # is the vectorised one.
        return (right.T @ left.T).T
    return NotImplemented


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """Add the bias after the product, where it fuses with the activation. The library first copies it to each row."""
    if beta != 1 or alpha != 1:
        return NotImplemented
    if left.dtype == torch.bfloat16 and min(right.shape) <= THIN:
        return _thin_product(left, right) + bias
    if 1 < right.shape[1] <= THIN:  # There are too few columns to vectorise over, so the rows are used.
        return (right.T @ left.T).T + bias
    # The library repacks its second matrix at every call, which for a few rows costs more than multiplying.
    if 1 < len(left) <= FEW_ROWS and right.numel() >= MANY_WEIGHTS:
        return (right.T @ left.T).T + bias
    if len(left) >= 4 * right.shape[1]:  # There are enough rows to repay transposing the weights in memory.
        right = right.flatten().view(right.shape)  # Inductor would ignore contiguous().
    return left @ right + bias


def _sum(x: Tensor, dim: list[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """Compute a bias's gradient as a product with ones. Inductor would walk down the columns, against the cache."""
    if x.ndim == 2 and x.is_floating_point() and dim == [0] and keepdim and dtype is None and x.shape[1] >= TILE:
        return x.new_ones(1, len(x)) @ x
    return NotImplemented


def _convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias: Any, stride: list[int], padding: list[int], *rest: Any
) -> Any:
    """Compute a strided convolution's gradients as those of one with no stride along the width.

    With channels last, a stride's worth of neighbouring pixels can be viewed as one pixel with more channels. oneDNN's
    backward passes are a third faster with many channels and no stride.
    """
    dilation, transposed, _, groups, _ = rest
    if x.ndim != 4 or transposed or groups != 1 or set(dilation) != {1} or x.stride(1) != 1:
        return NotImplemented
    fold = stride[-1]
    if fold == 1 or x.shape[3] % fold or weight.shape[3] % fold or padding[-1] % fold:
        return NotImplemented

    def with_width(images: Tensor, width: int) -> Tensor:
        return images.permute(0, 2, 3, 1).reshape(len(images), images.shape[2], width, -1).permute(0, 3, 1, 2)

    folded = [with_width(each, each.shape[3] // fold) for each in (x, weight)]
    *gradients, of_bias = aten.convolution_backward(
        gradient, *folded, bias, [stride[0], 1], [padding[0], padding[-1] // fold], *rest
    )
    unfolded = zip(gradients, (x, weight), strict=True)
    return *(None if each is None else with_width(each, like.shape[3]) for each, like in unfolded), of_bias


def _clone(x: Tensor, *, memory_format: torch.memory_format | None = None) -> Tensor:
    """Move a few channels last by stacking them. Inductor would transpose in tiles that they hardly fill."""
    if memory_format != torch.channels_last or not 1 < x.shape[1] <= THIN or not x.is_contiguous():
        return NotImplemented
    if x.dtype == torch.uint8 and x.shape[1] == 4 and sys.byteorder == "little":
        # The four bytes of a pixel make one 32-bit integer, and those are put together in whole vectors.
        words = reduce(or_, (plane << 8 * place for place, plane in enumerate(x.int().unbind(1))))
        return words[..., None].view(torch.uint8).permute(0, 3, 1, 2)
    return torch.stack(x.unbind(1), -1).permute(0, 3, 1, 2) if len(x) >= 2 * TILE else NotImplemented


def elu(x: Tensor) -> Tensor:
    """Compute ELU to within 3e-7 from multiplies and adds, where Inductor would call a library's exponential.

    A Taylor series gives e = exp(y) - 1 at y = x / 8, and each e(e + 2) doubles y. Below -17, exp(x) - 1 is -1.
    """
    y = torch.where(x < -17, -17.0, x) * 0.125
    e = y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24 + y * (1 / 120 + y * (1 / 720 + y * (1 / 5040)))))))
    for _ in range(3):
        e = e * (e + 2)
    return torch.where(x > 0, x, e)


def _elu_in_place(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return x.copy_(elu(x.float())) if alpha == scale == input_scale == 1 else NotImplemented


CPU_REWRITES = {
    aten.mm.default: _mm,
    aten.bmm.default: _thin_product,
    aten.addmm.default: _addmm,
    aten.sum.dim_IntList: _sum,
    aten.convolution_backward.default: _convolution_backward,
    aten.clone.default: _clone,
    aten.elu_.default: _elu_in_place,
}
