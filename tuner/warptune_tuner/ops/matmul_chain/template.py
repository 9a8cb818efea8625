"""The chain template: each warp takes some rows through every layer without leaving its registers."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import MatmulChain, Workload
from warptune_tuner.kernels.cuda.arch import (
    multiply_cycles,
    register_limit,
    shared_limit,
    thread_limit,
    unsupported_types,
)
from warptune_tuner.kernels.cuda.cost import Cost, triggers
from warptune_tuner.kernels.cuda.epilogue.layout import STORES, plan_store
from warptune_tuner.kernels.cuda.problem import problem_of
from warptune_tuner.kernels.cuda.program import Geometry, Program
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.lowering import dense_matrix
from warptune_tuner.kernels.template import Knobs, Rejected
from warptune_tuner.kernels.views import Linear, ceil_div, round_up
from warptune_tuner.ops.matmul_chain.layout import ChainLayout, Layer

MAX_K = 512
_MOST_UNROLLED_LOADS = 200


class ChainPlan(ChainLayout):
    def features(self) -> Mapping[str, float]:
        streamed = sum(layer.weights_at is None for layer in self.layers)
        return self.cost.features() | {"warp_blocks": self.blocks, "streamed_layers": streamed}

    def program(self) -> Program:
        from warptune_tuner.ops.matmul_chain.kernel import chain_program

        return chain_program(self)


def _layers(chain: MatmulChain, lane_bytes: int, used: int, limit: int) -> tuple[tuple[Layer, ...], int]:
    """Place the scales, and then as many layers' weights as fit, in shared memory after `used` bytes."""
    block_values = 4 * lane_bytes * 8 // dtypes.BITS[chain.dtype]
    padded = [round_up(width, block_values) for width in chain.widths[:-1]]
    scales_at, layers = used, []
    rolled = sum(ceil_div(n, 8) * ceil_div(k, block_values) for n, k in chain.layers) > _MOST_UNROLLED_LOADS
    used += 4 * sum(padded) * dtypes.is_integer(chain.dtype)
    for index, (width, k) in enumerate(chain.layers):
        fragments = padded[index] // 8 if index < len(padded) else ceil_div(width, 8)
        k_blocks = ceil_div(k, block_values)
        size = fragments * k_blocks * 32 * lane_bytes
        weights_at = used if used + size <= limit else None
        used += 0 if weights_at is None else size
        weights = dense_matrix(1 + index, chain.dtype, Linear(width), k)
        layers.append(Layer(weights, width, k, k_blocks, fragments, scales_at, weights_at, rolled))
        scales_at += 32 * fragments
    return tuple(layers), used


class ChainTemplate:
    name = "chain"
    version = 3
    comparable_from = 1

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if not isinstance(workload, MatmulChain):
            return Rejected("not a chain")
        if workload.k > MAX_K:
            return Rejected(
                f"a chain's k is limited to {MAX_K}, to stay in registers; "
                "split the chain and run its first layer as a matmul"
            )
        knobs: Knobs = {
            "warps": (1, 2, 4, 8, 16),
            "warp_rows": (16, 32, 64),
            "blocks_per_sm": (1, 2, 3, 4, 6, 8),
            "store": STORES if device.capability >= 90 else STORES[:-1],
            "trigger": triggers(device),
        }
        return unsupported_types(workload, device) or knobs

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        for warps, rows, per_sm, store in product(
            (1, 4, 8, 16), (16, 32), (1, 2, 3, 4), ("direct", "direct16", "staged")
        ):
            knobs: Schedule = {"warps": warps, "warp_rows": rows, "blocks_per_sm": per_sm, "store": store}
            yield {"template": self.name, "trigger": "ready"} | knobs

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> ChainPlan | Rejected:
        assert isinstance(workload, MatmulChain)
        knobs: Mapping[str, Any] = schedule
        warps, blocks, per_sm = knobs["warps"], knobs["warp_rows"] // 16, knobs["blocks_per_sm"]
        tiling = Tiling(problem_of(workload), False, 16 * blocks * warps, round_up(workload.widths[-1], 8), 1)
        if objection := tiling.objection(device):
            return Rejected(objection)
        if tiling.cluster_tiles <= device.cores * (per_sm - 1) or 32 * warps * per_sm > thread_limit(device):
            return Rejected("more blocks than there are tiles or room for")
        store = plan_store(knobs["store"], tiling, tiling.tile_n // 8, device.capability)
        if isinstance(store, Rejected):
            return store
        lane_bytes, limit = 8 if workload.dtype == "int4" else 16, shared_limit(device, per_sm)
        layers, shared_bytes = _layers(workload, lane_bytes, warps * store.warp_bytes, limit)
        if shared_bytes > limit or (per_sm > 1 and any(layer.weights_at is None for layer in layers)):
            return Rejected("the weights do not fit")

        inputs = [8 * layer.k_blocks for layer in layers]
        outputs = [size + 32 for size in inputs[1:]] + [4 * layers[-1].fragments]
        registers = blocks * max(a + b for a, b in zip(inputs, outputs, strict=True)) + 32
        registers += blocks * inputs[0] * (tiling.cluster_tiles > device.cores * per_sm)
        # The smallest schedule always stands, even if it must spill.
        if registers > register_limit(32 * warps, per_sm) and (blocks, per_sm, warps > 8) != (1, 1, False):
            return Rejected(f"needs {registers} registers")

        loads = sum(layer.fragments * layer.k_blocks for layer in layers)
        streamed = sum(layer.fragments * layer.k_blocks for layer in layers if layer.weights_at is None)
        multiplies = blocks * loads * lane_bytes / 8 * multiply_cycles(workload.dtype, device)
        cycles = max(multiplies, loads * lane_bytes / 4) + streamed * 12
        row_bytes = tiling.problem.a.depth * tiling.problem.a.item_bytes
        weights_share = min(1, device.cores * per_sm / tiling.cluster_tiles)
        step_bytes = tiling.tile_m * row_bytes + loads * 32 * lane_bytes * weights_share
        cost = Cost(
            self.name,
            device,
            tiling,
            Geometry(tiling.grid(device.cores * per_sm), 32 * warps, shared_bytes, 1, per_sm),
            store,
            knobs["trigger"],
            min(registers, 255),
            math_warps=warps,
            stages=1,
            step_bytes=step_bytes,
            step_l2_bytes=step_bytes,
            step_cycles=cycles * max(warps, 8 / per_sm),
        )
        return ChainPlan(cost, workload, blocks, lane_bytes, layers)
