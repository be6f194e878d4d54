"""Drawing a world as seen from above."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from hotlap.tasks.driving.maps.network import Network
from hotlap.tasks.driving.maps.packing import PackedMaps
from hotlap.tasks.driving.simulator.records import ABSENT, BLIND, BRAKING, PEDESTRIAN, REPLAYED, SCRIPTED, Record
from hotlap.tasks.driving.simulator.searching import LANE
from hotlap.tasks.driving.simulator.signals import GREEN, RED, SIGN, YELLOW

SIDE = 800  # pixels
OVERSAMPLING = 2
BORDER = 12.0  # The picture shows this many metres around the cars and goals that a world starts with.
GROUND, ASPHALT, EDGE, MARKING = "#dfe6d8", "#f8f8f6", "#30343a", "#c4c8cc"
SCENERY, INCIDENT = "#8b9096", "#e0241b"
SCRIPTED_COLOURS = {PEDESTRIAN: "#111111", BLIND: "#5a3a22", BRAKING: "#5a3a22"}  # The other kinds are SCENERY.
SIGNALS = {GREEN: "#12b33c", YELLOW: "#f2c200", RED: "#f01818", SIGN: "#30343a"}
CARS = ("#1f6fd0", "#0f9d76", "#8a4fd3", "#d08a00", "#0f9fbf", "#5b7f1a", "#c04ba0", "#3d4db7")


class Painter:
    def __init__(self, maps: PackedMaps, network: Network) -> None:
        self._maps, self._network, self._ticks = maps, network, np.inf

    def paint(self, world: Record, bodies: np.ndarray, shown: np.ndarray) -> np.ndarray:
        """Return a picture [SIDE, SIDE, 3] of the world. `shown` says what each stop line shows, if there are any."""
        present = np.flatnonzero(bodies["status"] != ABSENT)
        if world["ticks"] < self._ticks:  # The clock has gone back, so this is a new world.
            self._frame(bodies[: world["cars"]])
            self._roads = self._paint_roads(self._maps.grids[world["map"]])
        self._ticks = world["ticks"]
        image = self._roads.copy()
        pen = ImageDraw.Draw(image)
        for number in range(*self._network.line_starts[world["map"] :][:2]) if len(shown) else ():
            self._paint_line(pen, self._network.lines[number], shown[number])
        for slot in present[np.argsort(bodies["z"][present])]:
            self._paint_body(pen, bodies[slot], CARS[slot % len(CARS)])
        return np.asarray(image.reduce(OVERSAMPLING))

    def _frame(self, cars: np.ndarray) -> None:
        """Choose the centre and the scale at which these cars and their goals all fit in the picture."""
        x, y = (np.concatenate([cars[axis], cars[f"goal_{axis}"]]) for axis in "xy")
        self._centre = complex(x.min() + x.max(), y.min() + y.max()) / 2
        self._scale = SIDE * OVERSAMPLING / (max(np.ptp(x), np.ptp(y)) + 2 * BORDER)

    def _pixels(self, *points: complex) -> list[tuple[float, float]]:
        shifted, middle = (np.array(points) - self._centre) * self._scale, SIDE * OVERSAMPLING / 2
        return [(middle + each.real, middle - each.imag) for each in shifted]

    def _paint_roads(self, grid: Record) -> Image.Image:
        maps, image = self._maps, Image.new("RGB", (SIDE * OVERSAMPLING,) * 2, GROUND)
        pen, cells = ImageDraw.Draw(image), grid["first_cell"] + np.array([0, grid["columns"] * grid["rows"]])
        edges, markings = (
            maps.edges[slice(*maps.edge_cells[cells])],
            maps.markings[slice(*maps.marking_cells[cells])],
        )
        layers = ((markings[markings["type"] == LANE], ASPHALT, 3.6), (markings, MARKING, 0.1), (edges, EDGE, 0.3))
        for segments, colour, width in layers:
            radius = max(1, width * self._scale / 2)
            for each in segments:
                start = complex(each["x"], each["y"])
                ends = self._pixels(start, start + each["length"] * complex(each["cos"], each["sin"]))
                pen.line(ends, colour, round(2 * radius))
                pen.circle(ends[0], radius, colour)
        return image

    def _paint_line(self, pen: Any, line: Record, shown: int) -> None:
        """A light is a bar of its colour across the lane, and a stop sign is a thin dark one with a red octagon."""
        if shown in SIGNALS:
            middle, left = complex(line["x"], line["y"]), 1j * complex(line["cos"], line["sin"])
            width = max(2, round((0.4 if shown == SIGN else 1.1) * self._scale))
            pen.line(self._pixels(middle + 1.7 * left, middle - 1.7 * left), SIGNALS[shown], width)
            if shown == SIGN:
                pen.regular_polygon((*self._pixels(middle)[0], max(2, 0.9 * self._scale)), 8, fill=SIGNALS[RED])

    def _paint_body(self, pen: Any, body: Record, colour: str) -> None:
        centre, heading = complex(body["x"], body["y"]), complex(body["cos"], body["sin"])
        if body["status"] == REPLAYED:
            colour = SCENERY
        elif body["status"] == SCRIPTED:
            colour = SCRIPTED_COLOURS.get(body["kind"], SCENERY)
            if body["kind"] == PEDESTRIAN:
                pen.circle(self._pixels(centre)[0], max(3, 0.6 * self._scale), colour)
                return
        elif body["collided"] or body["offroad"] or body["ran_signal"]:
            colour = INCIDENT
        else:
            line = self._pixels(centre, complex(body["goal_x"], body["goal_y"]))
            # A car that has a route shows the next stretch of it, as a line to its far goal would cross the town.
            path = self._pixels(centre, *body["path"][:4] @ [1, 1j])
            pen.line(path if len(self._network.waypoints) else line, colour, 1)
            pen.circle(line[1], 1.2 * self._scale, outline=colour, width=2 * OVERSAMPLING)

        def corners(*shares: tuple[float, float]) -> list[tuple[float, float]]:
            return self._pixels(*(centre + heading * complex(x * body["length"], y * body["width"]) for x, y in shares))

        pen.polygon(corners((0.5, 0.5), (0.5, -0.5), (-0.5, -0.5), (-0.5, 0.5)), colour)
        pen.polygon(corners((0.42, 0), (0.1, -0.35), (0.1, 0.35)), "white")
