"""Small maps, written as users' files are."""

import json
from pathlib import Path

import numpy as np
import torch

from hotlap.config.overrides import merge
from hotlap.tasks.driving.city_config import CityConfig, Gains, Traffic
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.drive import DriveEnv

TOWNS = Path(__file__).parents[2] / "shared" / "maps"


def road(number, x, y, heading, length, shape="<line/>", z=(0, 0), kind="driving", rule="RHT", signals="", junction=-1):
    """One lane each way, 3.5 m wide. z is the height at the start, and the slope."""
    lane = f'<lane id="{{}}" type="{kind}"><width sOffset="0" a="3.5" b="0" c="0" d="0"/></lane>'
    return f"""<road id="{number}" length="{length}" junction="{junction}" rule="{rule}">
      <planView><geometry s="0" x="{x}" y="{y}" hdg="{heading}" length="{length}">{shape}</geometry></planView>
      <elevationProfile><elevation s="0" a="{z[0]}" b="{z[1]}" c="0" d="0"/></elevationProfile>
      <lanes><laneSection s="0"><left>{lane.format(1)}</left><right>{lane.format(-1)}</right></laneSection></lanes>
      <signals>{signals}</signals>
    </road>"""


def opendrive(*roads):
    return (
        f'<?xml version="1.0"?>\n<OpenDRIVE><header revMajor="1" revMinor="4" name="café"/>{"".join(roads)}</OpenDRIVE>'
    )


def point(x, y, z=0):
    return {"x": x, "y": y, "z": z}


def vehicle(start, goal, heading=0, speed=0, frames=3, **more):
    x, y, z = (*start, 0)[:3]
    vx, vy = speed * np.cos(heading), speed * np.sin(heading)
    return {
        "type": "vehicle",
        "length": 4,
        "width": 2,
        "position": [point(x + vx * t / 10, y + vy * t / 10, z) for t in range(frames)],
        "velocity": [{"x": vx, "y": vy}] * frames,
        "heading": [heading] * frames,
        "valid": [True] * frames,
        "goalPosition": point(*goal),
    } | more


def line(kind, *points):
    return {"type": kind, "geometry": [point(*each) for each in points]}


STREET = [
    line("lane", (-50, 0), (150, 0)),
    line("road_edge", (-50, -4), (150, -4)),
    line("road_edge", (150, 8), (-50, 8)),
]


def scene(*objects, roads=STREET, **more):
    return json.dumps({"name": "scene", "objects": objects, "roads": roads} | more)


def env_of(text, suffix=".json", worlds=1, **settings):
    Path(f"map{suffix}").write_text(text, encoding="utf-8")
    return DriveEnv(DriveConfig(maps=f"map{suffix}", **settings), worlds)


def city_of(text, suffix=".xodr", worlds=1, **settings):
    """A city on that map, with no scripted traffic and plain dynamics unless the settings say otherwise."""
    Path(f"map{suffix}").write_text(text, encoding="utf-8")
    plain = {"traffic": dict.fromkeys(Traffic.model_fields, 0), "gains": dict.fromkeys(Gains.model_fields, 1)}
    plain |= {"goal_radius": 2, "goal_speed": 20, "start_speed": 0, "centre_bias": 0}
    return DriveEnv(CityConfig(**merge(plain, settings), maps=f"map{suffix}"), worlds)


def heading_east(env, x, speed=0):
    """Reset until the first car goes east, and put it at `x` with that speed. It knows its route after a step."""
    for seed in range(20):
        env.reset(seed)
        if (car := env.bodies[0, 0])["cos"] > 0.99:
            car["x"], car["speed"], car["distance"] = x, speed, car["goal_x"] - x
            return car
    raise AssertionError("no car went east")


def coast(env, steps, control=(0.0, 0.0)):
    """Every trip that ends, as (step, its metrics and flags)."""
    ends = []
    for number in range(1, steps + 1):
        step = env.step(torch.tensor([control] * env.spec.slots))
        fields = {**step.metrics, "reward": step.reward, "truncated": step.truncated, "valid": step.valid}
        for slot in (step.terminated | step.truncated).nonzero().flatten():
            ends.append((number, {name: values[slot].item() for name, values in fields.items()}))
    return ends
