"""The templates of an expert layer: a matmul template's schedule for each of its two products."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.experts import Moe
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import rates
from warptune_tuner.kernels.cuda.cost import LAUNCH_US
from warptune_tuner.kernels.cuda.program import Program
from warptune_tuner.kernels.template import Knobs, Rejected, Template
from warptune_tuner.ops.moe.lowering import expert_product

_PREFIXES = ("", "down_")
_SEEDS = 24


@dataclass(frozen=True)
class MoePlan:
    layer: Moe
    device: Device
    by_pair: bool
    products: tuple[Any, Any]

    @property
    def estimate_us(self) -> float:
        layer, peak = self.layer, rates(self.device)
        sum_us = LAUNCH_US + 2 * layer.extents[1] * layer.hidden / peak.dram_bytes_per_us
        return float(
            sum(each.estimate_us for each in self.products) + sum_us + 2 * LAUNCH_US * (not self.by_pair)
        )

    def features(self) -> Mapping[str, float]:
        return {
            prefix + name: value
            for prefix, plan in zip(_PREFIXES, self.products, strict=True)
            for name, value in plan.features().items()
        }

    def program(self) -> Program:
        from warptune_tuner.ops.moe.kernel import layer_program

        return layer_program(
            self.layer, self.device, self.by_pair, [each.program() for each in self.products]
        )


class MoeTemplate:
    """The second product's knobs start with `down_`."""

    comparable_from = 2

    def __init__(self, inner: Template) -> None:
        self._inner, self.name = inner, f"moe_{inner.name}"
        self.version = inner.version
        own = getattr(inner, "defaults", {})
        self.defaults = {prefix + name: value for prefix in _PREFIXES for name, value in own.items()}

    def knobs(self, workload: Workload, device: Device) -> Knobs | Rejected:
        if not isinstance(workload, Moe):
            return Rejected("only a moe has two products of experts")
        # Unsorted, an expert's weights are read again for each of its tokens.
        knobs: dict[str, Any] = {
            "by_pair": (False, True) if workload.extents[1] <= workload.experts else (False,)
        }
        for number, prefix in enumerate(_PREFIXES):
            own = self._inner.knobs(expert_product(workload, number, False), device)
            if isinstance(own, Rejected):
                return own
            knobs |= {prefix + name: values for name, values in own.items()}
        return knobs

    def _ranked(self, part: Workload, device: Device) -> list[Schedule]:
        plans = [(self._inner.plan(part, seed, device), seed) for seed in self._inner.seeds(part, device)]
        legal = [(plan.estimate_us, seed) for plan, seed in plans if not isinstance(plan, Rejected)]
        return [seed for _, seed in sorted(legal, key=lambda pair: pair[0])[:_SEEDS]]

    def seeds(self, workload: Workload, device: Device) -> Iterator[Schedule]:
        """The products' times add, so each one's seeds go beside the other's best, and beside its equal."""
        knobs = self.knobs(workload, device)
        if isinstance(knobs, Rejected) or not isinstance(workload, Moe):
            return
        for by_pair in knobs["by_pair"]:
            ups, downs = (self._ranked(expert_product(workload, at, bool(by_pair)), device) for at in (0, 1))
            for (i, up), (j, down) in product(enumerate(ups), enumerate(downs)):
                if i == j or 0 in (i, j):
                    renamed = {f"down_{name}": value for name, value in down.items() if name != "template"}
                    yield up | renamed | {"template": self.name, "by_pair": by_pair}

    def plan(self, workload: Workload, schedule: Schedule, device: Device) -> MoePlan | Rejected:
        assert isinstance(workload, Moe)
        by_pair, plans = bool(schedule["by_pair"]), []
        down = {
            name.removeprefix("down_"): value for name, value in schedule.items() if name.startswith("down_")
        }
        for number, own in enumerate((schedule, down)):
            plan = self._inner.plan(expert_product(workload, number, by_pair), own, device)
            if isinstance(plan, Rejected):
                return plan
            plans.append(plan)
        return MoePlan(workload, device, by_pair, (plans[0], plans[1]))
