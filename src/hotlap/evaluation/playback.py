"""Watching an agent, in a window, as a video or in words."""

import gzip
import os
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled

from hotlap.deploy.agent import Agent
from hotlap.envs.protocol import Env
from hotlap.envs.table import NarratedTable
from hotlap.envs.tables import Tables
from hotlap.errors import ConfigError, require_extra
from hotlap.evaluation.counting import EpisodeCounter
from hotlap.evaluation.entrants import Entrant, open_run
from hotlap.evaluation.scoring import evaluation_env, first_seed, first_step, transitions
from hotlap.evaluation.settings import EvalSettings, read_settings
from hotlap.evaluation.tally import episode_flags
from hotlap.store.experiments import require_outside_runs
from hotlap.store.files import prepare_output, written_atomically
from hotlap.store.folder import PathLike, RunFolder

MAX_VIDEO_SECONDS = 300


def play(
    agent: Agent | PathLike,
    make_env: str | Callable[..., object] | None = None,
    *,
    video: PathLike | None = None,
    log: PathLike | None = None,
    episodes: int | None = None,
    checkpoint: str | int = "last",
    modules: Any = None,
    **settings: Any,
) -> Path | None:
    """Show the deterministic policy in a window, or film it. Mahjong is printed as text instead.

    Args:
        agent: An agent or a run folder.
        make_env: The environment, as any target but a YAML file. By default it is the run's own.
        video: An `.mp4` or `.gif` file to write in place of opening a window. It ends after five minutes.
        log: For mahjong, a file to save the games in as an MJAI log. It is gzipped if its name ends in `.gz`.
        episodes: How many episodes to show. By default a window plays until it is closed, and all else shows one.
        checkpoint: Which checkpoint of a run folder to use: `last`, `best` or its step.
        modules: A run folder's own encoder, as in `load`.
        **settings: `seed`, `env` and `opponent`, as in `evaluate`.

    Returns:
        The path of the video or the log, if one was written.
    """
    values = settings if episodes is None else {"episodes": episodes} | settings
    return play_run(agent, make_env, values, checkpoint, video, log, modules)


def play_run(
    run: Agent | PathLike,
    make_env: object,
    values: Mapping[str, Any],
    checkpoint: str | int,
    video: PathLike | None,
    log: PathLike | None,
    modules: Any = None,
) -> Path | None:
    """Do the work of `play`, with the settings in a dict, as the command line has them."""
    settings, modules = read_settings({"episodes": 1, **values}, make_env, modules)
    entrant = open_run(run, make_env, settings, checkpoint, modules)
    narrated = _is_narrated(entrant, make_env, settings)
    if (video if narrated else log) is not None:
        raise ConfigError("Mahjong is shown as text, and saved with --log. Other tasks are saved with --video.")
    file = log if narrated else video
    path = None if file is None else Path(file).expanduser()
    try:
        if narrated:
            _narrate(entrant, make_env, settings, path)
        elif path is not None:
            _record(entrant, make_env, settings, path)
        else:
            endless = settings.model_copy(update={"episodes": sys.maxsize})
            _watch(entrant, make_env, settings if "episodes" in values else endless)
    except DependencyNotInstalled as error:  # Gymnasium looks for its drawing libraries only when it draws
        raise ConfigError(str(error)) from None
    return path


