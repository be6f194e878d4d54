"""Checkpoints: one folder each, named after its step, that appears whole or not at all."""

import hashlib
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor

from hotlap.algos.base import Algorithm
from hotlap.data.blocks import Reader
from hotlap.envs.spec import Spec
from hotlap.errors import ConfigError, RunError, pass_again
from hotlap.nn.config import ModelConfig
from hotlap.nn.encoders.base import EncoderSource
from hotlap.nn.networks import Networks
from hotlap.nn.policy import Policy, build_policy
from hotlap.store import block_files
from hotlap.store.files import SCRATCH_PREFIX, written_atomically
from hotlap.store.migration import FORMAT, migrate_manifest, migrate_training, migrate_weights
from hotlap.store.state import join_state, split_state

logger = logging.getLogger(__name__)

MANIFEST, POLICY, TRAINING = "checkpoint.json", "policy.safetensors", "training.safetensors"
POLICY_FILES = (MANIFEST, POLICY, TRAINING)  # all but the blocks, which are the pieces of a replay buffer
MAX_LISTED = 20  # the steps that an error lists
# A step as people write one: 4096, 4,096, 4_096 or 1.5e5.
STEP = re.compile(r"\d{1,18}|\d{1,3}([,_]\d{3}){1,5}|\d{1,18}\.0|\d{1,18}(\.\d{1,18})?e\+?\d\d?", re.ASCII)

OpenBlocks = Callable[[Path, Mapping[str, int]], dict[str, Reader] | None]


@dataclass(frozen=True)
class Checkpoint:
    """What one checkpoint holds. `training` is as it was saved, and `training_for` gives it in today's format."""

    path: Path
    format: int
    spec: Spec
    model: ModelConfig
    networks: Networks
    weights: dict[str, Tensor]
    training: dict[str, Any]
    blocks: dict[str, int]  # the files that `training` reads as it needs them, with their checksums

    def policy(self, encoder: EncoderSource | None = None) -> Policy:
        """Build the policy with its saved weights. `encoder` is the user's own, if the run has one."""
        self.require_encoder(encoder)
        return self.fill(build_policy(self.spec, self.model, self.networks, 0, encoder if self.model.encoder else None))

    def training_for(self, algorithm: Algorithm) -> dict[str, Any]:
        """Return the state of training in today's format, once `fill` has given the algorithm's policy its weights."""
        return migrate_training(self.training, self.format, self.spec, algorithm)

    def require_encoder(self, encoder: EncoderSource | None) -> None:
        if self.model.encoder and encoder is None:
            raise ConfigError(pass_again("encoder", self.model.encoder, "model.encoder"))

    def fill(self, policy: Policy) -> Policy:
        """Give the policy the saved weights, and return it."""
        try:
            policy.load_state_dict(self.weights)
        except RuntimeError as error:
            first_difference = str(error).splitlines()[1].strip()
            raise ConfigError(f"The saved weights don't fit this encoder or model: {first_difference}") from None
        return policy


