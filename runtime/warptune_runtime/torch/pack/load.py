"""Applies a pack to a model or to an exported program."""

import contextlib
import math
import os
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from warptune_runtime.errors import PackError
from warptune_runtime.library import load_library
from warptune_runtime.torch import private
from warptune_runtime.torch.dispatch import custom_op, record
from warptune_runtime.torch.dispatch.report import Decision, Report
from warptune_runtime.torch.dispatch.route import Route
from warptune_runtime.torch.dispatch.source import Choice, family_of, runs_on
from warptune_runtime.torch.dispatch.table import KernelTable, decision_for
from warptune_runtime.torch.frontends import eager
from warptune_runtime.torch.ops.base import dtype_name
from warptune_runtime.torch.pack.source import PackSource
from warptune_runtime.torch.weights import torchao
from warptune_runtime.torch.weights.checkpoints import load_checkpoint
from warptune_runtime.torch.weights.linear import QuantisedLayer, quantised_layers
from warptune_schemas.bundle import BundleError
from warptune_schemas.conv2d_gradients import Conv2dDgrad
from warptune_schemas.weights import LAYOUT_VERSION
from warptune_schemas.workload import Conv, Conv2d, Matmul

FilePath = str | os.PathLike[str]
_WIDENED = "; if it was made with widen_activations=True, pass that to load_checkpoint too"


def load_pack(
    model: Any, path: FilePath, *, strict: bool = False, batch_invariant: bool | None = None
) -> Any:
    """Make `model` run the pack's kernels, in place and in evaluation mode, and return it.

    `model` may also be a program from `torch.export`, or what `load_checkpoint` takes. `strict` is that of
    `optimize`. Where a layer has both kinds of kernel, the batch-invariant one runs unless `batch_invariant`
    is False; True allows no other. A pack holds native code, so load only those that you trust.
    """
    if isinstance(model, torch.export.ExportedProgram):
        return _equip_program(model.module(), path, strict)
    if isinstance(model, fx.GraphModule) and _called_kernels(model):
        return _equip_program(model, path, strict)
    source = PackSource(path, batch_invariant)
    model = load_checkpoint(model) if isinstance(model, str | os.PathLike) else model
    module = eager.plain_module(model)
    devices = {each.device for part in module.modules() for each in eager.matrices_of(part)}
    source.check_devices(sorted(devices, key=str) or [torch.empty(0).device])
    table = KernelTable([source], batch_invariant=bool(batch_invariant))
    fitting = {part: _fitting(part, source.choices) for part in module.modules()}
    needed = {id(each): each for choices in fitting.values() for each in choices}
    failed = {at for at, each in needed.items() if not _open(each, source, sorted(devices, key=str))}
    decisions = list(_decisions(module, table, fitting, source, failed))
    eager.install(module.eval(), table, lambda part: any(map(_needs_block, fitting[part])))
    table.coverage.start(strict=strict)
    vars(module)["warptune_report"] = Report(tuple(decisions), math.nan, table.coverage)
    return model


def _open(choice: Choice, source: PackSource, devices: Sequence[torch.device]) -> bool:
    """Load a kernel, unless it fails its check."""
    path = source.path
    if choice.kernel.workload.weights and (version := choice.kernel.manifest.weight_layout) != LAYOUT_VERSION:
        raise PackError(f"{path}: a kernel takes weight layout {version}, not {LAYOUT_VERSION}")
    try:
        load_library(choice.kernel.bundle)
    except BundleError as error:
        raise PackError(f"{path}: {error}") from None
    return source.passes(choice, next(device for device in devices if runs_on(choice.kernel, device)))


def _failure(name: str, choice: Choice, source: PackSource) -> Decision:
    workload = choice.kernel.workload
    return Decision(name, workload, False, source.refusals[family_of(workload)])


def _needs_block(choice: Choice) -> bool:
    return _is_fused(choice) or getattr(choice.kernel.workload, "b_layout", None) == "kn"


def _is_fused(choice: Choice) -> bool:
    workload = choice.kernel.workload
    return isinstance(workload, Conv | Conv2dDgrad) or (
        isinstance(workload, Matmul) and not {"bias", "scale", "tensor_scale"}.issuperset(workload.steps)
    )


def _fitting(module: nn.Module, choices: Sequence[Choice]) -> list[Choice]:
    """Those that could multiply by one of the module's own weights. Only a call shows which it needs."""
    weights = list(eager.matrices_of(module))
    return [choice for choice in choices if any(_fits(choice, module, weight) for weight in weights)]


