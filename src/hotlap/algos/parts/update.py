"""The runner of an update: everything between an algorithm's loss and its changed weights."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from hotlap.accel.accelerator import Accelerator
from hotlap.accel.compiler import Argument
from hotlap.algos.parts.adam import Adam
from hotlap.algos.parts.added import AddedModules
from hotlap.algos.parts.stale_loss import StaleLossCheck
from hotlap.data.flat_rollout import Epoch, Selection
from hotlap.data.replay import Transitions
from hotlap.errors import ConfigError

Named = dict[str, Tensor]
Loss = Callable[..., tuple[Tensor, Named]]

# A metric of a loss that has one of these names is logged as loss/NAME.
RESERVED = ("grad_norm", "lr", "updates", "skipped_updates", "skipped_in_a_row")


class Update:
    """One optimiser step on a loss. Make it in `__init__`, keep it as an attribute, and call it with a minibatch.

    The forward pass, the backward pass and the optimiser are compiled as one function, in the run's precision. Invalid
    rows and padding are left out, a large minibatch is taken in pieces, and the gradient is summed over the learners.
    A step whose loss or gradient is not finite is skipped and counted. The metrics' means are logged.

    As it is compiled, the loss must keep to fixed shapes and read no tensor's value in Python. Whatever varies, such
    as noise, is an argument or a tensor that is changed in place.

    Args:
        loss: Takes the arguments of the call. Returns the loss of each row [n], and a dict of metrics, each [n].
        optimizer: Has the parameters to train. A module that the algorithm adds, and gives to no optimiser, is
            trained besides if this loss depends on it.
        accel: The algorithm's.
        before: Called within the step with the metrics' means, before the weights change.
        after: Called within the step with those means and with whether the step was taken, after the weights change.
    """

    def __init__(
        self,
        loss: Loss,
        optimizer: Adam,
        accel: Accelerator,
        *,
        before: Callable[[Named], None] | None = None,
        after: Callable[[Named, Tensor], None] | None = None,
    ) -> None:
        self._loss, self.optimizer, self._accel, self._before, self._after = loss, optimizer, accel, before, after
        self.added = AddedModules()  # The algorithm puts its own here.
        self.has_users_loss = False  # The algorithm sets this too. A built-in loss needs no check for staleness.
        self._counts = torch.zeros(2, dtype=torch.int64, device=accel.device)  # steps taken, and skipped in a row
        self._reports: list[Tensor] = []
        self._step = accel.update(self._gradient_sums, self._apply)
        self._staleness = StaleLossCheck(self._gradient_sums)
        # The first call sets these, and they then hold for good.
        self._unpack: Callable[..., tuple[tuple[Any, ...], Tensor | None]] | None = None
        self._total_rows = 0  # over all learners, where every row counts
        self._names: tuple[str, ...] = ()
        self._others: list[Tensor] = []  # the parameters outside the optimiser that the loss may depend on
        self._reached: list[Adam] = []

    def __call__(self, rows: Any, *others: Argument) -> None:
        """Take a step. `rows` is a minibatch of `OnPolicy` or `OffPolicy`, a tensor [n, ...], or a dict of those.

        In a dict, the rows where the tensor "valid" is false are left out. `others` are more tensors, or dicts of
        tensors, for the loss.
        """
        if self._unpack is None:
            self._prepare(rows)
        if isinstance(rows, Selection):
            if others:
                raise ConfigError("A minibatch of a rollout may be taken in pieces, so give more data as its columns.")
            count, pieces = rows.pieces()
            arguments: tuple[Any, ...] = next(pieces)
            (report,) = self._step(*arguments) if count == 1 else self._step.in_pieces(chain([arguments], pieces))
        else:
            arguments = (*rows, *others) if isinstance(rows, Transitions) else (rows, *others)
            (report,) = self._step(*arguments)
        self._reports.append(report)
        self._check_freshness(1, arguments)

    def for_each(self, minibatches: Iterable[Any]) -> None:
        """Take a step on each minibatch in turn. For those of `OnPolicy.minibatches`, that is a single call."""
        if not isinstance(minibatches, Epoch) or (arguments := minibatches.together()) is None:
            for rows in minibatches:
                self(rows)
            return
        if self._unpack is None:
            self._prepare(minibatches)
        self._reports += self._step.repeat(*arguments)[0].unbind()
        indices, *fixed = arguments
        self._check_freshness(len(indices), (indices[0], *fixed))

    def _check_freshness(self, steps: int, arguments: tuple[Any, ...]) -> None:
        if self.has_users_loss and self._accel.compile.mode == "kernels":
            try:
                self._staleness.after_steps(steps, arguments)
            except ConfigError as error:
                self._accel.compile.found_stale(error)

    @property
    def taken(self) -> Tensor:
        """The steps taken in the whole run."""
        return self._counts[0]

    @property
    def skipped_in_a_row(self) -> Tensor:
        """The steps skipped since the last one that was taken."""
        return self._counts[1]

    def drain(self) -> tuple[Named, Tensor]:
        """Return the metrics' means over the steps taken since the last call, and how many steps were skipped."""
        if not self._reports:
            return {}, self._counts.new_zeros(())
        totals, self._reports = torch.stack(self._reports).sum(0), []
        means = totals[:-2] / totals[-2].clamp(min=1)
        return dict(zip((*self._names, "grad_norm"), means, strict=True)), totals[-1].long()

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._counts, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts.copy_(state["counts"])
        self.optimizer.load_state_dict(state["optimizer"])

    def _prepare(self, rows: Any) -> None:
        """Choose how the flat arguments of the compiled step become the loss's, and which of their rows count."""
        if not self.optimizer.holds_its_parameters:
            raise ConfigError(
                "An optimiser has lost its parameters, to a second optimiser or by a move to another device. Give each "
                "parameter to one hotlap.Adam, after moving its module to accel.device."
            )
        self._others = self.added.parameters()
        if isinstance(rows, Selection | Epoch):
            self._unpack = rows.unpack
        elif isinstance(rows, Transitions):
            self._total_rows, fields = sum(self._accel.group.all_gather(len(rows.reward))), len(rows)
            self._unpack = lambda *flat: ((Transitions(*flat[:fields]), *flat[fields:]), None)
        elif isinstance(rows, dict | Tensor):
            self._unpack = lambda *flat: (flat, flat[0].get("valid") if isinstance(flat[0], dict) else None)
        else:
            raise ConfigError(
                f"An Update takes a minibatch, a tensor or a dict of tensors, not a {type(rows).__name__}."
            )

    def _gradient_sums(self, *flat: Argument) -> tuple[Tensor, ...]:
        """Sum over the rows that count: the metrics with the loss and their number last, and each flat gradient."""
        assert self._unpack is not None
        arguments, used = self._unpack(*flat)
        with torch.enable_grad():
            with self._accel.autocast():
                loss, metrics = self._loss(*arguments)
            shape = loss.shape if used is None else used.shape
            if len(shape) != 1 or any(each.shape != shape for each in (loss, *metrics.values())):
                raise ConfigError("`loss` must return a loss and metrics that each have one value per row: [n].")
            total = (loss if used is None else torch.where(used, loss, 0.0)).float().sum()
            gradients = self._gradients(total / self._total_rows if self._total_rows else total)
        self._names = tuple(f"loss/{name}" if name in RESERVED else name for name in metrics)
        columns = torch.stack([each.detach().float() for each in (*metrics.values(), loss, torch.ones_like(loss))])
        return (columns if used is None else torch.where(used, columns, 0.0)).sum(-1), *gradients

    def _gradients(self, loss: Tensor) -> list[Tensor]:
        """Return the flat gradient for the optimiser, and for each added module that the loss depends on."""
        parameters = [*self.optimizer.parameters.values(), *self._others]
        found = dict(zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True))
        self._reached = self.added.claim(self, {each for each in self._others if found[each] is not None})

        def flat(own: Iterable[torch.nn.Parameter]) -> Tensor:
            return torch.cat(
                [(torch.zeros_like(each) if found[each] is None else found[each]).flatten() for each in own]
            )

        return [flat(optimizer.parameters.values()) for optimizer in (self.optimizer, *self._reached)]

    @torch.no_grad()
    def _apply(self, sums: Tensor, *gradients: Tensor) -> tuple[Tensor]:
        """Step the optimisers. Return the metrics and the gradient's norm, then whether it was taken or skipped."""
        count = sums[-1]
        means = sums[:-2] / count.clamp(min=1)
        gradient, *added = gradients if self._total_rows else (each / count.clamp(min=1) for each in gradients)
        named = dict(zip(self._names, means, strict=True)) if self._before or self._after else {}
        if self._before is not None:
            self._before(named)
        wanted = (count > 0) & sums[-2].isfinite()
        for each in added:  # all step together, or none does
            wanted = wanted & torch.linalg.vector_norm(each).isfinite()
        norm, taken = self.optimizer.apply(gradient, wanted)
        for optimizer, each in zip(self._reached, added, strict=True):
            optimizer.lr.copy_(self.optimizer.lr)
            optimizer.apply(each, taken)
        if self._after is not None:
            self._after(named, taken)
        skipped = (count > 0) & ~taken
        self._counts.copy_(torch.stack([self._counts[0] + taken, (self._counts[1] + skipped) * ~taken]))
        report = torch.where(taken, torch.cat([means, norm[None]]), 0.0)
        return (torch.cat([report, torch.stack([taken, skipped]).float()]),)
