"""The G1's recipe for rough ground."""

from hotlap.config.overrides import merge
from hotlap.tasks.locomotion.recipes import FASTSAC, G1_TASK, G1_WALK
from hotlap.tasks.locomotion.terrain.recipes import rough_recipe

TASK = merge(
    G1_TASK,
    {
        "step_height": 0.1,
        "history": 4,
        "rewards": {"action_rate": -0.04},
        "terrain": {"kind": ("slopes", "noise", "noise"), "slope": (0.0, 0.25), "noise": (0.0, 0.05), "levels": 4},
        "scan": {"enabled": True, "forward": (-0.4, 0.4), "width": 0.8, "spacing": 0.2},
    },
)
TEACHER = {
    "steps": 900_000,
    "num_envs": FASTSAC["num_envs"],
    "algo": FASTSAC["algo"] | {"gamma": 0.96},
    "model": {key: value for key, value in FASTSAC["model"].items() if not key.endswith("_groups")},
}
STUDENT = {
    "steps": 1_000_000,
    "num_envs": 256,
    "algo": {"horizon": 16, "lr": 2e-3},
    "model": {"hidden": (256, 128), "critic_hidden": (32,), "initial_std": 0.1},
}

G1_ROUGH = rough_recipe(
    "A Unitree G1 learns slopes and uneven ground, and then to cross them blind (FastSAC, bc; needs the robots extra)",
    G1_WALK,
    TASK,
    TEACHER,
    STUDENT,
)
