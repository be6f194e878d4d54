"""Starting a run, and continuing one."""

import inspect
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.errors import ConfigError, suggest
from hotlap.run.agent import Agent, load
from hotlap.run.assembly import assemble
from hotlap.run.config import RunConfig
from hotlap.run.configuring import configure
from hotlap.run.display import Display
from hotlap.run.folder import PathLike, RunFolder, default_path, require_unused
from hotlap.run.loop import Callback, Loop, writing_to
from hotlap.run.modules import Modules, take_modules
from hotlap.run.overrides import as_tree
from hotlap.run.targets import Target, target_of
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

    Without `make_env`, this imports the target and the user's own code that the run's config.yaml names. With it,
    nothing is imported, and a run's own encoder, algorithm and teacher come from `modules`, as in `load`.
    """
    return continue_run(run, make_env, settings, Display(None if quiet else sys.stderr), callback, modules)()


def start_run(
    target: object, settings: Mapping[str, Any], display: Display, callback: Callback | None = None
) -> Callable[[], Agent]:
    """Returns a function that loads the result."""
    _require_callable(callback)
    config, source, modules, out = configure(target, settings)
    if out is not None:
        require_unused(Path(out).expanduser())  # before the environment is made, which can be slow

    if config.imitate:
        with assemble(config.imitation().model_copy(update={"workers": 0}), source, modules):
            pass  # finds mistakes before there is a folder
    start = None if config.init is None else load(config.init, modules={"encoder": modules.encoder})._policy
    with ExitStack() as whole_run:
        with assemble(config, source, modules, start) as loop:
            folder = _create_folder(default_path(source.name) if out is None else Path(out).expanduser(), loop)
            whole_run.enter_context(folder.locked())
            if not config.imitate:
                _train(loop, folder, display, callback)
        if config.imitate:
            config = loop.config
            del loop  # and with it any replay buffer
            _imitate_and_train(config, source, modules, folder, display, callback)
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
            modules = modules.or_named_in(saved, "encoder", "algo", "teacher")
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
        if config.imitate and step == 0:
            with writing_to(folder):
                folder.checkpoints.rewind_to(checkpoint)
                folder.write_config(config.model_copy(update={"env": saved.env}))
            _imitate_and_train(config, target, modules, folder, display, callback)
            return result
        with assemble(config, target, modules) as loop:
            loop.restore(checkpoint)
            with writing_to(folder):
                folder.upgrade()
                folder.checkpoints.rewind_to(checkpoint)
                folder.write_config(loop.config.model_copy(update={"target": saved.target, "env": saved.env}))
            _train(loop, folder, display, callback)
    return result


def _imitate_and_train(
    config: RunConfig, target: Target, modules: Modules, folder: RunFolder, display: Display, callback: Callback | None
) -> None:
    """The imitation is a run of its own, inside `folder`, which may be new, interrupted or finished."""
    stage = folder.imitation
    with assemble(config.imitation(), target, modules) as loop:
        if stage.checkpoints.paths():
            loop.restore(checkpoint := stage.checkpoints.load(for_training=True))
            with writing_to(stage):
                stage.checkpoints.rewind_to(checkpoint)
        else:
            shutil.rmtree(stage.path, ignore_errors=True)
            _create_folder(stage.path, loop)
        if loop.progress.step < loop.config.steps:
            with stage.locked():
                _train(loop, stage, display, None)
    with assemble(config, target, modules, stage.checkpoints.load().policy(modules.encoder)) as loop:
        loop.saved_step = 0
        _train(loop, folder, display, callback)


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
