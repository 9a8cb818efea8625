"""Calls PyTorch's attention as a model does when it is not compiled.

While it is traced, transformers cannot look at a mask. So it passes one that may say nothing, and
repeats each head of keys and values for the queries that share it. Either can cost more than attention.
"""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.ops.attention import attend_in_groups
from warptune_runtime.torch.passes.effects import constant_of, nothing_writes, reshaped_in_place
from warptune_runtime.torch.passes.graph import is_plain_inference, value_of, values_of
from warptune_runtime.torch.passes.layouts import is_made_contiguous, order_of, restrided

Arguments = dict[str, Any]

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_NEW_AXIS = (slice(None), slice(None), None, slice(None), slice(None))


def _known_equal(first: int, second: int) -> bool:
    """Of sizes that may be symbolic. It adds no guard."""
    return bool(statically_known_true(first == second))


def may_change_calls(graph: fx.Graph) -> bool:
    """A model that picks attention's backend may rely on the form of the call."""
    picks = any(getattr(node.target, "__name__", "") == "_sdpa_kernel" for node in graph.nodes)
    return not picks and not reshaped_in_place(graph)


def arguments_of_call(node: fx.Node) -> Arguments:
    return dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs


def _tensors(given: Arguments) -> list[Tensor]:
    return [value for value in values_of(given).values() if torch.is_tensor(value)]


def is_inference(given: Arguments) -> bool:
    return not given.get("dropout_p") and all(map(is_plain_inference, _tensors(given)))


def has_odd_mask(tensors: Sequence[Any], dtype: torch.dtype) -> bool:
    """Where only the mask has another dtype, the graph does not show whether autocast converts it."""
    *operands, mask = tensors
    has_other_dtype = mask is not None and mask.dtype not in (torch.bool, dtype)
    return has_other_dtype and all(each.dtype == dtype for each in operands)


def _as_run(node: fx.Node, given: Arguments) -> Arguments:
    """The arguments' values, in the dtype that any autocast has chosen. Call this in the fake mode."""
    dtype = value_of(node).dtype
    return {
        name: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in values_of(given).items()
    }


def simplify_attention(graph: fx.Graph, differentiates_twice: bool = False) -> None:
    """A simpler call may get a fused kernel, whose gradient PyTorch cannot differentiate again."""
    if not may_change_calls(graph):
        return
    constants: dict[fx.Node, Tensor | None] = {}
    for node in graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention):
        given = arguments_of_call(node)
        original = dict(given)
        if not all(isinstance(each, private.FakeTensor) for each in _tensors(given)):
            continue
        if differentiates_twice and value_of(node).requires_grad:
            continue
        if has_odd_mask(values_of([given.get(name) for name in _PARAMETERS[:4]]), value_of(node).dtype):
            continue
        if given.get("attn_mask") is not None and not given.get("is_causal"):
            given |= _simpler_mask(node, given, constants)
        node.args, node.kwargs = (), given
        if not given.get("enable_gqa"):
            _share_heads(node, given)
        if node.kwargs != original:
            _keep_strides(node)


def _keep_strides(node: fx.Node) -> None:
    """Another form of the call may take another kernel, whose result lies differently in memory."""
    before = value_of(node)
    with before.fake_mode, torch.set_grad_enabled(before.requires_grad):
        after = node.target(**_as_run(node, node.kwargs))  # type: ignore[operator]
    if (order := order_of(before)) == order_of(after) or is_made_contiguous(node):
        return
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(restrided, (node, order))
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    copy.meta, node.meta = node.meta, node.meta | {"example_value": after}


def _simpler_mask(node: fx.Node, given: Arguments, constants: dict[fx.Node, Tensor | None]) -> Arguments:
    mask = given["attn_mask"]
    if value_of(mask).dtype == torch.bool and (known := constant_of(mask, constants)) is not None:
        rows, columns = (value_of(given[name]).shape[-2] for name in ("query", "key"))
        if known.all():
            return {"attn_mask": None}
        if type(rows) is type(columns) is int and (known == known.new_ones(rows, columns).tril()).all():
            return {"attn_mask": None, "is_causal": True}
    # No fused kernel takes a mask that is broadcast along the keys.
    if not value_of(mask).dim() or not _known_equal(value_of(mask).stride(-1), 0):
        return {}
    return {"attn_mask": _copy_before(node, "contiguous", mask)}


