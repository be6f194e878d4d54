"""`hotlap.train` and `hotlap.resume`, for one run or for several seeds."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from hotlap.deploy.agent import Agent
from hotlap.store.folder import PathLike
from hotlap.training.callbacks import Callback
from hotlap.training.display import Display
from hotlap.training.running import continue_run, start_run


def train(
    target: PathLike | Callable[..., object],
    *,
    quiet: bool = False,
    callback: Callback | Sequence[Callback] | None = None,
    **settings: Any,
) -> Agent:
    """Train a policy, and save it in a new run folder.

    Args:
        target: A recipe, `gym:ID`, `batched:ID`, `envpool:ID`, `package.module:factory`, a YAML file, or a function
            that makes an environment.
        quiet: Whether to show no progress. Otherwise it goes to standard error.
        callback: A function or a list of functions, called after each iteration with its metrics. One that has a second
            required parameter also gets the `LiveRun`. The run stops if any of them returns False.
        **settings: The settings of the command line, with dicts or typed configs for `algo`, `model` and `env`.
            `eval_env` may be a function, like `target`.

    Returns:
        The trained agent, whose `folder` is the run's.
    """
    return start_run(target, settings, Display(None if quiet else sys.stderr), callback)()


def resume(
    run: PathLike,
    make_env: str | Callable[..., object] | None = None,
    *,
    quiet: bool = False,
    callback: Callback | Sequence[Callback] | None = None,
    modules: Any = None,
    **settings: Any,
) -> Agent:
    """Continue a run from its last checkpoint.

    Args:
        run: The run's folder.
        make_env: The target. Without it, the target and the user's own code that the run's config.yaml names are
            imported, if this user trained the run with them. With it, that code must be given as `modules`.
        quiet: Whether to show no progress.
        callback: As in `train`. A run doesn't save its callbacks, so give them again.
        modules: The run's own encoder, algorithm and teacher, as in `load`.
        **settings: `steps` sets a new total. The settings for evaluation and for hardware may change too. Someone
            else's run also needs its `env`, `imitate.env`, `eval_env` and `cluster` to be given.

    Returns:
        The trained agent.
    """
    return continue_run(run, make_env, settings, Display(None if quiet else sys.stderr), callback, modules)()
