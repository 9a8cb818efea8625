"""Where a model's time goes, by the kernels that are served now."""

from collections.abc import Iterable, Iterator

from warptune_schemas.device import Device
from warptune_schemas.job import BatchItem, Job
from warptune_schemas.model import MAX_NAMES, Layer, ModelReport, TimedLayer
from warptune_schemas.problem import InvalidRequestError
from warptune_schemas.record import Bucket
from warptune_service.store import Store
from warptune_service.targets import named


def layers_of(items: Iterable[tuple[BatchItem, str, Device | None]]) -> list[Layer]:
    """From each item with its arch and device. Items for the same kernel make one layer."""
    layers: dict[object, Layer] = {}
    for item, arch, found in items:
        device = found.key if found else item.device
        new = Layer(workload=item.workload, count=0, names=[], arch=arch, device=device)
        layer = layers.setdefault((item.workload, arch, device), new)
        layer.count += item.count
        layer.names += [
            name[:200] for name in item.names[: MAX_NAMES - len(layer.names)] if name.isprintable()
        ]
    return list(layers.values())


def _by_device(
    store: Store, layers: list[Layer]
) -> Iterator[tuple[str, str | None, Device | None, list[Layer]]]:
    """Each arch and device name, with the known device that it means and its layers."""
    known = store.devices.known()
    for arch, name in dict.fromkeys((layer.arch, layer.device) for layer in layers):
        # A job that names no device goes to the first that joins.
        device = next(iter(named((each for each in known if each.arch == arch), name)), None)
        yield arch, name, device, [layer for layer in layers if (layer.arch, layer.device) == (arch, name)]


def unfinished_jobs(store: Store, model_id: str) -> Iterator[Job]:
    """The queued and running jobs for a model's workloads on its devices."""
    for arch, name, device, own in _by_device(store, store.models.get(model_id)[1]):
        for job in store.jobs.unfinished([layer.workload.key for layer in own], arch, device):
            # A job may be waiting for another card of the same arch.
            if job.device in (None, name) or (device and named([device], job.device)):
                yield job


def _look_up(store: Store, layers: list[Layer]) -> Iterator[TimedLayer]:
    for arch, name, device, own in _by_device(store, layers):
        keys = [layer.workload.key for layer in own]
        jobs = store.jobs.newest(keys, arch, device)
        served = store.kernels.predicted(keys, device) | store.kernels.served(keys, device) if device else {}
        for key, layer in zip(keys, own, strict=True):
            job = jobs.get(key)
            fields = dict(layer) | {"device": device.key if device else name}
            yield TimedLayer(**fields, job=job, kernel=served.get(key) or (job.kernel if job else None))


def _check_size(layers: list[Layer], size: int | None) -> None:
    spans = sorted({(span.min, span.max) for layer in layers if (span := layer.workload.span)})
    if size and spans and not any(least <= size <= most for least, most in spans):
        ranges = " or ".join(f"{least}..{most}" for least, most in spans[:3])
        raise InvalidRequestError("size", f"must lie in {ranges}, and {size} does not")


def report(store: Store, model_id: str, size: int | None) -> ModelReport:
    """A workload with a range is taken at its bucket for `size`; by default, at its largest."""
    summary, stored = store.models.get(model_id)
    _check_size(stored, size)
    layers = list(_look_up(store, stored))
    total_us = ours_us = theirs_us = 0.0
    for layer in layers:
        if layer.kernel and (part := layer.kernel.part_at(size)).latency_us:
            layer.latency_us, layer.size = part.latency_us, part.max if isinstance(part, Bucket) else None
            total_us += layer.count * part.latency_us
            if vendor := layer.kernel.vendor_at(size):
                layer.vendor_latency_us, layer.speedup = vendor.latency_us, vendor.speedup
                ours_us += layer.count * part.latency_us
                theirs_us += layer.count * vendor.latency_us
    for layer in layers:
        layer.share = layer.latency_us and layer.count * layer.latency_us / total_us
    layers.sort(key=lambda layer: -(layer.share or 0))
    speedup = theirs_us / ours_us if ours_us else None
    return ModelReport(**dict(summary), layers=layers, latency_us=total_us or None, speedup=speedup)
