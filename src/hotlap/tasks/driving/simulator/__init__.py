"""The simulator, as Numba kernels that work in place on arrays of records."""
