"""The user's callbacks, and what they can do to a run while it trains."""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hotlap.deploy.agent import Agent
from hotlap.errors import ConfigError
from hotlap.nn.encoders.base import EncoderSource
from hotlap.store.folder import RunFolder
from hotlap.store.metrics import Metrics
from hotlap.training.loop import Loop

logger = logging.getLogger(__name__)

Callback = Callable[..., Any]


class LiveRun:
    """A run in the middle of training. A callback gets it if it has a second required parameter.

    ```python
    def curriculum(metrics, run):
        run.call_envs("set_difficulty", run.progress)
        run.log("difficulty", run.progress)
    ```
    """

    def __init__(self, loop: Loop, folder: RunFolder, encoder: EncoderSource | None) -> None:
        self._loop: Loop | None = loop
        self._folder, self._encoder = folder, encoder
        self._agent: tuple[int, Agent] | None = None  # This is the last copy that was made, with its step.

    @property
    def folder(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def step(self) -> int:
        """The valid steps that the run has taken so far."""
        return self._running.progress.step

    @property
    def progress(self) -> float:
        """The share of its steps that the run has taken, from 0 to 1."""
        return min(1.0, self.step / self._running.config.steps)

    @property
    def state(self) -> dict[str, Any]:
        """A dict for whatever the callbacks must remember. It is saved in each checkpoint, and restored on resuming.

        It may hold numbers, text, tensors, numeric arrays, and lists and dicts of those.
        """
        return self._running.callback_state

    @property
    def agent(self) -> Agent:
        """A copy of the policy as it is now. It can `act`, give a `value`, and be passed to `hotlap.evaluate`.

        Using it doesn't change the run, and further training doesn't change it.
        """
        if self._agent is None or self._agent[0] != self.step:
            policy = copy.deepcopy(self._running.algorithm.policy).cpu()
            self._agent = self.step, Agent(policy, self.folder, self._encoder)
        return self._agent[1]

    def log(self, name: str, value: Any) -> None:
        """Add a number to this iteration's metrics. If the name is taken, it is logged as `callback/NAME`."""
        if not (isinstance(name, str) and name):
            raise ConfigError(f"`log` takes a name and then a number, but the name was {name!r}.")
        try:
            number = (value if isinstance(value, torch.Tensor) else np.asarray(value)).item()
        except (ValueError, RuntimeError):
            number = None
        if not isinstance(number, int | float):
            raise ConfigError(f"`log` takes a single number, but '{name}' was {value!r}.")
        self._running.log(name, number + 0)  # Adding makes a flag a number.

    def save(self) -> None:
        """Save a checkpoint of this iteration, as soon as all callbacks have returned."""
        self._running.save_requested = True

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training environment, in whichever process it is, and return the answers in order.

        Each copy of a Gymnasium environment gives one answer, and so does each environment that is a batch.
        """
        return self._running.call_envs(name, args, kwargs)

    @property
    def _running(self) -> Loop:
        if self._loop is None:
            raise ConfigError("This run has ended. A callback can use it only while the run trains.")
        return self._loop


class Callbacks:
    """Calls each of the user's callbacks with the arguments that it takes."""

    def __init__(self, given: Callback | Sequence[Callback] | None) -> None:
        listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
        self._callbacks: list[tuple[Any, bool]] = [(each, _takes_the_run(each)) for each in listed]
        self._run: LiveRun | None = None

    def start(self, loop: Loop, folder: RunFolder, encoder: EncoderSource | None) -> None:
        """Call each `on_start`, before the first rollout of a new or resumed run."""
        self._run = LiveRun(loop, folder, encoder)
        if loop.progress.called_envs and not self._callbacks:
            logger.warning(
                "A callback has called this run's environments, perhaps to set a curriculum's level, and there is none "
                "now. Unless they save their own state, they are as they were made. Give it to hotlap.resume again."
            )
        for callback, takes_the_run in self._callbacks:
            if takes_the_run and (on_start := getattr(callback, "on_start", None)) is not None:
                on_start(self._run)

    def __call__(self, metrics: Metrics) -> bool:
        """Call them all, each with its own copy of the metrics, and return whether the run should go on."""
        answers = [each(dict(metrics), *[self._run] * takes_the_run) for each, takes_the_run in self._callbacks]
        return not any(answer is False or answer is np.False_ for answer in answers)

    def close(self) -> None:
        """Let go of the loop, which a user who has kept the `LiveRun` would otherwise keep in memory."""
        if self._run is not None:
            self._run._loop = None


def _takes_the_run(callback: Any) -> bool:
    """Tell whether it needs a second argument. Refuse it if it can be called with neither one nor two."""
    if callable(callback):
        try:
            signature = inspect.signature(callback)
        except ValueError:  # Some functions that are written in C have no signature.
            return False
        for arguments in (["metrics"], ["metrics", "run"]):
            try:
                signature.bind(*arguments)
            except TypeError:
                continue
            return len(arguments) == 2
    raise ConfigError(
        "`callback` is a function of one argument, the metrics, or of two, the metrics and the run, or a list of such "
        f"functions, unlike {callback!r}."
    )
