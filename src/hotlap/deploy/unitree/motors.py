"""The order in which Unitree's SDK numbers the motors of its robots."""

from collections.abc import Sequence

_LEG = ("hip_pitch", "hip_roll", "hip_yaw", "knee", "ankle_pitch", "ankle_roll")
_ARM = ("shoulder_pitch", "shoulder_roll", "shoulder_yaw", "elbow", "wrist_roll", "wrist_pitch", "wrist_yaw")

# The Go1, the Go2 and the B2 share this order.
QUADRUPED = tuple(f"{leg}_{link}_joint" for leg in ("FR", "FL", "RR", "RL") for link in ("hip", "thigh", "calf"))
G1 = (
    *(f"{side}_{link}_joint" for side in ("left", "right") for link in _LEG),
    *(f"waist_{axis}_joint" for axis in ("yaw", "roll", "pitch")),
    *(f"{side}_{link}_joint" for side in ("left", "right") for link in _ARM),
)


def nearest_motors(joints: Sequence[str]) -> tuple[str, ...]:
    """Return the motors, in the SDK's order, of the robot that has the most joints of these names."""
    return max((QUADRUPED, G1), key=lambda motors: len(set(motors) & set(joints)))
