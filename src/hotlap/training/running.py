"""Starting a run, and continuing one."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.config.branching import find_origin
from hotlap.config.configuring import configure
from hotlap.config.identity import describe_factory
from hotlap.config.overrides import as_tree
from hotlap.config.pinning import pin_inputs, repeated_inputs
from hotlap.config.run_config import NO_TARGET, PREVIOUS, RunConfig
from hotlap.config.saved import read_config
from hotlap.config.stages import naming_stage
from hotlap.config.targets import Target
from hotlap.config.trust import record
from hotlap.config.trust.reopening import entries_of
from hotlap.deploy.agent import Agent, load
from hotlap.distributed.group import SINGLE_LEARNER
from hotlap.nn.policy import Policy
from hotlap.store.checkpoints import Checkpoint
from hotlap.store.creating import create_numbered_run, create_run, require_unused
from hotlap.store.folder import INPUT_COPIES, METRICS, SCORES, Marker, PathLike, RunFolder, writing_to
from hotlap.store.metrics import mend_log
from hotlap.training.branching import Branch
from hotlap.training.callbacks import Callback, Callbacks
from hotlap.training.closing import score_finished_run
from hotlap.training.display import Display
from hotlap.training.launching import Learners, joined, launched
from hotlap.training.loop import Loop
from hotlap.training.resuming import Finished, Resumption, plan_resumption
from hotlap.training.staging import rehearse_stages, result_of_stages, rewind, train_stages, write_start


def start_run(
    target: object, settings: Mapping[str, Any], display: Display, callback: Callback | Sequence[Callback] | None = None
) -> Callable[[], Agent]:
    """Train a new run, and return a function that loads the result."""
    callbacks = Callbacks(callback)
    config, source, modules, out = configure(target, settings)
    if out is not None:
        require_unused(Path(out).expanduser())  # This comes before the environment is made, which can be slow.
    config = pin_inputs(config, source, repeated_inputs(target, settings))
    # The factory is described before it is called, as that may change the values that it refers to.
    marker = Marker(secrets.token_hex(16), environment=describe_factory(target) if source.name is None else None)
    asked_for = config.learners if "learners" in settings else None  # A saved config.yaml always has a number.
    with joined(asked_for, out) as group, launched(config, source, modules, group) as learners, closing(callbacks):
        if group.rank:
            path = learners.follow()
        else:
            branch = Branch(find_origin(config.branch, target)) if config.branch else None
            path = learners.dismiss(_start(learners, config, branch, out, marker, display, callbacks))
    if not group.rank:  # The other learners have left by now, so none waits for this.
        score_finished_run(RunFolder(path), config, source, modules.encoder, display)
    return partial(load, path, modules={"encoder": modules.encoder})


def rehearse_run(target: object, settings: Mapping[str, Any]) -> RunConfig:
    """Build every stage of a new run, and return the last one's config. This neither trains nor writes a folder."""
    config, source, modules, _ = configure(target, settings)
    config = pin_inputs(config, source, repeated_inputs(target, settings))
    with launched(config, source, modules, SINGLE_LEARNER) as learners:
        branch = Branch(find_origin(config.branch, target)) if config.branch else None
        config, previous = rehearse_stages(learners, config)
        with _last_stage(learners, config, previous, branch, Marker(), Display(None)) as loop:
            config = loop.config
        learners.dismiss(Path())
    return config


def continue_run(
    run: PathLike,
    make_env: object,
    settings: Mapping[str, Any],
    display: Display,
    callback: Callback | Sequence[Callback] | None = None,
    modules: Any = None,
) -> Callable[[], Agent]:
    """Train a saved run on, and return a function that loads the result."""
    callbacks, folder, changes = Callbacks(callback), RunFolder.open(run), as_tree(settings)
    with joined(changes.get("learners"), folder.path) as group, nullcontext() if group.rank else folder.locked():
        checkpoint = folder.checkpoints.load(for_training=not group.rank)
        plan = plan_resumption(folder, checkpoint, make_env, changes, modules, group)
        if isinstance(plan, Finished):
            step = checkpoint.training["progress"]["step"]
            if not group.rank:
                with writing_to(folder.path):
                    mend_log(folder.path / METRICS, step)
                    if plan.vouched:
                        folder.upgrade(_recorded(folder, plan.vouched))
            display.say(f"{folder.path} has finished its {step:,} steps. Give a larger total as steps=N to go on.")
        else:
            with launched(plan.config, plan.target, plan.modules, group) as learners, closing(callbacks):
                if group.rank:
                    learners.follow()
                else:
                    _continue(learners, plan, folder, checkpoint, display, callbacks)
                    learners.dismiss(folder.path)
    if not (group.rank or isinstance(plan, Finished)):
        score_finished_run(folder, plan.config, plan.target, plan.modules.encoder, display)
    return partial(load, folder.path, modules={"encoder": plan.modules.encoder})


