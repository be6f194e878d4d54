"""Messages between the processes of a run. Tensors travel as arrays, so none is tied to a GPU."""

import io
import pickle
import sys
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.dtype != torch.bfloat16:  # which NumPy lacks
            return _tensor, (value.numpy(force=True),)
        return super().reducer_override(value)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array)


def encode(message: Any) -> memoryview:
    """Lambdas, closures and the classes of `__main__` go by value."""
    if (script := sys.modules.get("__mp_main__")) is not None and script.__name__ == "__mp_main__":
        cloudpickle.register_pickle_by_value(script)  # the name of `__main__` in a child of multiprocessing
    buffer = io.BytesIO()
    _Pickler(buffer).dump(message)
    return buffer.getbuffer()


decode = pickle.loads
