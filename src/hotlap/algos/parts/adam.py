"""Adam (Kingma and Ba, 2015) with gradient clipping, over one flat vector and with no host read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hotlap.algos.schedule import Schedule
from hotlap.errors import ConfigError

NEGLIGIBLE = 1e-30  # a dead unit's moments would decay into subnormal numbers, on which CPUs are slow


class Adam:
    """Adam, with decoupled weight decay (Loshchilov and Hutter, 2019). Give it to an `Update`, which steps it.

    The parameters become views of one flat vector. So a step is a few kernels however many layers there are, and a
    gradient is one tensor to sum over the learners. A parameter can belong to only one optimiser.

    Args:
        trained: A module, or parameters by name. Those that need no gradient are left out.
        lr: The learning rate, which the run's schedule then scales.
        max_grad_norm: The limit on the norm of the whole gradient. In an algorithm, None means `algo.max_grad_norm`,
            and `math.inf` means no limit.
        betas: The decay of the running means of the gradient and of its square.
        epsilon: Added to the root of the latter.
        weight_decay: Each step shrinks the weights by this times the rate.
    """

    def __init__(
        self,
        trained: nn.Module | Mapping[str, nn.Parameter],
        lr: float,
        max_grad_norm: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if not isinstance(trained, nn.Module | Mapping):
            raise ConfigError("Adam saves its state by name, so give it a module or a dict of parameters.")
        if isinstance(lr, Schedule):
            raise ConfigError("Adam takes a number as its rate. Give it `self.config.lr`, and it follows the schedule.")
        named = trained.named_parameters() if isinstance(trained, nn.Module) else trained.items()
        self.parameters = {name: parameter for name, parameter in named if parameter.requires_grad}
        if not self.parameters:
            raise ConfigError("Adam was given no parameter that needs a gradient.")
        self.max_grad_norm, self._epsilon, self._weight_decay = max_grad_norm, epsilon, weight_decay
        self.weights = nn.utils.parameters_to_vector(self.parameters.values()).detach()
        nn.utils.vector_to_parameters(self.weights, self.parameters.values())
        self._mean = torch.zeros_like(self.weights)
        self._mean_square = torch.zeros_like(self.weights)
        self._beta_powers = self.weights.new_ones(2)
        self._betas = self.weights.new_tensor(betas)
        self.peak_lr, self.lr = lr, self.weights.new_tensor(lr)
        self.in_use = False  # whether `apply` has been called, which shows that something steps it

    @property
    def holds_its_parameters(self) -> bool:
        """Whether they are still views of `weights`. Another optimiser, or a move to another device, ends that."""
        address = self.weights.untyped_storage().data_ptr()
        return all(each.untyped_storage().data_ptr() == address for each in self.parameters.values())

    def apply(self, gradient: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Step along the flat gradient, if `wanted` is true and the gradient is finite.

        Returns the gradient's norm before clipping, and whether the step was taken.
        """
        self.in_use, norm = True, torch.linalg.vector_norm(gradient)
        taken = wanted & norm.isfinite()
        # A skipped step has betas of 1 and a rate of 0, which leaves everything as it was.
        betas = torch.where(taken, self._betas, 1.0)
        self._beta_powers.mul_(betas)
        # Bias corrections are folded into two scalars, which leaves one division per weight.
        corrections = (1 - self._beta_powers).clamp(min=1e-12)
        root = corrections[1].sqrt()
        rate = torch.where(taken, self.lr * root / corrections[0], 0.0)
        clip = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1) if self.max_grad_norm else torch.ones_like(norm)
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

    def state_dict(self) -> dict[str, Any]:
        """Return the state, with each parameter's two moments under its name."""
        moments = {"mean": self._by_name(self._mean), "mean_square": self._by_name(self._mean_square)}
        return moments | {"beta_powers": self._beta_powers, "lr": self.lr}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore that state, whatever order the parameters are in now."""
        for key, flat in (("mean", self._mean), ("mean_square", self._mean_square)):
            if different := sorted(state[key].keys() ^ self.parameters.keys()):
                raise ConfigError(f"The checkpoint's optimiser and this one differ in the parameter '{different[0]}'.")
            for name, moment in self._by_name(flat).items():
                moment.copy_(state[key][name].view_as(moment))
        self._beta_powers.copy_(state["beta_powers"])
        self.lr.copy_(state["lr"])

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = flat.split([parameter.numel() for parameter in self.parameters.values()])
        return {name: piece.view_as(each) for (name, each), piece in zip(self.parameters.items(), pieces, strict=True)}
