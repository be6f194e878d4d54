"""Training one run of several, in a process of its own, and telling the first process how it goes."""

import json
import logging
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.config.configuring import configure
from hotlap.config.overrides import as_tree, leaves
from hotlap.config.run_config import RunConfig
from hotlap.config.saved import read_config
from hotlap.config.trust.refusal import UntrustedRun
from hotlap.deploy.agent import Agent
from hotlap.distributed.group import SINGLE_LEARNER
from hotlap.distributed.jobs import Send
from hotlap.evaluation.entrants import Entrant
from hotlap.evaluation.held_out import ERROR
from hotlap.evaluation.scoring import score_entrant
from hotlap.evaluation.settings import EvalSettings
from hotlap.experiments.calls import Call
from hotlap.experiments.shipping import pieces_of
from hotlap.nn.policy import Policy
from hotlap.store.folder import MARKER, METRICS, RunFolder
from hotlap.store.metrics import Metrics
from hotlap.training.display import Display
from hotlap.training.memory import Budget, resident_bytes
from hotlap.training.running import continue_run, start_run

PROGRESS_SECONDS = 0.25


class Built(NamedTuple):
    """A stage is about to train. The run then takes about this many bytes of memory."""

    memory: float
    on_gpu: bool


class Advanced(NamedTuple):
    """A stage has come this far. `evaluation` is a mean return that is new, and only the last stage has any."""

    step: int
    steps: int
    steps_per_second: float
    training_return: float | None
    evaluation: float | None


class Warned(NamedTuple):
    message: str


class Score(NamedTuple):
    """The result of a run that has finished: a mean return, and whether an evaluation measured it."""

    value: float | None
    evaluated: bool
    step: int  # It falls short of `steps` if a callback ended the run.
    held_out: bool = False  # If so, the run never acted, and the value is its held-out error instead.


@dataclass(eq=False)
class RunJob:
    """Starts a run, or continues it if its folder is one. It returns a `Score`, or None if it was stopped."""

    name: str
    folder: Path  # This is absolute.
    call: Call
    overrides: Mapping[str, Any]  # These are laid over the call, if the run is new.
    resuming: Mapping[str, Any] | None = None
    """What `resume` is given. With None it is the call's own code, and a run that is not the user's starts again."""
    callback: Any = None
    is_trial: bool = False  # If so, it is evaluated as it trains.
    episodes: int | None = None  # If given, the score is from so many episodes, which follow from the run's seed.
    shipped: bool = field(default=False, init=False)  # Whether it trains on a node that may not see `folder`.

    def __call__(self, send: Send) -> Score | None:
        logger = logging.getLogger("hotlap")
        logger.addHandler(_RelayedWarnings(send))
        logger.propagate = False
        with self.call.at_home(), self._place(send) as folder:
            try:
                return self._train(folder, _RelayedDisplay(send, folder))
            except KeyboardInterrupt:
                return None
            except SystemExit as stop:
                if stop.code != 128 + signal.SIGTERM:  # The user's code has called sys.exit.
                    raise
                return None

    @contextmanager
    def _place(self, send: Send) -> Iterator[Path]:
        """Yield the folder to train in. On a cluster it is the node's own, and is sent back afterwards."""
        if not self.shipped:
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as scratch:
            try:
                yield (folder := Path(scratch, self.folder.name))
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                for piece in pieces_of(folder):
                    send(piece)

    def _train(self, folder: Path, display: Display) -> Score:
        if (folder / MARKER).is_file():
            code = {key: value for key, value in leaves(self.call.values) if callable(value)}
            settings = as_tree(code if self.resuming is None else self.resuming)
            make_env = settings.pop("target") if callable(settings.get("target")) else None
            try:
                return self._score(folder, continue_run(folder, make_env, settings, display, self.callback))
            except UntrustedRun:
                if self.resuming is not None:
                    raise
                shutil.rmtree(folder)
        call = self.call.evaluated() if self.is_trial else self.call
        target, settings = call.arguments({**self.overrides, "out": str(folder)})
        return self._score(folder, start_run(target, settings, display, self.callback))

    def _score(self, folder: Path, load: Callable[[], Agent]) -> Score:
        checkpoint = RunFolder(folder).checkpoints.load()
        progress = checkpoint.training["progress"]
        if self.episodes is not None:
            settings = EvalSettings(episodes=self.episodes, seed=self.overrides["seed"])
        elif self.is_trial and not progress["evaluated"]:  # Its last evaluation failed, and it was saved without one.
            settings = EvalSettings(episodes=self.overrides["eval_episodes"])
        elif checkpoint.spec.recorded and not progress.get("evaluated") and read_config(RunFolder(folder)).data:
            with (folder / METRICS).open("rb") as log:
                errors = [json.loads(line).get(ERROR) for line in log if ERROR.encode() in line]
            return Score(errors[-1] if errors else None, False, progress["step"], True)
        else:
            return Score(progress["score"], bool(progress.get("evaluated")), progress["step"])
        return Score(self._evaluate(load(), settings), True, progress["step"])

    def _evaluate(self, agent: Agent, settings: EvalSettings) -> float:
        """Return the mean return in the environment that a periodic evaluation would play in."""
        config, trained, modules, _ = configure(*self.call.arguments({}))
        entrant, target = Entrant.of(agent), self.call.values["target"]
        make_env: object = target if callable(target) else None
        if config.eval_env not in (None, trained.name):  # It has its own `env.*` settings, and none of the run's.
            entrant, make_env = entrant._replace(folder=None), modules.eval_env or config.eval_env
        return score_entrant(entrant, make_env, settings).results()["return_mean"]


class _RelayedDisplay(Display):
    """Sends a run's progress to the first process, which shows that of all runs together."""

    def __init__(self, send: Send, folder: Path) -> None:
        super().__init__(None)
        self._send, self._folder = send, folder
        self._in_last_stage, self._next = False, 0.0

    def announce(self, config: RunConfig, policy: Policy, folder: Path) -> None:
        self._in_last_stage = folder == self._folder
        planned = Budget.of(config, config.device, SINGLE_LEARNER).require(policy.spec, int(config.num_envs))
        self._send(Built(planned + config.learners * resident_bytes(), config.device == "cuda"))

    def update(self, metrics: Metrics, last: bool) -> None:
        evaluation = metrics.get("eval_return_mean") if self._in_last_stage else None
        if last or evaluation is not None or time.monotonic() >= self._next:
            self._next = time.monotonic() + PROGRESS_SECONDS
            step, rate = int(metrics["step"] or 0), metrics["steps_per_second"] or 0.0
            self._send(Advanced(step, self._total, rate, metrics["return_mean"], evaluation))


class _RelayedWarnings(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__(logging.WARNING)
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Warned(record.getMessage()))
