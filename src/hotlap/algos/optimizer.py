"""Adam with gradient clipping, over one flat vector and with no host read."""

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.999)
EPSILON = 1e-5


class FlatAdam:
    """Moves a module's parameters into one vector, of which they become views.

    A step is then a few kernels however many layers there are, and a gradient is one tensor to reduce.
    """

    def __init__(self, module: nn.Module, lr: float, max_grad_norm: float) -> None:
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._max_grad_norm = max_grad_norm
        self._weights = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(self._weights, self._parameters)
        self._mean = torch.zeros_like(self._weights)
        self._mean_square = torch.zeros_like(self._weights)
        self._beta_powers = self._weights.new_ones(2)
        self._betas = self._weights.new_tensor(BETAS)
        self.lr = self._weights.new_tensor(lr)

    def gradient(self, loss: Tensor) -> Tensor:
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def apply(self, gradient: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step if it is wanted and the gradient is finite. Returns the norm before clipping, and whether."""
        norm = torch.linalg.vector_norm(gradient)
        taken = wanted & norm.isfinite()
        gradient = torch.where(taken, gradient * (self._max_grad_norm / (norm + 1e-6)).clamp(max=1), 0.0)

        # A skipped step has betas of 1 and a rate of 0, which leaves everything as it was.
        betas = torch.where(taken, self._betas, 1.0)
        self._beta_powers.mul_(betas)
        self._mean.mul_(betas[0]).add_((1 - betas[0]) * gradient)
        self._mean_square.mul_(betas[1]).add_((1 - betas[1]) * gradient.square())
        # Bias corrections are folded into two scalars, which leaves one division per weight.
        corrections = (1 - self._beta_powers).clamp(min=1e-12)
        root = corrections[1].sqrt()
        rate, epsilon = torch.stack([torch.where(taken, self.lr * root / corrections[0], 0.0), EPSILON * root])
        self._weights.sub_(rate * self._mean / (self._mean_square.sqrt() + epsilon))
        return norm, taken

    def state_dict(self) -> dict[str, Tensor]:
        return {"mean": self._mean, "mean_square": self._mean_square, "beta_powers": self._beta_powers, "lr": self.lr}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
