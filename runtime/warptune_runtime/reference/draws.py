"""Random tensors, sized so that outputs neither vanish nor saturate and every operand shows in them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.weights import drawn_weights
from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.quantisable import LARGEST_CODE
from warptune_schemas.workload import Workload

Array = NDArray[Any]
Case = tuple[list[Array], list[Array]]
"""The kernel's inputs, and the reference's, which has quantised weights at 16 bits."""

POSITIVE = ("variance", "epsilon")
_OUTPUT_SPREAD = {"int8": 40.0, "int32": 1000.0}
_NARROW_LIMIT = {"float16": 65504, "float8_e4m3fn": 448, "int8": 127}


def needs_small_rows(workload: Workload) -> bool:
    """Whether the activations must be drawn small, because no scale comes between 8-bit weights and a gate.

    Its output, like `relu2`'s, would otherwise overflow float16, in which an expert layer may hand it on.
    """
    multiplies_sums = workload.gated or "relu2" in workload.steps
    return workload.quantises_rows and multiplies_sums and "scale" not in workload.steps[0]


def pack(values: Array, dtype: str) -> Array:
    """Pack sub-byte values along the last axis into int32 words, lowest bits first."""
    bits = dtypes.BITS[dtype]
    spare = -values.shape[-1] % (32 // bits)
    padded = np.pad(values.astype(np.int8), [(0, 0)] * (values.ndim - 1) + [(0, spare)]).view(np.uint8)
    packed: Array
    if bits == 1:
        packed = np.packbits(padded, axis=-1, bitorder="little")
    else:
        packed = (padded[..., 0::2] & 15) | (padded[..., 1::2] << 4)
    return np.ascontiguousarray(packed).view(np.int32)


def unpack(words: Array, dtype: str, length: int) -> Array:
    """The first `length` values along the last axis, as int8."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if dtype == "int1":
        return np.unpackbits(packed, axis=-1, bitorder="little")[..., :length].view(np.int8)
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1).view(np.int8)
    return ((nibbles ^ 8) - 8 if dtype == "int4" else nibbles)[..., :length]


