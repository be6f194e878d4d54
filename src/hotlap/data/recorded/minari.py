"""Reading a Minari dataset that is on this machine. Nothing is downloaded, and no environment is made."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.data.recorded.dataset import Columns, Dataset, key_of, require_finite, require_room
from hotlap.envs.layouts import parts_of
from hotlap.envs.spaces import spec_from_spaces
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError, require_extra

PREFIX = "minari:"


def minari_folder(name: str) -> Path:
    """Return the folder that has the files of `minari:ID`."""
    require_extra("minari", "minari", "h5py")
    from minari.storage.datasets_root_dir import get_dataset_path

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", identifier := name.removeprefix(PREFIX)):
        raise ConfigError("A dataset's id looks like minari:D4RL/door/human-v2.")
    if not (folder := get_dataset_path(identifier) / "data").is_dir():
        raise ConfigError(
            f"There is no such dataset in {get_dataset_path()}, and hotlap downloads nothing. `minari list local` "
            f"shows those that are there, and `minari download {identifier}` fetches one."
        )
    return folder


def read_minari(name: str) -> Dataset:
    """Read and check every episode of `minari:ID`."""
    with opened_minari(name) as (storage, spec):
        return _joined(list(_episodes(storage, spec)), spec)


@contextmanager
def opened_minari(name: str) -> Iterator[tuple[Any, Spec]]:
    """Yield the dataset's storage and its spaces, once its declared sizes show that it fits in memory."""
    folder = minari_folder(name)
    from minari.dataset.minari_storage import MinariStorage

    try:
        # Minari would find missing spaces by making the environment, which runs whatever code the dataset names.
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
            raise ConfigError("Its metadata.json doesn't state its spaces, and hotlap runs no code to find them.")
        storage = MinariStorage.read(folder)
        spec = spec_from_spaces(storage.observation_space, storage.action_space, 1)
        row_bytes = sum(np.prod(each.shape) * each.torch_dtype.itemsize for each in spec.observations.values())
        require_room(max(storage.total_steps * row_bytes, _stored_bytes(folder)))
        yield storage, spec
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AssertionError, ImportError, NotImplementedError) as error:
        raise ConfigError(f"Minari can't read it: {type(error).__name__}: {error}") from None


def _stored_bytes(folder: Path) -> int:
    """Add up the sizes that the arrays declare, as a small file can stand for a huge array."""
    import h5py

    sizes: list[int] = []
    for path in folder.glob("*.hdf5"):
        with h5py.File(path, "r") as file:
            file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
    return sum(sizes)


def _episodes(storage: Any, spec: Spec) -> Iterator[dict[str, Columns]]:
    """Yield the columns of each episode of L steps. Its observations have L + 1 rows."""
    size = 0
    for number, episode in enumerate(storage.get_episodes(range(storage.total_episodes))):
        obs = parts_of(spec.observation_layout, episode["observations"])
        action = parts_of(spec.action_layout, episode["actions"])
        columns = {
            "observations": {name: np.asarray(obs[name]) for name in spec.observations},
            "actions": {name: np.asarray(action[name]) for name in spec.action_parts},
            "": {key: np.ravel(episode[key]) for key in ("rewards", "terminations", "truncations")},
        }
        steps = len(columns[""]["rewards"])
        for kind, parts in columns.items():
            for name, values in parts.items():
                key, size = key_of(kind, name) if kind else name, size + values.nbytes
                if len(values) != steps + (kind == "observations"):
                    raise ConfigError(f"Episode {number} has {steps} rewards, but {len(values)} rows of '{key}'.")
                require_finite(key, values, partial(_step_of, number))
        require_room(size)
        yield columns


def _joined(episodes: list[dict[str, Columns]], spec: Spec) -> Dataset:
    def whole(kind: str, rows: slice = slice(None)) -> Columns:
        return {name: np.concatenate([each[kind][name][rows] for each in episodes]) for name in episodes[0][kind]}

    bounds = np.cumsum([0, *(len(each[""]["rewards"]) for each in episodes)])
    if not bounds[-1]:
        raise ConfigError("It has no steps.")
    steps = whole("")
    terminal = steps["terminations"] != 0
    ends = terminal | (steps["truncations"] != 0)
    ends[bounds[1:] - 1] = True
    last = np.flatnonzero(ends)
    starts, owners = np.concatenate([[0], last[:-1] + 1]), np.searchsorted(bounds, last, "right") - 1
    finals = list(zip(owners, last - bounds[owners] + 1, strict=True))

    def place(row: int) -> str:
        number = int(np.searchsorted(bounds, row, "right")) - 1
        return _step_of(number, row - bounds[number])

    return Dataset(
        obs=whole("observations", slice(-1)),
        action=whole("actions"),
        reward=steps["rewards"].astype(np.float32),
        starts=starts,
        lengths=last + 1 - starts,
        terminated=terminal[last],
        final_obs={
            name: np.stack([episodes[number]["observations"][name][row] for number, row in finals])
            for name in spec.observations
        },
        place=place,
        spec=spec,
    )


def _step_of(episode: int, row: int) -> str:
    return f"row {row} of episode {episode}"
