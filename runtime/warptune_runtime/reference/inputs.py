"""Random inputs, sized so that outputs neither vanish nor saturate and every operand shows in them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.routing import Routing, draw_routing
from warptune_runtime.reference.weights import drawn_weights
from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.experts import Moe
from warptune_schemas.preparing import split_prepared
from warptune_schemas.quantisable import LARGEST_CODE
from warptune_schemas.workload import Matmul, MatmulChain, Workload

Array = NDArray[Any]

POSITIVE = ("variance", "epsilon")
_TERMS_PER_SMALL_SUM = 64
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


def make_inputs(
    workload: Workload, m: int, rng: np.random.Generator, small_integers: bool = False
) -> list[Array]:
    """The inputs in calling order, in their storage types. `m` matters only if it is dynamic.

    With `small_integers` every sum is exact in any order, so most bounds are zero.
    """
    return make_case(workload, m, rng, small_integers)[0]


def make_case(
    workload: Workload,
    m: int,
    rng: np.random.Generator,
    small_integers: bool = False,
    routing: Routing = "uniform",
) -> tuple[list[Array], list[Array]]:
    """The kernel's inputs, and the reference's, which has quantised weights at 16 bits."""
    if isinstance(workload, Matmul) and workload.parts:
        ours, plain = make_case(workload.joined(), m, rng, small_integers)
        return _in_parts(workload, ours), _in_parts(workload.dequantised(), plain)
    given = draw_routing(workload, m, routing, small_integers)
    if isinstance(workload, Moe):
        return _layer_case(workload, m, rng, small_integers, given)
    draw = _Draw(workload.dequantised(), m, rng, small_integers)
    if isinstance(workload, MatmulChain):
        inputs = draw.chain(workload)
        return inputs, inputs
    prepared = None
    if workload.weights:
        prepared, given["b"] = drawn_weights(workload.weights, small_integers, workload.inputs[1].shape[:-3])
    inputs = draw.product(given)
    return inputs if prepared is None else [inputs[0], prepared, *inputs[2:]], inputs


def _in_parts(workload: Matmul, joined: list[Array]) -> list[Array]:
    """Each in memory of its own."""
    arrays = []
    for array, places in zip(joined, workload.input_places, strict=True):
        if len(places) == 1:
            arrays.append(array)
        elif places[0] in workload.prepared:
            arrays += split_prepared(array, list(workload.prepared.values()))
        else:
            arrays += [each.copy() for each in np.split(array, np.cumsum(workload.parts[:-1]))]
    return arrays


def _layer_case(
    layer: Moe, m: int, rng: np.random.Generator, small_integers: bool, routes: dict[str, Array]
) -> tuple[list[Array], list[Array]]:
    names = [argument.name for argument in layer.inputs]
    pairs = {names.index(name): (array, array) for name, array in routes.items()}
    for number, product in enumerate(layer.products(m)):
        places, drawn = layer.places(number), make_case(product, m, rng, small_integers)
        for argument, ours, plain in zip(product.inputs, *drawn, strict=True):
            if argument.name in places:
                pairs[places[argument.name]] = ours, plain
    return [pairs[at][0] for at in range(len(names))], [pairs[at][1] for at in range(len(names))]


class _Draw:
    def __init__(self, workload: Workload, m: int, rng: np.random.Generator, small: bool) -> None:
        self.workload, self.m, self.rng, self.small = workload, m, rng, small

    def product(self, given: dict[str, Array]) -> list[Array]:
        workload, k = self.workload, self.workload.extents[3]
        first, second, *operands = workload.inputs
        a = self.factor(first, k)
        b = given["b"] if "b" in given else self.factor(second, k, weights=True)
        spread, reach = _spread(a, b, k), 1.0
        if needs_small_rows(workload) and not self.small:
            a, reach, spread = a / spread, 1 / spread, 1.0
        if isinstance(workload, Matmul) and workload.dtype == "int1":
            spread = k / 2
        arrays = [self.store(first, a), self.store(second, b)]
        wanted = _OUTPUT_SPREAD.get(workload.result_dtype, 1.0)
        for operand in operands:
            if operand.name in given:
                values = given[operand.name]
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

    def chain(self, workload: MatmulChain) -> list[Array]:
        first, *rest = workload.inputs
        a = self.factor(first, workload.k)
        arrays, scales = [self.store(first, a)], []
        sample = a[:64].astype(np.float64)
        for index, (_, k) in enumerate(workload.layers):
            weights = self.factor(rest[index], k, weights=True)
            arrays.append(self.store(rest[index], weights))
            if dtypes.is_integer(workload.dtype) and index + 1 < len(workload.layers):
                # A few rows go through each layer, to find the scale that fills the type again.
                sums, (low, high) = sample @ weights.T, dtypes.INTEGER_RANGE[workload.dtype]
                typical = high / 2 / max(float(np.sqrt(np.mean(sums**2))), 1.0)
                scale = self.scale(rest[len(workload.layers) + index], typical)
                scale *= self.rng.choice([-1, 1], scale.shape)
                sample = np.clip(np.rint(sums * scale), low if workload.activation == "none" else 0, high)
                scales.append(scale.astype(np.float32))
        return arrays + scales

    def factor(self, argument: Argument, k: int, weights: bool = False) -> Array:
        """One side of a product, unpacked."""
        dtype, shape = self.workload.dtype, argument.shape_at(self.m)
        if dtypes.is_subbyte(dtype):
            shape = (*shape[:-1], k)
        low, high = dtypes.INTEGER_RANGE.get(dtype, (-2, 2))
        if self.small:
            reach = 1 if weights else 2
            values = self.rng.integers(max(low, -reach), min(high, reach) + 1, shape, dtype=np.int16)
            # A chain's sums feed further sums, so each has few terms.
            terms = 4 if self.workload.op == "matmul_chain" else _TERMS_PER_SMALL_SUM
            return values * (self.rng.random(shape, np.float32) < terms / k) if weights else values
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