class Draw:
    """Draws the tensors of one call. With `small`, they are integers whose sums have about `terms` terms."""

    def __init__(
        self, workload: Workload, m: int, rng: np.random.Generator, small: bool, terms: int = 64
    ) -> None:
        self.terms = terms
        self.workload, self.m, self.rng, self.small = workload, m, rng, small

    def product(self, given: dict[str, Array]) -> list[Array]:
        workload, k = self.workload, self.workload.extents[3]
        first, second, *operands = workload.inputs
        a = self.factor(first, k)
        b = given["b"] if "b" in given else self.factor(second, k, weights=True)
        spread, reach = _spread(a, b, k), 1.0
        if needs_small_rows(workload) and not self.small:
            a, reach, spread = a / spread, 1 / spread, 1.0
        if workload.dtype == "int1":
            spread = k / 2
        arrays = [self.store(first, a), self.store(second, b)]
        wanted = _OUTPUT_SPREAD.get(workload.result_dtype, 1.0)
        for operand in operands:
            if operand.name in given:
                values = given[operand.name]
            elif operand in workload.further_outputs:
                values = np.full(operand.shape_at(self.m), np.nan)
            elif operand.name in ("cos", "sin", "q_weight", "k_weight"):
                values = self.addend(operand, 1.0)
            elif operand.name == "cache_position":
                values = self.rng.integers(workload.further_outputs[-1].shape[2], size=1)
            elif operand.name.startswith("mean_squares"):
                # Rows and terms differ widely, so that one in the wrong place shows.
                shape = operand.shape_at(self.m)
                values = self.rng.uniform(0, 1, shape) ** 4 * self.rng.uniform(2, 20, (shape[0], 1))
            elif operand.name == "codes_scale":
                values = self.scale(operand, spread / LARGEST_CODE["float8_e4m3fn"])
            elif operand.name == "input_scale":
                # Some values saturate.
                values = self.scale(operand, 1.5 * reach / LARGEST_CODE[workload.dtype])
            elif operand.name == "a_scales" or operand.name.startswith("residual_scale"):
                values = self.scale(operand, 1.0)
            elif operand.name.startswith(POSITIVE):
                values = self.rng.uniform(0.25, 1.0, operand.shape)
            elif "scale" in operand.name:
                values, spread = self.scale(operand, wanted / spread), wanted
            else:
                values = self.addend(operand, min(spread, _NARROW_LIMIT.get(operand.dtype, 2**30)))
            arrays.append(values.astype(numpy_dtype(operand.dtype)))
        return arrays

    def factor(self, argument: Argument, k: int, weights: bool = False) -> Array:
        """One side of a product, unpacked."""
        dtype, shape = self.workload.dtype, argument.shape_at(self.m)
        if dtypes.is_subbyte(dtype):
            shape = (*shape[:-1], k)
        low, high = dtypes.INTEGER_RANGE.get(dtype, (-2, 2))
        if self.small:
            reach = 1 if weights else 2
            values = self.rng.integers(max(low, -reach), min(high, reach) + 1, shape, dtype=np.int16)
            return values * (self.rng.random(shape, np.float32) < self.terms / k) if weights else values
        if self.workload.quantises_rows and not weights:
            # Rows differ in size, so a scale that goes to the wrong row shows.
            return self.rng.uniform(-2, 2, shape) * self.rng.uniform(0.25, 1, (shape[0], 1))
        if dtypes.is_integer(dtype):
            reach = self.integer_reach(k, signed=low < 0)
            return self.rng.integers(max(low, -reach), min(high, reach) + 1, shape, dtype=np.int16)
        # fp8 would turn smaller weights into subnormals.
        amplitude = max(2 / math.sqrt(k), 0.25 * dtypes.is_fp8(dtype)) if weights else 2.0
        return (self.rng.random(shape, np.float32) * 2 - 1) * np.float32(amplitude)

    def integer_reach(self, k: int, signed: bool) -> int:
        """Integers span their type, unless unscaled sums would then saturate the output."""
        limit = _NARROW_LIMIT.get(self.workload.result_dtype)
        if limit is None or {"scale", "row_scale", "tensor_scale"} & set(self.workload.steps):
            return 255
        return max(1, int(math.sqrt(limit / (math.sqrt(k) if signed else k / 2))))

    def scale(self, argument: Argument, typical: float) -> Array:
        shape = argument.shape_at(self.m)
        if self.small:
            return self.rng.choice([-1.0, 1.0, 2.0], shape)
        return self.rng.uniform(0.5, 1.5, shape) * typical

    def addend(self, argument: Argument, reach: float) -> Array:
        shape = argument.shape_at(self.m)
        if self.small:
            return self.rng.integers(-4, 5, shape, dtype=np.int8)
        return (self.rng.random(shape, np.float32) * 2 - 1) * np.float32(reach)

    def store(self, argument: Argument, values: Array) -> Array:
        if dtypes.is_subbyte(self.workload.dtype):
            return pack(values, self.workload.dtype)
        return values.astype(numpy_dtype(argument.dtype))


def _spread(a: Array, b: Array, k: int) -> float:
    """The typical size of a sum of k products."""
    x, y = (side.ravel()[:4096].astype(np.float64) for side in (a, b))
    return max(math.sqrt(k * np.mean(x * x) * np.mean(y * y)), abs(k * float(x.mean() * y.mean())), 1e-3)


def product_case(
    workload: Workload, m: int, rng: np.random.Generator, small_integers: bool, given: dict[str, Array]
) -> Case:
    """Draw two factors and the epilogue's operands, except for the inputs that are `given`."""
    prepared = None
    if workload.weights:
        prepared, plain = drawn_weights(workload.weights, small_integers, workload.inputs[1].shape[:-3])
        given = given | {"b": plain}
    inputs = Draw(workload.dequantised(), m, rng, small_integers).product(given)
    return inputs if prepared is None else [inputs[0], prepared, *inputs[2:]], inputs
