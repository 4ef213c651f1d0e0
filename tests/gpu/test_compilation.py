"""The kernels' machine code for an H100, and for the GPU with the least shared memory."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

TENSOR_CORE_INSTRUCTIONS = {
    "bounds": "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16",
    "split": "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16",
    "float64 expanded": ".row.col.f64.f64.f64.f64",
}


@cache
def compile_kernels(capability, *cases):
    script = Path(__file__).with_name("ahead_of_time.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, script, str(capability), *cases]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize(("prefix", "instruction"), TENSOR_CORE_INSTRUCTIONS.items())
def test_products_run_on_tensor_cores(prefix, instruction):
    kernels = [kernel for name, kernel in compile_kernels(90).items() if name.startswith(prefix)]
    assert kernels
    for kernel in kernels:
        assert any(name.endswith(instruction) for name in kernel["instructions"])


def test_kernels_spill_no_registers():
    assert [name for name, kernel in compile_kernels(90).items() if kernel["spilled_bytes"]] == []


def test_float64_is_never_narrowed_or_approximated():
    for name, kernel in compile_kernels(90).items():
        instructions = " ".join(kernel["instructions"])
        assert "tf32" not in instructions
        if name.startswith(("float64", "refine")):
            assert "approx" not in instructions
            assert "f32.f64" not in instructions


@pytest.mark.parametrize(
    ("target", "kilobytes"), [((90,), 227), ((86, "bounds 64 small blocks", "split 64"), 99)]
)
def test_shared_memory_is_within_device_limit(target, kilobytes):
    kernels = compile_kernels(*target).values()
    assert max(kernel["shared_bytes"] for kernel in kernels) <= kilobytes * 1024
