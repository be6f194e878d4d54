"""The driving simulator's rate on one core, and what the advantage filter saves in an update."""

import statistics
import time
from functools import partial

import torch
from common import describe_machine, print_header, print_row, spread

from hotlap import ModelConfig, PPOConfig
from hotlap.accel.accelerator import Accelerator
from hotlap.accel.hardware import has_fast_bf16, keep_freed_memory, using_threads
from hotlap.algos.ppo import PPO
from hotlap.collect.collector import Collector
from hotlap.nn.networks import Networks
from hotlap.nn.policy import build_policy
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv
from hotlap.tasks.driving.recipes import PUBLISHED, SMALL

ROUNDS = 5
SIZES = {
    "The recipe's": {},
    "31 partners, 232 segments": {"partners": 31, "segments": 232},
    "The recipe's, on towns of 8 by 8 blocks": {"town_blocks": 8, "towns": 16},
    "The same, with cars all over them": {"town_blocks": 8, "towns": 16, "lane_per_car": 1e6},
}


def lane_keeping(ego: torch.Tensor) -> torch.Tensor:
    """At 8 m/s, so that cars move through the map as trained ones do."""
    return torch.stack([(8 - 5 * ego[:, 3]).clamp(-4, 4), (ego[:, 10] - 0.3 * ego[:, 11]).clamp(-1, 1)], 1)


def car_steps_per_second(env: DriveEnv) -> float:
    step, cars, seconds = env.reset(0), 0, 0.0
    for _ in range(300):
        action, cars = lane_keeping(step.obs["ego"]), cars + int(step.valid.sum())
        started = time.perf_counter()
        step = env.step(action)
        seconds += time.perf_counter() - started
    return cars / seconds


def simulator() -> None:
    envs = [DriveEnv(DriveConfig(**settings), SMALL["num_envs"]) for settings in SIZES.values()]
    with using_threads(1):
        columns = list(zip(*([car_steps_per_second(env) for env in envs] for _ in range(ROUNDS)), strict=True))
    print_header("Sizes", "Lanes in a map", "Car-steps/s", "Cost, relative to the first")
    for name, env, rates in zip(SIZES, envs, columns, strict=True):
        lanes = env.maps.markings["length"].sum() / len(env.maps.grids) / 1000
        costs = [first / own for first, own in zip(columns[0], rates, strict=True)]
        print_row(name, f"{lanes:.1f} km", f"{statistics.median(rates) / 1000:.0f}k", spread(costs))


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
    simulator()
    filtering()
