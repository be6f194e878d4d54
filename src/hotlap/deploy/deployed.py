"""The policy as it is exported, and the description that travels with it."""

import inspect
import keyword
import re
from collections.abc import Mapping
from importlib.metadata import version
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hotlap.deploy.conditioning import conditioning_row
from hotlap.envs.layouts import nested
from hotlap.envs.spec import CONDITIONING, MASK, ContinuousAction, Group
from hotlap.nn.policy import Policy

STATE = "recurrent_state"
METADATA_FORMAT = 1
# An argument of such a name would shadow something in the code that PyTorch generates.
RESERVED = {"torch", "pytree", "fx_pytree", "math", "operator", "device", "getattr", "slice", "inf", "nan"}


class Deployed(nn.Module):
    """The module that is exported. It maps raw observations, a mask and a state to actions and the next state.

    Exporters take no nested values, so its inputs and outputs are flat lists of tensors, each with a unique name.
    """

    def __init__(self, policy: Policy, told: Mapping[str, float] | None = None) -> None:
        """`told` has the values of the conditioning, by key. That group is then no input."""
        super().__init__()
        self.policy, spec = policy, policy.spec
        self.inputs = {name: spec.observations[name] for name in policy.actor_groups}
        self.told = told
        if told:
            del self.inputs[CONDITIONING]
            self.register_buffer("conditioning", torch.tensor([conditioning_row(policy, told)]))
        self.mask_input = MASK if spec.masked else None
        if spec.masked:
            self.inputs.setdefault(MASK, Group(shape=(spec.mask_width,), dtype="bool"))
        self.state_input = _unused(STATE, self.inputs, "{}_") if policy.memories else None
        if self.state_input:
            self.inputs[self.state_input] = Group(shape=(policy.state_widths[0],))
        self.outputs: list[str] = []
        for name in (*spec.action_parts, *filter(None, [self.state_input])):
            self.outputs.append(_unused(name, [*self.inputs, *self.outputs], "next_{}"))
        self.arguments: list[str] = []
        for name in self.inputs:
            self.arguments.append(_unused(_identifier(name), ["self", *self.arguments], "{}_"))
        self._name_arguments()

    def forward(self, *inputs: Tensor) -> Any:
        given, head = dict(zip(self.inputs, inputs, strict=True)), self.policy.head
        mask = given[self.mask_input].flatten(1).bool() if self.mask_input else None
        parameters, state = self.policy(self.with_conditioning(given), given.get(self.state_input or ""), mask=mask)
        control = head.control(parameters, head.mode(parameters))[0]
        parts = zip(control.values() if isinstance(control, dict) else [control], self.action_types(), strict=True)
        outputs = [part.to(getattr(torch, dtype)) for part, dtype in parts] + ([] if state is None else [state])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def with_conditioning(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.told:
            return given
        return given | {CONDITIONING: self.get_buffer("conditioning").expand(next(iter(given.values())).shape[0], -1)}

    def action_types(self) -> list[str]:
        return ["float32" if "float" in part.dtype else part.dtype for part in self.policy.spec.action_parts.values()]

    def metadata(self) -> dict[str, Any]:
        """Return the description of the inputs and outputs that is stored in the file."""
        spec = self.policy.spec
        roles = {self.mask_input: "action_mask", self.state_input: "state"}
        inputs = [
            {"name": name, "argument": argument, "role": roles.get(name, "observation")}
            | group.model_dump(
                mode="json", include={"shape", "dtype", *(("classes", "start") if group.classes else ())}
            )
            for (name, group), argument in zip(self.inputs.items(), self.arguments, strict=True)
        ]
        outputs = [
            {"name": name, "role": "action", "shape": []}
            | part.model_dump(mode="json")
            | {"dtype": dtype, "kind": "continuous" if isinstance(part, ContinuousAction) else "discrete"}
            for name, part, dtype in zip(self.outputs, spec.action_parts.values(), self.action_types(), strict=False)
        ]
        if self.state_input:
            outputs.append(
                {"name": self.outputs[-1], "role": "state", "shape": inputs[-1]["shape"], "dtype": "float32"}
            )
        renamed = dict(zip(spec.action_parts, self.outputs, strict=False))
        action_layout = spec.action_layout and nested(spec.action_layout, renamed)
        layouts = {"observation_layout": spec.observation_layout, "action_layout": action_layout}
        described = {"format": METADATA_FORMAT, "hotlap": version("hotlap"), "inputs": inputs, "outputs": outputs}
        return described | layouts | {"deployment": spec.deployment} | ({"told": self.told} if self.told else {})

    def _name_arguments(self) -> None:
        """Give `forward` a signature with the inputs' names, as PyTorch's exporters take them from there."""

        def forward(self: Deployed, *inputs: Tensor) -> Any:
            return Deployed.forward(self, *inputs)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        vars(forward)["__signature__"] = inspect.Signature(
            [inspect.Parameter(name, kind) for name in ("self", *self.arguments)]
        )
        vars(self)["forward"] = MethodType(forward, self)


def _identifier(name: str) -> str:
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"input_{plain}" if not plain[0].isalpha() or keyword.iskeyword(plain) or plain in RESERVED else plain


def _unused(name: str, taken: Any, variant: str) -> str:
    """Apply the pattern `variant` to the name until it is not among those taken."""
    while name in taken:
        name = variant.format(name)
    return name
