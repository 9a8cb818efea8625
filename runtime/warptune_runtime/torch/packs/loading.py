"""Applies a pack to a model or to an exported program."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import ValidationError

from warptune_runtime.errors import ArgumentError, PackError
from warptune_runtime.kernel import load
from warptune_runtime.library import local_gpus
from warptune_runtime.processor import can_run, cpu_device
from warptune_runtime.torch import ops
from warptune_runtime.torch.packs.describing import dtypes_of, mismatch, plain_tensors, read_form, shapes_of
from warptune_runtime.torch.packs.file import Pack, Variant, read_pack
from warptune_runtime.torch.patching import inference_twin
from warptune_runtime.torch.placing import place
from warptune_runtime.torch.report import Report
from warptune_runtime.torch.routes import Launcher, Route
from warptune_runtime.torch.table import KernelTable
from warptune_runtime.torch.weights import torchao
from warptune_runtime.torch.weights.checkpoints import load_checkpoint
from warptune_runtime.torch.weights.linear import SlicingLauncher, quantised_layers
from warptune_schemas.bundle import BundleError, this_host
from warptune_schemas.device import Device

Source = str | os.PathLike[str]


def load_pack(model: Any, path: Source, *, strict: bool = False) -> Any:
    """A copy of `model` that shares its weights and runs the pack's kernels for the device that it is on.

    `model` may also be a program from `torch.export`, or what `load_checkpoint` takes.
    `strict` is that of `optimize`. A pack holds native code, so load only those that you trust.
    """
    if isinstance(model, torch.export.ExportedProgram):
        return _equip_program(model.module(), path, strict)
    if isinstance(model, torch.fx.GraphModule) and _called_kernels(model):
        return _equip_program(model, path, strict)
    pack = read_pack(path)
    model = load_checkpoint(model) if isinstance(model, str | os.PathLike) else inference_twin(model)
    _take_over_torchao(model, pack, path)
    if difference := mismatch(shapes_of(model), pack.index.tensors):
        is_misread = "quantised" in difference and not quantised_layers(model)
        hint = "; read a quantised checkpoint with load_checkpoint" * is_misread
        raise PackError(f"{path} was made for another model: {difference}{hint}")
    chosen = {device: _choose(pack, path, device, dtypes_of(model)) for device in _devices(model, pack)}
    first = next(iter(chosen.values()))
    table = KernelTable(first.allow_tf32)
    bound = {device: _open(table, pack, path, variant, device)[1] for device, variant in chosen.items()}
    for name, layer in quantised_layers(model).items():
        device = layer.prepared.device
        if name not in bound.get(device, ()):
            raise PackError(f"{path} has no kernel for {name} on {device}")
        try:
            layer.attach(bound[device][name])
        except ArgumentError as error:
            raise PackError(f"{path}: {name}: {error}") from None
    done = place(model, table, first.placements)
    for name, placement in first.placements.items():
        if done.get(name) != placement:
            raise PackError(
                f"{path} was made for another model: {name or 'the model'} does not run the code that it "
                "ran then; its class, its settings or its library's version differ"
            )
    table.tally.start(strict=strict)
    model.warptune_report = Report(first.decisions, math.nan, table.tally, table, done)
    return model


def load_kernels(path: Source, *, strict: bool = False) -> Report:
    """Let exported programs and AOTInductor packages call the pack's kernels, for the life of the process."""
    return _offer(path, strict)[0]


def _offer(path: Source, strict: bool) -> tuple[Report, set[str]]:
    """Also the stems of the names that programs can now call."""
    pack, table, stems = read_pack(path), KernelTable(), set[str]()
    gpus = [torch.device("cuda", ordinal) for ordinal in range(torch.cuda.device_count())]
    devices = [torch.device("cpu"), *gpus]
    usable = [(each, device) for each in pack.index.variants for device in devices if _runs(each, device)]
    if not usable:
        raise _missing_device(pack, path, devices)
    for variant, device in usable:
        routes, bound = _open(table, pack, path, variant, device)
        stems.update(map(ops.stem_of, {*routes, *bound.values()}))
    table.tally.start(strict=strict)
    decisions = dict.fromkeys(decision for variant, _ in usable for decision in variant.decisions)
    return Report(tuple(decisions), math.nan, table.tally), stems


def _called_kernels(module: Any) -> set[str]:
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    run = torch.ops.warptune.run.default
    return {node.args[0] for graph in graphs for node in graph.nodes if node.target is run}


