"""The driving environment: a slot for each car of each world."""

import itertools
import logging
import zlib
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
import torch
from torch import Tensor

from hotlap.accel.hardware import using_threads
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import ContinuousAction, DiscreteAction, Group, Spec
from hotlap.envs.window import Window
from hotlap.errors import ConfigError
from hotlap.tasks.driving.config import ROAD_TYPES, DriveConfig
from hotlap.tasks.driving.maps import load_maps
from hotlap.tasks.driving.maps.packing import pack_maps
from hotlap.tasks.driving.simulator.observing import EGO_FEATURES, PARTNER_FEATURES, ROAD_FEATURES
from hotlap.tasks.driving.simulator.records import BODY, CAR_CELLS, WORLD, Outputs, Scratch, rules_of
from hotlap.tasks.driving.simulator.stepping import OBSERVE, START, STEP, prepare_worlds, run_worlds

if TYPE_CHECKING:
    from hotlap.tasks.driving.drawing import Painter

logger = logging.getLogger(__name__)

METRICS = ("score", "collision_rate", "offroad_rate", "completion_rate")
# These are the discrete actions. Classic ones are m/s² and radians of steering, and jerks are m/s³ along and across.
CHOICES: dict[str, Any] = {
    "classic": (np.linspace(-4, 4, 7), np.linspace(-1, 1, 13)),
    "jerk": ((-15, -4, 0, 4), (-4, 0, 4)),
}
SCALES = {"classic": (4.0, 0.3), "jerk": (6.0, 4.0)}


