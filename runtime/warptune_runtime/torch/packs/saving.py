"""Writes an optimised model's pack."""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warptune_runtime.errors import PackError
from warptune_runtime.kernel import Kernel
from warptune_runtime.torch.forms import Form
from warptune_runtime.torch.packs.describing import dtypes_of, form_fields, shapes_of
from warptune_runtime.torch.packs.file import (
    FORMAT_VERSION,
    Entry,
    Index,
    Pack,
    Served,
    Variant,
    read_pack,
    sha256,
    write_pack,
)
from warptune_runtime.torch.report import Report
from warptune_runtime.torch.routes import Route
from warptune_runtime.torch.table import KernelTable
from warptune_runtime.torch.weights.linear import quantised_layers
from warptune_schemas.bundle import pack_bundle


def save_pack(model: Any, path: str | os.PathLike[str]) -> Path:
    """Write every kernel of an optimised model and where each goes, and no weights.

    If `path` holds a pack of the same model, its kernels for other devices and dtypes are kept.
    """
    model = getattr(model, "_orig_mod", model)
    report = getattr(model, "warptune_report", None)
    if not isinstance(report, Report) or report.table is None:
        raise PackError("save_pack takes a model that optimize, from_pretrained or load_pack returned")
    shelf = _Shelf()
    variants = {_key(variant): variant for variant in _variants(model, report, report.table, shelf)}
    if not variants:
        reasons = dict.fromkeys(decision.reason for decision in report.decisions)
        raise PackError(f"no layer has a kernel: {'; '.join(reasons) or 'none multiplies by a weight'}")
    tensors = shapes_of(model)
    if (earlier := earlier_pack(Path(path))) and earlier.index.tensors == tensors:
        variants = {_key(variant): variant for variant in earlier.index.variants} | variants
        shelf.bundles |= earlier.bundles
    elif earlier and (
        lost := {each.device.key for each in earlier.index.variants}
        - {each.device.key for each in variants.values()}
    ):
        warnings.warn(
            f"{path} was another model's pack; its kernels for {', '.join(sorted(lost))} are gone",
            stacklevel=2,
        )
    index = Index(format_version=FORMAT_VERSION, tensors=tensors, variants=tuple(variants.values()))
    return write_pack(Pack(index, shelf.bundles), Path(path))


class _Shelf:
    def __init__(self) -> None:
        self.bundles: dict[str, bytes] = {}
        self._digests: dict[Kernel, str] = {}

    def add(self, kernel: Kernel) -> str:
        if kernel not in self._digests:
            content = pack_bundle(kernel.manifest, kernel.bundle.files)
            self._digests[kernel] = digest = sha256(content)
            self.bundles[digest] = content
        return self._digests[kernel]


def earlier_pack(path: Path) -> Pack | None:
    """What cannot be read may be a pack of other devices' kernels, or a checkpoint, so it is not replaced."""
    try:
        return read_pack(path) if path.is_file() and path.stat().st_size else None
    except PackError as error:
        raise PackError(f"{error}. It is left as it is: delete it, or write to another file") from None


def _key(variant: Variant) -> tuple[object, ...]:
    return variant.host, variant.device.arch, variant.device.key, *sorted(variant.dtypes.items())


def _variants(model: Any, report: Report, table: KernelTable, shelf: _Shelf) -> Iterator[Variant]:
    """One for each model of device, as the layers may be spread over several of a kind."""
    bound = {
        name: (layer.prepared.device, layer.launcher.kernel)
        for name, layer in quantised_layers(model).items()
        if layer.launcher
    }
    routed = {form.device: route.kernel for form, route in table.routes.items() if isinstance(route, Route)}
    kernels = dict(bound.values()) | routed
    for key, kernel in {kernel.record.hardware.key: kernel for kernel in kernels.values()}.items():
        devices = {device for device, other in kernels.items() if other.record.hardware.key == key}
        routes = {
            form._replace(device=None): route
            for form, route in table.routes.items()
            if form.device in devices
        }
        yield Variant(
            device=kernel.record.hardware,
            host=kernel.manifest.host,
            dtypes=dtypes_of(model),
            allow_tf32=table.allow_tf32,
            placements=dict(report.placements),
            entries=tuple(_entry(form, route, shelf) for form, route in routes.items()),
            bound={name: shelf.add(own) for name, (device, own) in bound.items() if device in devices},
            decisions=report.decisions,
        )


def _entry(form: Form, route: Route | str, shelf: _Shelf) -> Entry:
    op, fields = form_fields(form)
    if isinstance(route, str):
        return Entry(op=op, form=fields, route=route)
    runs = itertools.groupby(range(route.limit + 1), route.serves.__getitem__)
    spans = [list(sizes) for is_served, sizes in runs if is_served]
    served = Served(
        kernel=shelf.add(route.kernel), spans=tuple((each[0], each[-1]) for each in spans), limit=route.limit
    )
    return Entry(op=op, form=fields, route=served)
