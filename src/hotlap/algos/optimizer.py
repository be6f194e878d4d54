"""Adam with gradient clipping, over one flat vector and with no host read."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

NEGLIGIBLE = 1e-30  # a dead unit's moments would decay into subnormal numbers, on which CPUs are slow


def flatten(parameters: Iterable[nn.Parameter]) -> Tensor:
    """Moves the trainable parameters into one vector, of which they become views."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    weights = nn.utils.parameters_to_vector(trainable).detach()
    nn.utils.vector_to_parameters(weights, trainable)
    return weights


class FlatAdam:
    """A step is a few kernels however many layers there are, and a gradient is one tensor to reduce."""

    def __init__(
        self,
        trained: nn.Module | Iterable[nn.Parameter],
        lr: float,
        max_grad_norm: float | None,
        beta2: float = 0.999,
        epsilon: float = 1e-5,
        weight_decay: float = 0.0,
    ) -> None:
        parameters = trained.parameters() if isinstance(trained, nn.Module) else trained
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._max_grad_norm, self._epsilon, self._weight_decay = max_grad_norm, epsilon, weight_decay
        self.weights = flatten(self._parameters)
        self._mean = torch.zeros_like(self.weights)
        self._mean_square = torch.zeros_like(self.weights)
        self._beta_powers = self.weights.new_ones(2)
        self._betas = self.weights.new_tensor([0.9, beta2])
        self.lr = self.weights.new_tensor(lr)

    def gradient(self, loss: Tensor) -> Tensor:
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def apply(self, gradient: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step if it is wanted and the gradient is finite. Returns the norm before clipping, and whether."""
        norm = torch.linalg.vector_norm(gradient)
        taken = wanted & norm.isfinite()
        # A skipped step has betas of 1 and a rate of 0, which leaves everything as it was.
        betas = torch.where(taken, self._betas, 1.0)
        self._beta_powers.mul_(betas)
        # Bias corrections are folded into two scalars, which leaves one division per weight.
        corrections = (1 - self._beta_powers).clamp(min=1e-12)
        root = corrections[1].sqrt()
        rate = torch.where(taken, self.lr * root / corrections[0], 0.0)
        clip = (self._max_grad_norm / (norm + 1e-6)).clamp(max=1) if self._max_grad_norm else torch.ones_like(norm)
        # Stacked, the compiler computes them once, and not again for every few weights.
        flag, clip, beta1, beta2, rate, epsilon = torch.stack([taken.float(), clip, *betas, rate, self._epsilon * root])
        taken = flag > 0

        gradient = torch.where(taken, gradient * clip, 0.0)
        if self._weight_decay:
            self.weights.mul_(1 - flag * self.lr * self._weight_decay)
        for moment, beta, value in ((self._mean, beta1, gradient), (self._mean_square, beta2, gradient.square())):
            moment.copy_((moment * beta).addcmul_(1 - beta, value).hardshrink(NEGLIGIBLE))
        self.weights.sub_(self._step(rate, epsilon, gradient, taken))
        return norm, taken

    def _step(self, rate: Tensor, epsilon: Tensor, gradient: Tensor, taken: Tensor) -> Tensor:
        return rate * self._mean / (self._mean_square.sqrt() + epsilon)

    def state_dict(self) -> dict[str, Tensor]:
        return {"mean": self._mean, "mean_square": self._mean_square, "beta_powers": self._beta_powers, "lr": self.lr}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
