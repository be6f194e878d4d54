"""Reading an exported file back, so that it can be scored."""

import json
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.deploy.conversion import onnx_session
from hotlap.deploy.deployed import METADATA_FORMAT
from hotlap.deploy.export_check import Runner
from hotlap.deploy.exporting import FORMATS, METADATA_FILE, METADATA_KEY
from hotlap.deploy.unitree.bundle import PARAMETERS_KEY
from hotlap.envs.spec import Group, Spec, require_same_spaces
from hotlap.errors import ConfigError, HotlapError, require_extra
from hotlap.settings import validate

SUFFIXES = tuple(suffix for suffix, _ in FORMATS.values())
ROLES = ("name", "argument", "role", "kind")  # the keys of an input or output that don't describe its space


class ExportedPolicy:
    """A file that `export` wrote. Loading a PyTorch format may run code, so only a file that the user names is read.

    Attributes:
        groups: The observation groups that it reads.
        state_width: The width of its recurrent state, or None if it has no memory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._run, described = _load(path)
            self._describe(json.loads(described))
        except HotlapError:
            raise
        except Exception as error:  # Each runtime has error types of its own.
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise ConfigError(f"Can't load {path} as an exported policy: {cause}") from None

    def _describe(self, about: Mapping[str, Any]) -> None:
        if about["format"] > METADATA_FORMAT:
            raise ConfigError(f"{self.path} was exported by a later hotlap, {about['hotlap']}. Upgrade hotlap.")
        self._inputs = [(each["name"], each["role"], Group(**_space(each))) for each in about["inputs"]]
        self._actions = {each["name"]: _space(each) for each in about["outputs"] if each["role"] == "action"}
        self._deployment = about.get("deployment", {})
        self.groups = [name for name, role, _ in self._inputs if role == "observation"]
        self.state_width = next((group.shape[0] for _, role, group in self._inputs if role == "state"), None)

    def spec_for(self, given: Spec) -> Spec:
        """Return what it was trained on, with its actions named as the environment's. Refuse other spaces."""
        actions = {}
        for name, space in self._actions.items():
            while name.startswith("next_") and (name not in given.action_parts or name in actions):
                name = name.removeprefix("next_")  # An output gets this prefix if its name is taken.
            # One choice is described with an empty shape, which its spec doesn't have.
            one_choice = isinstance(space.get("classes"), int)
            actions[name] = {key: value for key, value in space.items() if not (one_choice and key == "shape")}
        observations = {name: group for name, _, group in self._inputs}
        masked = any(role == "action_mask" for _, role, _ in self._inputs)
        spaces = {"observations": observations, "action": actions, "masked": masked, "deployment": self._deployment}
        trained = validate(Spec, {"slots": 1, **spaces})
        require_same_spaces(trained, given, self.groups)
        return trained

    def __call__(
        self, obs: Mapping[str, Tensor], mask: Tensor | None, state: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return each part [n, ...] of the action, and the next state [n, state_width]."""
        inputs = []
        for name, role, group in self._inputs:
            values = obs[name] if role == "observation" else mask if role == "action_mask" else state
            assert values is not None
            inputs.append(values.reshape(-1, *group.shape).to(group.torch_dtype))
        with torch.no_grad():
            given = self._run(*inputs)
        outputs = [torch.as_tensor(each) for each in (given if isinstance(given, list | tuple) else [given])]
        return (outputs, None) if self.state_width is None else (outputs[:-1], outputs[-1])


def _space(described: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in described.items() if key not in ROLES}


def _load(path: Path) -> tuple[Runner, str | bytes]:
    """Return the policy as a function, and its metadata. Both PyTorch formats are zip archives, and ONNX is not."""
    if not zipfile.is_zipfile(path):
        return _load_onnx(path)
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if (member := members.get(f"extra/{METADATA_FILE}")) is None:  # such as a pickle, which is then left unread
            raise _not_an_export(path)
        described = archive.read(member)
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        return torch.jit.load(file) if "constants.pkl" in members else torch.export.load(file).module(), described


def _load_onnx(path: Path) -> tuple[Runner, str]:
    require_extra("export", "onnxruntime")
    session = onnx_session(path.read_bytes())
    metadata = session.get_modelmeta().custom_metadata_map
    if PARAMETERS_KEY in metadata:
        raise ConfigError(f"{path} is part of a bundle, which is for the robot's controller. Score its run instead.")
    if (described := metadata.get(METADATA_KEY)) is None:
        raise _not_an_export(path)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True))), described


def _not_an_export(path: Path) -> ConfigError:
    return ConfigError(
        f"{path} was not written by `hotlap export`, as it has no description of its inputs. To score another model, "
        "give a function that calls it."
    )
