"""What two runs must have in common to count as seeds of one experiment, or as runs on one task."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from hotlap.config.inputs import Inputs
from hotlap.config.redaction import DATA_FILES, ENVIRONMENT, INPUT_FILES, SPACES, dotted
from hotlap.config.saved import read_config
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError
from hotlap.store.checkpoints import MANIFEST
from hotlap.store.folder import CONFIG, RunFolder

EVIDENCE = (SPACES, INPUT_FILES, DATA_FILES)  # these are worth showing only where they differ
# These change how a run is stored, watched or waited for, and neither what it learns nor how fast.
INCIDENTAL = re.compile(
    r"(earlier\.[^.]+\.)?(seed|keep_checkpoints|checkpoint_seconds|tracker|eval_every|eval_episodes|max_restarts|"
    r"(worker|learner|cluster)_timeout)"
)
TASK = ("target", "env", "opponent", "eval_env", ENVIRONMENT, SPACES, INPUT_FILES)

Value = TypeVar("Value")


def essential(settings: Mapping[str, Value]) -> dict[str, Value]:
    """Return the settings in which the seeds of one experiment agree."""
    return {key: value for key, value in settings.items() if not INCIDENTAL.fullmatch(key)}


def is_of_task(key: str, one_env: bool) -> bool:
    """Whether a setting can change what a return means, so that runs which differ in it can't be ranked.

    With `one_env`, all runs were evaluated on one target, which may still have got each run's own `env.*` settings.
    """
    return key.partition(".")[0] in (("env",) if one_env else TASK)


def comparable_settings(folders: Sequence[RunFolder]) -> list[dict[str, Any]]:
    """Return each run's settings by dotted key, with more keys for what else is known of its environment.

    Only the folders' YAML and JSON are read, so nothing that a run names is imported.
    """
    runs = [run_settings(folder) | _environment(folder) | _input_files(folder) for folder in folders]
    for number, run in enumerate(runs):
        if run["target"] is None:  # without a digest of its function, a run can't be shown to be like another
            run.setdefault(ENVIRONMENT, f"function {number:012x}")

    # A run whose checkpoints were removed has the spaces of its other seeds, if those agree.
    experiments = [json.dumps(essential(run), sort_keys=True) for run in runs]
    spaces = list(map(_spaces, folders))
    for run, experiment, own in zip(runs, experiments, spaces, strict=True):
        known = {each for other, each in zip(experiments, spaces, strict=True) if each and other == experiment}
        if own or len(known) == 1:
            run[SPACES] = own or known.pop()
    return runs


def run_settings(folder: RunFolder) -> dict[str, Any]:
    """Return what config.yaml holds, by dotted key."""
    try:
        return dotted(read_config(folder).model_dump(mode="json", warnings=False))
    except ConfigError as error:
        # The message may quote a value, so only the key or the line that it names is passed on.
        found = re.search(r"(?:Unknown key|for) ('[a-z_.]+')[:.]|, (line \d+):", str(error))
        if not found and not re.search("['\"]", str(error)):
            raise
        place = f", at {found[1] or found[2]}" if found else ""
        raise ConfigError(f"{folder.path / CONFIG} is not a valid config{place}.") from None


def _environment(folder: RunFolder) -> dict[str, Any]:
    label = folder.read_marker().environment
    return {} if label is None else {ENVIRONMENT: label}


def _input_files(folder: RunFolder) -> dict[str, Any]:
    """Return a digest of the run's input files, which may have been edited between two runs with the same path."""
    contents = sorted({(entry.key, *sorted(entry.files.values())) for entry in Inputs.of(folder).entries})
    # Data doesn't change what a return means, so it is part of the method, and not of the task.
    data = [each for each in contents if each[0] == "data"]
    kinds = {INPUT_FILES: [each for each in contents if each not in data], DATA_FILES: data}
    return {key: hashlib.sha256(json.dumps(each).encode()).hexdigest() for key, each in kinds.items() if each}


def _spaces(folder: RunFolder) -> str | None:
    """Return the observations' shapes and the actions as text, from the newest checkpoint that can be read."""
    for path in folder.checkpoints.paths():
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # a damaged checkpoint is passed over
            spec = Spec.model_validate(json.loads((path / MANIFEST).read_bytes())["spec"])
            shapes = {name: group.shape for name, group in spec.observations.items()}
            return json.dumps([shapes, spec.model_dump(mode="json")["action"], spec.agents], sort_keys=True)
    return None
