"""The driving simulator beside PufferLib 3.0's, which is C: car-steps per second on one core, taken in turn.

The peer is built from its source distribution, which also holds one recorded scene. Both simulators drive that scene
with 1,024 cars, random discrete actions and steps of 0.1 s. hotlap is timed in its generated towns too.
"""

import argparse
import ctypes
import json
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import describe_machine, print_header, print_row, spread

from hotlap.accel.hardware import using_threads
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv

CARS, STEPS, ROUNDS = 1024, 182, 7
PUFFERDRIVE = {"partners": 31, "segments": 232, "step_seconds": 0.1}
PUFFERLIB = PUFFERDRIVE | {"partners": 63, "segments": 200}
# The peer's own flags, and the strongest ones. The faster build counts.
BUILDS = (["-O2", "-flto"], ["-O3", "-march=native", "-ffast-math"])
KINDS = ("none", "vehicle", "pedestrian", "cyclist")
KINDS += ("lane", "road_line", "road_edge", "stop_sign", "crosswalk", "speed_bump", "driveway")

HARNESS = """
#include "gpudrive.h"
static GPUDrive worlds[1024];
static int count, cars, choices[2 * 4096];

int start(char* scene, int wanted) {
  for (; cars < wanted; cars += worlds[count++].active_agent_count) {
    worlds[count].map_name = scene;
    worlds[count].spawn_immunity_timer = 50;
    allocate(&worlds[count]);
    c_reset(&worlds[count]);
  }
  for (int i = 0; i < 2 * 4096; i++) choices[i] = rand() % (i % 2 ? 13 : 7);
  return cars;
}

void run(int steps) {
  while (steps--)
    for (int i = 0; i < count; i++) {
      memcpy(worlds[i].actions, choices + rand() % 4000 * 2, worlds[i].active_agent_count * 2 * sizeof(int));
      c_step(&worlds[i]);
    }
}
"""


def peer(source: Path, scene: Path, flags: list[str], folder: Path):
    """Return a function that measures one build of the peer, with none of its Python around it."""
    raylib, built = source / "raylib-5.5_linux_amd64", folder / f"peer{flags[0]}.so"
    includes = [f"-I{source / 'pufferlib/ocean/gpudrive'}", f"-I{raylib / 'include'}"]
    command = ["gcc", "-w", "-shared", "-fPIC", "-fno-semantic-interposition", *flags, *includes, "-o", built]
    subprocess.run(
        [*command, "-xc", "-", "-xnone", raylib / "lib/libraylib.a", "-lm"], input=HARNESS.encode(), check=True
    )
    library = ctypes.CDLL(built)
    cars = library.start(bytes(scene), CARS)

    def rate() -> float:
        started = time.perf_counter()
        library.run(STEPS)
        return cars * STEPS / (time.perf_counter() - started)

    return rate


def as_json(scene: Path) -> str:
    """Turn the peer's binary scene back into the JSON that it was made from."""
    objects, roads = [], []
    with scene.open("rb") as file:
        for _ in range(sum(struct.unpack("2i", file.read(8)))):
            kind, _, size = struct.unpack("3i", file.read(12))
            columns = np.fromfile(file, "f4", (7 if kind < 4 else 3) * size).reshape(-1, size).astype(float)
            valid = np.fromfile(file, "i4", size * (kind < 4)).astype(bool).tolist()
            width, length, _, *goal, expert = struct.unpack("6fi", file.read(28))
            points = [dict(zip("xyz", each, strict=True)) for each in columns[:3].T]
            if kind >= 4:
                roads.append({"type": KINDS[kind], "geometry": points})
                continue
            log = {"position": points, "velocity": [{"x": x, "y": y} for x, y in columns[3:5].T], "valid": valid}
            log |= {"heading": columns[6].tolist(), "goalPosition": dict(zip("xyz", goal, strict=True))}
            objects.append(
                log | {"type": KINDS[kind], "width": width, "length": length, "mark_as_expert": bool(expert)}
            )
    return json.dumps({"objects": objects, "roads": roads})


def ours(lane_keeping: bool, **settings):
    """Return a function that measures hotlap's simulator. Only cars that drive count."""
    config = DriveConfig(**settings, actions="continuous" if lane_keeping else "discrete")
    env = DriveEnv(config, round(CARS / DriveEnv(config, 8).reset(0).valid.sum().item() * 8))

    def rate() -> float:
        step, cars, seconds = env.reset(0), 0, 0.0
        for _ in range(STEPS):
            action = keep_lane(step.obs["ego"]) if lane_keeping else torch.randint(91, (env.spec.slots,))
            cars, started = cars + int(step.valid.sum()), time.perf_counter()
            step = env.step(action)
            seconds += time.perf_counter() - started
        return cars / seconds

    return rate


def keep_lane(ego: torch.Tensor) -> torch.Tensor:
    """At 8 m/s, so that cars move through the map as trained ones do."""
    return torch.stack([(8 - 5 * ego[:, 3]).clamp(-4, 4), (ego[:, 10] - 0.3 * ego[:, 11]).clamp(-1, 1)], 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="pufferlib-3.0.0.tar.gz, unpacked")
    source = parser.parse_args().source.resolve()
    describe_machine()
    with tempfile.TemporaryDirectory() as folder, using_threads(1):
        scene, converted = source / "pufferlib/resources/gpudrive/map_942.bin", Path(folder, "scene.json")
        converted.write_text(as_json(scene))
        # Like the peer's, these cars go on after an incident, and see every kind of line.
        same = {"maps": str(converted), "cars": 16, "incidents": "ignore", "trip_seconds": 9.1, "road_types": KINDS[4:]}
        peers = [peer(source, scene, flags, Path(folder)) for flags in BUILDS]
        entrants = {
            "The peer's scene: 31 partners, 232 segments": ours(False, **PUFFERDRIVE, **same),
            "The same with the peer's 63 and 200": ours(False, **PUFFERLIB, **same),
            "Generated towns: 31 and 232": ours(True, **PUFFERDRIVE, cars=32),
            "Generated towns at `drive`'s 6 and 24": ours(True),
        }
        rounds = [[rate() for rate in (*peers, *entrants.values())] for _ in range(ROUNDS)]
    columns = list(zip(*rounds, strict=True))
    best = max(columns[: len(peers)], key=statistics.median)
    print_header("Simulator", "Car-steps/s", "Ratio")
    for name, rates in zip((*(f"PufferLib, `{' '.join(flags)}`" for flags in BUILDS), *entrants), columns, strict=True):
        ratios = [own / theirs for own, theirs in zip(rates, best, strict=True)]
        print_row(name, f"{statistics.median(rates) / 1000:.0f}k", spread(ratios))
