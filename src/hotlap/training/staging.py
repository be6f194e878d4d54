"""The stages before a run's last. Each is trained as a run of its own, in a folder inside the run's."""

import copy
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hotlap.config.run_config import RunConfig
from hotlap.config.saved import write_config
from hotlap.config.stages import naming_stage
from hotlap.errors import ConfigError
from hotlap.nn.policy import Policy
from hotlap.store.checkpoints import Checkpoint
from hotlap.store.creating import create_run
from hotlap.store.folder import METRICS, Marker, RunFolder, writing_to
from hotlap.store.metrics import mend_log
from hotlap.training.display import Display
from hotlap.training.launching import Learners
from hotlap.training.loop import Loop


def rehearse_stages(learners: Learners, config: RunConfig) -> tuple[RunConfig, Policy | None]:
    """Build each stage before the last, so that a mistake shows before there is a folder or any training.

    Return the config with the settings of those stages resolved, and the untrained policy of the last of them.
    """
    previous = None
    for stage in config.stages_before():
        with naming_stage(stage.stage), learners.assembled(stage, previous) as loop:
            previous = copy.deepcopy(loop.algorithm.policy).cpu()
            if stage.stage in config.earlier:  # The imitation's settings follow from those of the last stage.
                config = config.with_earlier(loop.config)
    return config, previous


def train_stages(learners: Learners, config: RunConfig, run: RunFolder, display: Display) -> Policy | None:
    """Finish each stage before the last, whether it is new or was interrupted, and return the policy that results."""
    previous = None
    for stage, folder in _with_folders(config, run):
        _train_stage(learners, stage, previous, folder, run.read_marker(), display)
        previous = _result(learners, stage, folder)
    return previous


def result_of_stages(learners: Learners, config: RunConfig, run: RunFolder) -> Policy | None:
    """Return the policy of the stage before the last, which has been trained."""
    stages = list(_with_folders(config, run))
    return _result(learners, *stages[-1]) if stages else None


def write_start(loop: Loop, draft: RunFolder) -> None:
    """Write what makes a folder a run that can be resumed: its config and its first checkpoint."""
    write_config(draft, loop.config)
    loop.save(draft)


def rewind(folder: RunFolder, checkpoint: Checkpoint, config: RunConfig, marker: Marker) -> None:
    """Prepare a saved run for training on from that checkpoint, with that config."""
    with writing_to(folder.path):
        folder.upgrade(marker)
        folder.checkpoints.rewind_to(checkpoint)
        write_config(folder, config)


def _with_folders(config: RunConfig, run: RunFolder) -> Iterator[tuple[RunConfig, RunFolder]]:
    for stage in config.stages_before():
        folder = run.stage(str(stage.stage))
        for path in {folder.path, folder.path.parent} - {run.path}:
            if path.is_symlink():  # In someone else's run, it could lead to one of the user's own.
                raise ConfigError(f"{path} is a link, and hotlap would write through it. Put the folder itself there.")
        yield stage, folder


def _train_stage(
    learners: Learners, config: RunConfig, previous: Policy | None, folder: RunFolder, marker: Marker, display: Display
) -> None:
    checkpoint = folder.checkpoints.load(for_training=True) if folder.checkpoints.paths() else None
    if checkpoint is not None and checkpoint.training["progress"]["step"] >= config.steps:
        with writing_to(folder.path):
            mend_log(folder.path / METRICS, checkpoint.training["progress"]["step"])
            learners.target.inputs.write_list(folder)
        return
    with learners.assembled(config, previous, resuming=checkpoint is not None) as loop:
        marker = replace(marker, defaults=learners.target.own_defaults(loop.config.env))
        if checkpoint is None:
            shutil.rmtree(folder.path, ignore_errors=True)
            create_run(folder.path, marker, partial(write_start, loop))
        else:
            loop.restore(checkpoint)
            rewind(folder, checkpoint, loop.config, marker)
        with writing_to(folder.path):
            learners.target.inputs.write_list(folder)
        with folder.locked():
            loop.run(folder, display)


def _result(learners: Learners, config: RunConfig, folder: RunFolder) -> Policy:
    return folder.checkpoints.load().policy(learners.modules.of_stage(config).encoder)
