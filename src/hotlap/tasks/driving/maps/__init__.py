"""The maps that cars drive on: generated towns, OpenDRIVE files and recorded scenes."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hotlap.errors import ConfigError
from hotlap.tasks.driving.city_config import CityConfig
from hotlap.tasks.driving.config import DriveConfig
from hotlap.tasks.driving.map_files import MAX_FILE_BYTES, map_files
from hotlap.tasks.driving.maps.opendrive.reading import read_opendrive
from hotlap.tasks.driving.maps.roadmap import MapError, RoadMap
from hotlap.tasks.driving.maps.scenes import read_scene
from hotlap.tasks.driving.maps.towns import PLAIN, generate_town, varied_style

logger = logging.getLogger(__name__)


def load_maps(config: DriveConfig) -> Iterator[RoadMap]:
    """Yield the maps that the settings ask for, one at a time."""
    city = isinstance(config, CityConfig)
    if config.maps is None:
        for number in range(config.towns):
            random = np.random.default_rng([config.town_seed, number])
            yield generate_town(
                random, config.town_blocks, random.uniform(*config.lane_width), varied_style(random) if city else PLAIN
            )
        return
    usable = 0
    for path in map_files(Path(config.maps)):
        roadmap = read_map(path, with_signals=city, recorder_alone=config.preset == "womd_single")
        if roadmap.tracks and not any(track.goal for track in roadmap.tracks):
            logger.warning("%s is left out, as it has no vehicle with a start and a goal.", path)
        else:
            usable += 1
            yield roadmap
    if not usable:
        raise ConfigError(f"No scene in {config.maps} has a vehicle with a start and a goal.")


def read_map(path: Path, with_signals: bool = False, recorder_alone: bool = False) -> RoadMap:
    """Read a scene from a `.json` file, or OpenDRIVE from any other. A `ConfigError` says what is wrong with it."""
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise MapError(f"its size is {size / 1e6:,.1f} MB, and the limit is {MAX_FILE_BYTES / 1e6:,.0f} MB")
        if path.suffix.lower() == ".json":
            return read_scene(path, recorder_alone)
        return read_opendrive(path, with_signals)
    except MapError as error:
        raise ConfigError(f"Can't use the map {path}: {error}.") from None
    except OSError as error:
        raise ConfigError(f"Can't read the map {path}: {error.strerror}.") from None
