"""Watching an agent, in a window, as a video or in words."""

import gzip
import os
import struct
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.deploy.agent import Agent
from hotlap.envs.protocol import Env
from hotlap.envs.table import NarratedTable
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError, require_extra
from hotlap.evaluation.quota import Quota
from hotlap.evaluation.scoring import Trial, first_step, transitions, trial_env
from hotlap.evaluation.tally import episode_ends
from hotlap.store.files import prepare_output, written_atomically
from hotlap.store.folder import RunFolder

MAX_VIDEO_SECONDS = 300


def record(agent: Agent, trial: Trial, path: Path) -> None:
    """Film `trial.episodes` episodes, or MAX_VIDEO_SECONDS of them."""
    require_extra("video", "imageio", "imageio_ffmpeg")
    import imageio.v2 as imageio

    if path.suffix.lower() not in (".mp4", ".gif"):
        raise ConfigError(f"A video's name ends in .mp4 or .gif, unlike '{path}'.")
    if not _has_screen():
        os.environ.setdefault("MUJOCO_GL", "egl")  # read when MuJoCo is imported
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame prints an error while it looks for a screen
    with trial_env(agent, None, trial, 1, "rgb_array") as env:
        prepare_output(path)
        fps = env.frames_per_second
        options: dict[str, Any] = (
            {"duration": 1000 / fps, "loop": 0}
            if path.suffix.lower() == ".gif"
            else {"fps": fps, "macro_block_size": 2}
        )
        with written_atomically(path) as draft:
            with imageio.get_writer(draft, **options) as writer:
                for _ in zip(range(round(MAX_VIDEO_SECONDS * fps)), _frames(agent, env, trial), strict=False):
                    writer.append_data(env.render())
            if path.suffix.lower() == ".mp4":
                _require_finished(draft)


def _require_finished(video: Path) -> None:
    """imageio ignores a failure of ffmpeg after the last frame, which leaves the file without its index."""
    size, position, indexed = video.stat().st_size, 0, False
    with video.open("rb") as file:
        while position + 8 <= size:  # an MP4 file is a row of boxes, each of which begins with its length and type
            file.seek(position)
            length, kind = struct.unpack(">I4s", file.read(8))
            length = int.from_bytes(file.read(8)) if length == 1 else length  # for a box of over 4 GB
            position, indexed = position + (length or size), indexed or kind == b"moov"
    if position != size or not indexed:
        raise OSError("ffmpeg could not finish the file, perhaps because the disk is full")


def watch(agent: Agent, trial: Trial) -> None:
    """Play in real time until the window is closed or `trial.episodes` have ended."""
    if not _has_screen():
        raise ConfigError("There is no display to open a window on. Write a video instead, with --video FILE.mp4.")
    with trial_env(agent, None, trial, 1, "human") as env:
        due = time.monotonic()
        for _ in _frames(agent, env, trial):
            if not env.show():
                return
            due = max(due + 1 / env.frames_per_second, time.monotonic())
            time.sleep(max(due - time.monotonic(), 0))


def is_narrated(agent: Agent, trial: Trial) -> bool:
    if not agent._policy.spec.turn_based:
        return False
    with trial_env(agent, None, trial, 1) as env:
        return isinstance(env, Tables) and isinstance(env.tables[0], NarratedTable)


def narrate(agent: Agent, trial: Trial, log: Path | None) -> None:
    """Print `trial.episodes` games, and save their logs in one file, which is gzipped if its name ends in .gz."""
    if log is not None:
        if RunFolder(agent.folder).owns(log):
            raise ConfigError(f"{log} is part of the run. Write the log to another file.")
        prepare_output(log)
    logs: list[str] = []

    def tell(table: Any, seat: int) -> None:
        print(table.narration(seat))
        logs.append(table.log())

    with trial_env(agent, None, trial, 1) as env:
        assert isinstance(env, Tables)
        env.keep_logs(tell)
        deque(_frames(agent, env, trial), 0)
    if log is not None:
        content = "".join(logs).encode()
        with written_atomically(log) as draft:
            draft.write_bytes(gzip.compress(content) if log.suffix.lower() == ".gz" else content)


def _frames(agent: Agent, env: Env, trial: Trial) -> Iterator[None]:
    """Pauses before each step of the first environment's episodes. After one's last step, it already shows the next."""
    step, owed = first_step(env, trial), np.zeros(env.spec.num_envs, int)
    # One agent's episode would be a glimpse, so there are as many as start together.
    together = int(step.valid[: env.spec.agents].sum()) if env.spec.independent_agents else 1
    owed[0] = min(trial.episodes * max(together, 1), sys.maxsize)
    steps, quota = transitions(agent._policy, env, step), Quota(env.spec, owed)
    while not quota.met:
        yield
        valid, step = next(steps)
        quota.advance(valid, episode_ends(step))


def _has_screen() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