def _equip_program(module: Any, path: Source, strict: bool) -> Any:
    if not (names := _called_kernels(module)):
        raise PackError("the program calls no kernel; export the optimised model")
    module.warptune_report, stems = _offer(path, strict)
    # A kernel from `as_op` has its id for a name, and is in no pack.
    if missing := sorted(name for name in names if "_" in name and name.rpartition("_")[0] not in stems):
        raise PackError(
            f"{path} lacks kernel {missing[0].partition('_')[0]} as the program calls it, or has it for a "
            "device that this host lacks; save the pack from the model that was exported"
        )
    return module


def _take_over_torchao(model: Any, pack: Pack, path: Source) -> None:
    names = {name for variant in pack.index.variants for name in variant.bound}
    for name, layer in torchao.layers_of(model).items():
        if name in names:
            if isinstance(twin := torchao.convert(model, name, layer), str):
                raise PackError(f"{path} was made for another model: {name}: {twin}")
            torchao.replace(layer, twin)


def _open(
    table: KernelTable, pack: Pack, path: Source, variant: Variant, device: Any
) -> tuple[list[Launcher], dict[str, SlicingLauncher]]:
    """Gives the table and exported programs the variant's kernels. Returns the routes and bound launchers."""
    try:
        kernels = {digest: load(pack.bundles[digest]) for digest in variant.kernels}
    except BundleError as error:
        raise PackError(f"{path}: {error}") from None
    routes: list[Launcher] = []
    for entry in variant.entries:
        try:
            form = read_form(entry.op, entry.form, device)
        except ValidationError:
            raise PackError(f"{path}: a layer of the form {entry.form} needs a later runtime") from None
        if isinstance(entry.route, str):
            table.routes[form] = entry.route
            continue
        spans = [range(least, greatest + 1) for least, greatest in entry.route.spans]
        table.routes[form] = route = Route(
            kernels[entry.route.kernel], form, spans, entry.route.limit, table.tally
        )
        routes.append(route)
    launchers = {
        digest: SlicingLauncher(kernels[digest], table.tally) for digest in set(variant.bound.values())
    }
    for launcher in (*routes, *launchers.values()):
        ops.offer(launcher, device)
    return routes, {name: launchers[digest] for name, digest in variant.bound.items()}


def _devices(model: Any, pack: Pack) -> list[Any]:
    """Those of the layers that have kernels. An embedding may well be on another."""
    names = {each.name for variant in pack.index.variants for each in variant.decisions if each.swapped}
    parts = {part for name, part in model.named_modules() if (name or "model") in names}
    own = [tensor for part in parts for tensor in (*part.parameters(), *part.buffers()) if tensor.dim() > 1]
    own += [layer.prepared for layer in quantised_layers(model).values()]
    tensors = own or [tensor for _, _, tensor in plain_tensors(model)]
    return sorted({tensor.device for tensor in tensors}, key=str) or [torch.empty(0).device]


def _hardware(device: Any) -> Device | None:
    if device.type == "cuda":
        return local_gpus()[int(device.index)]
    return cpu_device() if device.type == "cpu" else None


def _runs(variant: Variant, device: Any) -> bool:
    if variant.host != this_host() or variant.device.is_gpu != (device.type == "cuda"):
        return False
    own = _hardware(device)
    return own is not None and own.arch == variant.device.arch and (own.is_gpu or can_run(variant.device.isa))


def _missing_device(pack: Pack, path: Source, devices: Sequence[Any]) -> PackError:
    def describe(device: Device, host: str) -> str:
        return f"{device.arch}, {device.key}" + f", on {host}" * (host != this_host())

    held = dict.fromkeys(describe(each.device, each.host) for each in pack.index.variants)
    here = dict.fromkeys(
        describe(own, this_host()) if (own := _hardware(each)) else str(each) for each in devices
    )
    return PackError(
        f"{path} has no kernels for {' or '.join(here)}, only for {' and '.join(held)}; "
        "move the model to its device first, or add this one with `warptune tune --pack`"
    )


def _choose(pack: Pack, path: Source, device: Any, dtypes: Mapping[str, str]) -> Variant:
    """The one for this very model of device, or else for another of its arch."""
    own = _hardware(device)
    if own is None or not (usable := [each for each in pack.index.variants if _runs(each, device)]):
        raise _missing_device(pack, path, [device])
    if not (fitting := [variant for variant in usable if variant.dtypes == dtypes]):
        differences = dict.fromkeys(str(mismatch(dtypes, variant.dtypes)) for variant in usable)
        raise PackError(
            f"{path} was made for another dtype or memory format: {'; '.join(differences)}; "
            "load the model as the pack has it, as with from_pretrained(..., dtype=...)"
        )
    best = max(fitting, key=lambda variant: (variant.device.key == own.key, variant.device.isa))
    if own.is_gpu and best.device.key != own.key:
        warnings.warn(f"{path} has no kernels for {own.key}; using those for {best.device.key}", stacklevel=4)
    return best
