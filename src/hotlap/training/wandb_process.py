"""The process that follows a run's metrics.jsonl, and hands its lines to the client of Weights & Biases.

It reads a `Job` from the first line of its input, and an exit status from the second once training has ended. Each line
that it prints is the run's address, or the reason for a failure. It imports no PyTorch.
"""

import io
import json
import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ADDRESS, FAILURE = "address ", "failure "
POLL_SECONDS = 0.5
FINISH_SECONDS = 20.0  # for the client to send the rest, once training has ended
BURST_LINES, LINES_PER_SECOND = 1000, 4  # W&B slows down, or refuses, a run that logs much more than this.

# By default, the client also records the command line, output, code, packages, git state, paths, and the machine.
PRIVATE: dict[str, Any] = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "label_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "host": "",
    "docker": "",
    "program": "hotlap",
}

Line = dict[str, float]


@dataclass
class Job:
    """What the process is told about the run. All of it but `log`, `files` and `secrets` goes to W&B."""

    log: str  # the path of metrics.jsonl
    files: str  # the folder for the client's files, which is called `wandb`
    step: int  # the step from which training goes on
    id: str
    name: str
    group: str | None
    stage: str | None
    config: dict[str, Any]
    secrets: dict[str, str]  # texts that a metric's name must not show, and what stands in for each


class Thinner:
    """Passes on every line until iterations prove very quick. Then a line has the latest value of each metric."""

    def __init__(self) -> None:
        self._allowance, self._seconds = float(BURST_LINES), 0.0
        self._held: Line = {}

    def add(self, line: Line) -> Line | None:
        """Take a line, and return one if it is time to log. An evaluation is always logged at its own step."""
        seconds = line.get("seconds", self._seconds)
        self._allowance = min(self._allowance + (seconds - self._seconds) * LINES_PER_SECOND, BURST_LINES)
        self._held, self._seconds = self._held | line, seconds
        if self._allowance < 1 and "eval_return_mean" not in line:
            return None
        self._allowance = max(self._allowance - 1, 0)
        return self.rest()

    def rest(self) -> Line:
        line, self._held = self._held, {}
        return line


def lines_to_log(path: Path, after: int, ended: threading.Event) -> Iterator[Line]:
    """Follow the file until training has ended, and yield its thinned lines from beyond the step `after`."""
    thinner = Thinner()
    with path.open("rb") as file:
        while True:
            last_pass, idle = ended.is_set(), True
            while (text := file.readline()).endswith(b"\n"):
                line = {name: value for name, value in json.loads(text).items() if isinstance(value, int | float)}
                if line["step"] > after and (due := thinner.add(line)):
                    yield due
                idle = False
            file.seek(-len(text), os.SEEK_CUR)  # The rest of this line is still being written.
            if (last_pass or idle) and (rest := thinner.rest()):
                yield rest
            if last_pass:
                return
            ended.wait(POLL_SECONDS)


def start_run(job: Job) -> Any:
    """Start or continue the run in W&B."""
    import wandb

    # This reads the working folder's settings, as from `wandb offline`, and never those in a run that others wrote.
    chosen = wandb.setup(wandb.Settings(silent=True, **PRIVATE)).settings
    # The client would add a config-defaults.yaml in the working folder to the config.
    with tempfile.TemporaryDirectory() as empty, chdir(empty):
        return wandb.init(
            dir=Path(job.files).parent,
            id=job.id,
            resume="allow",
            project=chosen.project or "hotlap",
            name=chosen.run_name or job.name,
            group=chosen.run_group or job.group,
            job_type=chosen.run_job_type or job.stage,
            config=job.config,
            allow_val_change=True,
            settings=wandb.Settings(symlink=False, use_dot_wandb=False, **PRIVATE),
        )


def send_lines(job: Job, run: Any, ended: threading.Event) -> None:
    """Log every line that W&B lacks, including those from a time when the tracker was off or had failed."""
    note, sent = Path(job.files, "last-step"), 0
    with suppress(OSError, ValueError):
        sent = min(int(note.read_text()), job.step)
    for line in lines_to_log(Path(job.log), sent, ended):
        step = int(line["step"])
        for secret, stand_in in job.secrets.items():
            line = {name.replace(secret, stand_in): value for name, value in line.items()}
        run.log(line, step=step, commit=True)
        if not run.disabled:
            note.write_text(str(step))


def main() -> None:
    orders = io.FileIO(sys.stdin.fileno())  # Python can't exit while a thread waits on a buffered file.
    # The client starts a process that would inherit the output, and could hold it open after this one has ended.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", errors="replace")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.disable()  # The client's debug.log would hold paths.
    job, ended, status = Job(**json.loads(orders.readline())), threading.Event(), []

    def await_the_end() -> None:
        status.append(int(orders.readline() or 1))  # The input ends without a status if training is killed.
        ended.set()
        time.sleep(FINISH_SECONDS + 1)
        os._exit(1)  # Nobody is left to end a client that hangs.

    threading.Thread(target=await_the_end, daemon=True).start()
    try:
        run = start_run(job)
        if not (run.offline or run.disabled):
            with suppress(OSError):
                print(f"{ADDRESS}{run.url}", file=answers, flush=True)
        send_lines(job, run, ended)
        run.finish(status[0])
    except Exception as error:
        print(FAILURE + " ".join((str(error) or type(error).__name__).split()), file=answers, flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
