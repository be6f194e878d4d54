"""The height scan, which tells a policy the shape of the ground around its robot."""

import torch
from torch import Tensor

from hotlap.tasks.locomotion.state import WalkState
from hotlap.tasks.locomotion.terrain.config import ScanConfig

SCAN_LIMIT = 1.0  # The scan reads no further up or down than this many metres.


class RoughState(WalkState):
    """What terms get on rough ground."""

    @property
    def scanned_heights(self) -> Tensor:
        """The ground's height [slots, points] in the world, at each point of the scan."""
        if "scanned_heights" in self._readings:  # Only rays can find the scenery of a file.
            return self._readings["scanned_heights"]
        return self.ground_heights(scan_points(self.config.scan, self._readings["qpos"]))


def scan_points(config: ScanConfig, qpos: Tensor) -> Tensor:
    """Return the grid [slots, points, 2] in the world: rows from back to front, each from right to left."""
    rows, columns = config.shape
    ahead = (config.forward[0] + config.spacing * torch.arange(rows))[:, None]
    left = config.spacing * (torch.arange(columns) - (columns - 1) / 2)
    x, y, _, w, i, j, k = qpos[:, :7, None, None].unbind(1)
    # The grid turns with the direction of the base's x axis, as seen from above.
    cos, sin = 0.5 - j * j - k * k, i * j + w * k
    length = (cos * cos + sin * sin).sqrt().clamp(min=1e-6)
    cos, sin = cos / length, sin / length
    return torch.stack([x + cos * ahead - sin * left, y + sin * ahead + cos * left], -1).flatten(1, 2)


def height_scan(state: RoughState) -> Tensor:
    """Return the ground's heights [slots, points], measured from where a floor would be if the robot stood on one."""
    floor = state.position[:, 2:] - state.robot.standing_height
    return (state.scanned_heights - floor).clamp(-SCAN_LIMIT, SCAN_LIMIT)