def _start(
    learners: Learners,
    config: RunConfig,
    branch: Branch | None,
    out: str | None,
    marker: Marker,
    display: Display,
    callbacks: Callbacks,
) -> Path:
    """Build every stage once, make the folder, and then train the stages in order."""
    config, previous = rehearse_stages(learners, config)
    with ExitStack() as whole_run, ExitStack() as last_stage:
        with naming_stage(config.stage):
            loop = last_stage.enter_context(_last_stage(learners, config, previous, branch, marker, display))
        folder = _create_folder(learners.target, loop, out, marker)
        whole_run.enter_context(folder.locked())
        if previous is None:
            callbacks.start(loop, folder, learners.modules.encoder)
            loop.run(folder, display, callbacks)
        else:
            config = loop.config
            last_stage.close()
            del loop  # Any replay buffer goes with it.
            _train_all_stages(learners, config, folder, display, callbacks)
    return folder.path


def _last_stage(
    learners: Learners,
    config: RunConfig,
    previous: Policy | None,
    branch: Branch | None,
    marker: Marker,
    display: Display,
) -> AbstractContextManager[Loop]:
    if branch is None:
        return learners.assembled(config, None if config.imitate else previous)
    return branch.assembled(learners, config, marker, display)


def _continue(
    learners: Learners,
    plan: Resumption,
    folder: RunFolder,
    checkpoint: Checkpoint,
    display: Display,
    callbacks: Callbacks,
) -> None:
    config = plan.config
    if (before := config.stages_before()) and checkpoint.training["progress"]["step"] == 0:
        for stage in (*before, config):
            plan.target.located(stage.env)  # The files must be there before the config says that they have moved.
        _reopen(folder, checkpoint, config, plan)
        _train_all_stages(learners, config, folder, display, callbacks)
        return
    taught = config.teacher == PREVIOUS and not config.imitate
    with learners.assembled(
        config, result_of_stages(learners, config, folder) if taught else None, resuming=True
    ) as loop:
        loop.restore(checkpoint, partial(callbacks.start, loop, folder, plan.modules.encoder))
        _reopen(folder, checkpoint, loop.config, plan)
        loop.run(folder, display, callbacks)


def _train_all_stages(
    learners: Learners, config: RunConfig, folder: RunFolder, display: Display, callbacks: Callbacks
) -> None:
    with learners.assembled(config, train_stages(learners, config, folder, display)) as loop:
        loop.saved_step = 0  # The folder has had a checkpoint of this step since it was made.
        callbacks.start(loop, folder, learners.modules.encoder)
        loop.run(folder, display, callbacks)


def _create_folder(target: Target, loop: Loop, out: str | None, marker: Marker) -> RunFolder:
    """A run exists from its first checkpoint on. Before that, a failure leaves nothing."""

    def fill(draft: RunFolder) -> None:
        target.inputs.write_copies(draft)
        target.inputs.write_list(draft)
        write_start(loop, draft)
        if loop.config.branch:
            draft.keep_start()
        saved = read_config(draft)  # The record must hold the values as later commands will read them.
        record.remember(str(marker.id), entries_of(saved, target))
        if saved.env:  # Harmless settings are recorded too, as the user may later give a function that takes them.
            record.remember(str(marker.id), [("target", saved.target, saved.env)], needed=False)

    marker = replace(marker, defaults=target.own_defaults(loop.config.env))
    if out is None:
        folder = create_numbered_run(
            Path(str(loop.config.data)).stem if target.name == NO_TARGET else target.name, marker, fill
        )
    else:
        folder = create_run(Path(out).expanduser(), marker, fill)
    target.inputs = replace(target.inputs, copies=(folder.path / INPUT_COPIES).absolute())
    return folder


def _recorded(folder: RunFolder, vouched: list[record.Entry]) -> Marker:
    """Record what the user has now named, so that later commands need not, and return the marker to write."""
    marker = folder.read_marker()
    marker = replace(marker, id=marker.id or secrets.token_hex(16))
    record.remember(str(marker.id), vouched)
    return marker


def _reopen(folder: RunFolder, checkpoint: Checkpoint, config: RunConfig, plan: Resumption) -> None:
    """Write what the call to `resume` has changed, once nothing more can be refused."""
    marker = _recorded(folder, plan.vouched)
    with writing_to(folder.path):
        plan.target.inputs.write_list(folder)
        (folder.path / SCORES).unlink(missing_ok=True)  # They are of the policy as it was.
    rewind(folder, checkpoint, config.model_copy(update={"target": plan.stored.target, "env": plan.stored.env}), marker)
