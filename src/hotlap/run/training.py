"""Starting a run, and continuing one."""

import inspect
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.algos.ppo_config import PPOConfig
from hotlap.errors import ConfigError, suggest
from hotlap.run.agent import Agent, load
from hotlap.run.assembly import initial_policy
from hotlap.run.checkpoints import Checkpoint
from hotlap.run.config import RunConfig
from hotlap.run.configuring import configure
from hotlap.run.display import Display
from hotlap.run.folder import PathLike, RunFolder, default_path, require_unused
from hotlap.run.launching import Site, joined, launched
from hotlap.run.loop import Callback, Loop, writing_to
from hotlap.run.modules import Modules, take_modules
from hotlap.run.overrides import as_tree
from hotlap.run.targets import target_of
from hotlap.settings import validate

# Any other key would make the saved state mean something else.
RESUME_KEYS = (
    *("steps", "checkpoint_seconds", "eval_every", "eval_episodes"),
    *("compile", "device", "precision", "threads", "subprocesses"),
    *("workers", "worker_cores", "worker_gpus", "worker_device", "worker_timeout", "learners", "learner_timeout"),
    *("cluster", "cluster_learners", "cluster_timeout", "max_restarts"),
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
    learners = config.learners if "learners" in settings else None  # a saved config.yaml always has one
    with joined(learners, out) as team, launched(config, source, modules, team) as site:
        path = site.follow() if team.rank else site.dismiss(_start(site, config, out, display, callback))
    return partial(load, path, modules={"encoder": modules.encoder})


def _start(site: Site, config: RunConfig, out: str | None, display: Display, callback: Callback | None) -> Path:
    if config.imitate:
        with site.assembled(config.imitation()):
            pass  # finds mistakes before there is a folder
    with ExitStack() as whole_run:
        with site.assembled(config, initial_policy(config, site.modules)) as loop:
            folder = _create_folder(default_path(site.target.name) if out is None else Path(out).expanduser(), loop)
            whole_run.enter_context(folder.locked())
            if not config.imitate:
                _train(loop, folder, display, callback)
        if config.imitate:
            config = loop.config
            del loop  # and with it any replay buffer
            _imitate_and_train(site, config, folder, display, callback)
    return folder.path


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
    with joined(changes.get("learners"), folder.path) as team, nullcontext() if team.rank else folder.locked():
        saved = folder.read_config()
        config = _changed(saved, changes | ({"learners": team.size} if team.size > 1 else {}))
        checkpoint = folder.checkpoints.load(for_training=not team.rank)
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
        with launched(config, target, modules, team) as site:
            if team.rank:
                site.follow()
                return result
            if config.imitate and step == 0:
                _rewind(folder, checkpoint, config.model_copy(update={"env": saved.env}))
                _imitate_and_train(site, config, folder, display, callback)
            else:
                with site.assembled(config) as loop:
                    loop.restore(checkpoint)
                    _rewind(
                        folder, checkpoint, loop.config.model_copy(update={"target": saved.target, "env": saved.env})
                    )
                    _train(loop, folder, display, callback)
            site.dismiss(folder.path)
    return result


def _changed(saved: RunConfig, changes: dict[str, Any]) -> RunConfig:
    regrouped = changes.get("learners", saved.learners) != saved.learners
    # A factory that returns a batch is called once by each learner, so their number decides num_envs.
    allowed = (*RESUME_KEYS, *["num_envs"] * (regrouped and isinstance(saved.algo, PPOConfig)))
    for key in changes:
        if key not in allowed:
            raise ConfigError(f"A resumed run can't change '{key}'. {suggest(key, RESUME_KEYS)}")
    if regrouped or changes.get("workers", saved.workers) != saved.workers:
        changes = {"threads": "auto"} | changes  # the cores are divided anew
    return validate(RunConfig, saved.model_dump(warnings=False) | changes)


def _rewind(folder: RunFolder, checkpoint: Checkpoint, config: RunConfig) -> None:
    with writing_to(folder):
        folder.upgrade()
        folder.checkpoints.rewind_to(checkpoint)
        folder.write_config(config)


def _imitate_and_train(
    site: Site, config: RunConfig, folder: RunFolder, display: Display, callback: Callback | None
) -> None:
    """The imitation is a run of its own, inside `folder`, which may be new, interrupted or finished."""
    stage = folder.imitation
    with site.assembled(config.imitation()) as loop:
        if stage.checkpoints.paths():
            loop.restore(checkpoint := stage.checkpoints.load(for_training=True))
            _rewind(stage, checkpoint, loop.config)
        else:
            shutil.rmtree(stage.path, ignore_errors=True)
            _create_folder(stage.path, loop)
        if loop.progress.step < loop.config.steps:
            with stage.locked():
                _train(loop, stage, display, None)
    with site.assembled(config, stage.checkpoints.load().policy(site.modules.encoder)) as loop:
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
    shown = ["device", "threads", "precision", "compile"]
    shown += [
        key for key, usual in (("learners", 1), ("workers", 0), ("cluster", None)) if getattr(config, key) != usual
    ]
    display.say(
        f"Training {config.target or 'your environment'} with {config.algo.name} in {folder.path} "
        f"({' '.join(f'{key}={getattr(config, key)}' for key in shown)})"
    )
    if config.compile != "off":
        display.say("The first iteration includes compiling, which is cached for next time and left out of the rates.")
    loop.run(folder, display, callback)
    display.say(f"Finished {loop.progress.step:,} steps in {loop.progress.seconds:,.1f} s. Saved in {folder.path}")
