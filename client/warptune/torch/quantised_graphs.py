"""Joins quantised layers in Dynamo's graph, and fuses the steps after them, on the weights as they are."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from warptune.torch.choosing import Options, kernels_for
from warptune.torch.graphs import name_of_match, result_of, value_of
from warptune_runtime.torch.joined import are_joinable
from warptune_runtime.torch.matching import Match
from warptune_runtime.torch.ops import call_op, launcher_named, name_of
from warptune_runtime.torch.products import Product
from warptune_runtime.torch.report import Decision
from warptune_runtime.torch.weights.linear import SlicingLauncher
from warptune_schemas.job import MAX_SIZES
from warptune_schemas.workload import Workload, parse_workload

_RUN = torch.ops.warptune.run
_QUANTISED = "its weights are quantised, so the kernel serves every size"


def quantised_linears(x: Any, operands: Sequence[Any], kernels: Sequence[str], **tail: Any) -> Any:
    """By then it has one kernel, which includes the gate and the steps of `tail`."""
    [kernel], addend = kernels, tail.get("addend")
    rows = [each.reshape(-1, each.shape[-1]) for each in ([x] if addend is None else [x, addend])]
    out = call_op(kernel, [rows[0], *operands, *rows[1:]])
    return out.view(*x.shape[:-1], out.shape[1])


def _product(x: Any, kernels: Sequence[str], operands: Sequence[Any], gating: str | None = None) -> Product:
    return Product(quantised_linears, (x, tuple(operands)), {"kernels": tuple(kernels), "gating": gating})


def quantised_calls(graph: Any) -> Iterator[Match]:
    """Each call of a `QuantisedLinear` with 16-bit activations: a reshape, the op and a view."""
    for node in graph.nodes:
        if node.target not in (_RUN, _RUN.default) or len(node.users) != 1:
            continue
        (name, (rows, *operands)), [view] = node.args, node.users
        launcher = launcher_named(name, value_of(rows))
        if not isinstance(launcher, SlicingLauncher) or (rows.target, view.target) != ("reshape", "view"):
            continue
        workload: Any = launcher.kernel.workload
        if workload.op == "matmul" and workload.weight_dtype and len(rows.users) == 1:
            match = Match(_product(rows.args[0], [name], operands), [rows, node, view], place=node)
            if (result := result_of(match)) is not None and not result.requires_grad:
                yield match


def _launchers(match: Match) -> list[Any]:
    return [launcher_named(name, value_of(match.product.args[0])) for name in match.kwargs["kernels"]]


def _fields(launcher: Any) -> dict[str, Any]:
    return {"op": "matmul", **launcher.kernel.workload.model_dump(mode="json", exclude_defaults=True)}


def join_quantised(members: list[Match], gating: str | None) -> Product | None:
    fields = [_fields(launcher) for member in members for launcher in _launchers(member)]
    if any(each | {"n": 0, "m": 0} != fields[0] | {"n": 0, "m": 0} for each in fields):
        return None
    # Each part has a `tensor_scale` of its own, where a kernel takes one.
    if "tensor_scale" in fields[0].get("epilogue", ()) or not are_joinable(
        [each["n"] for each in fields], gating
    ):
        return None
    by_kind = zip(*[member.product.args[1] for member in members], strict=True)
    kernels = [name for member in members for name in member.kwargs["kernels"]]
    return _product(members[0].product.args[0], kernels, [each for kind in by_kind for each in kind], gating)


class _Request(NamedTuple):
    match: Match
    workload: Workload
    size: int
    device: Any


def _takes_addend(match: Match) -> bool:
    x, addend = value_of(match.product.args[0]), value_of(match.tail["addend"])
    if not torch.is_tensor(addend) or (addend.dtype, addend.device) != (x.dtype, x.device):
        return False
    is_same = torch.fx.experimental.symbolic_shapes.statically_known_true
    shape, result = value_of(match.nodes[2]).shape, result_of(match)
    fits = addend.dim() == len(shape) and all(
        is_same(a == b) for a, b in zip(addend.shape, shape, strict=True)
    )
    return fits and result is not None and not result.requires_grad


def _request(match: Match, options: Options, is_static: bool) -> _Request | None:
    """None if the layer's own kernel is the one to run."""
    if "addend" in match.tail and not _takes_addend(match):
        match.nodes, match.tail, match.place = match.nodes[:3], {}, match.nodes[1]
    x, result, launchers = value_of(match.product.args[0]), result_of(match), _launchers(match)
    fields, parts = _fields(launchers[0]), [launcher.kernel.workload.n for launcher in launchers]
    steps = [match.kwargs["gating"], "addend" in match.tail and "residual", match.tail.get("activation")]
    is_new = (
        len(launchers) > 1 or any(steps) or (options.batch_invariant and not fields.get("batch_invariant"))
    )
    if result is None or result.requires_grad or not is_new:
        return None
    fields |= {"batch_invariant": True} if options.batch_invariant else {}
    fields |= {"n": sum(parts), "epilogue": [*fields.get("epilogue", ()), *filter(None, steps)]}
    fields |= {"parts": parts} if len(parts) > 1 else {}
    size = math.prod(x.shape[:-1])
    size = size if isinstance(size, int) else size.node.hint or 1
    reach = options.rows_at_once(launchers[0].limit, sum(parts), x.device)
    is_exact = is_static and 0 < size <= reach and not fields.get("batch_invariant")
    fields["m"] = size if is_exact else {"min": 1, "max": reach}
    return _Request(match, parse_workload(fields), max(1, min(size, reach)), x.device)


def equip_quantised(
    matches: list[Match], options: Options, is_static: bool
) -> tuple[list[Match], list[Decision]]:
    """The matches that have a new kernel, which their products now name. The others keep their own."""
    requests = [request for match in matches if (request := _request(match, options, is_static))]
    sizes: dict[Any, dict[Workload, set[int]]] = defaultdict(lambda: defaultdict(set))
    for request in requests:
        sizes[request.device][request.workload].add(request.size)
    kernels = {
        device: kernels_for({each: sorted(some[each])[:MAX_SIZES] for each in some}, device, options)
        for device, some in sizes.items()
    }
    served, names, asked = [], {}, {id(request.match) for request in requests}
    decisions = [
        Decision(name_of_match(match), _launchers(match)[0].kernel.workload, True, _QUANTISED)
        for match in matches
        if id(match) not in asked
    ]
    for match, workload, _, device in requests:
        kernel, name = kernels[device][workload], name_of_match(match)
        if isinstance(kernel, str):
            decisions.append(Decision(name, workload, False, f"it keeps its unfused kernel: {kernel}"))
            continue
        # The calls count for the model that the layers belong to.
        key = device, workload, _launchers(match)[0].tally
        if key not in names:
            names[key] = name_of(SlicingLauncher(kernel.open(), key[2]))
        match.product = _product(match.product.args[0], [names[key]], match.product.args[1])
        served.append(match)
        decisions.append(Decision(name, workload, True, _QUANTISED))
    return served, decisions
