"""Processor instructions and LAPACK entry points that Numba does not expose."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from separa._jit.cpu_features import VECTOR_BITS
from separa._jit.simd import Vector, define_lanewise, define_load, define_select, emit_address

FLOAT64_REGISTER_LANES = VECTOR_BITS // 64


@intrinsic
def store_eight(_: Any, array: Any, offset: Any, values: Any) -> Any:
    """Round eight float64 lanes to the array's dtype, and store them."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(context.get_value_type(array.dtype), 8)
        address = emit_address(context, builder, array, args, Vector(array.dtype, 8))
        rounded = args[2] if args[2].type == stored else builder.fptrunc(args[2], stored)
        builder.store(rounded, address, align=1)

    return types.void(array, types.intp, values), generate_code


@intrinsic
def transpose_8x8(_: Any, vectors: Any) -> Any:
    """Transpose eight vectors of eight lanes, by swapping blocks of size 1, 2 and 4."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [builder.extract_value(args[0], i) for i in range(8)]
        mask = ir.VectorType(ir.IntType(32), 8)
        for bit in (1, 2, 4):
            low = mask([j - bit + 8 if j & bit else j for j in range(8)])
            high = mask([j + 8 if j & bit else j + bit for j in range(8)])
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], high if i & bit else low)
                for i in range(8)
            ]
        return context.make_tuple(builder, vectors, rows)

    return vectors(vectors), generate_code


@intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """Load one element by flat offset, without Numba's check for a negative index."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(emit_address(context, builder, array, args, array.dtype))

    return array.dtype(array, types.intp), generate_code


@intrinsic
def store_scalar(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store one element by flat offset, without Numba's check for a negative index."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], emit_address(context, builder, array, args, array.dtype))

    return types.void(array, types.intp, array.dtype), generate_code


@intrinsic
def sum_lanes_unordered(_: Any, a: Any) -> Any:
    """Sum the lanes in whichever order is fastest."""

    def emit_code(builder: Any, values: Any) -> Any:
        double = values.type.element
        signature = ir.FunctionType(double, [double, values.type])
        name = f"llvm.vector.reduce.fadd.v{a.lanes}f64"
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.call(function, [double(-0.0), values], fastmath=("reassoc",))

    return define_lanewise(emit_code, a, result=a.dtype)


@intrinsic
def create_zero_register(_: Any) -> Any:
    vector = Vector(types.float64, FLOAT64_REGISTER_LANES)
    return vector(), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def load_register(_: Any, array: Any, offset: Any) -> Any:
    return define_load(array, Vector(types.float64, FLOAT64_REGISTER_LANES))


@intrinsic
def compare_less_equal(_: Any, a: Any, b: Any) -> Any:
    """Return 1.0 in the lanes where a ≤ b, and 0.0 elsewhere."""

    def emit_code(builder: Any, x: Any, y: Any) -> Any:
        return builder.uitofp(builder.fcmp_ordered("<=", x, y), x.type)

    return define_lanewise(emit_code, a, b)


@intrinsic
def divide_lanes(_: Any, a: Any, b: Any) -> Any:
    return define_lanewise(lambda builder, x, y: builder.fdiv(x, y), a, b)


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return define_select("<", a, b, then, otherwise)


@intrinsic
def where_equal(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return define_select("==", a, b, then, otherwise)


@cache
def load_lapack_routine(
    name: str, dtype: np.dtype, n_arguments: int, library: str = "lapack"
) -> Any:
    """Return a ctypes function for SciPy's LAPACK or BLAS routine, which releases the GIL."""
    prefix = {"float32": "s", "float64": "d"}[dtype.name]
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", prefix + name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
