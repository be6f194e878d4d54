"""Starting a run, and continuing one."""

import inspect
import secrets
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.config.configuring import configure
from hotlap.config.identity import describe_factory
from hotlap.config.overrides import as_tree
from hotlap.config.pinning import pin_inputs, repeated_inputs
from hotlap.config.run_config import RunConfig
from hotlap.config.saved import read_config, write_config
from hotlap.config.trust import record
from hotlap.config.trust.reopening import entries_of
from hotlap.deploy.agent import Agent, load
from hotlap.envs.spec import MASK
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.store.checkpoints import Checkpoint
from hotlap.store.creating import create_numbered_run, create_run, require_unused
from hotlap.store.folder import INPUT_COPIES, METRICS, Marker, PathLike, RunFolder, writing_to
from hotlap.store.metrics import mend_log
from hotlap.training.assembly import initial_policy
from hotlap.training.display import Display
from hotlap.training.launching import Site, joined, launched
from hotlap.training.loop import Callback, Loop
from hotlap.training.resuming import Finished, Resumption, plan_resumption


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
    make_env: str | Callable[..., object] | None = None,
    *,
    quiet: bool = False,
    callback: Callback | None = None,
    modules: Any = None,
    **settings: Any,
) -> Agent:
    """Continue a run from its last checkpoint. `steps` sets a new total.

    Without `make_env`, this imports the target and the user's own code that the run's config.yaml names, if this user
    trained the run with them. With it, nothing else is imported, and a run's own encoder, algorithm and teacher come
    from `modules`, as in `load`. Someone else's run also needs its `env`, `imitate.env` and `cluster` to be given.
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
    config = pin_inputs(config, source, repeated_inputs(target, settings))
    # Before the factory is called, as that may change the values that it refers to.
    marker = Marker(secrets.token_hex(16), environment=describe_factory(target) if source.name is None else None)
    learners = config.learners if "learners" in settings else None  # a saved config.yaml always has one
    with joined(learners, out) as group, launched(config, source, modules, group) as site:
        path = site.follow() if group.rank else site.dismiss(_start(site, config, out, marker, display, callback))
    return partial(load, path, modules={"encoder": modules.encoder})


def _start(
    site: Site, config: RunConfig, out: str | None, marker: Marker, display: Display, callback: Callback | None
) -> Path:
    if config.imitate:
        with site.assembled(config.imitation()):
            pass  # finds mistakes before there is a folder
    with ExitStack() as whole_run:
        with site.assembled(config, initial_policy(config, site.modules)) as loop:
            folder = _create_folder(site, loop, out, marker)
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
    with joined(changes.get("learners"), folder.path) as group, nullcontext() if group.rank else folder.locked():
        checkpoint = folder.checkpoints.load(for_training=not group.rank)
        plan = plan_resumption(folder, checkpoint, make_env, changes, given, group)
        step = checkpoint.training["progress"]["step"]
        result = partial(load, folder.path, modules={"encoder": plan.modules.encoder})
        if isinstance(plan, Finished):
            if not group.rank:
                with writing_to(folder.path):
                    mend_log(folder.path / METRICS, step)
                    if plan.vouched:
                        folder.upgrade(_recorded(folder, plan.vouched))
            display.say(f"{folder.path} has finished its {step:,} steps. Give a larger total as steps=N to go on.")
            return result

        config = plan.config
        with launched(config, plan.target, plan.modules, group) as site:
            if group.rank:
                site.follow()
                return result
            if config.imitate and step == 0:
                for stage in (config.imitation(), config):
                    plan.target.located(stage.env)  # before the config says that files have moved there
                _reopen(folder, checkpoint, config, plan)
                _imitate_and_train(site, config, folder, display, callback)
            else:
                with site.assembled(config) as loop:
                    loop.restore(checkpoint)
                    _reopen(folder, checkpoint, loop.config, plan)
                    _train(loop, folder, display, callback)
            site.dismiss(folder.path)
    return result


def _recorded(folder: RunFolder, vouched: list[record.Entry]) -> Marker:
    """Record what the user has now named, so that later commands need not. Returns the marker to write."""
    marker = folder.read_marker()
    marker = replace(marker, id=marker.id or secrets.token_hex(16))
    record.remember(str(marker.id), vouched)
    return marker


def _reopen(folder: RunFolder, checkpoint: Checkpoint, config: RunConfig, plan: Resumption) -> None:
    marker = _recorded(folder, plan.vouched)
    with writing_to(folder.path):
        plan.target.inputs.write_list(folder)
    _rewind(
        folder, checkpoint, config.model_copy(update={"target": plan.stored.target, "env": plan.stored.env}), marker
    )


def _rewind(folder: RunFolder, checkpoint: Checkpoint, config: RunConfig, marker: Marker) -> None:
    with writing_to(folder.path):
        folder.upgrade(marker)
        folder.checkpoints.rewind_to(checkpoint)
        write_config(folder, config)


def _imitate_and_train(
    site: Site, config: RunConfig, folder: RunFolder, display: Display, callback: Callback | None
) -> None:
    """The imitation is a run of its own, inside `folder`, which may be new, interrupted or finished."""
    stage = folder.imitation
    if stage.path.is_symlink():  # in someone else's run, it could lead to one of the user's own
        raise ConfigError(f"{stage.path} is a link, and hotlap would write through it. Put the folder itself there.")
    with site.assembled(config.imitation()) as loop:
        marker = replace(folder.read_marker(), defaults=site.target.own_defaults(loop.config.env))
        if stage.checkpoints.paths():
            loop.restore(checkpoint := stage.checkpoints.load(for_training=True))
            _rewind(stage, checkpoint, loop.config, marker)
        else:
            shutil.rmtree(stage.path, ignore_errors=True)
            create_run(stage.path, marker, partial(_write_start, loop))
        with writing_to(stage.path):
            site.target.inputs.write_list(stage)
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


def _create_folder(site: Site, loop: Loop, out: str | None, marker: Marker) -> RunFolder:
    """A run exists from its first checkpoint on; before that, a failure leaves nothing."""
    target = site.target

    def fill(draft: RunFolder) -> None:
        target.inputs.write_copies(draft)
        target.inputs.write_list(draft)
        _write_start(loop, draft)
        saved = read_config(draft)  # as later commands will read it
        record.remember(str(marker.id), entries_of(saved, target))
        if saved.env:  # even where they are harmless, as the user may later give a function that takes them
            record.remember(str(marker.id), [("target", saved.target, saved.env)], needed=False)

    marker = replace(marker, defaults=target.own_defaults(loop.config.env))
    if out is None:
        folder = create_numbered_run(target.name, marker, fill)
    else:
        folder = create_run(Path(out).expanduser(), marker, fill)
    target.inputs = replace(target.inputs, copies=(folder.path / INPUT_COPIES).absolute())
    return folder


def _write_start(loop: Loop, draft: RunFolder) -> None:
    write_config(draft, loop.config)
    loop.save(draft)


def _readers(policy: Policy) -> str:
    """Who reads which observation groups, since the actor must do without the others once it is deployed."""
    unread = [name for name in policy.spec.observations if name not in (*policy.groups, MASK)]
    text = f"The actor reads {', '.join(policy.actor_groups)}. The critic reads {', '.join(policy.critic_groups)}."
    return text + f" Neither reads {', '.join(unread)}." * bool(unread)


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
    if len(loop.algorithm.policy.spec.observations.keys() - {MASK}) > 1:
        display.say(_readers(loop.algorithm.policy))
    if config.compile != "off":
        display.say("The first iteration includes compiling, which is cached for next time and left out of the rates.")
    loop.run(folder, display, callback)
    display.say(f"Finished {loop.progress.step:,} steps in {loop.progress.seconds:,.1f} s. Saved in {folder.path}")