def _fits(choice: Choice, module: nn.Module, weight: Tensor) -> bool:
    workload, taken = choice.kernel.workload, choice.kernel.arguments[1:5]
    if isinstance(workload, Conv2d) and getattr(module, "transposed", False) is True:
        # That is how a pack of format 1 holds such a layer, with its filter rearranged.
        fits = workload.in_channels == len(weight)
    elif isinstance(workload, Conv | Conv2dDgrad):
        fits = weight.dim() > 2 and math.prod(taken[0].shape) == weight.numel()
    elif torchao.is_torchao(weight):
        fits = (
            isinstance(workload, Matmul)
            and bool(workload.weights or workload.quantises_rows)
            and (workload.n, workload.k) == weight.shape
        )
    else:
        rows = [len(weight), len(weight) // 3][: 1 + isinstance(module, nn.MultiheadAttention)]
        fits = any(
            sorted(each.shape) == sorted([count, *weight.shape[1:]]) for each in taken for count in rows
        )
    # Autocast may convert a float32 weight.
    has_dtype = weight.dtype == torch.float32 or dtype_name(weight.dtype) in (workload.dtype, taken[0].dtype)
    has_dtype |= torchao.is_torchao(weight) and dtype_name(weight.dtype) == choice.kernel.arguments[0].dtype
    return fits and has_dtype and runs_on(choice.kernel, weight.device)


def _decisions(
    model: nn.Module, table: KernelTable, fitting: dict[nn.Module, list[Choice]], source: PackSource,
    failed: Container[int],
) -> Iterator[Decision]:  # fmt: skip
    """Raises `PackError` if the pack is of no use to the model, or leaves a layer that cannot run.

    `failed` has the ids of the choices that failed their checks.
    """
    for name, layer in quantised_layers(model).items():
        if (choice := table.route(layer.key(), layer.prepared.device).choice_at(None)) is None:
            if objection := source.refusals.get(layer.key().workload):
                raise PackError(f"{source.path}: {name} is quantised, and {objection}")
            is_widened = any(each.kernel.workload.weights for each in source.choices)
            hint = _WIDENED * (is_widened and bool(layer.fields.get("quantise_from")))
            raise PackError(
                f"{source.path} has no kernel for {name}, which is the quantised {layer.key().workload}{hint}"
            )
        yield decision_for(name, choice, is_required=True)
    if not any(fitting.values()) and not os.environ.get(record.VARIABLE):
        raise PackError(f"{source.path} was made for another model or dtype: {_mismatch(model, source)}")
    for name, part in model.named_modules():
        if isinstance(part, QuantisedLayer | nn.Embedding):
            continue
        if choices := [each for each in fitting[part] if id(each) not in failed]:
            yield decision_for(
                name or "model", min(choices, key=lambda each: (not each.spans, _is_fused(each)))
            )
        elif fitting[part]:
            yield _failure(name or "model", fitting[part][0], source)
        elif isinstance(part, eager.LAYERS) or private.is_experts(type(part)):
            yield Decision(name or "model", None, False, source.missing)


def _mismatch(model: nn.Module, source: PackSource) -> str:
    layers = [
        (name, each) for name, each in model.named_parameters() if each.dim() > 1 and "embed" not in name
    ]
    own = [f"{name} is {dtype_name(each.dtype)} {list(each.shape)}" for name, each in layers[:1]]
    held = [each.kernel.workload for each in source.choices]
    hint = "; read a quantised checkpoint with load_checkpoint" * any(each.weights for each in held)
    return f"{''.join(own) or 'it has no weights'}, and the pack has kernels such as {held[0]}{hint}"


def load_kernels(path: FilePath, *, strict: bool = False) -> Report:
    """Let exported programs and AOTInductor packages call the pack's kernels, for the life of the process."""
    return _Programs(path, strict).report


class _Programs:
    """Finds the routes that programs name, in one pack."""

    def __init__(self, path: FilePath, strict: bool) -> None:
        self.source = PackSource(path)
        self.devices = [
            torch.device("cpu"),
            *(torch.device("cuda", at) for at in range(torch.cuda.device_count())),
        ]
        self.source.check_devices(self.devices)
        # Whether to round to tfloat32 was decided when the program was exported.
        self.table = KernelTable([self.source], allow_tf32=True)
        self.table.is_host_bound = True
        self.table.coverage.start(strict=strict)
        usable = [
            each
            for each in self.source.choices
            if any(runs_on(each.kernel, device) for device in self.devices)
        ]
        decisions = [
            decision_for("program", each)
            if _open(each, self.source, self.devices)
            else _failure("program", each, self.source)
            for each in usable
        ]
        self.report = Report(tuple(decisions), math.nan, self.table.coverage)
        self._routes: dict[tuple[str, torch.device], Route | None] = {}
        custom_op.add_finder(self.find)

    def find(self, name: str, device: torch.device) -> Route | None:
        if (name, device) not in self._routes:
            self._routes[name, device] = None
            encoded = self.source.aliases.get(name.rpartition("_")[0]) or name.partition(".")[0]
            with contextlib.suppress(ValueError, LookupError, TypeError):
                route = self.table.route(custom_op.decode_key(encoded), device)
                # PyTorch takes over from a kernel that failed its check.
                is_refused = route.key.workload in self.source.refusals
                self._routes[name, device] = route if route.choices or is_refused else None
        return self._routes[name, device]


def _called_kernels(module: nn.Module) -> set[str]:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    ops = torch.ops.warptune.run.default, torch.ops.warptune.convolve.default
    return {node.args[0] for graph in graphs for node in graph.nodes if node.target in ops}


def _equip_program(module: nn.Module, path: FilePath, strict: bool) -> nn.Module:
    if not (names := _called_kernels(module)):
        raise PackError("the program calls no kernel; export the optimised model")
    programs = _Programs(path, strict)
    # A kernel from `as_op` has its id for a name, and is in no pack.
    for name in sorted(name for name in names if not name.isalnum()):
        if not any(programs.find(name, device) for device in programs.devices):
            wanted = (
                custom_op.decode_key(name.partition(".")[0]).workload
                if "." in name
                else name.partition("_")[0]
            )
            raise PackError(
                f"{path} lacks kernel {wanted} as the program calls it, or has it for a device that this "
                "host lacks; save the pack from the model that was exported"
            )
    vars(module)["warptune_report"] = programs.report
    return module
