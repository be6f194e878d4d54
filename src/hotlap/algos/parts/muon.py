"""Muon (Jordan et al., 2024): hidden weight matrices move along their momentum, made orthogonal."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hotlap.algos.parts.adam import Adam

QUINTIC = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
ADAM_SIZE = 0.2  # the root mean square of Adam's steps, which lets one rate suit both (Liu et al., 2025)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of [..., rows, columns] to about 1, by Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT).mT
    (a, b, c), x = QUINTIC, matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


class Muon(Adam):
    """Vectors and the `outputs` layers are left to Adam, as Muon's authors advise."""

    def __init__(
        self,
        module: nn.Module,
        outputs: Iterable[nn.Module],
        lr: float,
        max_grad_norm: float,
        epsilon: float,
        weight_decay: float,
    ) -> None:
        super().__init__(module, lr, max_grad_norm, epsilon=epsilon, weight_decay=weight_decay)
        left_to_adam = {parameter for layer in outputs for parameter in layer.parameters()}
        self._is_matrix = [each.ndim > 1 and each not in left_to_adam for each in self.parameters.values()]

    def _step(self, rate: Tensor, epsilon: Tensor, gradient: Tensor, taken: Tensor) -> Tensor:
        sizes, beta = [parameter.numel() for parameter in self.parameters.values()], self._betas[0]
        steps = list(super()._step(rate, epsilon, gradient, taken).split(sizes))
        ahead = (beta * self._mean + (1 - beta) * gradient).split(sizes)  # Nesterov's momentum
        for index, parameter in enumerate(self.parameters.values()):
            if self._is_matrix[index]:
                matrix = ahead[index].view(len(parameter), -1)
                size = taken * self.lr * ADAM_SIZE * math.sqrt(max(matrix.shape))
                steps[index] = size * orthogonalize(matrix).flatten()
        return torch.cat(steps)
