"""SIMD vectors and their elementary functions, on LLVM's portable vector types.

A vector spans one row of a panel, which is a few registers wide. Arrays are addressed by flat
element offset, with no bounds checks. Any operand after the first may be a scalar, which is
broadcast to all lanes.
"""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import batched
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.polynomial import Chebyshev, Polynomial

from separa._jit.compiler import jit_helper
from separa._jit.cpu_features import PANEL_BYTES

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int | None = None) -> None:
        self.dtype = dtype
        self.lanes = lanes or PANEL_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _emit_shuffle(builder: Any, values: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(values, values, ir.VectorType(_I32, len(lanes))(lanes))


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    scalar = context.cast(builder, value, value_type, vector.dtype)
    first = builder.insert_element(context.get_value_type(vector)(ir.Undefined), scalar, _I32(0))
    return _emit_shuffle(builder, first, [0] * vector.lanes)


def emit_address(context: Any, builder: Any, array: Any, args: Any, pointee: Any) -> Any:
    """Emit a pointer of Numba type ``pointee`` to element ``args[1]`` of the array ``args[0]``."""
    data = context.make_array(array)(context, builder, args[0]).data
    pointer_type = context.get_value_type(pointee).as_pointer()
    return builder.bitcast(builder.gep(data, [args[1]]), pointer_type)


def define_load(array: Any, result: Any) -> tuple[Any, Any]:
    """Return the signature and code generator of an unaligned load of type ``result``."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(emit_address(context, builder, array, args, result), align=1)

    return result(array, types.intp), generate_code


def call_llvm(builder: Any, name: str, *operands: Any) -> Any:
    """Call an LLVM intrinsic whose operands and result are vectors of one type."""
    vector_type = operands[0].type
    element = str(vector_type.element)
    element = {"float": "f32", "double": "f64"}.get(element, element)
    signature = ir.FunctionType(vector_type, [vector_type] * len(operands))
    name = f"llvm.{name}.v{vector_type.count}{element}"
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, operands)


def define_lanewise(
    emit: Callable[..., Any], *operand_types: Any, result: Any = None
) -> tuple[Any, Any]:
    """Return an intrinsic's signature and code generator, given ``emit(builder, *vectors)``."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        vectors = [_emit_broadcast(context, builder, *pair, operand_types[0]) for pair in pairs]
        return emit(builder, *vectors)

    return (result or operand_types[0])(*operand_types), generate_code


def _define_llvm_call(name: str, *operand_types: Any) -> tuple[Any, Any]:
    return define_lanewise(lambda builder, *args: call_llvm(builder, name, *args), *operand_types)


def define_select(comparison: str, *operand_types: Any) -> tuple[Any, Any]:
    """Define a lanewise ``then if a <comparison> b else otherwise``, which is false for NaN.

    The operands are ``a, b, then, otherwise``, or only ``a, b`` to select between those two.
    """

    def emit_code(builder: Any, x: Any, y: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, x, y), *(choices or (x, y)))

    return define_lanewise(emit_code, *operand_types)


def _define_operator(function: Any, float_method: str, integer_method: str) -> None:
    @type_callable(function)
    def infer_result_type(_: Any) -> Any:
        return lambda a, b: a if isinstance(a, Vector) else None

    @lower_builtin(function, Vector, types.Any)
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, other = signature.args
        name = float_method if isinstance(vector.dtype, types.Float) else integer_method
        operand = _emit_broadcast(context, builder, args[1], other, vector)
        return getattr(builder, name)(args[0], operand)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")


@intrinsic
def get_lane_count(_: Any, array: Any) -> Any:
    """Return the number of the array's elements in one vector."""
    return types.intp(array), lambda *_: _I64(Vector(array.dtype).lanes)


@intrinsic
def make_zero_vector(_: Any, array: Any) -> Any:
    """Return a vector of zeros of the array's dtype."""
    vector = Vector(array.dtype)
    return vector(array), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    return define_load(array, Vector(array.dtype))


@intrinsic
def load_eight(_: Any, array: Any, offset: Any) -> Any:
    """Load eight floats as float64, whatever the processor's vector width."""
    stored, wide = Vector(array.dtype, 8), Vector(types.float64, 8)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(emit_address(context, builder, array, args, stored), align=1)
        return values if stored == wide else builder.fpext(values, context.get_value_type(wide))

    return wide(array, types.intp), generate_code


