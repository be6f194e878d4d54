"""What a mirror adds to learning from rollouts or replay (Mittal et al., 2024; Yu et al., 2018)."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from hotlap.algos.parts.mirror_images import MirrorImages
from hotlap.data.flat_rollout import Rows
from hotlap.data.replay import Transitions
from hotlap.envs.mirror import Mirror
from hotlap.envs.protocol import Observations
from hotlap.errors import ConfigError
from hotlap.nn.imitation import difference
from hotlap.nn.policy import Policy


class Symmetry:
    """Mirrors minibatches, and measures how far a policy is from acting alike on both sides."""

    def __init__(
        self, mirror: Mirror, policy: Policy, device: torch.device, action_columns: Collection[str] = ()
    ) -> None:
        """`action_columns` names the columns of a rollout that lie as the head's parameters do."""
        if policy.memories:
            raise ConfigError("algo.symmetry can't go with model.memory, as a recurrent state has no mirror image.")
        self._images = MirrorImages(mirror, policy.spec, policy.groups, device)
        self._policy, self._action_columns = policy, action_columns

    def mirrored(self, rows: Rows) -> Rows:
        """Return the rows' mirror images. They keep the originals' advantages, targets and old probabilities."""
        images = self._images
        actions = {name: images.parameters(each) for name, each in rows.columns.items() if name in self._action_columns}
        return replace(
            rows,
            obs=images.observations(rows.obs),
            action=images.action(rows.action),
            mask=None if rows.mask is None else images.mask(rows.mask),
            columns=rows.columns | actions,
        )

    def mirror_in_place(self, rows: Transitions, chosen: Tensor) -> None:
        """Replace the transitions that `chosen` [n] marks by their mirror images, which earn the same reward."""
        images = self._images
        pairs = [(rows.action, images.action(rows.action))]
        for obs, mask in ((rows.obs, rows.mask), (rows.next_obs, rows.next_mask)):
            pairs += [(obs[name], image) for name, image in images.observations(obs).items()]
            pairs += [] if mask is None else [(mask, images.mask(mask))]
        for values, image in pairs:
            values.copy_(torch.where(chosen.view(-1, *[1] * (values.ndim - 1)), image, values))

    def mirror_loss(self, parameters: Tensor, at_mirrored_obs: Tensor) -> Tensor:
        """Return how far [n] the policy at the mirrored observations is from the mirror image of the policy.

        For means, it is the mean of (mu(M o) - M mu(o))^2. Only the first term has a gradient.
        """
        return difference(self._policy.head, at_mirrored_obs, self._images.parameters(parameters.detach()))

    def observe(self, obs: Observations, valid: Tensor) -> None:
        """Count observations [T, slots, ...] and their images in the normalisers, as the networks read both.

        An element that is constant on one side only would otherwise be muted or clipped in every mirrored row.
        """
        twice = torch.stack([valid, valid], 1)
        for name, image in self._images.observations(obs).items():
            if name in self._policy.input_of:
                self._policy.input_of[name].observe(torch.stack([obs[name], image], 1), twice)
