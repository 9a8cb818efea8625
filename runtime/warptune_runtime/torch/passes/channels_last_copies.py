"""Copies a graph's default-layout filters and images to channels-last, many in one launch.

Inductor would launch a kernel for each, in square tiles that 9 taps or 3 channels leave mostly empty.
"""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from warptune_runtime.torch.private_inductor import BackendFeature, FloorDiv, ModularIndexing, V, ir

_KEEP_ORDER = (
    torch.ops.aten.clone.default,
    torch.ops.aten.unsqueeze.default,
    torch.ops.prims.convert_element_type.default,
)
_FEW_CHANNELS = 8
_FEW_PIXELS = 64
_RUN = 32
"""So many channels are written together, for one pixel after another, so a warp reads few cache lines."""
_LAUNCH_BYTES = 2**25
"""A launch's copies all exist at once."""


@dataclass
class _Launch:
    operations: list[str] = field(default_factory=list)
    size_bytes: int = 0


_launches: "weakref.WeakKeyDictionary[Any, dict[torch.device, _Launch]]" = weakref.WeakKeyDictionary()
"""By graph and device, the one that is being filled."""


def wants_copy(images: ir.TensorBox, node: fx.Node) -> bool:
    """Whether they are an input of the graph that lies in planes, and has few channels or few pixels."""
    while node.target in _KEEP_ORDER:
        node = node.all_input_nodes[0]
    sizes = images.get_size()
    if node.op != "placeholder" or not all(sympy.sympify(size).is_Integer for size in sizes):
        return False
    channels, pixels = sizes[1], math.prod(sizes[2:])
    is_small = channels <= _FEW_CHANNELS or pixels <= _FEW_PIXELS
    return bool(node.meta["val"].is_contiguous() and min(channels, pixels) > 1 and is_small)


def nhwc_copy(images: ir.TensorBox) -> Any:
    """With its axes in that order too."""
    count, channels, *sides = map(int, images.get_size())
    pixels, load = math.prod(sides), images.make_loader()
    run = math.gcd(channels, _RUN) if channels % _FEW_CHANNELS == 0 else channels

    def place(index: Any) -> list[Any]:
        [at] = index
        pixel = ModularIndexing(at, run, pixels)
        channel = ModularIndexing(at, run * pixels, channels // run) * run + ModularIndexing(at, 1, run)
        inner = [
            ModularIndexing(pixel, math.prod(sides[axis + 1 :]), sides[axis]) for axis in range(1, len(sides))
        ]
        return [FloorDiv(at, channels * pixels), FloorDiv(pixel, pixels // sides[0]), *inner, channel]

    def read(index: Any) -> Any:
        image, *pixel, channel = place(index)
        return load([image, channel, *pixel])

    device, dtype, total = images.get_device_or_error(), images.get_dtype(), count * channels * pixels
    copy = ir.ComputedBuffer(
        name=None,
        layout=ir.FixedLayout(device, dtype, [sympy.Integer(each) for each in (count, *sides, channels)]),
        data=ir.Scatter(
            device=device, dtype=dtype, inner_fn=read, ranges=[sympy.Integer(total)], output_indexer=place
        ),
    )
    copy.name = V.graph.register_buffer(copy)
    V.graph.register_operation(copy)
    if V.graph.has_feature(device, BackendFeature.FOREACH):
        _join(copy.get_operation_name(), device, total * dtype.itemsize)
    return ir.TensorBox.create(copy)


def _join(operation: str, device: torch.device, size_bytes: int) -> None:
    """As `torch._foreach` ops do. The graph reads the list only when all has been lowered."""
    launches = _launches.setdefault(V.graph, {})
    if device in launches and launches[device].size_bytes + size_bytes <= _LAUNCH_BYTES:
        launches[device].operations.append(operation)
    else:
        launches[device] = _Launch([operation])
        V.graph.register_operation_list(launches[device].operations)
    launches[device].size_bytes += size_bytes