@intrinsic
def store(_: Any, array: Any, offset: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], emit_address(context, builder, array, args, values), align=1)

    return types.void(array, types.intp, values), generate_code


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, total: Any) -> Any:
    """Compute ``a * b + total``, fused if the processor supports it."""
    return _define_llvm_call("fmuladd", a, b, total)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return _define_llvm_call("fabs", a)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return define_select(">", a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return define_select("<", a, b)


@intrinsic
def sum_lanes(_: Any, a: Any) -> Any:
    """Sum the lanes pairwise, adjacent lanes first."""

    def emit_code(builder: Any, values: Any) -> Any:
        while values.type.count > 1:
            values = builder.fadd(*_emit_deinterleave(builder, values))
        return builder.extract_element(values, _I32(0))

    return define_lanewise(emit_code, a, result=a.dtype)


def _emit_deinterleave(builder: Any, values: Any) -> list[Any]:
    lanes = list(range(values.type.count))
    return [_emit_shuffle(builder, values, lanes[first::2]) for first in (0, 1)]


@intrinsic
def dot_int16_pairs(_: Any, a: Any, b: Any) -> Any:
    """Treat each int32 lane as a pair of int16, and return the dot products of the pairs."""

    def emit_code(builder: Any, x: Any, y: Any) -> Any:
        # LLVM turns exactly this pattern into vpmaddwd, or vpdpwssd.
        halves, wide = ir.VectorType(_I16, 2 * a.lanes), ir.VectorType(_I32, 2 * a.lanes)
        x, y = (builder.sext(builder.bitcast(values, halves), wide) for values in (x, y))
        return builder.add(*_emit_deinterleave(builder, builder.mul(x, y)))

    return define_lanewise(emit_code, a, b)


@intrinsic
def popcount_xor(_: Any, a: Any, b: Any) -> Any:
    return define_lanewise(
        lambda builder, x, y: call_llvm(builder, "ctpop", builder.xor(x, y)), a, b
    )


@intrinsic
def cast_to_float32(_: Any, a: Any) -> Any:
    """Convert int32 lanes to float32."""
    floats, result = ir.VectorType(ir.FloatType(), a.lanes), Vector(types.float32)
    return define_lanewise(lambda builder, x: builder.sitofp(x, floats), a, result=result)


def _emit_bit_mask(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), _I64)


@intrinsic
def mask_not_greater(_: Any, a: Any, limit: Any) -> Any:
    """Return one bit per lane, set unless it exceeds ``limit``. A NaN on either side sets it."""

    def emit_code(builder: Any, x: Any, y: Any) -> Any:
        return _emit_bit_mask(builder, builder.fcmp_unordered("<=", x, y))

    return define_lanewise(emit_code, a, limit, result=types.int64)


@intrinsic
def mask_any_not_greater(
    _: Any, a: Any, s: Any, b: Any, t: Any, c: Any, u: Any, d: Any, v: Any
) -> Any:
    """OR ``mask_not_greater`` over four pairs. Without AVX-512, each bit mask is expensive."""

    def emit_code(builder: Any, *vectors: Any) -> Any:
        masks = (builder.fcmp_unordered("<=", *pair) for pair in batched(vectors, 2, strict=True))
        return _emit_bit_mask(builder, reduce(builder.or_, masks))

    return define_lanewise(emit_code, a, s, b, t, c, u, d, v, result=types.int64)


@intrinsic
def mask_not_equal(_: Any, a: Any, b: Any) -> Any:
    """Return one bit per integer lane, set where the operands differ."""

    def emit_code(builder: Any, x: Any, y: Any) -> Any:
        return _emit_bit_mask(builder, builder.icmp_signed("!=", x, y))

    return define_lanewise(emit_code, a, b, result=types.int64)


@intrinsic
def select_or_infinity(_: Any, a: Any, mask: Any) -> Any:
    """Keep the lanes whose bit is set in ``mask``, and set the others to infinity."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.trunc(args[1], ir.IntType(a.lanes))
        flags = builder.bitcast(bits, ir.VectorType(ir.IntType(1), a.lanes))
        return builder.select(flags, args[0], args[0].type([float("inf")] * a.lanes))

    return a(a, types.int64), generate_code


@intrinsic
def extract_lane(_: Any, a: Any, lane: Any) -> Any:
    return a.dtype(a, types.int64), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the position of the lowest set bit, or 64 if there is none."""
    signature = types.int64(types.int64)
    return signature, lambda _, builder, __, args: builder.cttz(args[0], cgutils.false_bit)


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def select_less_equal(_: Any, a: Any, limit: Any, then: Any, otherwise: Any) -> Any:
    return define_select("<=", a, limit, then, otherwise)


