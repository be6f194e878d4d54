"""The driving environment: a slot for each car of each world."""

import itertools
import logging
import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
import torch
from torch import Tensor

from hotlap.accel.hardware import using_threads
from hotlap.envs.protocol import Env, Step
from hotlap.envs.spec import CONDITIONING, ContinuousAction, DiscreteAction, Group, Spec
from hotlap.envs.window import Window
from hotlap.errors import ConfigError
from hotlap.tasks.driving.city_config import CONDITIONS, CityConfig
from hotlap.tasks.driving.config import ROAD_TYPES, DriveConfig
from hotlap.tasks.driving.maps import load_maps
from hotlap.tasks.driving.maps.network import build_network
from hotlap.tasks.driving.maps.packing import pack_maps
from hotlap.tasks.driving.scores import summarize_trips
from hotlap.tasks.driving.simulator.observing import CITY_FEATURES, PLAIN_FEATURES
from hotlap.tasks.driving.simulator.records import (
    BODY,
    METRICS,
    SIGNAL_METRICS,
    WORLD,
    Observations,
    Outcomes,
    rules_of,
)
from hotlap.tasks.driving.simulator.routes import MOST_BUCKETS
from hotlap.tasks.driving.simulator.running import RESTORE, SHOW, START, STEP, State, prepare_worlds, run_worlds
from hotlap.tasks.driving.simulator.tables import maps_of, scratch_for
from hotlap.tasks.driving.simulator.vectors import LANES

if TYPE_CHECKING:
    from hotlap.tasks.driving.drawing import Painter

logger = logging.getLogger(__name__)

# These are the discrete actions. Classic ones are m/s² and radians of steering, and jerks are m/s³ along and across.
CHOICES: dict[str, Any] = {
    "classic": (np.linspace(-4, 4, 7), np.linspace(-1, 1, 13)),
    "jerk": ((-15, -4, 0, 4), (-4, 0, 4)),
}
SCALES = {"classic": (4.0, 0.3), "jerk": (6.0, 4.0)}