def _record(entrant: Entrant, make_env: object, settings: EvalSettings, path: Path) -> None:
    """Film the episodes, or the first MAX_VIDEO_SECONDS of them."""
    require_extra("video", "imageio", "imageio_ffmpeg")
    import imageio.v2 as imageio

    if path.suffix.lower() not in (".mp4", ".gif"):
        raise ConfigError(f"A video's name ends in .mp4 or .gif, unlike '{path}'.")
    if not _has_screen():
        os.environ.setdefault("MUJOCO_GL", "egl")  # read when MuJoCo is imported
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame prints an error while it looks for a screen
    with evaluation_env(entrant, make_env, settings, 1, "rgb_array") as env:
        prepare_output(path)
        fps = env.frames_per_second
        options: dict[str, Any] = (
            {"duration": 1000 / fps, "loop": 0}
            if path.suffix.lower() == ".gif"
            else {"fps": fps, "macro_block_size": 2}
        )
        with written_atomically(path) as draft:
            with imageio.get_writer(draft, **options) as writer:
                for _ in zip(range(round(MAX_VIDEO_SECONDS * fps)), _frames(entrant, env, settings), strict=False):
                    writer.append_data(env.render())
            if path.suffix.lower() == ".mp4":
                _require_finished(draft)


def _require_finished(video: Path) -> None:
    """Refuse an MP4 file without its index, as imageio ignores a failure of ffmpeg after the last frame."""
    size, position, indexed = video.stat().st_size, 0, False
    with video.open("rb") as file:
        while position + 8 <= size:  # an MP4 file is a row of boxes, each of which begins with its length and type
            file.seek(position)
            length, kind = struct.unpack(">I4s", file.read(8))
            length = int.from_bytes(file.read(8)) if length == 1 else length  # for a box of over 4 GB
            position, indexed = position + (length or size), indexed or kind == b"moov"
    if position != size or not indexed:
        raise OSError("ffmpeg could not finish the file, perhaps because the disk is full")


def _watch(entrant: Entrant, make_env: object, settings: EvalSettings) -> None:
    """Play in real time until the window is closed or the episodes have ended."""
    if not _has_screen():
        raise ConfigError("There is no display to open a window on. Write a video instead, with --video FILE.mp4.")
    with evaluation_env(entrant, make_env, settings, 1, "human") as env:
        due = time.monotonic()
        for _ in _frames(entrant, env, settings):
            if not env.show():
                return
            due = max(due + 1 / env.frames_per_second, time.monotonic())
            time.sleep(max(due - time.monotonic(), 0))


def _is_narrated(entrant: Entrant, make_env: object, settings: EvalSettings) -> bool:
    if entrant.player.policy is None or not entrant.player.policy.spec.turn_based:
        return False
    with evaluation_env(entrant, make_env, settings, 1) as env:
        return isinstance(env, Tables) and isinstance(env.tables[0], NarratedTable)


def _narrate(entrant: Entrant, make_env: object, settings: EvalSettings, log: Path | None) -> None:
    """Print the games, and save their logs in one file, which is gzipped if its name ends in .gz."""
    if log is not None:
        require_outside_runs(log, [RunFolder(entrant.folder)] if entrant.folder else [])
        prepare_output(log)
    logs: list[str] = []

    def tell(table: Any, seat: int) -> None:
        print(table.narration(seat))
        logs.append(table.log())

    with evaluation_env(entrant, make_env, settings, 1) as env:
        assert isinstance(env, Tables)
        env.keep_logs(tell)
        deque(_frames(entrant, env, settings), 0)
    if log is not None:
        content = "".join(logs).encode()
        with written_atomically(log) as draft:
            draft.write_bytes(gzip.compress(content) if log.suffix.lower() == ".gz" else content)


def _frames(entrant: Entrant, env: Env, settings: EvalSettings) -> Iterator[None]:
    """Play the first environment's episodes, and yield before each step so that the caller can draw it."""
    step, shares = first_step(env, first_seed(settings)), np.zeros(env.spec.num_envs, int)
    # One agent's episode would be a glimpse, so there are as many as start together.
    together = int(step.valid[: env.spec.agents].sum()) if env.spec.independent_agents else 1
    shares[0] = min(settings.episodes * max(together, 1), sys.maxsize)
    steps, counter = transitions(entrant.player, env, step), EpisodeCounter(env.spec, shares)
    while not counter.complete:
        yield
        counter.advance(*episode_flags(*next(steps)))


def _has_screen() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
