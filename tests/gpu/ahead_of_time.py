"""Compile the kernels for a GPU that need not be present, and describe the machine code as JSON.

The real launchers are called, so signatures and specializations are those of a real run. This is a
separate program because a process that interprets kernels cannot compile them.

    python tests/gpu/ahead_of_time.py 90 [CASE ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from torch import float32, float64
from triton.backends.compiler import GPUTarget

from separa._backends.cuda import kernel_density, memory, neighbor_search, rbf_layer, tile
from separa._backends.cuda.tile import FLOAT16_FORMAT, FLOAT64_FORMAT, SPLIT_FLOAT16_FORMAT
from separa._engine.kernel_density.kernels import DENSITY_KERNELS


def make_ones(*shape, dtype=float64):
    return torch.ones(shape, dtype=dtype)


def make_groups(has_groups):
    return make_ones(1, dtype=torch.int32) if has_groups else None


def launch_quantize(d, quantization, dtype=float64):
    X, ones = make_ones(1, d, dtype=dtype), make_ones(d)
    return tile.quantize_rows(X, ones, ones, quantization)


def launch_bounds(d, block_size, has_groups):
    rows, groups = launch_quantize(d, FLOAT16_FORMAT), (make_groups(has_groups),) * 2
    neighbor_search.compute_block_lower_bounds(rows, rows, groups, block_size)


def launch_refine(d, block_size, has_groups, dtype):
    X, blocks = make_ones(1, d, dtype=dtype), make_ones(1, 1, dtype=torch.int64)
    groups, scale = (make_groups(has_groups),) * 2, make_ones(1)
    neighbor_search.compute_block_distances(X, X, groups, blocks[0], blocks, block_size, scale)


def launch_sums(kernel, has_groups, dtype, quantization=None, d=1):
    X, groups = make_ones(d, 1, dtype=dtype), make_groups(has_groups)
    columns = kernel_density.TransposedRows(X, X[:, 0], X[:, 0])
    rows = launch_quantize(d, quantization) if quantization else columns
    shard = kernel_density.ClassSortedShard(rows, X[0], groups, make_ones(2, dtype=torch.int32), 1)
    kernel_density.compute_cuda_kernel_sums(rows, groups, shard, DENSITY_KERNELS[kernel], 1.0)


def launch_rbf(kernel, dtype, *, has_weights=False, has_rates=True):
    X = make_ones(1, 1, dtype=dtype)
    layer = rbf_layer.DeviceCenters(X, X[0] if has_rates else None, kernel)
    if has_weights:
        rbf_layer.compute_cuda_outputs(X, layer, X)
    else:
        rbf_layer.compute_cuda_activations(X, layer)


launch_gaussian = partial(launch_sums, "gaussian")
# The tests select cases by the start of their names.
CASES = {
    "quantize 784": partial(launch_quantize, 784, SPLIT_FLOAT16_FORMAT, float32),
    "quantize 3": partial(launch_quantize, 3, FLOAT16_FORMAT),
    "float64 quantize": partial(launch_quantize, 64, FLOAT64_FORMAT),
    "bounds 64": partial(launch_bounds, 64, 128, False),
    "bounds 64 small blocks": partial(launch_bounds, 64, 16, True),
    "bounds 784": partial(launch_bounds, 784, 16, False),
    "bounds 3 grouped": partial(launch_bounds, 3, 16, True),
    "bounds 100 grouped": partial(launch_bounds, 100, 128, True),
    "refine 64": partial(launch_refine, 64, 128, False, float32),
    "refine 1 grouped": partial(launch_refine, 1, 16, True, float64),
    "split 64": partial(launch_gaussian, False, float32, SPLIT_FLOAT16_FORMAT, 64),
    "split 784": partial(launch_gaussian, False, float32, SPLIT_FLOAT16_FORMAT, 784),
    "split 7 grouped": partial(launch_gaussian, True, float32, SPLIT_FLOAT16_FORMAT, 7),
    "float64 expanded 64": partial(launch_gaussian, False, float64, FLOAT64_FORMAT, 64),
    "float64 expanded 7 grouped": partial(launch_gaussian, True, float64, FLOAT64_FORMAT, 7),
    **{f"float64 {k}": partial(launch_sums, k, k == "gaussian", float64) for k in DENSITY_KERNELS},
    "float32 exponential": partial(launch_sums, "exponential", True, float32),
    "float64 rbf outputs": partial(launch_rbf, "exponential", float64, has_weights=True),
    "float32 rbf activations": partial(launch_rbf, "gaussian", float32),
    "float64 rbf distances": partial(launch_rbf, "manhattan", float64, has_rates=False),
}


def patch_launches(capability):
    """Make each launch only compile its kernel, and append it to the returned list."""
    # The launchers then allocate on the host, where this program's tensors are.
    memory.get_cuda_device = lambda: torch.device("cpu")
    kernels, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *args, **options: kernels.append(
        run(*args, **options | {"warmup": True})
    )
    return kernels


def describe_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(number) for name, number in re.findall(r"\b([A-Z]+):(\d+)", output)}
    instructions = re.findall(r"^[\s{]*(?:@\S+ )?([a-z]\w*\.[\w.]+)", kernel.asm["ptx"], re.M)
    return {
        "registers": usage["REG"],
        "spilled_bytes": usage["STACK"] + usage["LOCAL"],
        "shared_bytes": kernel.metadata.shared,
        "instructions": sorted(set(instructions)),
    }


if __name__ == "__main__":
    kernels, descriptions = patch_launches(int(sys.argv[1])), {}
    for name in sys.argv[2:] or CASES:
        CASES[name]()
        descriptions[name] = describe_kernel(kernels[-1])
    print(json.dumps(descriptions))
