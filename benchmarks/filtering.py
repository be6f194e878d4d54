"""What the advantage filter saves in an update of `drive-gpu`'s network."""

import statistics
import time
from functools import partial

from common import describe_machine, print_header, print_row, spread

from hotlap import ModelConfig, PPOConfig
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.hardware import has_fast_bf16, keep_freed_memory
from hotlap.algos.ppo import PPO
from hotlap.collect.collector import Collector
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv
from hotlap.tasks.driving.recipes import PUBLISHED

ROUNDS = 5


def update_seconds(ppo: PPO, batch) -> tuple[float, float]:
    ppo.observe(batch)
    started = time.perf_counter()
    metrics = ppo.update(0.0)
    return time.perf_counter() - started, float(metrics.get("kept_share", 1))


def filtering() -> None:
    """The rate is zero, so that every round has the same advantages. The threshold is set to keep a fifth of them."""
    env = DriveEnv(DriveConfig(**PUBLISHED["env"] | {"towns": 4, "cars": (32, 32)}), 8)
    policy = build_policy(env.spec, ModelConfig(**PUBLISHED["model"]), Networks(), 0)
    accel = Accelerator("cpu", "bf16" if has_fast_bf16("cpu") else "fp32", "default")
    unchanging = {"lr": 0, "normalize_reward": False, "normalize_advantage": False}
    config = partial(PPOConfig, **PUBLISHED["algo"] | unchanging | {"horizon": 32, "epochs": 1, "advantage_filter": 0})
    batch = Collector(env, policy, 32, accel, 0).next()
    plain = PPO(policy, config(), accel, 0)
    update_seconds(plain, batch)
    columns = plain._sampler.rollout.columns
    sizes = columns["advantage"][columns["used"]].abs()
    share = float(sizes.quantile(0.8) / sizes.max())
    twin = build_policy(env.spec, ModelConfig(**PUBLISHED["model"]), Networks(), 0)
    filtered = PPO(twin, config(advantage_filter=share), accel, 0)
    update_seconds(filtered, batch)
    rounds = [(update_seconds(plain, batch)[0], *update_seconds(filtered, batch)) for _ in range(ROUNDS)]
    whole, part, kept = map(statistics.median, zip(*rounds, strict=True))
    print_header("Parameters", "Valid steps", "Unfiltered", "Filtered", "Kept", "Ratio")
    parameters, ratio = sum(each.numel() for each in policy.parameters()), spread([b / a for a, b, _ in rounds])
    print_row(f"{parameters:,}", f"{batch.steps:,}", f"{whole:.2f} s", f"{part:.2f} s", f"{kept:.0%}", ratio)


if __name__ == "__main__":
    describe_machine()
    keep_freed_memory()
    filtering()
