"""Reading a NumPy archive with the keys of D4RL (Fu et al., 2020)."""

import logging
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from hotlap.data.recorded.dataset import Columns, Dataset, key_of, require_finite, require_room, require_rows
from hotlap.errors import ConfigError

logger = logging.getLogger(__name__)

REQUIRED = ("observations", "actions", "rewards", "terminals")
# Passing over one of these other names in silence would join episodes, or take their last steps away.
OTHER_NAMES = {
    "timeouts": ("timeout", "time_outs", "truncated", "truncation", "truncations", "truncateds"),
    "next_observations": ("next_observation", "next_obs", "next_states"),
}
NESTED = {"observations": "obs", "next_observations": "obs", "actions": "action"}  # with the name of a single part


def read_npz(path: Path) -> Dataset:
    """Read and check the file. Keys that hotlap doesn't use are never read, and nothing is ever unpickled."""
    arrays = _arrays(path)
    count = len(arrays["rewards"])
    for key, values in arrays.items():
        if len(values) != count:
            raise ConfigError(
                f"'{key}' has {len(values):,} rows and 'rewards' has {count:,}, so row {min(len(values), count)} is "
                "incomplete. Every key needs one row for each step."
            )
        require_finite(key, values, _place)
    if not count:
        raise ConfigError("It has no rows.")
    obs, next_obs = _parts(arrays, "observations"), _parts(arrays, "next_observations")
    reward, (terminal, timeout) = _single(arrays, "rewards"), _flags(arrays)

    ends = terminal | timeout
    ends[-1] = True  # The file may stop in the middle of an episode.
    if next_obs:
        ends[:-1] |= _breaks(obs, next_obs)
    last = np.flatnonzero(ends)
    starts = np.concatenate([[0], last[:-1] + 1])
    # Without next_observations, a row that was cut short leads nowhere. It is only the successor of the one before.
    lengths = last + 1 - starts - (0 if next_obs else ~terminal[last])
    if not lengths.any():
        raise ConfigError("No row has a successor, as each is the last before a time limit. Add 'next_observations'.")
    last = last[lengths > 0]
    return Dataset(
        obs=obs,
        action=_parts(arrays, "actions"),
        reward=reward.astype(np.float32),
        starts=starts[lengths > 0],
        lengths=lengths[lengths > 0],
        terminated=terminal[last],
        final_obs={name: column[last] for name, column in (next_obs or obs).items()},
        place=_place,
    )


def _place(row: int) -> str:
    return f"row {row}"


@contextmanager
def opened_npz(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]]:
    """Yield the archive and the members that are used, by key, once their headers show that they fit in memory."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            sizes = {key: _declared_bytes(archive, key, members[key]) for key in _used_keys(list(members))}
            require_room(sum(sizes.values()))
            for key, size in sizes.items():
                if size > members[key].file_size:
                    raise ValueError(f"the header of '{key}' declares {size:,} bytes, which it doesn't have")
            yield archive, {key: members[key] for key in sizes}
    except ConfigError:
        raise
    except (zipfile.BadZipFile, zlib.error, TokenError, EOFError, OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"It is damaged, or not what numpy.savez writes: {error}.") from None


def _arrays(path: Path) -> Columns:
    arrays = {}
    with opened_npz(path) as (archive, members):
        for key, member in members.items():
            with archive.open(member) as file:
                arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
    return arrays


def _used_keys(keys: list[str]) -> list[str]:
    kinds = {key: kind if (kind := key.partition("/")[0]) in NESTED else key for key in keys}
    if missing := [key for key in REQUIRED if key not in kinds.values()]:
        raise ConfigError(f"It lacks the key '{missing[0]}'. It needs {', '.join(REQUIRED)}, and has {keys[:20]}.")
    for wanted, others in OTHER_NAMES.items():
        if wanted not in kinds.values() and (found := [key for key in keys if key.partition("/")[0] in others]):
            raise ConfigError(f"It has the key '{found[0]}', which hotlap doesn't read. Save that as '{wanted}'.")
    return [key for key, kind in kinds.items() if kind in (*REQUIRED, *OTHER_NAMES)]


def _declared_bytes(archive: zipfile.ZipFile, key: str, member: zipfile.ZipInfo) -> int:
    npy = np.lib.format
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ConfigError(
            f"'{key}' holds Python objects, which hotlap never unpickles. Save one array of numbers, with a row for "
            "each step, and each part of a dict under a key such as 'observations/NAME'."
        )
    if dtype.kind not in "biuf" or min(shape[1:], default=1) < 1 or min(shape, default=-1) < 0:
        raise ConfigError(f"'{key}' must have a row of numbers for each step, but it is {dtype} of shape {shape}.")
    return math.prod(shape) * dtype.itemsize


def _parts(arrays: Columns, kind: str) -> Columns:
    """Return `observations`, say, by group. A Dict's groups have keys such as `observations/goal`."""
    return {key.partition("/")[2] or NESTED[kind]: each for key, each in arrays.items() if key.split("/")[0] == kind}


def _single(arrays: Columns, key: str) -> np.ndarray:
    if arrays[key].size != len(arrays[key]):
        raise ConfigError(f"'{key}' must have one number in each row, but its shape is {arrays[key].shape}.")
    return arrays[key].reshape(-1)


def _flags(arrays: Columns) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows [N] ended their episode for good, and which met a time limit."""
    flags = {key: _single(arrays, key) for key in ("terminals", "timeouts") if key in arrays}
    for key, values in flags.items():
        require_rows(key, values, lambda piece: (piece == 0) | (piece == 1), _place, "but a flag is 0 or 1")
    terminal = flags["terminals"] != 0
    timeout = flags.get("timeouts", np.zeros_like(terminal)) != 0
    if timeout.sum() > 1 and terminal[timeout].all():
        logger.warning("'terminals' is set in every row that 'timeouts' marks, so those count as time limits alone.")
        terminal &= ~timeout
    return terminal, timeout


def _breaks(obs: Columns, next_obs: Columns) -> np.ndarray:
    """Return whether each row but the last [N - 1] leads elsewhere than to the observation of the next row."""
    breaks = []
    for name in sorted(obs.keys() | next_obs.keys()):
        shapes = [each[name].shape if name in each else None for each in (obs, next_obs)]
        if shapes[0] != shapes[1]:
            keys = key_of("observations", name), key_of("next_observations", name)
            raise ConfigError(f"'{keys[0]}' has the shape {shapes[0]}, but '{keys[1]}' has {shapes[1]}.")
        # One of them may have been saved with more digits than the other.
        coarser = min(obs[name].dtype, next_obs[name].dtype, key=lambda each: (each.kind != "f", each.itemsize))
        differs = next_obs[name][:-1].astype(coarser, copy=False) != obs[name][1:].astype(coarser, copy=False)
        breaks.append(differs.any(tuple(range(1, differs.ndim))))
    return np.any(breaks, 0)
