"""How far a head is from a teacher's actions, or from another policy. Results have one value per row."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hotlap.nn.heads.stochastic import CategoricalHead, Head, MixedHead, MultiCategoricalHead
from hotlap.ops.losses import categorical_kl, gaussian_kl


def _parts(head: Head, *tensors: Tensor) -> Iterable[Any]:
    """List each part of a mixed head with its columns of the tensors. Any other head is its own only part."""
    return head.split(*tensors) if isinstance(head, MixedHead) else [(head, *tensors)]


def label_of(head: Head, controls: Iterable[Tensor]) -> Tensor:
    """Turn a teacher's actions, as the environment gets them, into what the head should output: [n, head.width].

    `controls` has a tensor for each part of the action. A continuous part becomes raw means, and a choice is one-hot.
    """
    labels = []
    for part, control in zip(head.part_of.values() if isinstance(head, MixedHead) else [head], controls, strict=True):
        control = control.reshape(len(control), -1)
        if not isinstance(part, CategoricalHead):
            labels.append(torch.where(part.scale != 0, (control - part.offset) / part.scale, 0.0).float())
        else:
            first = part.position[:, 0] if isinstance(part, MultiCategoricalHead) else 0
            chosen = (control.long() - part.start) + first
            labels.append(torch.zeros(len(control), part.width, device=control.device).scatter(1, chosen, 1.0))
    return torch.cat(labels, -1)


def imitation_loss(head: Head, parameters: Tensor, label: Tensor) -> Tensor:
    """Return the loss [n]: the cross-entropy -sum of label * log p for choices, and |mean - label|^2 / 2 for means."""
    losses = []
    for part, own, wanted in _parts(head, parameters, label):
        if isinstance(part, CategoricalHead):
            wanted = part.by_choice(wanted, 0.0)
            losses.append(-(wanted * part.by_choice(own).log_softmax(-1)).flatten(1).sum(-1))
        else:
            losses.append(0.5 * (own - wanted).square().sum(-1))
    return torch.stack(losses).sum(0)


def agreement(head: Head, parameters: Tensor, label: Tensor) -> Tensor | None:
    """Return the share [n] of choices whose likeliest class the teacher might take, or None if there are no choices."""
    agreed = []
    for part, own, wanted in _parts(head, parameters, label):
        if isinstance(part, CategoricalHead):
            chosen = part.by_choice(wanted, 0.0).gather(-1, part.mode(own).unsqueeze(-1))
            agreed.append((chosen > 0).flatten(1).float())
    return torch.cat(agreed, -1).mean(-1) if agreed else None


def divergence(head: Head, parameters: Tensor, other: Head, other_parameters: Tensor) -> Tensor:
    """Return KL(head || other) [n], for two stochastic heads of one action space and the parameters of each."""
    terms = []
    for (part, own), (anchor, theirs) in zip(_parts(head, parameters), _parts(other, other_parameters), strict=True):
        if isinstance(part, CategoricalHead):
            terms.append(categorical_kl(part.by_choice(own), part.by_choice(theirs)).reshape(len(own), -1).sum(-1))
        else:
            terms.append(gaussian_kl(own, part.bounded_log_std(), theirs, anchor.bounded_log_std()))
    return torch.stack(terms).sum(0)


def difference(head: Head, parameters: Tensor, wanted: Tensor) -> Tensor:
    """Return how far [n] a head's parameters are from others: the mean squared error of means, or KL(wanted || own)."""
    terms = []
    for part, own, theirs in _parts(head, parameters, wanted):
        if isinstance(part, CategoricalHead):
            terms.append(categorical_kl(part.by_choice(theirs), part.by_choice(own)).reshape(len(own), -1).sum(-1))
        else:
            terms.append((own - theirs).square().mean(-1))
    return torch.stack(terms).sum(0)
