"""The traffic lights and stop signs of an OpenDRIVE file, each at its place in every lane that it applies to."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np
from lxml.etree import _Element as Element

from hotlap.tasks.driving.maps.opendrive.attributes import choice, number
from hotlap.tasks.driving.maps.opendrive.lanes import Lane
from hotlap.tasks.driving.maps.roadmap import MapSize, Pose, Signal

SIGNAL_ELEMENTS = {"signals", "signal", "signalReference", "validity"}
# These types are OpenDRIVE's own lights for vehicles, plain and with arrows, and the German and American stop signs.
LIGHTS = {"1000001", "1000008", "1000009", "1000010", "1000011", "1000012", "1000020"}
STOP_SIGNS = {"206", "R1-1"}
DIRECTIONS = {"none": (1, -1), "+": (1,), "-": (-1,)}
SLACK = 0.5  # A signal at a road's end may be given up to this many metres beyond it.


class Mention(NamedTuple):
    """A <signal>, or a <signalReference> to one, which may be defined on a later road."""

    s: float
    id: str
    is_light: bool | None  # A reference doesn't say.
    directions: tuple[int, ...]
    lanes: list[list[float]]  # These are the lowest and the highest lane id of each <validity>.

    def applies_to(self, lane: float, direction: int) -> bool:
        """Lanes that are named on one side of the road outrank the orientation, which exporters often reverse."""
        named = not self.lanes or any(low <= lane <= high for low, high in self.lanes)
        one_sided = len({end > 0 for ends in self.lanes for end in ends if end}) == 1
        return named and (one_sided or direction in self.directions)


class SignalReader:
    """Is told each road and then its lanes, and collects their signals."""

    def __init__(self) -> None:
        self._is_light: dict[str, bool] = {}
        self._mentions: list[Mention] = []
        self._placed: list[tuple[Mention, Pose]] = []

    def begin_road(self, road: Element) -> None:
        self._mentions = []
        for element in (*road.iterfind("signals/signal"), *road.iterfind("signals/signalReference")):
            name, kind, is_light = element.get("id", "").strip(), element.get("type", "").strip().upper(), None
            kind = kind.replace(".", "")  # Some catalogues write 1.000.001.
            if element.tag == "signal":
                if kind not in LIGHTS | STOP_SIGNS:
                    continue
                is_light = self._is_light[name] = kind in LIGHTS
            lanes = [
                sorted(number(each, end) for end in ("fromLane", "toLane")) for each in element.iterfind("validity")
            ]
            directions = DIRECTIONS[choice(element, "orientation", tuple(DIRECTIONS))]
            self._mentions.append(Mention(number(element, "s"), name, is_light, directions, lanes))
        self._mentions.sort(key=_position)

    def add_lane(self, lane: Lane, size: MapSize) -> None:
        first = bisect_left(self._mentions, lane.s[0] - SLACK, key=_position)
        for mention in self._mentions[first : bisect_right(self._mentions, lane.s[-1] + SLACK, key=_position)]:
            size.add_points(1 + len(mention.lanes))
            for direction in (each for each in lane.directions if mention.applies_to(lane.id, each)):
                at = min(int(np.searchsorted(lane.s, mention.s)), len(lane.s) - 1)
                x, y, z = (lane.inner[at] + lane.outer[at]) / 2
                self._placed.append((mention, Pose(x, y, z, lane.heading[at] + np.pi * (direction < 0))))

    def found(self) -> list[Signal]:
        """Return the signals. A reference to any other kind of sign is left out."""
        kinds = (self._is_light.get(each.id) if each.is_light is None else each.is_light for each, _ in self._placed)
        return [Signal(pose, kind) for (_, pose), kind in zip(self._placed, kinds, strict=True) if kind is not None]


def _position(mention: Mention) -> float:
    return mention.s