@intrinsic
def reduce_min(_: Any, a: Any) -> Any:
    """Return the minimum of the lanes, none of which may be NaN."""

    def emit_code(builder: Any, values: Any) -> Any:
        name = f"llvm.vector.reduce.fmin.v{a.lanes}f{a.dtype.bitwidth}"
        signature = ir.FunctionType(values.type.element, [values.type])
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.call(function, [values], fastmath=("nnan", "nsz"))

    return define_lanewise(emit_code, a, result=a.dtype)


def compute_exp2_coefficients(degree: int) -> list[float]:
    """Fit a polynomial to 2ˣ for |x| ≤ 1/2, exact at 0. The highest power comes first."""
    # Interpolating at an even number of nodes avoids 0, and the truncated series is near minimax.
    slope = Chebyshev.interpolate(lambda x: np.expm1(x * np.log(2)) / x, 15, (-0.5, 0.5))
    return [*slope.cutdeg(degree - 1).convert(kind=Polynomial).coef[::-1].tolist(), 1.0]


def _emit_exp2_parts(builder: Any, x: Any, bits: int, degree: int, floor: int, bias: int) -> Any:
    """Emit 2^(x - n), and n + bias as exponent bits, where n = round(max(x, floor))."""
    mantissa_bits = np.finfo(f"float{bits}").nmant

    def splat(value: float, vector_type: Any = x.type) -> Any:
        return vector_type([value] * vector_type.count)

    lowest = splat(float(floor))
    x = builder.select(builder.fcmp_ordered(">", x, lowest), x, lowest)
    # Adding this rounds x to an integer, and leaves that in the low bits.
    rounder = splat(1.5 * 2.0**mantissa_bits + bias)
    rounded = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(rounded, rounder))
    value, *others = map(splat, compute_exp2_coefficients(degree))
    for coefficient in others:
        value = call_llvm(builder, "fmuladd", value, fraction, coefficient)
    words = ir.VectorType(ir.IntType(bits), x.type.count)
    return value, builder.shl(builder.bitcast(rounded, words), splat(mantissa_bits, words))


@intrinsic
def exp2(_: Any, a: Any) -> Any:
    """Compute 2ˣ in each lane, to a relative 3e-7 in float32 and 4e-15 in float64.

    A subnormal result, or a NaN input, gives 0. No lane may be so large that its result overflows.
    """
    bits = a.dtype.bitwidth
    degree, bias = {32: (5, 127), 64: (10, 1023)}[bits]

    def emit_code(builder: Any, x: Any) -> Any:
        value, power = _emit_exp2_parts(builder, x, bits, degree, -bias, bias)
        return builder.fmul(value, builder.bitcast(power, x.type))

    return define_lanewise(emit_code, a)


@intrinsic
def fast_exp2(_: Any, a: Any) -> Any:
    """Compute 2ˣ to a relative 8e-6 in float32 and 3e-12 in float64, for sums with a large term.

    The result is at least 2⁻⁸⁰ in float32 and 2⁻⁹⁶⁰ in float64, so products with it stay normal.
    """
    bits = a.dtype.bitwidth
    degree, floor = {32: (4, -80), 64: (8, -960)}[bits]

    def emit_code(builder: Any, x: Any) -> Any:
        value, power = _emit_exp2_parts(builder, x, bits, degree, floor, 0)
        return builder.bitcast(builder.add(builder.bitcast(value, power.type), power), x.type)

    return define_lanewise(emit_code, a)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    """Compute the square root in each lane. Numba's own is scalar."""
    return _define_llvm_call("sqrt", a)


@jit_helper(forceinline=True)
def finalize_identity(totals: Any) -> Any:
    """Return a tile's totals unchanged."""
    return totals


@jit_helper(forceinline=True)
def finalize_sqrt(totals: Any) -> Any:
    """Return the square roots of a tile's totals."""
    return sqrt(totals)
