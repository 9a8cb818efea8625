"""Puts a model's modules on a kernel table, in place, so that copies and pickles of it stay whole."""

import contextlib
import copy
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.frontends.blocks import Block, block_key
from warptune_runtime.torch.frontends.interception import is_traced_otherwise
from warptune_runtime.torch.frontends.layer_patch import LayerPatch
from warptune_runtime.torch.frontends.patches import (
    AddedPatch,
    AttentionPatch,
    EncoderPatch,
    ExpertsPatch,
    IdlePatch,
    PackedPatch,
    Patch,
    TransformerPatch,
    expert_layers,
)
from warptune_runtime.torch.frontends.stand_in import forward_for, has_our_forward
from warptune_runtime.torch.weights.linear import QuantisedLayer

_PATCH = "_warptune_patch"
_PLACE = "_warptune_place"
"""The table and the name of each module of an optimised model, whether or not it has a patch."""
_REPORT = "warptune_report"
_MAX_JOINED = 4
_BOUND = ("forward", _PATCH, private.REPLICATE, "__reduce_ex__", "__deepcopy__")
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, QuantisedLayer)


def plain_module(model: object) -> nn.Module:
    """The module itself, if `torch.compile` has wrapped it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("pass the module itself, as a scripted one runs no Python")
    return private.uncompiled(model)


def matrices_of(module: nn.Module) -> Iterator[Tensor]:
    """The module's own tensors of two axes or more."""
    tensors = (
        *private.parameters_of(module).values(),
        *private.buffers_of(module).values(),
        *vars(module).values(),
    )
    return (
        each
        for each in tensors
        if isinstance(each, Tensor) and not nn.parameter.is_lazy(each) and each.dim() > 1
    )


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(_PATCH)


def install(
    model: nn.Module, table: KernelTable, may_fuse: Callable[[nn.Module], bool] = lambda _: True
) -> None:
    """Patch the model, each module that holds weights, and the modules through which those are called.

    `may_fuse` says whether the table could have a fused kernel for a module's own weights.
    """
    remove_patches(model)
    parts = _scriptless(model)
    owners = {part for part in parts.values() if any(True for _ in matrices_of(part))}
    table.is_host_bound = True
    table.weight_shapes = frozenset(shape for part in parts.values() for shape in _weight_shapes(part))
    fusable, blocks = set(filter(may_fuse, owners)), dict[object, Block]()
    stacks = (part for part in parts.values() if isinstance(part, nn.ModuleList | nn.Sequential))
    repeated = {inner for stack in stacks for child in stack.children() for inner in child.modules()}
    for name, part in parts.items():
        vars(part)[_PLACE] = table, name
        if isinstance(part, QuantisedLayer):
            part.attach(table, name)
            continue
        # A patch is left only where something has wrapped our `forward`.
        custom = left.custom if (left := patch_of(part)) else vars(part).get("forward")
        patch, inside = _patch_class(part, custom)(table, name, custom), set(part.modules())
        is_whole = type(patch) in (Patch, EncoderPatch) and custom is None and not isinstance(part, LAYERS)
        if is_whole and not fusable.isdisjoint(inside) and (key := block_key(part)) is not None:
            patch.block = blocks.get(key) or blocks.setdefault(key, Block(type(part).__name__))
        # The patches around a repeated module intercept its products too, and each patch costs host time.
        is_entry = part not in repeated and not owners.isdisjoint(inside) and private.uncompiled(part) is part
        if part is model or part in owners or is_entry or left or patch.block or type(patch) is not Patch:
            vars(part)[_PATCH] = patch
            if not left:
                _bind(part)


@nn.modules.module.register_module_module_registration_hook
def _patch_added(parent: nn.Module, name: str, added: nn.Module | None) -> None:
    """Patch what is added to an optimised model, as it may be called outside every `forward` of the rest."""
    if is_dynamo_compiling() or is_traced_otherwise() or added is None or _PLACE not in vars(parent):
        return
    table, path = vars(parent)[_PLACE]
    parts = _scriptless(added, f"{path}.{name}".removeprefix("."))
    table.weight_shapes |= {shape for part in parts.values() for shape in _weight_shapes(part)}
    reported = [vars(part)[_PLACE][0] for part in parts.values() if {_PLACE, _REPORT} <= vars(part).keys()]
    for own_path, part in parts.items():
        # A wrapper, such as an adapter, holds parts that have their tables already.
        if _PLACE in vars(part):
            own = vars(part)[_PLACE][0]
            # A copy of a part came with a copy of the table, whose counts no report would show.
            if own is not table and own.origin == table.origin and own not in reported:
                _move(part, table, own_path)
        elif not (patch_of(part) or isinstance(part, QuantisedLayer)):
            _patch_new(part, table, own_path)


def _patch_new(module: nn.Module, table: KernelTable, name: str) -> None:
    vars(module)[_PLACE] = table, name
    # A lazy layer has no matrix yet.
    has_weights = any(isinstance(part, LAYERS) or [*matrices_of(part)] for part in module.modules())
    if (has_weights or private.has_packed_weights(module)) and private.uncompiled(module) is module:
        kind = _patch_class(module, custom := vars(module).get("forward"))
        vars(module)[_PATCH] = (AddedPatch if kind in (Patch, LayerPatch) else kind)(table, name, custom)
        _bind(module)


def _move(module: nn.Module, table: KernelTable, name: str) -> None:
    """Put a module of an optimised model on another table that has the same kernels."""
    vars(module)[_PLACE] = table, name
    if isinstance(module, QuantisedLayer):
        module.attach(table, name)
    elif patch := patch_of(module):
        patch.table, patch.table_name, patch.name = table, table.name, name
        if has_our_forward(module):
            _bind(module)


