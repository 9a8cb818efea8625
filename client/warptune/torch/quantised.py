"""Tunes the kernels of a model's quantised layers, and takes over those of torchao."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warptune.errors import TuningError
from warptune.torch.choosing import MAX_ROWS, Options, kernels_for
from warptune.torch.racing import speedup_over
from warptune.torch.running import Call
from warptune_runtime.kernel import Kernel
from warptune_runtime.torch.coverage import Tally
from warptune_runtime.torch.report import Decision
from warptune_runtime.torch.weights import torchao
from warptune_runtime.torch.weights.linear import QuantisedLayer, SlicingLauncher
from warptune_runtime.torch.weights.linear import quantised_layers as quantised_layers
from warptune_schemas.job import MAX_SIZES
from warptune_schemas.workload import Workload

_NO_RIVAL = "its weights are quantised, so the kernel serves every size"


def equip(sizes: Mapping[Any, Sequence[int]], options: Options, tally: Tally) -> None:
    """Give each layer a kernel, with the full search at its sizes. One that has the right kernel keeps it."""
    limit = options.max_rows or max([MAX_ROWS, *(size for some in sizes.values() for size in some)])
    alike: dict[Any, dict[Workload, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for layer in sizes:
        device = layer.prepared.device
        if layer.fields["op"] == "moe":
            options.warn_of_experts()
        reach = options.rows_at_once(limit, layer.width, device)
        alike[device][layer.workload(reach, options.batch_invariant)].append(layer)
    for device, layers in alike.items():
        kernels: dict[Workload, Kernel | str] = {}
        wanted = {}
        for workload, some in layers.items():
            if some[0].launcher and some[0].launcher.kernel.workload == workload:
                kernels[workload] = some[0].launcher.kernel
            else:
                own = {min(size, workload.max_size) for each in some for size in sizes[each]}
                wanted[workload] = sorted(own)[:MAX_SIZES]
        if wanted:
            kernels |= kernels_for(wanted, device, options)
        for workload, kernel in kernels.items():
            if isinstance(kernel, str):
                raise TuningError(f"there is no kernel for the quantised {workload}: {kernel}")
            launcher = SlicingLauncher(kernel if device.type == "meta" else kernel.open(), tally)
            for layer in layers[workload]:
                layer.attach(launcher)


def serve_quantised(model: Any, calls: Sequence[Call], options: Options, tally: Tally) -> list[Decision]:
    """Changes `model` in place."""
    ours, theirs = quantised_layers(model), torchao.layers_of(model)
    if not ours and not theirs:
        return []
    sizes = _sizes(model, calls, [*ours.values(), *theirs.values()])
    equip({layer: sizes[layer] for layer in ours.values()}, options, tally)
    decisions = [_kept_on_kernel(name, layer, max(sizes[layer], default=1)) for name, layer in ours.items()]
    twins = {}
    for name, layer in theirs.items():
        twin = torchao.convert(model, name, layer) if sizes[layer] else "no example calls it"
        if isinstance(twin, str):
            decisions.append(Decision(name, None, False, twin))
        else:
            twins[name] = twin
    try:
        equip({twin: sizes[theirs[name]] for name, twin in twins.items()}, options, tally)
    except TuningError as error:
        return decisions + [Decision(name, None, False, str(error)) for name in twins]
    gains: dict[Any, tuple[float, int]] = {}
    for name, twin in twins.items():
        if twin.launcher not in gains:
            size = max(sizes[theirs[name]])
            x = torch.ones(size, twin.in_features, dtype=twin.dtype, device=twin.prepared.device)
            with torch.no_grad():
                gains[twin.launcher] = speedup_over(theirs[name].forward, twin.forward, [x]), size
        gain, size = gains[twin.launcher]
        if wins := options.batch_invariant or gain > options.min_speedup:
            torchao.replace(theirs[name], twin)
        reason = f"{gain:.2f}x the speed of torchao at size {size}"
        decisions.append(Decision(name, _kernel(twin).workload, wins, reason, gain))
    return decisions


def _kernel(layer: QuantisedLayer) -> Kernel:
    assert layer.launcher
    return layer.launcher.kernel


def _kept_on_kernel(name: str, layer: QuantisedLayer, size: int) -> Decision:
    kernel = _kernel(layer)
    vendor = next((each.vendor for each in kernel.record.buckets or () if each.min <= size <= each.max), None)
    if vendor is None:
        return Decision(name, kernel.workload, True, _NO_RIVAL)
    reason = f"{vendor.speedup:.2f}x the speed of {vendor.library} with 16-bit weights at size {size}"
    return Decision(name, kernel.workload, True, reason, vendor.speedup)


def _sizes(model: Any, calls: Sequence[Call], layers: list[Any]) -> dict[Any, list[int]]:
    """The numbers of rows that the examples bring to each layer."""
    sizes: dict[Any, list[int]] = {layer: [] for layer in layers}

    def note(layer: Any, _: Any, result: Any) -> None:
        sizes[layer] += filter(None, [math.prod(result.shape[:-1])])

    hooks = [layer.register_forward_hook(note) for layer in layers]
    for call in calls:
        call(model)
    for hook in hooks:
        hook.remove()
    return sizes
