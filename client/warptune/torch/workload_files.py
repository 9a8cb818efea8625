"""Tunes the workloads of a file for a pack, such as those that `WARPTUNE_RECORD` wrote."""

from collections.abc import Collection

import torch

from warptune.errors import InputFileError
from warptune.inputs.listing import Listing
from warptune.torch.tuner import TunerSource
from warptune_runtime.torch.dispatch.custom_op import KEYS, key_class
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.source import Request, family_of
from warptune_runtime.torch.dispatch.table import decision_for


def tune_listing(listing: Listing, sizes: Collection[int], tuner: TunerSource) -> list[Decision]:
    """A workload with a range gets the full search at its own sizes and at `sizes`."""
    requests = []
    for entry in listing:
        workload = entry.workload
        if workload.op not in KEYS:
            raise InputFileError(f"no layer of a model is a {workload.op}, so a pack cannot hold {workload}")
        is_quantised = bool(workload.weights or getattr(workload, "quantise_from", None))
        key = key_class(workload)(family_of(workload), is_quantised)
        # A kernel for any size of image counts every side, and the batch, in a call's size.
        largest = key.workload.size_of(workload) if workload.has_formulas else workload.max_size
        scale = largest // workload.max_size
        searched = {size * scale for size in (*entry.sizes, *sizes)} if workload.span else {largest}
        invariance = getattr(workload, "batch_invariant", False)
        limit = largest if workload.span else None
        request = Request(key, torch.device("meta"), searched, not workload.span, None, limit, invariance)
        request.callers.update(entry.names[: entry.count])
        request.callers[""] = entry.count - request.callers.total()
        requests.append(request)
    tuner.fetch(requests)
    # A report counts layers by their names, so those without one are numbered.
    names = {family_of(entry.workload): f"layer {number}" for number, entry in enumerate(listing, 1)}
    names |= {family_of(entry.workload): entry.names[0] for entry in listing if entry.names}
    return [decision_for(names.get(family_of(each.kernel.workload), "layer"), each) for each in tuner.choices]
