"""A pytest plugin for runs under AddressSanitizer, which would otherwise see a kernel's memory as one block.

It gives every buffer a place of its own, and marks the gaps between them as out of bounds.
"""

import ctypes

import pytest
import torch

from hotlap.accel.kernels import kernel, source
from hotlap.accel.kernels.program import rounded_up

GAP = 256  # bytes


@pytest.fixture(autouse=True)
def _fenced(monkeypatch):
    sanitiser, placed, construct = ctypes.CDLL(None), source._placed, kernel.Kernel.__init__
    spans, ends = {"made": [], "tile": []}, {}

    def apart(moments, kind):
        places = {}
        for buffer in placed(moments, kind)[0]:
            places[buffer], size = (
                ends[kind],
                buffer.size * (4 if buffer.dtype == torch.bool else buffer.dtype.itemsize),
            )
            spans[kind].append((ends[kind], size))
            ends[kind] += rounded_up(size, source.ALIGNMENT) + GAP
        return places, ends[kind]

    def fenced(self, *arguments):
        for kind in spans:
            spans[kind], ends[kind] = [], GAP
        construct(self, *arguments)

        def mark(how, start, size):
            function = getattr(sanitiser, f"__asan_{how}_memory_region")
            function(ctypes.c_void_p(self._memory.data_ptr() + start), ctypes.c_size_t(size))

        mark("poison", 0, len(self._memory))
        threads = range(ends["made"], len(self._memory), ends["tile"])  # Each thread's tiles follow the shared buffers.
        for start, size in spans["made"] + [(first + at, size) for first in threads for at, size in spans["tile"]]:
            mark("unpoison", start, size)

    monkeypatch.setattr(source, "_placed", apart)
    monkeypatch.setattr(kernel.Kernel, "__init__", fenced)
