"""Writing a bundle: a folder with the policy as ONNX, and the parameters that go with it."""

from pathlib import Path

import numpy as np
import torch
import yaml
from torch import Tensor, nn

from hotlap.deploy.conversion import onnx_bytes, onnx_session, traced_program
from hotlap.deploy.deployed import Deployed
from hotlap.deploy.export_check import plausible_inputs, require_match
from hotlap.deploy.unitree.parameters import ACTION, deploy_yaml
from hotlap.errors import ConfigError
from hotlap.store.files import prepare_output, written_atomically

POLICY, PARAMETERS = Path("exported/policy.onnx"), Path("params/deploy.yaml")
INPUT, OUTPUT = "obs", "actions"
PARAMETERS_KEY = "hotlap.deploy_yaml"  # Under this key the ONNX file's metadata has a copy of its deploy.yaml.


class RawActions(nn.Module):
    """Maps observations [1, size] to (target - offset) / scale [1, joints], which the controller turns into targets.

    The controller shows the policy this output as its last action. In training that was measured after clipping to the
    joints' limits, so it has to come from the clipped targets, and not from the policy's head.
    """

    def __init__(self, targets: Deployed, offset: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.targets, self.offset, self.scale = targets, nn.Buffer(offset), nn.Buffer(scale)

    def forward(self, obs: Tensor) -> Tensor:
        return (self.targets(obs) - self.offset) / self.scale


def write_bundle(module: Deployed, folder: Path, generator: torch.Generator) -> None:
    """Write the bundle of a deployable policy, once it has matched the policy. Other files in the folder stay."""
    _require_replaceable(folder)
    text = deploy_yaml(module.policy.spec)
    action = yaml.safe_load(text)["actions"][ACTION]
    offset, scale = torch.tensor(action["offset"]), torch.tensor(action["scale"])
    example = tuple(plausible_inputs(module, 1, generator).values())
    program = traced_program(RawActions(module, offset, scale).eval(), example, any_batch=False)
    model = onnx_bytes(program, [INPUT], [OUTPUT], {PARAMETERS_KEY: text}, any_batch=False)
    session = onnx_session(model)

    def targets(obs: Tensor) -> Tensor:
        actions = np.concatenate([session.run([OUTPUT], {INPUT: row[None]})[0] for row in obs.numpy()])
        return offset + scale * torch.from_numpy(actions)

    require_match(module, targets, generator)
    # The folders are made this late because the controller takes any folder that has `exported` for a bundle.
    prepare_output(folder / PARAMETERS)
    prepare_output(folder / POLICY)
    with written_atomically(folder / PARAMETERS) as parameters, written_atomically(folder / POLICY) as policy:
        parameters.write_text(text, encoding="utf-8")
        policy.write_bytes(model)
        # Two files can't be replaced in one step, and a new policy must never run with an older one's parameters.
        (folder / PARAMETERS).unlink(missing_ok=True)


def _require_replaceable(folder: Path) -> None:
    """Refuse to replace a policy from elsewhere, or parameters that the user has tuned on the robot."""
    policy, parameters = folder / POLICY, folder / PARAMETERS
    if folder.is_file():
        raise ConfigError(f"{folder} is a file, and a bundle is a folder. Give a folder's name.")
    written = _parameters_in(policy) if policy.exists() else None
    if policy.exists() and written is None:
        raise ConfigError(f"{policy} is not from a bundle that hotlap wrote. Remove it, or write to another folder.")
    if parameters.exists() and not (written and parameters.is_file() and _has_text(parameters, written)):
        raise ConfigError(f"{parameters} is not as hotlap wrote it. Remove it, or write to another folder.")


def _has_text(path: Path, text: str) -> bool:
    return path.read_text(encoding="utf-8", errors="replace") == text


def _parameters_in(policy: Path) -> str | None:
    import onnx

    try:
        model = onnx.load(policy, load_external_data=False)
    except Exception:  # Whatever can't be read is not hotlap's.
        return None
    return next((entry.value for entry in model.metadata_props if entry.key == PARAMETERS_KEY), None)
