"""Puts a model's modules on a kernel table, in place, so that copies and pickles of it stay whole."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.frontends.blocks import Block, block_key
from warptune_runtime.torch.frontends.interception import is_tracing_block
from warptune_runtime.torch.frontends.patches import (
    AttentionPatch,
    EncoderPatch,
    ExpertsPatch,
    IdlePatch,
    LinearPatch,
    Patch,
)
from warptune_runtime.torch.weights.linear import QuantisedLayer

_PATCH = "_warptune_patch"
_PATCHES = {
    nn.Linear: LinearPatch,
    nn.MultiheadAttention: AttentionPatch,
    nn.TransformerEncoderLayer: EncoderPatch,
}
_BOUND = ("forward", _PATCH, private.REPLICATE, "__reduce_ex__")
_FORWARD_OF = "forward_of_"
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d, QuantisedLayer)


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or is_exporting() or is_tracing_block():
        return module._warptune_patch.trace(module, args, kwargs)
    return module._warptune_patch.run(module, args, kwargs)


@functools.cache
def __getattr__(name: str) -> Callable[..., Any]:
    """A copy of `_forward` for each class of module, under a name by which pickle finds it.

    After a graph break, Dynamo compiles each module's `forward` on its own, and allows a function 8 graphs.
    """
    if not name.startswith(_FORWARD_OF):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return types.FunctionType(private.renamed(_forward.__code__, name), globals())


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
    """Patch the model and each module in it that holds weights. A module without any is left as it is.

    `may_fuse` says whether the table could have a fused kernel for a module's own weights.
    """
    remove_patches(model)
    parts = {
        name: part for name, part in model.named_modules() if not isinstance(part, torch.jit.ScriptModule)
    }
    owners = {part for part in parts.values() if any(True for _ in matrices_of(part))}
    table.weight_shapes = frozenset(
        tuple(sorted(each.shape)) for part in owners for each in matrices_of(part)
    )
    fusable, blocks = set(filter(may_fuse, owners)), dict[object, Block]()
    for name, part in parts.items():
        # A patch is left only where something has wrapped our `forward`.
        inside, custom = (
            set(part.modules()),
            left.custom if (left := patch_of(part)) else vars(part).get("forward"),
        )
        if isinstance(part, QuantisedLayer):
            part.attach(table, name)
        elif part is model or (not owners.isdisjoint(inside) and private.uncompiled(part) is part):
            vars(part)[_PATCH] = patch = _patch_class(part, custom)(table, name, custom)
            if not left:
                _bind(part)
            is_whole = type(patch) in (Patch, EncoderPatch) and not isinstance(part, LAYERS)
            if is_whole and not fusable.isdisjoint(inside) and (key := block_key(part)) is not None:
                patch.block = blocks.get(key) or blocks.setdefault(key, Block(type(part).__name__))


def _patch_class(module: nn.Module, custom: object) -> type[Patch]:
    if custom is None and private.is_experts(type(module)):
        return ExpertsPatch
    return next(
        (patch for kind, patch in _PATCHES.items() if custom is None and isinstance(module, kind)), Patch
    )


def _bind(module: nn.Module) -> None:
    """Set the functions that stand in for the module's methods."""
    # torch.export and Dynamo take a partial, and no other callable object.
    forward = functools.partial(__getattr__(_FORWARD_OF + type(module).__name__), module)
    # Callers such as transformers' `generate` read the signature.
    vars(forward)["__wrapped__"] = vars(module)[_PATCH].custom or types.MethodType(
        type(module).forward, module
    )
    # A shallow copy would else run the original's `forward`.
    copiers = {private.REPLICATE: _replicate, "__reduce_ex__": _reduce}
    vars(module).update(
        {name: functools.partial(each, module) for name, each in copiers.items()}, forward=forward
    )


def _has_our_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, functools.partial) and getattr(forward.func, "__module__", "") == __name__


def remove_patches(model: nn.Module) -> None:
    """Quantised layers keep their table, as they cannot run without one."""
    for part in model.modules():
        state = vars(part)
        state.pop("warptune_report", None)
        if (patch := patch_of(part)) is None:
            continue
        if "forward" in state and not _has_our_forward(part):
            state[_PATCH] = IdlePatch(patch.table, patch.name, patch.custom)
            continue
        for name in _BOUND:
            state.pop(name, None)
        if patch.custom is not None:
            state["forward"] = patch.custom


@contextlib.contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """If the block fails, leave each module with the patch, the table and the mode that it had before."""
    names = (*_BOUND, "warptune_report", "training", *QuantisedLayer.ATTACHED)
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
    _rebind(replica)
    return replica


def _reduce(module: nn.Module, protocol: int) -> Any:
    """What `copy` and `pickle` make a copy from."""
    parts = type(module).__reduce_ex__(module, protocol)
    is_usual = len(parts) > 2 and isinstance(parts[2], dict)
    return (_blank, parts[:2], *parts[2:]) if is_usual else parts


def _blank(make: Callable[..., nn.Module], arguments: tuple[object, ...]) -> nn.Module:
    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)  # type: ignore[no-untyped-call]
        _rebind(module)

    vars(module := make(*arguments))["__setstate__"] = set_state
    return module


def _rebind(copy: nn.Module) -> None:
    if _has_our_forward(copy) and vars(copy)["forward"].args[0] is not copy:
        _bind(copy)
