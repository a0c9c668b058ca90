"""Explicit float32 vectors for Numba, whose auto-vectorizer does not keep a block of accumulators in registers.

LLVM maps a vector of any length onto the CPU's registers. No function here checks bounds, and a pointer does not keep
its array alive. Indices and strides count elements, not bytes.
"""

from __future__ import annotations

import operator
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from spikeline.core.compile_cache import compile_cached

_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]  # also part of Numba's cache key
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8  # floats in a register
WIDE_LANES = 64 if LANES == 16 else 16  # six vectors of this length fill three quarters of the registers

# Numba's type hints do not express that callers of an intrinsic omit its first argument.
intrinsic: Any = numba.extending.intrinsic
jit_kernel: Any = compile_cached(nogil=True, error_model="numpy", fastmath={"contract"})
jit_inline: Any = numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True, no_cpython_wrapper=True)  # type: ignore[call-overload]


class Vector(types.Type):
    """The Numba type of a vector of `lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    zeros = ir.Constant(context.get_value_type(vector), None)
    first_lane = builder.insert_element(
        zeros, context.cast(builder, value, value_type, types.float32), ir.IntType(32)(0)
    )
    return builder.shuffle_vector(first_lane, zeros, ir.Constant(ir.VectorType(ir.IntType(32), vector.lanes), None))


@intrinsic
def get_pointer(typing_context: Any, source: Any, index: Any) -> Any:
    """Return a pointer to element `index` of `source`, which is a contiguous array or a pointer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base = arguments[0]
        if isinstance(source, types.Array):
            base = context.make_array(source)(context, builder, base).data
        return builder.gep(base, [arguments[1]])

    return types.CPointer(source.dtype)(source, types.intp), generate_code


@intrinsic(prefer_literal=True)
def load_vector(typing_context: Any, source: Any, index: Any, lanes: Any) -> Any:
    """Load `lanes` floats from the pointer `source` at `index`. `lanes` must be a compile-time constant."""
    vector = Vector(lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.gep(arguments[0], [arguments[1]])
        return builder.load(builder.bitcast(address, context.get_value_type(vector).as_pointer()), align=4)

    return vector(source, types.intp, lanes), generate_code


@intrinsic
def store_vector(typing_context: Any, target: Any, index: Any, vector: Any) -> Any:
    """Store `vector` through the pointer `target` at `index`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.gep(arguments[0], [arguments[1]])
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=4)

    return types.void(target, types.intp, vector), generate_code


@intrinsic
def prefetch(typing_context: Any, source: Any, index: Any) -> Any:
    """Prefetch the cache line of `source[index]`. Any address is safe, even an invalid one."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), cgutils.voidptr_t)
        builder.call(function, [address, int32(0), int32(2), int32(1)])  # read, L2 locality, data cache

    return types.void(source, types.intp), generate_code


@intrinsic(prefer_literal=True)
def make_zero_vector(typing_context: Any, lanes: Any) -> Any:
    """Return a vector of `lanes` zeros. `lanes` must be a compile-time constant."""
    vector = Vector(lanes.literal_value)
    return vector(lanes), lambda context, *_: ir.Constant(context.get_value_type(vector), None)


@intrinsic
def transpose_8x8(typing_context: Any, source: Any, row_stride: Any) -> Any:
    """Return the 8 columns, as vectors, of the 8x8 block at `source`, whose rows are `row_stride` apart."""
    columns = types.UniTuple(Vector(8), 8)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (base, row_stride), row_pointer_type = arguments, context.get_value_type(columns.dtype).as_pointer()
        addresses = (builder.gep(base, [builder.mul(row_stride, row_stride.type(i))]) for i in range(8))
        rows = [builder.load(builder.bitcast(address, row_pointer_type), align=4) for address in addresses]
        mask_type = ir.VectorType(ir.IntType(32), 8)
        shuffle_masks = [mask_type([half + i // 2 + i % 2 * 8 for i in range(8)]) for half in (0, 4)]
        for _ in range(3):  # three perfect shuffles
            rows = [builder.shuffle_vector(rows[i], rows[i + 4], half) for i in range(4) for half in shuffle_masks]
        return context.make_tuple(builder, columns, rows)

    return columns(source, types.intp), generate_code


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, added in any order."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), arguments[0].type])
        function = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        )
        return builder.call(function, [ir.FloatType()(-0.0), arguments[0]], fastmath=("reassoc",))

    return types.float32(vector), generate_code


@intrinsic
def clamp_min(typing_context: Any, vector: Any, minimum: Any) -> Any:
    """Return `vector` with each lane raised to at least `minimum`. NaN stays NaN."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        minimum_vector = _broadcast(context, builder, arguments[1], minimum, vector)
        return builder.select(builder.fcmp_ordered("<", arguments[0], minimum_vector), minimum_vector, arguments[0])

    return vector(vector, minimum), generate_code


_INSTRUCTIONS = {operator.add: "fadd", operator.iadd: "fadd", operator.sub: "fsub", operator.mul: "fmul"}


def _register_operator(python_operator: Any, instruction: str) -> None:
    """Lower `python_operator` to the LLVM `instruction`, for two vectors or for a vector and a scalar.

    Products and sums contract to fused multiply-adds.
    """

    @type_callable(python_operator)
    def infer_type(_: Any) -> Any:
        return lambda left, right: next((operand for operand in (left, right) if isinstance(operand, Vector)), None)

    @lower_builtin(python_operator, Vector, Vector)
    @lower_builtin(python_operator, Vector, types.Number)
    @lower_builtin(python_operator, types.Number, Vector)
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        operands = (
            _broadcast(context, builder, value, value_type, signature.return_type) for value, value_type in pairs
        )
        return getattr(builder, instruction)(*operands, flags=("contract",))


for _operator, _instruction in _INSTRUCTIONS.items():
    _register_operator(_operator, _instruction)
