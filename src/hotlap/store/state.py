"""Nested state as JSON plus a flat table of tensors, so that reading it back runs no code."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotlap.data.blocks import Blocks, Reader
from hotlap.errors import RunError


def split_state(state: Any, tensors: dict[str, Tensor], blocks: dict[str, Reader], path: str = "") -> Any:
    """Return the state as JSON. Copies of its tensors and arrays go into `tensors`, and its blocks into `blocks`."""
    if isinstance(state, Blocks):
        files = {name: f"{path.strip('/').replace('/', '-')}-{name}.safetensors" for name in state.readers}
        blocks |= {files[name]: read for name, read in state.readers.items()}
        return {"$blocks": files}
    if isinstance(state, Tensor) or (isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biuf"):
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        tensor = state.detach() if isinstance(state, Tensor) else torch.from_numpy(np.array(state, order="C"))
        tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {
            "$tensor" if isinstance(state, Tensor) else "$array" if isinstance(state, np.ndarray) else "$scalar": name
        }
    if isinstance(state, Mapping):
        items = {key: split_state(value, tensors, blocks, f"{path}/{key}") for key, value in state.items()}
        if all(isinstance(key, str) and not key.startswith("$") for key in items):
            return items
        return {"$items": [[split_state(key, tensors, blocks, path), value] for key, value in items.items()]}
    if isinstance(state, list | tuple):
        values = [split_state(value, tensors, blocks, f"{path}/{index}") for index, value in enumerate(state)]
        return values if isinstance(state, list) else {"$tuple": values}
    if state is None or isinstance(state, bool | int | float | str):
        return state
    raise RunError(
        f"Can't save the {type(state).__name__} at {path}. State holds tensors, numeric arrays and JSON values."
    )


def join_state(tree: Any, tensors: Mapping[str, Tensor], blocks: Mapping[str, Reader] | None) -> Any:
    """Undo `split_state`. Without `blocks`, each `Blocks` of the state comes back as None."""
    match tree:
        case {"$blocks": files}:
            return None if blocks is None else Blocks({name: blocks[file] for name, file in files.items()})
        case {"$tensor": name}:
            return tensors[name].clone()
        case {"$array": name}:
            return tensors[name].numpy().copy()
        case {"$scalar": name}:
            return tensors[name].numpy()[()]
        case {"$tuple": values}:
            return tuple(join_state(values, tensors, blocks))
        case {"$items": items}:
            return dict(join_state(items, tensors, blocks))
        case dict():
            return {key: join_state(value, tensors, blocks) for key, value in tree.items()}
        case list():
            return [join_state(value, tensors, blocks) for value in tree]
    return tree
