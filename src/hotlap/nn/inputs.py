"""From raw observation groups to floats of a sensible size, in the group's own shape."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from hotlap.envs.spec import Group
from hotlap.nn.normalizer import Normalizer

# About this many images of a rollout are counted. Each has thousands of pixels to estimate a channel's mean from.
SAMPLED_IMAGES = 16
FEW_CHANNELS = 4


class GroupInput(nn.Module):
    """Prepares a group of plain numbers, by normalising each element on its own."""

    def __init__(self, group: Group, normalize: bool) -> None:
        super().__init__()
        self.shape = group.shape or (1,)
        self.normalizer = Normalizer(math.prod(self.shape)) if normalize else None

    def forward(self, values: Tensor) -> Tensor:
        """Map raw values [n, *group.shape] to floats [n, *self.shape]."""
        rows = values.reshape(-1, math.prod(self.shape)).float()
        return (rows if self.normalizer is None else self.normalizer(rows)).view(-1, *self.shape)

    def observe(self, values: Tensor, valid: Tensor) -> None:
        """Count the values [..., *group.shape] that are `valid` [...] in the normaliser's statistics."""
        if self.normalizer is not None:
            self.normalizer.observe(values.reshape(-1, math.prod(self.shape)).float(), valid.flatten())


class ClassInput(GroupInput):
    """Prepares a `Discrete` or `MultiDiscrete` group, as the one-hot codes of all its elements, end to end."""

    has_classes = True
    first: Tensor
    last: Tensor
    element: Tensor
    value: Tensor

    def __init__(self, group: Group) -> None:
        super().__init__(group, normalize=False)
        first, last = (bound.ravel() for bound in group.class_range())
        value = np.concatenate([np.arange(low, high + 1) for low, high in zip(first, last, strict=True)])
        element = np.repeat(np.arange(len(first)), last - first + 1)
        for name, table in {"first": first, "last": last, "element": element, "value": value}.items():
            self.register_buffer(name, torch.tensor(table), persistent=False)
        self.shape = (len(value),)

    def forward(self, values: Tensor) -> Tensor:
        rows = values.reshape(-1, len(self.first))
        return ((rows if len(self.first) == 1 else rows.index_select(1, self.element)) == self.value).float()

    def strays(self, values: Tensor) -> Tensor:
        """Mark the rows [n] with an element that is none of its classes, and whose code would be all zeros."""
        rows = values.reshape(-1, len(self.first))
        return ~((rows >= self.first) & (rows <= self.last)).all(-1)


class ImageInput(GroupInput):
    """Prepares an image, by normalising each channel as a whole, so that a thing looks the same wherever it is."""

    def __init__(self, group: Group, normalize: bool, channels_first: bool, for_cnn: bool = False) -> None:
        """With `for_cnn`, the result may have its channels last in memory, as the CNN wants them."""
        super().__init__(group, normalize=False)
        self.channels_first = channels_first or len(group.shape) == 2
        self._channels = 1 if len(group.shape) == 2 else group.shape[-3 if channels_first else -1]
        self._pixels = math.prod(group.shape[-2:] if self.channels_first else group.shape[-3:-1])
        self.gain = 1 / 255 if group.dtype == "uint8" else 1.0
        few_planes = channels_first and len(group.shape) == 3 and 1 < self._channels <= FEW_CHANNELS
        self._moves_channels = for_cnn and few_planes and group.dtype == "uint8"
        if normalize:
            # Only a sample of the images is counted, so a channel that seems constant may hold something rare.
            self.normalizer = Normalizer(self._channels, constant_gain=self.gain)
            self.normalizer.gain.fill_(self.gain)

    def forward(self, values: Tensor) -> Tensor:
        if self._moves_channels:  # Bytes are several times quicker to move than floats.
            pixels = values.contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1)
            return self._as_floats(pixels, channels_first=False).permute(0, 3, 1, 2)
        return self._as_floats(values, self.channels_first)

    def _as_floats(self, values: Tensor, channels_first: bool) -> Tensor:
        if self.normalizer is None:
            return values.float() * self.gain
        if channels_first:
            return self.normalizer(values.float(), lambda each: each.view(-1, 1, 1)).view(-1, *self.shape)
        # A whole line of pixels is normalised at a time, as the channels alone are too few to vectorise over.
        lines, shape = values.flatten(-2).float(), values.shape[-len(self.shape) :]
        return self.normalizer(lines, lambda each: each.repeat(shape[-2])).view(-1, *shape)

    def observe(self, values: Tensor, valid: Tensor) -> None:
        if self.normalizer is not None:
            stride = valid.numel() // SAMPLED_IMAGES | 1  # It is odd, so as not to meet the same slot every time.
            images, valid = values.reshape(-1, *self.shape)[::stride].float(), valid.flatten()[::stride]
            if self.channels_first:
                images = images.reshape(-1, self._channels, self._pixels).mT
            rows = images.reshape(-1, self._channels)
            self.normalizer.observe(rows, valid[:, None].expand(-1, len(rows) // len(valid)).flatten())
