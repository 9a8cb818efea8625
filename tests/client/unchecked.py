"""Bundles that have never run, with right and with wrong libraries."""

from warptune_runtime.verification import verdicts
from warptune_schemas.bundle import Bundle, make_manifest, this_host
from warptune_schemas.workload import parse_workload
from warptune_service.jobs.records import predicted_record


def predicted_bundle(workload, candidates, device, built):
    files = {"kernel.so": built.library.read_bytes()}
    record = predicted_record(workload, device, candidates, {})
    return Bundle(
        make_manifest(record, files, host=this_host(), workspace_bytes=built.workspace_bytes), files
    )


def near_miss(workload):
    """Another workload with the same arguments."""
    fields = workload.model_dump()
    if workload.op == "attention":
        return parse_workload(workload.model_dump() | {"softmax_scale": 1.1 * workload.scale})
    if workload.op == "moe":
        return parse_workload(fields | {"gate_up_epilogue": ["geglu"]})
    if workload.op == "matmul_chain":
        return parse_workload(fields | {"activation": "relu"})
    return parse_workload(
        fields | {"epilogue": [*workload.steps, "relu"], "out_dtype": workload.result_dtype}
    )


def with_library(bundle, other):
    """A bundle whose checksums hold, and whose library computes what `other`'s does."""
    record, room = bundle.manifest.record, other.manifest.workspace_bytes
    return Bundle(make_manifest(record, other.files, host=this_host(), workspace_bytes=room), other.files)


def count_checks(monkeypatch):
    """Start with no verdicts in memory. The list gets the number of kernels in each new process."""
    counts, run = [], verdicts._run_child
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(
        verdicts, "_run_child", lambda bundles, ordinal: counts.append(len(bundles)) or run(bundles, ordinal)
    )
    return counts