def _copy_before(node: fx.Node, method: str, source: fx.Node) -> fx.Node:
    with node.graph.inserting_before(node), value_of(source).fake_mode, torch.enable_grad():
        copy = node.graph.call_method(method, (source,))
        copy.meta["example_value"] = getattr(value_of(source), method)()
    return copy


def unrepeated(node: fx.Node, given: Arguments) -> list[fx.Node]:
    """The keys and values before their heads were repeated, then the nodes that repeat them; else none."""
    keys, values = _repetition(given["key"]), _repetition(given["value"])
    if not keys or not values or not _known_equal(value_of(keys[0]).shape[1], value_of(values[0]).shape[1]):
        return []
    own, query = sorted({*keys[1:], *values[1:]}), value_of(given["query"])
    if query.dim() != 4 or not _known_equal(query.shape[1], value_of(given["key"]).shape[1]):
        return []
    return [keys[0], values[0], *own] if nothing_writes(own[0], node, own) else []


def _share_heads(node: fx.Node, given: Arguments) -> None:
    if not (found := unrepeated(node, given)):
        return
    (key, value, *own), query = found, value_of(given["query"])
    shared, mask = given | {"key": key, "value": value}, values_of(given.get("attn_mask"))
    is_for_all_heads = mask is None or mask.dim() < 3 or _known_equal(mask.shape[-3], 1)
    if _has_fused_kernel(node, shared | {"enable_gqa": True}):
        node.kwargs = shared | {"enable_gqa": True}
    elif _known_equal(query.shape[2], 1) and is_for_all_heads and not given.get("is_causal"):
        node.target, node.kwargs = attend_in_groups, shared
    if node.kwargs["key"] is key and value_of(node).requires_grad:
        # The backward pass would have saved the repeated copies, so the model may yet write to the originals.
        for name, heads in (("key", key), ("value", value)):
            node.update_kwarg(name, _copy_before(node, "clone", heads))
    for each in reversed(own):
        if not each.users:
            node.graph.erase_node(each)


class _Watcher(private.TorchDispatchMode):
    is_fused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_fused |= func.__name__.startswith("_scaled_dot_product_") and "math" not in func.__name__
        return func(*args, **(kwargs or {}))


def _has_fused_kernel(node: fx.Node, given: Arguments) -> bool:
    watcher = _Watcher()  # type: ignore[no-untyped-call]
    with value_of(node).fake_mode, torch.set_grad_enabled(value_of(node).requires_grad), watcher:
        try:
            with warnings.catch_warnings(action="ignore"):
                functional.scaled_dot_product_attention(**_as_run(node, given))
        except RuntimeError:
            return False  # An outer `sdpa_kernel` allows only backends that do not take the call.
    return bool(watcher.is_fused)


def _repetition(node: fx.Node) -> list[fx.Node]:
    """The nodes of `heads[:, :, None, :, :].expand(...).reshape(...)`, from `heads` on; else none."""
    chain = [node]
    for target in ("reshape", "expand", operator.getitem):
        if chain[0].target != target or not isinstance(chain[0].args[0], fx.Node):
            return []
        chain.insert(0, chain[0].args[0])
    heads, _, spread, repeated = map(value_of, chain)
    if heads.dim() != 4 or chain[1].args[1] not in (_NEW_AXIS, _NEW_AXIS[:3]):
        return []
    if (spread.dim(), repeated.dim()) != (5, 4) or not _known_equal(spread.shape[1], heads.shape[1]):
        return []
    is_kept = all(_known_equal(repeated.shape[axis], heads.shape[axis]) for axis in (0, 2, 3))
    return chain if is_kept and _known_equal(repeated.shape[1], heads.shape[1] * spread.shape[2]) else []
