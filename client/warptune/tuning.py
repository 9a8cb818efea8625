"""`tune`, which returns the best kernel for one workload."""

from collections.abc import Sequence

from warptune.backend import open_tuner
from warptune.jobs import (
    WorkloadLike,
    as_workload,
    checked,
    tune_on,
)
from warptune_runtime.kernel import Kernel
from warptune_schemas.job import JobOptions


def tune(
    workload: WorkloadLike,
    trials: int | None = None,
    *,
    seconds: float | None = None,
    arch: str | None = None,
    device: str | None = None,
    force: bool = False,
    progress: bool | None = None,
    sizes: Sequence[int] | None = None,
    wait: bool = True,
) -> Kernel:
    """The best kernel for a workload, tuned here, or on WARPTUNE_SERVER if that is set.

    A stored kernel is returned at once, unless `force` or a larger `trials` resumes the search.
    `trials=0` predicts a kernel without measuring. By default, progress is shown on a terminal only.
    With a range, `sizes` are the values in it that get the full search.
    With `wait=False` a server answers with its stored kernel or a prediction, and tunes for the next call.
    """
    workload = as_workload(workload)
    options = checked(
        JobOptions, trials=trials, seconds=seconds, arch=arch, device=device, force=force, sizes=sizes
    )
    with open_tuner() as backend:
        return tune_on(backend, workload, options, progress, wait)