class DriveEnv(Env):
    """Several worlds, each a map with cars. A slot's episode is one car's trip to its goals."""

    simulates_on = "cpu"
    observes_in_place = True

    def __init__(self, config: DriveConfig, worlds: int) -> None:
        config, city = config.with_preset(), isinstance(config, CityConfig)
        self.maps, notes = pack_maps(load_maps(config), config.road_types, routes=city)
        self.network = build_network(self.maps, notes if city else [])
        if isinstance(config, CityConfig) and all(each.signals for each in notes):
            for key in config.signals.model_dump(include={"lights", "stop_signs"}, exclude_defaults=True):
                raise ConfigError(f"env.signals.{key} has no effect, as every map has signals of its own.")
        self._staggers = config.preset is None
        self.rules, cars = rules_of(config), config.cars[1]
        self.frames_per_second = 2 / config.step_seconds  # Videos play at twice real time, as steps are long.
        self._choices = np.array(list(itertools.product(*CHOICES[config.dynamics])), np.float32)
        self.spec = _spec(config, worlds, self._choices)

        scripted = sum(math.floor(share * cars) + 1 for share in self.rules["traffic"][0] if share)
        self.worlds = np.zeros(worlds, WORLD)
        self.bodies = np.zeros((worlds, cars + max(scripted, self.maps.grids["tracks"].max())), BODY)
        self.bodies["traits"] = self.rules["traits"][0, :, 0]  # The checkpoints of formats 1 to 3 have none.
        nodes = max(len(each.junctions) for each in notes) + LANES if city else 0
        self._actions = np.zeros((worlds, cars, 2), np.float32)
        tables, shown = np.zeros((worlds, cars, 2, nodes), np.uint16), np.zeros(len(self.network.lines), int)
        self._state = State(self.rules, self.worlds, self.bodies, tables, self._actions, shown)

        slots, groups = self.spec.slots, self.spec.observations
        self._own_obs = {
            name: torch.from_numpy(np.zeros((slots, *group.shape), np.float32)) for name, group in groups.items()
        }
        self._no_group = np.zeros((slots, 0), np.float32)
        self.observe_into({})
        metrics = np.zeros((slots, len(METRICS + SIGNAL_METRICS)), np.float32)
        self._out = Outcomes._make([np.zeros(slots, np.float32), *np.zeros((3, slots), bool), metrics])
        self._outcomes = {name: torch.from_numpy(array) for name, array in self._out._asdict().items()}
        self._metrics = dict(zip(METRICS + SIGNAL_METRICS * city, self._outcomes.pop("metrics").T, strict=False))

        with using_threads(torch.get_num_threads()):  # Starting Numba's threads resets OpenMP's count.
            numba.get_num_threads()
        self._most_threads = min(vars(numba.config)["NUMBA_NUM_THREADS"], worlds)
        rows = max(config.partners, config.segments)
        scratch = scratch_for(self.maps, self.network, self._most_threads, self.bodies.shape[1], rows, MOST_BUCKETS)
        self._arrays = (*maps_of(self.maps, self.network), self._state, scratch)
        prepare_worlds(START, 1, *self._arrays, self._destination, self._out)
        self._require_room([each.name for each in notes], config)

    def observe_into(self, obs: dict[str, Tensor]) -> None:
        self._obs = self._own_obs | obs
        arrays = (self._obs[name].numpy() if name in self._obs else self._no_group for name in Observations._fields)
        self._destination = Observations._make(arrays)

    def reset(self, seed: int) -> Step:
        random, count = np.random.default_rng(seed), len(self.maps.grids)
        self.worlds["random"] = random.integers(2**63, size=len(self.worlds))
        self.worlds["map"] = np.resize(random.permutation(count), len(self.worlds))
        self._run(START)
        # Worlds of one age would all be emptying at the same time. Scenes keep their clocks, for their logs.
        ages = random.integers(self.rules["world_ticks"][0] // 2 + 1, size=len(self.worlds))
        self.worlds["ticks"] = np.where(self.maps.grids["tracks"][self.worlds["map"]], 0, ages * self._staggers)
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
            for key in state[name].keys() & set(table.dtype.names or ()):
                table[key] = state[name][key]
        self._run(RESTORE)

    def summarize(self, episodes: Sequence[Sequence[Mapping[str, float]]]) -> dict[str, float]:
        return summarize_trips(episodes)

    def render(self) -> np.ndarray:
        if len(self.network.lines):
            self._run(SHOW)
        return self._painter.paint(self.worlds[0], self.bodies[0], self._state.shown)

    def show(self) -> bool:
        return self._window.show(self.render())

    @cached_property
    def _window(self) -> Window:
        return Window()

    @cached_property
    def _painter(self) -> "Painter":
        from hotlap.tasks.driving.drawing import Painter

        return Painter(self.maps, self.network)

    @cached_property
    def _checksum(self) -> list[int]:
        return [zlib.crc32(table.tobytes()) for table in self.maps]

    def _run(self, task: int) -> None:
        """Do one of the simulator's tasks. It uses as many threads as PyTorch has, since the two take turns."""
        threads = 1 if task == SHOW else min(torch.get_num_threads(), self._most_threads)
        numba.set_num_threads(threads)
        run_worlds(task, threads, *self._arrays, self._destination, self._out)

    def _outcome(self) -> Step:
        # A slot sits out a step after its time is up, so its observation is still the final one.
        final_obs = self._obs if self._out.truncated.any() else None
        return Step(obs=self._obs, final_obs=final_obs, metrics=self._metrics, **self._outcomes)

    def _require_room(self, names: list[str], config: DriveConfig) -> None:
        """Start a world on every map, and refuse a map on which no car can be placed."""
        times = f", {goals} times over" if (goals := self.rules["goals"][0]) > 1 else ""
        for first in range(0, len(names), len(self.worlds)):
            self.worlds["map"] = (first + np.arange(len(self.worlds))) % len(names)
            self._run(START)
            for world in self.worlds[self.worlds["cars"] == 0]:
                raise ConfigError(
                    f"Can't use the map {names[world['map']]}: it has no lane that a car fits on and can follow "
                    f"for the {config.goal_distance[0]:g} m or more of env.goal_distance{times}."
                )


def _spec(config: DriveConfig, worlds: int, choices: np.ndarray) -> Spec:
    widths = CITY_FEATURES if isinstance(config, CityConfig) else PLAIN_FEATURES
    types = len(ROAD_TYPES)
    if isinstance(config, CityConfig):  # Each type is an input of the network, so it gets no more than it sees.
        types = 1 + max(map(ROAD_TYPES.index, ("road_edge", *config.road_types)))
    groups = {name: Group(shape=(width,)) for name, width in widths.items()} | {
        "partners": Group(shape=(config.partners, widths["partners"]), unordered=True),
        "road": Group(shape=(config.segments, widths["road"]), unordered=True, types=types),
    }
    low, high = choices.min(0).tolist(), choices.max(0).tolist()
    continuous = ContinuousAction(shape=(2,), low=low, high=high, offset=(0, 0), scale=SCALES[config.dynamics])
    deployment: dict[str, Any] = {"dynamics": config.dynamics, "step_seconds": config.step_seconds}
    if isinstance(config, CityConfig):
        deployment[CONDITIONING] = [
            {"key": key, **each._asdict(), "range": list(config.range_of(key))} for key, each in CONDITIONS.items()
        ]
    return Spec(
        slots=worlds * config.cars[1],
        agents=config.cars[1],
        independent_agents=True,
        observations=groups,
        action=continuous if config.actions == "continuous" else DiscreteAction(classes=len(choices)),
        deployment=deployment,
    )
