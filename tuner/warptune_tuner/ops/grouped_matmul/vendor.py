"""The vendor's way to compute a `grouped_matmul`: `torch._grouped_mm`."""

from collections.abc import Sequence
from typing import Any

import torch

from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.workload import Workload
from warptune_tuner.measure.cuda.vendor.pytorch import pytorch_way
from warptune_tuner.measure.cuda.vendor.race import Race, Vendor, in_16_bits
from warptune_tuner.measure.cuda.vendor.ways import Way


def _grouped(a: Any, b: Any, offsets: Any, _: Any) -> Any:
    return torch._grouped_mm(a, b.mT, offsets)


def can_group(workload: GroupedMatmul | Moe) -> bool:
    # In any other type PyTorch reads the offsets on the host, which no graph can hold.
    return workload.dtype == "bfloat16" and not workload.out_dtype and not workload.steps


def _whole(workload: GroupedMatmul, _: Sequence[int]) -> list[Way]:
    return [pytorch_way("PyTorch", workload, _grouped)] if can_group(workload) else []


def _ways(race: Race, workload: GroupedMatmul, sample: Sequence[int]) -> list[Way]:
    # The pointwise kernel does not know a row's group, so it cannot read an operand of each group's own.
    if any(reach == "column" for _, reach in workload.step_arguments):
        return _whole(workload, sample)
    return race.with_pointwise(workload, sample, _whole)


def in_bfloat16(workload: GroupedMatmul | Moe) -> tuple[Workload, str]:
    """Return what stands in for quantised weights, and for a type that PyTorch cannot group."""
    wide: Workload = workload.dequantised()
    if workload.quantises_rows:
        # 16-bit weights need no scales.
        lists = {name: steps for name, steps in workload.model_dump().items() if name.endswith("epilogue")}
        unscaled = {name: [step for step in steps if step != "scale"] for name, steps in lists.items()}
        wide = in_16_bits(workload, dtype="bfloat16", fixed_scale=False, **unscaled)
    elif workload.dtype == "float16" or workload.block_scale:
        wide = in_16_bits(wide, dtype="bfloat16")
    return wide, " (bfloat16)"


VENDOR = Vendor(_ways, in_bfloat16)
