"""`hotlap.train` and `hotlap.resume`, for one run or for several seeds."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.config.modules import take_modules
from hotlap.config.overrides import SettingsFile, as_tree, merge, yaml_path
from hotlap.deploy.agent import Agent, load_trusting_config
from hotlap.errors import ConfigError
from hotlap.store.experiments import Seeds, Sweep
from hotlap.store.folder import PathLike
from hotlap.training.callbacks import Callback, Callbacks
from hotlap.training.display import Display
from hotlap.training.running import continue_run, start_run


def train(
    target: PathLike | Callable[..., object] | None = None,
    *,
    quiet: bool = False,
    callback: Callback | Sequence[Callback] | None = None,
    **settings: Any,
) -> Any:
    """Train a policy, and save it in a new run folder.

    Args:
        target: A recipe, `gym:ID`, `batched:ID`, `envpool:ID`, `atari:GAME`, `package.module:factory`, a YAML file,
            or a function that makes an environment. With `data`, `bc` and `iql` need none.
        quiet: Whether to show no progress. Otherwise it goes to standard error.
        callback: A function or a list of functions, called after each iteration with its metrics. One that has a second
            required parameter also gets the `LiveRun`. The run stops if any of them returns False.
        **settings: The settings of the command line, with dicts or typed configs for `algo`, `model` and `env`.
            `eval_env` may be a function, like `target`. With `seeds`, a run is trained from each of those, `jobs` at
            once, in other processes. Each then has its own copy of the callbacks.

    Returns:
        The trained agent, whose `folder` is the run's. With `seeds`, a list of them.
    """
    return train_target(target, settings, Display(None if quiet else sys.stderr), callback)()


def resume(
    run: PathLike,
    make_env: str | Callable[..., object] | None = None,
    *,
    quiet: bool = False,
    callback: Callback | Sequence[Callback] | None = None,
    modules: Any = None,
    **settings: Any,
) -> Any:
    """Continue a run from its last checkpoint.

    Args:
        run: The run's folder, or that of several seeds or of a sweep.
        make_env: The target. Without it, the target and the user's own code that the run's config.yaml names are
            imported, if this user trained the run with them. With it, that code must be given as `modules`.
        quiet: Whether to show no progress.
        callback: As in `train`. A run doesn't save its callbacks, so give them again.
        modules: The run's own encoder, algorithm and teacher, as in `load`.
        **settings: `steps` sets a new total. The settings for evaluation and for hardware may change too. Someone
            else's run also needs its `env`, `imitate.env`, `eval_env` and `cluster` to be given.

    Returns:
        The trained agent. For seeds it is a list of them, and for a sweep its result.
    """
    return resume_folder(run, make_env, settings, Display(None if quiet else sys.stderr), callback, modules)()


def train_target(
    target: object, settings: Mapping[str, Any], display: Display, callback: Any = None
) -> Callable[[], Any]:
    """Train one run or several seeds, and return a function that loads the result."""
    file = SettingsFile.read(path) if (path := yaml_path(target)) else {}
    # A `seed` in the call overrides a file's `seeds`, as `seeds=None` does.
    if settings.get("seeds", None if "seed" in settings else file.get("seeds")) is None:
        if settings.get("jobs", None if file.get("seeds") else file.get("jobs")) not in (None, "auto"):
            raise ConfigError("`jobs` is for several runs, so list their seeds, as in seeds=1,2,3.")
        target = SettingsFile(_for_one_run(file)) if _for_one_run(file) != file else target
        return start_run(target, _for_one_run(settings), display, callback)
    from hotlap.experiments.seeds import train_seeds  # One run starts sooner without these.

    Callbacks(callback)  # This refuses what is no callback.
    return partial(_load_all, train_seeds(target, settings, display, callback), as_tree(settings))


def resume_folder(
    run: PathLike,
    make_env: object,
    settings: Mapping[str, Any],
    display: Display,
    callback: Any = None,
    modules: Any = None,
) -> Callable[[], Any]:
    """Continue one run, several seeds or a sweep, and return a function that loads the result."""
    if not (Seeds.is_in(run) or Sweep.is_in(run)):
        return continue_run(run, make_env, settings, display, callback, modules)
    from hotlap.experiments.calls import named_in
    from hotlap.experiments.seeds import resume_seeds
    from hotlap.experiments.sweeping import resume_sweep

    folder, named = Path(run).expanduser(), named_in(make_env, modules, settings)
    if Seeds.is_in(run):
        Callbacks(callback)
        return partial(_load_all, resume_seeds(folder, dict(named), display, callback), named)
    if callback is not None:
        raise ConfigError("A sweep takes no callback.")
    result = resume_sweep(folder, named, display)
    return lambda: result


def _for_one_run(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in ("seeds", "jobs")}


def _load_all(runs: Sequence[Path], settings: Mapping[str, Any]) -> list[Agent]:
    encoder = take_modules(merge(settings), ["encoder"]) or None
    return [load_trusting_config(run, "last", encoder) for run in runs]