class Checkpoints:
    """A run's checkpoints. The latest ones are kept, and so is the one with the best score."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._latest: tuple[Path, dict[str, int]] = (folder, {})  # the last checkpoint, and its blocks' checksums

    def paths(self) -> list[Path]:
        """Return the checkpoints' folders, the newest first."""
        return sorted((path for path in self.folder.glob("*") if path.name.isdecimal()), reverse=True)

    def save(
        self,
        step: int,
        score: float | None,
        evaluated: int,
        policy: Policy,
        spec: Spec,
        training: dict[str, Any],
        keep: int | Literal["all"],
    ) -> None:
        """Write a checkpoint, and then remove those that are no longer kept.

        `score` is a mean return. `evaluated` is 0 if that is from training, 1 if it is from an evaluation, and more
        after each change of `eval_env`. `spec` counts the slots of all learners together.
        """
        weights = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in policy.state_dict().items()
        }
        constants = dict(policy.encoders.named_buffers("encoders"))  # such as an attention mask of -inf
        for name, tensor in weights.items():
            if name not in constants and not tensor.isfinite().all():
                raise RunError(f"Non-finite weights in '{name}' at step {step} were not saved.")
        tensors: dict[str, Tensor] = {}
        blocks: dict[str, Reader] = {}
        manifest = {
            "format": FORMAT,
            "step": step,
            "score": score,
            "evaluated": evaluated,
            "spec": spec.model_dump(mode="json"),
            "model": policy.config.model_dump(mode="json"),
            "networks": policy.networks.model_dump(mode="json"),
            "training": split_state(training, tensors, blocks),
        }
        files = {POLICY: safetensors.torch.save(weights), TRAINING: safetensors.torch.save(tensors)}

        self.folder.mkdir(exist_ok=True)
        with written_atomically(path := self.folder / f"{step:015d}") as draft:
            draft.mkdir()
            manifest["blocks"] = written = block_files.write(draft, blocks, *self._latest)
            manifest["sha256"] = _checksums(manifest, files)
            files[MANIFEST] = json.dumps(manifest).encode()
            for name, content in files.items():
                (draft / name).write_bytes(content)
        self._latest = path, written
        self._prune(keep)  # only now, so that a full disk costs nothing that was already saved

    def load(self, which: str | int = "last", for_training: bool = False) -> Checkpoint:
        """Read the last or the best undamaged checkpoint, or that of a step. Only `for_training` opens replay."""
        return self._read(which, block_files.readers if for_training else None)

    def take(self, which: str | int) -> Checkpoint:
        """Like `load` for training, but the result needs its files no longer, so the run may go on training."""
        return self._read(which, block_files.taken)

    def _read(self, which: str | int, open_blocks: OpenBlocks | None) -> Checkpoint:
        chosen, damaged = choice_of(which), set()
        # The list is made anew each time, as a run that is training removes checkpoints while they are read.
        while path := next((each for each in self._candidates(chosen) if each not in damaged), None):
            try:
                return read_checkpoint(path, open_blocks)
            except (OSError, ValueError, KeyError, TypeError) as error:
                if not os.path.lexists(path):
                    continue
                if isinstance(chosen, int):
                    raise RunError(f"Checkpoint {path} is damaged ({error}). Choose another step.") from None
                logger.warning("Checkpoint %s is damaged (%s), so hotlap falls back to the one before.", path, error)
                damaged.add(path)
        raise RunError(f"There is no whole checkpoint in {self.folder}.")

    def _candidates(self, chosen: str | int) -> list[Path]:
        """Return the checkpoints that may serve, in the order in which to try them."""
        paths = self.paths()
        if isinstance(chosen, str):
            return paths if chosen == "last" else sorted(paths, key=_score, reverse=True)
        if (found := [path for path in paths if int(path.name) == chosen]) or not paths:
            return found
        nearest = sorted((int(path.name) for path in paths), key=lambda step: abs(step - chosen))[:MAX_LISTED]
        kept = "steps" if len(paths) <= MAX_LISTED else f"{len(paths):,} steps, of which the nearest are"
        raise ConfigError(
            f"{self.folder.parent} has no checkpoint of step {chosen}. It keeps those of {kept} "
            f"{', '.join(map(str, sorted(nearest)))}. Training with keep_checkpoints=N keeps more."
        )

    def rewind_to(self, checkpoint: Checkpoint) -> None:
        """Prepare to train on from this checkpoint: set damaged newer ones aside, and drop unfinished writes."""
        self._latest = checkpoint.path, checkpoint.blocks
        for path in self.paths():
            if path.name > checkpoint.path.name:
                shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
                path.rename(path.with_suffix(".damaged"))
        for path in self.folder.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(path)

    def _prune(self, keep: int | Literal["all"]) -> None:
        if keep == "all" or len(paths := self.paths()) <= keep:
            return
        best = max(paths, key=_score)
        for path in paths[keep:]:
            if path == best:  # it is kept for its policy
                for file in set(path.glob("*.safetensors")) - {path / POLICY, path / TRAINING}:
                    file.unlink()
            else:
                # Renamed first, so that a kill midway leaves no half of a checkpoint.
                shutil.rmtree(path.rename(path.with_name(SCRATCH_PREFIX + path.name)))


def choice_of(which: object) -> str | int:
    """Return `last`, `best` or a step, from a number or from text."""
    text = str(which).strip().lower()
    if text in ("last", "best"):
        return text
    if STEP.fullmatch(text) and (step := Fraction(text.replace(",", ""))).denominator == 1:
        return int(step)
    raise ConfigError(f"The checkpoint is a step such as 4096, 'last' or 'best', not {which!r}.")


def _score(path: Path) -> tuple[int, float]:
    """Return the key that ranks checkpoints, in which an evaluation outranks any return from training."""
    try:
        manifest = migrate_manifest(json.loads((path / MANIFEST).read_bytes()))
        return int(manifest["evaluated"]), float(manifest["score"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # damaged, or saved before any episode ended
        return False, -math.inf


def _checksums(manifest: dict[str, Any], files: dict[str, bytes]) -> dict[str, str]:
    contents = {**files, MANIFEST: json.dumps(manifest, sort_keys=True).encode()}
    return {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}


def read_checkpoint(path: Path, open_blocks: OpenBlocks | None = None) -> Checkpoint:
    """Read a checkpoint of any format. A damaged one raises OSError, ValueError, KeyError or TypeError."""
    manifest = dict(json.loads((path / MANIFEST).read_bytes()))
    files = {name: (path / name).read_bytes() for name in (POLICY, TRAINING)}
    saved = manifest.pop("sha256")
    for name, checksum in _checksums(manifest, files).items():
        if checksum != saved[name]:
            raise ValueError(f"{name} doesn't match its checksum")
    manifest = migrate_manifest(manifest)
    tensors = {name: safetensors.torch.load(content) for name, content in files.items()}
    blocks = open_blocks(path, manifest["blocks"]) if open_blocks else None
    return Checkpoint(
        path=path,
        format=manifest["format"],
        spec=Spec.model_validate(manifest["spec"]),
        model=ModelConfig.model_validate(manifest["model"]),
        networks=Networks.model_validate(manifest["networks"]),
        weights=migrate_weights(tensors[POLICY], manifest["format"]),
        training=join_state(manifest["training"], tensors[TRAINING], blocks),
        blocks=manifest["blocks"] if blocks else {},
    )
