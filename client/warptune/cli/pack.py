"""`tune --pack`."""

import contextlib
import dataclasses
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from warptune.backend import open_tuner
from warptune.cli import show
from warptune.cli.options import Budget, Packing, Selection
from warptune.errors import InputFileError, TuningError
from warptune.jobs import Backend, model_name
from warptune_runtime.errors import MissingExtraError
from warptune_schemas.errors import WarptuneError
from warptune_schemas.job import Job, JobOptions, JobRequest

if TYPE_CHECKING:
    from warptune.torch.tuner import TunerSource
    from warptune_runtime.torch import Decision

_SHARDING = ("tensor_parallel", "expert_parallel")


@dataclasses.dataclass
class _Watched:
    """Keeps a backend's refusals. A report has only their words, and the exit status needs their kind."""

    backend: Backend
    refusals: list[WarptuneError]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def submit(self, request: JobRequest) -> Job:
        try:
            return self.backend.submit(request)
        except WarptuneError as error:
            self.refusals.append(error)
            raise


def tune_pack(
    path: Path,
    selection: Selection,
    budget: Budget,
    packing: Packing,
    server: str | None,
    as_json: bool,
    wait: bool,
) -> None:
    for name, value in dataclasses.asdict(selection).items():
        if value is None or name in ("source", "dtype", "batch_invariant", "engine", "cache_length"):
            continue
        if not (selection.engine and name in _SHARDING):
            unless = ", unless with --engine vllm" * (name in _SHARDING)
            raise InputFileError(f"--{name.replace('_', '-')} does not go with --pack{unless}")
    _check_fusions(selection, packing)
    if path.is_dir():
        raise InputFileError(f"{path}: is a folder, and --pack names a file")
    with open_tuner(server, show.note) as backend:
        if _is_traced(selection) and (warm := getattr(backend, "warm", None)):
            # Importing PyTorch and tracing the model take longer than that, and on one core.
            warm(budget.options().model_copy(update={} if wait else {"trials": 0}))
        _make_pack(path, selection, budget, packing, backend, bool(server), as_json, wait)


def _is_traced(selection: Selection) -> bool:
    from warptune.inputs.files import is_model

    return not selection.engine and is_model(Path(selection.source))


def _make_pack(
    path: Path, selection: Selection, budget: Budget, packing: Packing, backend: Backend, has_server: bool,
    as_json: bool, wait: bool,
) -> None:  # fmt: skip
    try:
        from warptune.torch.tuner import Target, TunerSource
        from warptune_runtime.cards import local_gpus
        from warptune_runtime.torch import Report
        from warptune_runtime.torch.options import Options
        from warptune_runtime.torch.pack.save import add_to_pack, earlier_pack
    except ImportError as missing:
        raise MissingExtraError("--pack", "torch") from missing

    earlier_pack(path)  # Refuses before the tuning what would be refused after it.
    job = budget.options()
    if not (job.arch or job.device or has_server or os.environ.get("WARPTUNE_SERVER")):
        # The architecture decides whether an FP8 checkpoint's activations are quantised.
        archs = {gpu.arch for gpu in local_gpus()} or {"cpu"}
        job = job.model_copy(update={"arch": archs.pop() if len(archs) == 1 else None})
    options = Options.parse(
        max_rows=packing.max_rows, min_speedup=1.0 if packing.min_speedup is None else packing.min_speedup,
        max_growth=packing.max_growth or 0, batch_invariant=bool(selection.batch_invariant), wait=wait,
    )  # fmt: skip
    if options.max_rows and (largest := max(job.sizes or [0])) > options.max_rows:
        raise InputFileError(f"--sizes must not exceed --max-rows {options.max_rows}, and {largest} does")
    refusals: list[WarptuneError] = []
    target = Target(job, lambda: contextlib.nullcontext(_Watched(backend, refusals)))
    tuner = TunerSource(options, target, model_name(selection.source))
    try:
        report = Report(tuple(_tune(selection, packing, job, tuner)), math.nan)
    except TuningError:
        if refusals:
            raise refusals[0] from None
        raise
    if not tuner.choices:
        reasons = [*tuner.failures.values(), *(each.reason for each in report.decisions), "it has no layer"]
        raise refusals[0] if refusals else TuningError(f"no layer has a kernel: {reasons[0]}")
    add_to_pack(path, tuner.choices)
    if as_json:
        show.print_json({"path": str(path.absolute()), "layers": list(map(vars, report.decisions))})
    else:
        print(f"{report}\nWrote {path} ({path.stat().st_size / 1e6:.1f} MB)")
    for workload, reason in tuner.failures.items():
        show.note(f"error: {workload} stays with PyTorch: {reason}")
    if tuner.failures:
        raise typer.Exit(1)


def _check_fusions(selection: Selection, packing: Packing) -> None:
    if selection.cache_length and (selection.engine or not packing.fuse):
        raise InputFileError("with --pack, --cache-length goes with --fuse, and not with --engine")
    if packing.fuse and (selection.tensor_parallel or 1) > 1:
        raise InputFileError("--fuse goes with one rank")
    if packing.fuse and selection.batch_invariant:
        raise InputFileError(
            "--fuse does not go with --batch-invariant, as no fused kernel has that property"
        )


def _tune(selection: Selection, packing: Packing, job: JobOptions, tuner: "TunerSource") -> list["Decision"]:
    """A transformers model by a run on the meta device, or else the workloads that are listed."""
    if _is_traced(selection):
        from warptune.torch.meta_model import tune_config

        return tune_config(
            selection.source, selection.dtype, packing.architecture, job.sizes, tuner, show.note,
            packing.fuse, selection.cache_length,
        )  # fmt: skip
    if packing.architecture:
        raise InputFileError("--architecture goes with a transformers model, and not with --engine")
    if packing.fuse and not selection.engine:
        raise InputFileError("--fuse goes with a transformers model, and not with a list of workloads")
    from warptune.torch.workload_files import tune_listing

    listing = dataclasses.replace(selection, batch_invariant=None).read()
    for line in listing.remarks():
        show.note(line)
    if not selection.engine:
        return tune_listing(listing, job.sizes or (), tuner)
    from warptune.inputs.transformers.vllm import with_sizes
    from warptune.torch.engine_fusions import tune_fusions

    decisions = tune_listing(with_sizes(listing, job.sizes) if job.sizes else listing, (), tuner)
    return decisions + (tune_fusions(listing, tuner) if packing.fuse else [])
