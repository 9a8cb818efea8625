"""Progress of running jobs, on standard error."""

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Self

import rich.progress
from rich.console import Console
from rich.table import Column

from warptune_schemas.job import Job
from warptune_schemas.workload import Workload

_PATIENCE_SECONDS = 2
_FITTING = "Predicting. The first prediction for an arch fits the cost model, which can take a minute."
_RANGE_WORK = 10
"""A range takes about as long to tune as this many workloads of one size."""
_LEAST_TO_ESTIMATE = 0.03


class Forecast:
    """How much of the work of several jobs is done, and how long the rest will take at that pace."""

    def __init__(self, workloads: Sequence[Workload], now: float) -> None:
        self.finished = 0
        self._work = [_RANGE_WORK if workload.span else 1 for workload in workloads]
        self._shares: dict[int, float] = {}
        self._started = now

    def update(self, index: int, job: Job) -> None:
        if job.done:
            self.finished += 1
            # A stored kernel took no time, and says nothing of the pace.
            self._work[index] *= index in self._shares
            self._shares[index] = 1.0
        else:
            # The contest after the last trial is half of a range's job.
            searching = 0.5 if job.workload.span else 0.8
            self._shares[index] = searching * min(1, job.trials_done / (job.trials_planned or float("inf")))

    @property
    def share(self) -> float:
        return sum(self._work[at] * share for at, share in self._shares.items()) / (sum(self._work) or 1)

    def seconds_left(self, now: float) -> float | None:
        share = self.share
        return (now - self._started) * (1 - share) / share if share >= _LEAST_TO_ESTIMATE else None


class Progress:
    """One bar on a terminal. Elsewhere, a line when a job's best time improves, or one of several ends."""

    def __init__(self, workloads: Sequence[Workload], *, quiet: bool = False, predicts: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False, table_column=Column(max_width=52)),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=Console().is_terminal,
            refresh_per_second=5,
            disable=quiet or not self._console.is_terminal,
        )
        self._count, self._forecast = len(workloads), Forecast(workloads, time.monotonic())
        title = str(workloads[0]) if self._count == 1 else f"{self._count} workloads"
        self._row = self._bar.add_task(title, total=None, status="")
        self._open: dict[int, Job] = {}
        self._said: set[str] = set()
        self._predicts = predicts
        self._notice = threading.Timer(_PATIENCE_SECONDS, self._say_once, [_FITTING])

    def __enter__(self) -> Self:
        if self._predicts:
            self._notice.start()
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._notice.cancel()
        if not self._bar.disable:
            self._bar.stop()

    def update(self, index: int, job: Job) -> None:
        self._notice.cancel()
        self._forecast.update(index, job)
        has_run = self._open.pop(index, None) is not None
        if not job.done:
            self._open[index] = job
            if job.device:
                self._say_once(f"Tuning on {job.device} ({job.arch})")
            if self._bar.disable and (obstacle := job.obstacle):
                self._say_once(f"{job.workload}: {obstacle}")
        if self._count > 1:
            self._show_all(is_news=has_run and job.done)
        elif not job.done:
            self._show_one(job)

    def _show_one(self, job: Job) -> None:
        best = f"best {job.best_latency_us:.2f} us" if job.best_latency_us else ""
        if best and job.vendor_latency_us:
            best += f", vendor {job.vendor_latency_us:.2f} us"
        trial = f"trial {job.trials_done}/{job.trials_planned or '?'}: "
        status = job.waiting or (best and trial + best)
        self._bar.update(self._row, completed=job.trials_done, total=job.trials_planned, status=status)
        if self._bar.disable and best:
            self._say_once(best, trial)

    def _show_all(self, is_news: bool) -> None:
        forecast = self._forecast
        status = f"{forecast.finished} of {self._count} done"
        if self._open and all(job.waiting for job in self._open.values()):
            status += f", {next(iter(self._open.values())).waiting}"
        elif seconds := forecast.seconds_left(time.monotonic()):
            status += f", about {timedelta(seconds=round(seconds))} left"
        self._bar.update(self._row, completed=forecast.share, total=1, status=status)
        if self._bar.disable and is_news and forecast.finished < self._count:
            self._say_once(status)

    def _say_once(self, text: str, prefix: str = "") -> None:
        if text not in self._said:
            self._said.add(text)
            self._console.print(prefix + text, soft_wrap=True)
