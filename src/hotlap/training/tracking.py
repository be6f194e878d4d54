"""Sending a run's metrics to Weights & Biases.

Its client runs in a process of its own, which follows metrics.jsonl. So the loop never waits for it, and it can't touch
this process's random numbers, signals, output or `wandb.run`.
"""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue

from hotlap.config.redaction import HIDDEN, Scrubber, dotted, run_names, shown_values
from hotlap.config.run_config import RunConfig
from hotlap.distributed.launchers import REAP_SECONDS, search_path
from hotlap.errors import HotlapError, require_extra
from hotlap.store.experiments import Seeds, Sweep
from hotlap.store.folder import METRICS, RunFolder
from hotlap.training import wandb_process
from hotlap.training.wandb_process import ADDRESS, FAILURE, Job

logger = logging.getLogger(__name__)

FILES = "wandb"
# These would join the run to a W&B run or sweep of the user's own, or add files to its config.
FOREIGN_VARIABLES = tuple(
    f"WANDB_{name}" for name in ("SERVICE", "RUN_ID", "RESUME", "FORK", "SWEEP", "LAUNCH", "CONFIG_PATHS", "DIR")
)


def require_tracker(config: RunConfig) -> None:
    """Refuse a tracker whose extra is not installed."""
    if config.tracker is not None:
        require_extra(config.tracker, config.tracker)


class Tracker:
    """Tracks the stages of one call of `train` or `resume`. After a failure it warns once, and does nothing more."""

    def __init__(self) -> None:
        self._failed = False

    @contextmanager
    def following(self, config: RunConfig, folder: RunFolder, step: int, say: Callable[[str], None]) -> Iterator[None]:
        """Track what is logged in the folder within this block, which trains on from `step`."""
        client, status = None, 1
        if config.tracker is not None and not self._failed:
            try:
                client = _Client(_describe(config, folder, step), say, self._fail)
            except (OSError, HotlapError) as error:
                self._fail(str(error))
        try:
            yield
            status = 0
        except (KeyboardInterrupt, SystemExit):
            status = 255  # W&B shows this as a run that was killed, and not as one that failed.
            raise
        finally:
            if client is not None:
                client.finish(status)

    def _fail(self, reason: str) -> None:
        if not self._failed:
            self._failed = True
            logger.warning(f"Tracking with W&B failed: {reason.rstrip('.')}. Every metric is still in {METRICS}.")


class _Client:
    """The client's process. Threads do all the writing to it and reading from it, as either could wait for ever."""

    def __init__(self, job: Job, say: Callable[[str], None], fail: Callable[[str], None]) -> None:
        self._say, self._fail, self._process = say, fail, _launch(Path(job.files))
        self._status: SimpleQueue[int] = SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._tell, args=(job,), daemon=True).start()

    def finish(self, status: int) -> None:
        """Wait a limited time for the last lines to be sent. Ctrl-C ends the wait."""
        self._status.put(status)
        try:
            self._listener.join(wandb_process.FINISH_SECONDS)
        finally:
            if self._listener.is_alive():
                self._fail("It had not finished in time, and was stopped")
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL) if os.name == "posix" else self._process.kill()
                self._listener.join(REAP_SECONDS)

    def _tell(self, job: Job) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as orders:  # The listener reports a process that has ended.
            print(json.dumps(asdict(job)), file=orders, flush=True)
            print(self._status.get(), file=orders, flush=True)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in map(str.strip, lines):
                if line.startswith(ADDRESS):
                    self._say(f"Tracking at {line.removeprefix(ADDRESS)}")
                elif line.startswith(FAILURE):
                    self._fail(line.removeprefix(FAILURE))
        if self._process.wait():
            self._fail(f"Its process ended with status {self._process.returncode}")


def _describe(config: RunConfig, folder: RunFolder, step: int) -> Job:
    """Return what W&B is told of a run. Its settings and names go without the secrets that a report leaves out."""
    settings = dotted(config.model_dump(mode="json", warnings=False))
    scrub, path, whole_run = Scrubber([settings]), folder.path.resolve(), folder.whole_run.resolve()
    run_id = folder.read_marker().id or str(whole_run)
    has_stages = path != whole_run or config.stages_before()
    top, group_id = _experiment_of(whole_run) or (whole_run, run_id if has_stages else None)
    title = run_names([top])[0]
    return Job(
        log=str(path / METRICS),
        files=str(path / FILES),
        step=step,
        id=_digest(f"{run_id}/{path.relative_to(whole_run).as_posix()}"),
        name=scrub(Path(title, path.relative_to(top)).as_posix()),
        group=group_id and f"{scrub(title)[:100]}-{_digest(group_id)[:6]}",
        stage=config.stage,
        config=shown_values(settings),
        secrets=dict.fromkeys(scrub.secrets, HIDDEN),
    )


def _experiment_of(run: Path) -> tuple[Path, str] | None:
    """Return the folder and the id of the sweep, or else the folder of seeds, that a run belongs to."""
    in_seeds = Seeds.is_in(run.parent)
    sweep = (run.parent if in_seeds else run).parent.parent  # above a finalist's seeds, or above a trial
    if Sweep.is_in(sweep):
        return sweep, Sweep.read(sweep).id
    return (run.parent, Seeds.read(run.parent).id) if in_seeds else None


def _digest(text: str) -> str:
    """Ids are hashed, since knowing a run's own would let another folder pass for it in the user's record."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _launch(files: Path) -> subprocess.Popen[str]:
    files.mkdir(exist_ok=True)
    for path in (files, *files.iterdir()):
        if path.is_symlink():  # In someone else's run, it could lead to any of the user's files.
            raise HotlapError(f"{path} is a link, and the client would write through it")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN_VARIABLES)}
    variables |= {"PYTHONPATH": search_path(), "WANDB_CACHE_DIR": str(files), "WANDB_DATA_DIR": str(files)}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", wandb_process.__name__],
        env={"WANDB_ERROR_REPORTING": "false"} | variables,  # Its error reports would hold paths.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        errors="replace",
        start_new_session=True,  # It has no terminal to prompt at, and Ctrl-C leaves it to send the last lines.
    )
