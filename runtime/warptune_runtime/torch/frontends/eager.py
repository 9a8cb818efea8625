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
from warptune_runtime.torch.frontends.patches import ExpertsPatch, LinearPatch, Patch
from warptune_runtime.torch.weights.linear import QuantisedLayer

_PATCH = "_warptune_patch"
_FORWARD_OF = "forward_of_"
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d, QuantisedLayer)


def _forward(patch: Patch, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or is_exporting():
        return patch.trace(module, args, kwargs)
    return patch.run(module, args, kwargs)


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
        inside, custom = set(part.modules()), vars(part).get("forward")
        if isinstance(part, QuantisedLayer):
            part.attach(table, name)
        elif part is model or (not owners.isdisjoint(inside) and private.uncompiled(part) is part):
            _install_patch(part, patch := _patch_class(part, custom)(table, name, custom))
            is_whole = type(patch) is Patch and not isinstance(part, LAYERS)
            if is_whole and not fusable.isdisjoint(inside) and (key := block_key(part)) is not None:
                patch.block = blocks.get(key) or blocks.setdefault(key, Block(type(part).__name__))


def _patch_class(module: nn.Module, custom: object) -> type[Patch]:
    if custom is None and isinstance(module, nn.Linear):
        return LinearPatch
    return ExpertsPatch if custom is None and private.is_experts(type(module)) else Patch


def _install_patch(module: nn.Module, patch: Patch) -> None:
    # torch.export and Dynamo take a partial, and no other callable object.
    forward = functools.partial(__getattr__(_FORWARD_OF + type(module).__name__), patch, module)
    # Callers such as transformers' `generate` read the signature.
    vars(forward)["__wrapped__"] = patch.custom or types.MethodType(type(module).forward, module)
    vars(module).update(
        {"forward": forward, _PATCH: patch, private.REPLICATE: functools.partial(_replicate, module)}
    )
    if isinstance(patch, ExpertsPatch):
        patch.bind(module)


def remove_patches(model: nn.Module) -> None:
    """Quantised layers keep their table, as they cannot run without one."""
    for part in model.modules():
        state = vars(part)
        state.pop("warptune_report", None)
        if (patch := state.pop(_PATCH, None)) is None:
            continue
        del state[private.REPLICATE]
        if getattr(state.get("forward"), "args", (None,))[0] is not patch:
            # Something has wrapped our `forward` since, and still calls it.
            patch.retire()
        elif patch.custom is None:
            del state["forward"]
        else:
            state["forward"] = patch.custom


@contextlib.contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """If the block fails, leave each module with the patch, the table and the mode that it had before."""
    names = ("forward", _PATCH, private.REPLICATE, "warptune_report", "training", *QuantisedLayer.ATTACHED)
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
    """`DataParallel`'s replica is a shallow copy, whose `forward` would else be bound to the original."""
    replica: nn.Module = getattr(type(module), private.REPLICATE)(module)
    _install_patch(replica, vars(module)[_PATCH])
    return replica
