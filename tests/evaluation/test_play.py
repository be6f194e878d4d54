from pathlib import Path

import numpy as np
import pytest
from helpers import TINY
from toys import Constant

import hotlap

imageio = pytest.importorskip("imageio.v2")


class Fading(Constant):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, length=3, render_mode=None):
        super().__init__(length=length)
        self.render_mode = render_mode

    def render(self):
        return np.full((8, 8, 3), 40 * self.age, np.uint8)


def shades(path):
    return [int(frame[0, 0, 0]) for frame in imageio.mimread(path)]


def test_an_agent_or_a_run_is_filmed_in_its_own_environment_or_another():
    agent = hotlap.train(Fading, **TINY, steps=32, out="run")
    assert hotlap.play(agent, video="a.gif") == Path("a.gif") and shades("a.gif") == [0, 40, 80]
    assert shades(hotlap.play("run", video="b.gif", episodes=2, env={"length": 2}, checkpoint="best")) == [0, 40] * 2
    longer = hotlap.play("run", lambda render_mode=None: Fading(4, render_mode), video=Path("new/c.gif"), seed=1)
    assert shades(longer) == [0, 40, 80, 120]

    mistakes = {"needs a run folder": {"checkpoint": "best"}, "sead": {"sead": 1}, "episodes": {"episodes": 0}}
    for message, settings in (mistakes | {"Mahjong": {"log": "d.json"}}).items():
        with pytest.raises(hotlap.ConfigError, match=message):
            hotlap.play(agent, video="d.gif", **settings)
    assert not list(Path().glob("d.*"))
