"""CUDA subclasses of the CPU engines, with their Triton kernels.

Each kernel is next to the function that allocates its output and launches it. Tensors are
contiguous. Offsets are 64-bit, and grids have one axis, the only one without a low size limit.
Triton would round a Python float to float32, so float64 scalars are passed in tensors. Counts are
not specialized: a count of 1 would become a constant, and trigger another compilation.
"""