def _scriptless(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The modules that run Python, by name."""
    named = model.named_modules(prefix=prefix)
    return {name: part for name, part in named if not isinstance(part, torch.jit.ScriptModule)}


def _weight_shapes(module: nn.Module) -> Iterator[tuple[int, ...]]:
    """Those of its matrices, and of neighbouring ones that `torch.cat` could join. Each is sorted."""
    yield from (tuple(sorted(each.shape)) for each in matrices_of(module))
    parts = module, *module.children()
    near = [each.shape for part in parts for each in matrices_of(part) if each.dim() == 2]
    for start, count in itertools.product(range(len(near)), range(2, _MAX_JOINED + 1)):
        rows, columns = zip(*near[start : start + count], strict=True)
        for joined, shared in ((rows, columns), (columns, rows)):
            if len(set(shared)) == 1:
                yield tuple(sorted((sum(joined), shared[0])))


def _patch_class(module: nn.Module, custom: object) -> type[Patch]:
    is_transformer = isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer)
    if custom is not None:
        return TransformerPatch if is_transformer else Patch
    if LayerPatch.takes(module):
        return LayerPatch
    if private.has_packed_weights(module):
        return PackedPatch
    if private.is_experts(type(module)):
        return ExpertsPatch
    if isinstance(module, nn.MultiheadAttention):
        return AttentionPatch
    return EncoderPatch if isinstance(module, nn.TransformerEncoderLayer) else Patch


def _bind(module: nn.Module) -> None:
    """Set the methods that stand in for the module's own."""
    patch = vars(module)[_PATCH]
    custom = patch.custom
    is_plain = custom is None and type(patch).trace is Patch.trace
    forward = forward_for(type(module), patch.table_name if is_plain else None)
    # Callers such as transformers' `generate` read the signature.
    vars(forward)["__signature__"] = _with_self(custom) if custom else inspect.signature(type(module).forward)
    # A copy of the module would else run the original's `forward`.
    methods: dict[str, Callable[..., Any]] = {
        "forward": forward,
        private.REPLICATE: _replicate,
        "__reduce_ex__": _reduce,
    }
    if isinstance(module, fx.GraphModule):
        methods["__deepcopy__"] = _copy_graph_module
    vars(module).update({name: types.MethodType(function, module) for name, function in methods.items()})
    if isinstance(patch, ExpertsPatch):
        expert_layers[id(module)] = module


def _with_self(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return None  # It is a built-in function.
    return inspect.Signature([inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY), *parameters])


def remove_patches(model: nn.Module) -> None:
    """Quantised layers keep their table, as they cannot run without one."""
    for part in model.modules():
        state = vars(part)
        state.pop(_REPORT, None)
        state.pop(_PLACE, None)
        if (patch := patch_of(part)) is None:
            continue
        if "forward" in state and not has_our_forward(part):
            state[_PATCH] = IdlePatch(patch.table, patch.name, patch.custom)
            continue
        for name in _BOUND:
            state.pop(name, None)
        if patch.custom is not None:
            state["forward"] = patch.custom


@contextlib.contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """If the block fails, leave each module with the patch, the table and the mode that it had before."""
    names = (*_BOUND, _PLACE, _REPORT, "training", *QuantisedLayer.ATTACHED)
    before = {
        part: {name: vars(part)[name] for name in names if name in vars(part)} for part in model.modules()
    }
    try:
        yield
    except BaseException:
        for part, state in before.items():
            for name in vars(part).keys() & names:
                del vars(part)[name]
            vars(part).update(state)
        raise


def tables_of(model: nn.Module) -> list[KernelTable]:
    found = (getattr(patch_of(part) or part, "table", None) for part in model.modules())
    return list(dict.fromkeys(table for table in found if isinstance(table, KernelTable)))


def _replicate(module: nn.Module) -> nn.Module:
    """Makes a replica for `DataParallel`."""
    replica: nn.Module = getattr(type(module), private.REPLICATE)(module)
    if has_our_forward(replica):
        _bind(replica)
    return replica


def _reduce(module: nn.Module, protocol: int) -> Any:
    """What `copy` and `pickle` make a copy from. The copy gets methods of its own."""
    own = {private.REPLICATE, "__reduce_ex__", "__deepcopy__", *["forward"] * has_our_forward(module)}
    if isinstance(module, fx.GraphModule):
        # It is rebuilt from its attributes by tracing, which must not meet ours.
        bare, carried = object.__new__(type(module)), _carried(module)
        vars(bare).update({name: vars(module)[name] for name in vars(module) if name not in {*own, *carried}})
        return _blank, bare.__reduce__(), carried
    parts = type(module).__reduce_ex__(module, protocol)
    if len(parts) < 3 or not isinstance(parts[2], dict):
        return parts
    return _blank, parts[:2], {name: value for name, value in parts[2].items() if name not in own}, *parts[3:]


def _carried(module: nn.Module) -> dict[str, Any]:
    """What a copy needs in order to run on the same kernels."""
    names = _PATCH, _PLACE, _REPORT, *["forward"] * (not has_our_forward(module))
    return {name: vars(module)[name] for name in names if name in vars(module)}


def _copy_graph_module(module: fx.GraphModule, memo: dict[int, Any]) -> fx.GraphModule:
    """Its own `__deepcopy__` keeps only the attributes that its graph reads."""
    twin = type(module).__deepcopy__(module, memo)
    vars(twin).update(copy.deepcopy(_carried(module), memo))
    if has_our_forward(module):
        _bind(twin)
    return twin


def _blank(make: Callable[..., nn.Module], arguments: tuple[object, ...]) -> nn.Module:
    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        if "forward" not in state:
            _bind(module)

    vars(module := make(*arguments))["__setstate__"] = set_state
    return module
