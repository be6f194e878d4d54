"""Starting a run, and continuing one."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.errors import ConfigError, suggest
from hotlap.run.agent import Agent, load
from hotlap.run.assembly import assemble
from hotlap.run.config import RunConfig
from hotlap.run.display import Display
from hotlap.run.folder import PathLike, RunFolder, default_path, require_unused
from hotlap.run.loop import Callback, Loop, writing_to
from hotlap.run.modules import Modules, named_settings, take_modules
from hotlap.run.overrides import as_tree, merge, read_yaml
from hotlap.run.targets import Target, resolve_target, target_of
from hotlap.settings import validate

# Any other key would make the saved state mean something else.
RESUME_KEYS = (
    *("steps", "checkpoint_seconds", "eval_every", "eval_episodes"),
    *("compile", "device", "precision", "threads", "subprocesses", "workers", "worker_device", "worker_timeout"),
)


def train(
    target: PathLike | Callable[..., object], *, quiet: bool = False, callback: Callback | None = None, **settings: Any
) -> Agent:
    """Train on a recipe, `gym:ID`, `envpool:ID`, `package.module:factory`, a YAML file, or a factory itself.

    Settings are those of the command line, with dicts or typed configs for `algo`, `model` and `env`. Progress goes
    to standard error unless `quiet`. `callback` gets each iteration's metrics, and stops the run by returning False.
    Returns the trained agent, whose `folder` is the run's.
    """
    return start_run(target, settings, Display(None if quiet else sys.stderr), callback)()


def resume(
    run: PathLike,
    make_env: Callable[..., object] | None = None,
    *,
    quiet: bool = False,
    callback: Callback | None = None,
    modules: Any = None,
    **settings: Any,
) -> Agent:
    """Continue a run from its last checkpoint. `steps` sets a new total.

    Without `make_env`, this imports the target, encoder and algorithm that the run's config.yaml names. With it,
    nothing is imported, and a run's own encoder and algorithm come from `modules`, as in `load`.
    """
    return continue_run(run, make_env, settings, Display(None if quiet else sys.stderr), callback, modules)()


def configure(target: object, settings: Mapping[str, Any]) -> tuple[RunConfig, Target, Modules, str | None]:
    """What a target and its settings ask for, and the folder to write to."""
    values = as_tree(settings)
    if "target" in values:
        raise ConfigError("The target is the first argument, not a key.")
    if isinstance(target, os.PathLike) or (isinstance(target, str) and target.lower().endswith((".yaml", ".yml"))):
        file, values = target, merge(read_yaml(Path(target).expanduser()), values)
        target = values.pop("target", None)
        if target is None:
            raise ConfigError(f"{file} names no target. Add a line such as 'target: gym:CartPole-v1'.")
    source = resolve_target(target)
    out = values.pop("out", None)
    if not isinstance(out, str | None):
        raise ConfigError(f"Bad value {out!r} for 'out': expected a path, in quotes if it looks like a number.")
    algo = values.get("algo")
    values = merge(source.defaults(algo.get("name") if isinstance(algo, dict) else None), values)
    own = take_modules(values)
    return validate(RunConfig, merge(values, named_settings(own))), source, Modules.given(own), out


def start_run(
    target: object, settings: Mapping[str, Any], display: Display, callback: Callback | None = None
) -> Callable[[], Agent]:
    """Returns a function that loads the result."""
    _require_callable(callback)
    config, source, modules, out = configure(target, settings)
    if out is not None:
        require_unused(Path(out).expanduser())  # before the environment is made, which can be slow

    with assemble(config, source, modules) as loop:
        folder = _create_folder(default_path(source.name) if out is None else Path(out).expanduser(), loop)
        with folder.locked():
            _train(loop, folder, display, callback)
    return partial(load, folder.path, modules={"encoder": modules.encoder})


def continue_run(
    run: PathLike,
    make_env: object,
    settings: Mapping[str, Any],
    display: Display,
    callback: Callback | None = None,
    given: Any = None,
) -> Callable[[], Agent]:
    """Returns a function that loads the result."""
    _require_callable(callback)
    folder, changes = RunFolder.open(run), as_tree(settings)
    modules = Modules.given(take_modules(changes) or given)
    for key in changes:
        if key not in RESUME_KEYS:
            raise ConfigError(f"A resumed run can't change '{key}'. {suggest(key, RESUME_KEYS)}")
    with folder.locked():
        saved = folder.read_config()
        if changes.get("workers", saved.workers) != saved.workers:
            changes.setdefault("threads", "auto")  # the cores are divided anew
        config = validate(RunConfig, saved.model_dump(warnings=False) | changes)
        checkpoint = folder.checkpoints.load(for_training=True)
        if make_env is None:
            modules = modules.or_named_in(saved, "encoder", "algo")
        result = partial(load, folder.path, modules={"encoder": modules.encoder})
        step = checkpoint.training["progress"]["step"]
        if config.steps < min(step, saved.steps):
            raise ConfigError(f"steps={config.steps} is the run's total, and it has already taken {step:,}.")
        if config.steps <= step:
            display.say(f"{folder.path} has finished its {step:,} steps. Give a larger total as steps=N to go on.")
            return result

        checkpoint.require_encoder(modules.encoder)
        model = checkpoint.model.resolved(checkpoint.spec)  # by the spec of its day, which may have had no images
        if saved.model.resolved(checkpoint.spec) != model:
            raise ConfigError("model.* in config.yaml differs from the checkpoint's. Change it back.")
        target = target_of(saved, make_env)
        config = config.model_copy(update={"env": target.inherited(saved), "model": model})
        with assemble(config, target, modules) as loop:
            loop.restore(checkpoint)
            with writing_to(folder):
                folder.upgrade()
                folder.checkpoints.rewind_to(checkpoint)
                folder.write_config(loop.config.model_copy(update={"target": saved.target, "env": saved.env}))
            _train(loop, folder, display, callback)
    return result


def _require_callable(callback: Callback | None) -> None:
    try:
        if callback is not None:
            with suppress(ValueError):  # some functions written in C have no signature
                inspect.signature(callback).bind({})
    except TypeError:
        raise ConfigError(f"`callback` is a function of one argument, the metrics, unlike {callback!r}.") from None


def _create_folder(path: Path, loop: Loop) -> RunFolder:
    """A run exists from its first checkpoint on; before that, a failure leaves nothing."""
    existed = path.exists()
    try:
        with writing_to(RunFolder(path)):
            folder = RunFolder.create(path, loop.config)
        loop.save(folder)
    except ConfigError:  # the folder is not ours
        raise
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        if existed:
            path.mkdir(exist_ok=True)
        raise
    return folder


def _train(loop: Loop, folder: RunFolder, display: Display, callback: Callback | None) -> None:
    config = loop.config
    shown = ("device", "threads", "precision", "compile", *(["workers"] if config.workers else []))
    display.say(
        f"Training {config.target or 'your environment'} with {config.algo.name} in {folder.path} "
        f"({' '.join(f'{key}={getattr(config, key)}' for key in shown)})"
    )
    if config.compile != "off":
        display.say("The first iteration includes compiling, which is cached for next time and left out of the rates.")
    loop.run(folder, display, callback)
    display.say(f"Finished {loop.progress.step:,} steps in {loop.progress.seconds:,.1f} s. Saved in {folder.path}")
