"""Bilinear sampling of a vector of points. Numba's auto-vectorizer leaves the gathers, and the loop, scalar."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from spikeline.stages.kernels.cpu.simd import Vector, intrinsic

SAMPLE_LANES = 8


@intrinsic
def sample_bilinear(typing_context: Any, plane: Any, height: Any, width: Any, x: Any, y: Any) -> Any:
    """Return the samples of `plane` at the vectors `x` and `y`, clamped to the plane, and a mask.

    `plane` points to `height` rows of `width` floats, at least 2x2 and fewer than 2**31. The mask falls from 1 to 0
    within one pixel outside the plane. Any coordinate is safe, even NaN.
    """
    vector = Vector(SAMPLE_LANES)
    results = types.UniTuple(vector, 2)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        plane, height, width, x, y = arguments
        int32 = ir.IntType(32)
        floats, integers = context.get_value_type(vector), ir.VectorType(int32, SAMPLE_LANES)
        zero, one = floats([0.0] * SAMPLE_LANES), floats([1.0] * SAMPLE_LANES)

        def shuffle(first: Any, second: Any, lanes: Any) -> Any:
            return builder.shuffle_vector(first, second, ir.VectorType(int32, len(lanes))(list(lanes)))

        def broadcast(scalar: Any) -> Any:
            first_lane = builder.insert_element(integers(None), builder.trunc(scalar, int32), int32(0))
            return shuffle(first_lane, first_lane, [0] * SAMPLE_LANES)

        def select(comparison: str, first: Any, second: Any) -> Any:
            """Return the lanes of `first` that satisfy `comparison` with `second`, and elsewhere `second`."""
            return builder.select(builder.fcmp_ordered(comparison, first, second), first, second)

        def locate(coordinate: Any, side: Any) -> tuple[Any, Any, Any]:
            """Return the index of the first of two pixels, the weight of the second, and the distance outside."""
            last = builder.fsub(builder.sitofp(broadcast(side), floats), one)
            clamped = select("<", select(">", coordinate, zero), last)
            index = builder.fptosi(select("<", clamped, builder.fsub(last, one)), integers)
            absolute = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(floats, [floats]), f"llvm.fabs.v{SAMPLE_LANES}f32"
            )
            distance = builder.call(absolute, [builder.fsub(coordinate, clamped)])
            return index, builder.fsub(clamped, builder.sitofp(index, floats)), distance

        def interpolate(first: Any, second: Any, weight: Any) -> Any:
            step = builder.fmul(weight, builder.fsub(second, first), flags=("contract",))
            return builder.fadd(first, step, flags=("contract",))

        (left, x_weight, x_distance), (top, y_weight, y_distance) = locate(x, width), locate(y, height)
        offsets = builder.add(builder.mul(top, broadcast(width)), left)
        rows = plane, builder.gep(plane, [width])

        def load(row: Any, lane: int, value_type: Any, shift: int = 0) -> Any:
            offset = builder.zext(builder.extract_element(offsets, int32(lane)), width.type)
            address = builder.gep(builder.gep(row, [offset]), [int32(shift)])
            return builder.load(builder.bitcast(address, value_type.as_pointer()), align=4)

        def gather_pairs(row: Any) -> list[Any]:
            """Load two adjacent pixels for each lane as one 64-bit value, and return the left and the right ones."""
            halves = []
            for lanes in ((0, 1, 4, 5), (2, 3, 6, 7)):  # in this order, the shuffles stay within 128 bits
                pairs = ir.VectorType(ir.DoubleType(), len(lanes))(None)
                for index, lane in enumerate(lanes):
                    pairs = builder.insert_element(pairs, load(row, lane, ir.DoubleType()), int32(index))
                halves.append(builder.bitcast(pairs, floats))
            left_lanes = 0, 2, 8, 10, 4, 6, 12, 14
            return [shuffle(halves[0], halves[1], [lane + side for lane in left_lanes]) for side in (0, 1)]

        # Where the motion is smooth, the lanes mostly read consecutive pixels, which need no gather.
        consecutive_offsets = builder.add(
            shuffle(offsets, offsets, [0] * SAMPLE_LANES), integers([*range(SAMPLE_LANES)])
        )
        matches = builder.bitcast(builder.icmp_signed("==", offsets, consecutive_offsets), ir.IntType(SAMPLE_LANES))
        corners = [cgutils.alloca_once(builder, floats) for _ in range(4)]
        with builder.if_else(builder.icmp_signed("==", matches, matches.type(-1))) as branches:
            for branch, is_consecutive in zip(branches, (True, False), strict=True):
                with branch:
                    for row, pointers in zip(rows, (corners[:2], corners[2:]), strict=True):
                        pixels = (
                            [load(row, 0, floats, shift) for shift in (0, 1)] if is_consecutive else gather_pairs(row)
                        )
                        for value, pointer in zip(pixels, pointers, strict=True):
                            builder.store(value, pointer)
        upper_left, upper_right, lower_left, lower_right = map(builder.load, corners)
        upper, lower = interpolate(upper_left, upper_right, x_weight), interpolate(lower_left, lower_right, x_weight)
        samples = interpolate(upper, lower, y_weight)
        mask = select(">", builder.fsub(builder.fsub(one, x_distance), y_distance), zero)
        return context.make_tuple(builder, results, [samples, mask])

    return results(plane, types.intp, types.intp, vector, vector), generate_code
