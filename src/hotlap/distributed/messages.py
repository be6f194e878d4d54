"""Messages between the processes of a run. Tensors travel as arrays, so none is tied to a GPU."""

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from hotlap.errors import ConfigError

UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError)

Encoder = Callable[[Any], bytes | memoryview]


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.dtype != torch.bfloat16:  # which NumPy lacks
            return _tensor, (value.numpy(force=True),)
        return super().reducer_override(value)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def encode(message: Any) -> memoryview:
    """Pickle for a new interpreter, which lacks the user's script: lambdas and the script's classes go by value."""
    if (script := sys.modules.get("__mp_main__")) is not None and script.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(script)  # the name of `__main__` in a child of multiprocessing
    buffer = io.BytesIO()
    _Pickler(buffer).dump(message)
    return buffer.getbuffer()


def encode_by_reference(message: Any) -> bytes | memoryview:
    """Pickle for a child of `multiprocessing` or its parent, which both have the script's classes.

    A class that went by value would arrive as a second class, whose instances equal none of the first one's.
    """
    try:
        return pickle.dumps(message)
    except UNPICKLABLE:  # such as a lambda
        return encode(message)


def encode_user_code(what: str, message: Any, encoder: Encoder = encode) -> bytes | memoryview:
    """Encode a message that holds objects of the user's. `what` names them in the error if they can't be sent."""
    try:
        return encoder(message)
    except UNPICKLABLE as error:
        raise ConfigError(
            f"The {what} is sent to other processes, but it holds something that can't be: {error}. "
            "Make that inside it instead."
        ) from None


decode = pickle.loads