class DriveEnv(Env):
    """Several worlds, each a map with cars. A slot's episode is one car's trip to its goal."""

    simulates_on = "cpu"

    def __init__(self, config: DriveConfig, worlds: int) -> None:
        self.maps, names = pack_maps(load_maps(config), config.road_types)
        self.rules, cars = rules_of(config), config.cars[1]
        self.frames_per_second = 2 / config.step_seconds  # Videos play at twice real time, as steps are long.
        self.worlds = np.zeros(worlds, WORLD)
        self.bodies = np.zeros((worlds, cars + self.maps.grids["tracks"].max()), BODY)
        self._actions = np.zeros((worlds, cars, 2), np.float32)
        self._choices = np.array(list(itertools.product(*CHOICES[config.dynamics])), np.float32)
        groups = {
            "ego": Group(shape=(EGO_FEATURES,)),
            "partners": Group(shape=(config.partners, PARTNER_FEATURES), unordered=True),
            "road": Group(shape=(config.segments, ROAD_FEATURES), unordered=True, types=len(ROAD_TYPES)),
        }
        low, high = self._choices.min(0).tolist(), self._choices.max(0).tolist()
        continuous = ContinuousAction(shape=(2,), low=low, high=high, offset=(0, 0), scale=SCALES[config.dynamics])
        self.spec = Spec(
            slots=worlds * cars,
            agents=cars,
            independent_agents=True,
            observations=groups,
            action=continuous if config.actions == "continuous" else DiscreteAction(classes=len(self._choices)),
            deployment={"dynamics": config.dynamics, "step_seconds": config.step_seconds},
        )

        self._out = Outputs(
            **{name: np.zeros((worlds, cars, *group.shape), np.float32) for name, group in groups.items()},
            **{name: np.zeros((worlds, cars), bool) for name in ("terminated", "truncated", "valid")},
            **{name: np.zeros((worlds, cars), np.float32) for name in ("reward", *METRICS)},
        )
        self._tensors = {name: torch.from_numpy(array).flatten(0, 1) for name, array in self._out._asdict().items()}
        with using_threads(torch.get_num_threads()):  # Starting Numba's threads resets OpenMP's count.
            numba.get_num_threads()
        self._most_threads = min(vars(numba.config)["NUMBA_NUM_THREADS"], worlds)
        room = (self._most_threads, max(len(self.maps.edges), len(self.maps.markings), self.bodies.shape[1]) + 1)
        cells = np.zeros((self._most_threads, CAR_CELLS**2), np.int32)
        self._scratch = Scratch(np.empty(room, np.float32), np.empty(room, np.int32), cells)
        self._arrays = (self.maps, self.rules, self.worlds, self.bodies, self._actions, self._scratch, self._out)
        prepare_worlds(START, 1, *self._arrays)
        self._require_room(names, config)

    def reset(self, seed: int) -> Step:
        random, count = np.random.default_rng(seed), len(self.maps.grids)
        self.worlds["random"] = random.integers(2**63, size=len(self.worlds))
        self.worlds["map"] = np.resize(random.permutation(count), len(self.worlds))
        self._run(START)
        # Worlds of one age would all be emptying at the same time. Scenes keep their clocks, for their logs.
        ages = random.integers(self.rules["world_ticks"][0] // 2 + 1, size=len(self.worlds))
        self.worlds["ticks"] = np.where(self.maps.grids["tracks"][self.worlds["map"]], 0, ages)
        return self._outcome()

    def step(self, action: Tensor) -> Step:
        given, controls = action.numpy(force=True), self._actions.reshape(-1, 2)
        if isinstance(self.spec.action, DiscreteAction):
            self._choices.take(given, axis=0, out=controls, mode="clip")
        else:
            controls[:] = given
        self._run(STEP)
        return self._outcome()

    def state_dict(self) -> dict[str, Any]:
        tables = {"worlds": self.worlds, "bodies": self.bodies}
        fields = {name: {key: table[key] for key in table.dtype.names or ()} for name, table in tables.items()}
        return fields | {"maps": self._checksum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["maps"] != self._checksum or state["bodies"]["x"].shape != self.bodies.shape:
            logger.warning("The maps differ from those of the checkpoint, so all trips start again.")
            return
        for name, table in {"worlds": self.worlds, "bodies": self.bodies}.items():
            for key in table.dtype.names or ():
                table[key] = state[name][key]
        self._run(OBSERVE)

    def render(self) -> np.ndarray:
        return self._painter.paint(self.worlds[0], self.bodies[0])

    def show(self) -> bool:
        return self._window.show(self.render())

    @cached_property
    def _window(self) -> Window:
        return Window()

    @cached_property
    def _painter(self) -> "Painter":
        from hotlap.tasks.driving.drawing import Painter

        return Painter(self.maps)

    @cached_property
    def _checksum(self) -> list[int]:
        return [zlib.crc32(table.tobytes()) for table in self.maps]

    def _run(self, task: int) -> None:
        """Start, step or observe every world. It uses as many threads as PyTorch has, since the two take turns."""
        threads = min(torch.get_num_threads(), self._most_threads)
        numba.set_num_threads(threads)
        run_worlds(task, threads, *self._arrays)

    def _outcome(self) -> Step:
        tensors = self._tensors
        obs = {name: tensors[name] for name in self.spec.observations}
        return Step(
            obs=obs,
            reward=tensors["reward"],
            terminated=tensors["terminated"],
            truncated=tensors["truncated"],
            valid=tensors["valid"],
            # A slot sits out a step between trips, so its observation is still the final one.
            final_obs=obs if self._out.truncated.any() else None,
            metrics={name: tensors[name] for name in METRICS},
        )

    def _require_room(self, names: list[str], config: DriveConfig) -> None:
        """Start a world on every map, and refuse a map on which no car can be placed."""
        for first in range(0, len(names), len(self.worlds)):
            self.worlds["map"] = (first + np.arange(len(self.worlds))) % len(names)
            self._run(START)
            for world in self.worlds[self.worlds["cars"] == 0]:
                raise ConfigError(
                    f"Can't use the map {names[world['map']]}: it has no lane that a car fits on and can follow "
                    f"for the {config.goal_distance[0]:g} m or more of env.goal_distance."
                )
