"""Reading the state of a walking task as formats 1 to 3 saved it. `store/migration.py` reads their settings."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from hotlap.ops.randomness import derive_seed

if TYPE_CHECKING:
    from hotlap.tasks.locomotion.walk import WalkEnv

RENAMED = {"soles": "foot_positions", "delay": "latency"}


def migrate_state(old: dict[str, Any], env: "WalkEnv") -> dict[str, Any]:
    """Return today's state for the same robots in the same poses. `env` has been reset, and lends what is new."""
    new, ranges = env.state_dict(), env.config.randomize
    memory = new["memory"]
    for name in ("age", "clock", "command", "action", "soles", "delay", "targets"):
        if name in old:
            memory[RENAMED.get(name, name)].copy_(torch.from_numpy(old[name]))
    memory["first"][:], memory["limit"][:] = False, round(env.config.episode_seconds * env.frames_per_second)
    if ranges.enabled:  # These are the uniform numbers from which today's terms draw the saved friction and factors.
        low, high = np.array([env.walker.frictions, ranges.base_mass, ranges.kp, ranges.kd]).T
        new["draws"]["uniform"][:, :4] = torch.from_numpy((old["variation"] - low) / np.maximum(high - low, 1e-12))
    # NumPy's generator can't go on in PyTorch, so its state seeds new streams.
    seed = old["rng"]["state"]["state"] % 2**63
    streams = {name: {"seed": derive_seed(seed, name), "steps": 0} for name in new["streams"]}
    return new | {"physics": old["physics"], "streams": streams}
