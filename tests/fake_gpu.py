"""A pretend GPU. Its tensors say that they are on CUDA, compute on the CPU, and count the times that the host waits."""

import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten
SHAPED_BY_VALUES = {aten.nonzero.default, aten.masked_select.default, aten._unique2.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
waits = []  # This has the place in hotlap's source of each read, and of each copy to the GPU that is not pinned.


def _wait():
    frames = [each for each in traceback.extract_stack() if "/hotlap/" in each.filename]
    waits.append(f"{frames[-1].filename.rpartition('/')[2]}:{frames[-1].name}" if frames else "the test")


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device="meta", **layout)
        tensor.values_on_cpu = values
        return tensor

    device, is_cuda, is_meta = CUDA, True, False

    def __repr__(self):
        return f"OnGpu({self.values_on_cpu})"

    def data_ptr(self):
        return self.values_on_cpu.data_ptr()

    def numpy(self, force=False):
        assert force, "A tensor on a GPU has no NumPy view."
        return self.cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        on_host = [each for each in tensors if not isinstance(each, cls) and each.ndim]
        downloads = kwargs.get("device") == torch.device("cpu")
        if op in (aten.copy_.default, aten._foreach_copy_.default):
            unpinned = [each for each in on_host if not getattr(each, "pinned", False)]
            if unpinned or (on_host and op is aten.copy_.default and args[2:] != (True,)):
                _wait()
        elif op in INDEXING:
            assert isinstance(args[0], cls), "A tensor on the CPU is indexed by one on the GPU."
            if on_host or any(each is not None and each.dtype == torch.bool for each in args[1]):
                _wait()
        else:
            assert not on_host, f"{op} mixes devices."
            if op is aten._local_scalar_dense.default or op in SHAPED_BY_VALUES or downloads:
                _wait()
        plain, named = tree_map_only(cls, lambda each: each.values_on_cpu, (args, kwargs))
        results = op(*plain, **named | ({"device": torch.device("cpu")} if "device" in named else {}))
        if downloads or (op is aten.copy_.default and not isinstance(args[0], cls)):
            return results
        if op._schema.is_mutable and results is None:
            return None
        return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, cls, results))


def _is_cuda(each):
    return isinstance(each, torch.device | str) and str(each).startswith("cuda")


class _Placing(TorchFunctionMode):
    """Makes on the CPU what is asked for on CUDA, and wraps it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.pin_memory or kwargs.pop("pin_memory", False):
            pinned = args[0].clone() if function is torch.Tensor.pin_memory else function(*args, **kwargs)
            pinned.pinned = True
            return pinned
        if function is torch.Tensor.to and isinstance(args[1:] and args[1], OnGpu):
            args = (args[0], CUDA, args[1].dtype)
        if not any(map(_is_cuda, [kwargs.get("device"), *args[1 : 2 * (function is torch.Tensor.to)]])):
            return function(*args, **kwargs)
        given = args[0] if args else None
        copies = function in (torch.Tensor.to, torch.tensor, torch.as_tensor) and not isinstance(given, OnGpu)
        if copies and not getattr(given, "pinned", False):
            _wait()
        args = ["cpu" if _is_cuda(each) else each.values_on_cpu if isinstance(each, OnGpu) else each for each in args]
        made = function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        return OnGpu(made.clone() if copies else made)


class _Inner(TorchDispatchMode):
    """To PyTorch's C++ the pretend GPU is the meta device, on which it makes tensors of its own, as for numbers."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (kwargs or {}).get("device") == torch.device("meta") and not types:
            return OnGpu(op(*args, **kwargs | {"device": torch.device("cpu")}))
        return op(*args, **kwargs or {})


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        pass


@contextmanager
def fake_gpu():
    """Yield the list of waits. Only code that takes no gradients can run within."""
    waits.clear()
    with (
        mock.patch.object(torch, "Generator", _Generator),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 0),
        _Placing(),
        _Inner(),
    ):
        yield waits


def moved(module):
    """Put a module's weights and buffers on the pretend GPU."""
    for part in module.modules():
        for store in (part._parameters, part._buffers):
            store.update({name: OnGpu(each.detach()) for name, each in store.items() if each is not None})
    return module
