"""Records as text."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from warptune_schemas import dtypes
from warptune_schemas.record import Bucket, KernelRecord
from warptune_schemas.trial import Schedule
from warptune_tuner.kernels.cuda.arch import handicap


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=lambda model: BaseModel.model_dump(model, mode="json")))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, stderr: bool = False) -> None:
    """A heading that starts with > is that of a column of numbers. Ids are never cut or wrapped."""
    columns = [
        Column(
            heading.lstrip(">"),
            justify="right" if heading.startswith(">") else "left",
            no_wrap=heading == "id",
            overflow="fold",
        )
        for heading in headings
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def number(value: float | None, suffix: str = "") -> str | None:
    return None if value is None else f"{value:.2f}{suffix}"


def moment(time: datetime) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M")


def timed_part(record: KernelRecord) -> KernelRecord | Bucket:
    """What stands for the record's speed: with a dynamic m, its largest bucket."""
    return record.part_at()


def schedule_text(schedule: Schedule) -> str:
    knobs = (f"{name}={value}" for name, value in schedule.items() if name != "template")
    return " ".join((str(schedule.get("template", "")), *knobs))


def verdict(record: KernelRecord) -> str:
    vendor = record.vendor
    if vendor is None:
        needs = "there is no vendor library for a CPU" if record.arch == "cpu" else "needs PyTorch with CUDA"
        return f"not timed: {needs}"
    time = f"{vendor.library} takes {vendor.latency_us:.2f} us"
    if vendor.speedup < 1:
        return f"the vendor wins: {time}, so the speed-up is {min(vendor.speedup, 0.99):.2f}x"
    return f"{time}, so the speed-up is {vendor.speedup:.2f}x"


def print_record(record: KernelRecord, **extras: object) -> None:
    rows: list[tuple[str, object]] = [("device", f"{record.device} ({record.arch})")]
    part, size = record.part_at(), record.workload.size_name
    if part.latency_us and record.tflops:
        unit = "TOP/s" if dtypes.is_integer(record.workload.dtype) else "TFLOP/s"
        rate = f"{record.tflops:.3g}" if record.tflops < 100 else f"{record.tflops:.0f}"
        at = f" at {size} = {part.max}" if isinstance(part, Bucket) else ""
        serial = (
            f" ({part.latency_serial_us:.2f} us without dependent launch)" if part.latency_serial_us else ""
        )
        rows += [
            ("latency", f"{part.latency_us:.2f} us{at}, {rate} {unit}{serial}"),
            ("vendor", verdict(record)),
        ]
    else:
        rows.append(("latency", "unknown: the kernel is predicted, and was neither run nor checked"))
    if reason := handicap(record.workload, record.hardware):
        rows.append(("note", reason))
    if record.schedule:
        rows.append(("schedule", schedule_text(record.schedule)))
    for bucket in record.buckets or ():
        time = f"{bucket.latency_us:.2f} us  " if bucket.latency_us else ""
        gain = f"{bucket.vendor.speedup:.2f}x  " if bucket.vendor else ""
        rows.append((f"{size} {bucket.min}..{bucket.max}", time + gain + schedule_text(bucket.schedule)))
    if record.check:
        rows.append(("checks", ", ".join(record.check.passed).replace("_", " ")))
    rows += [("kernel", record.id), *((name, value) for name, value in extras.items() if value is not None)]
    width = max(len(label) for label, _ in rows)
    print(
        "\n".join([str(record.workload), *(f"  {label:{width}}  {value}" for label, value in rows)]),
        flush=True,
    )


def print_records(records: Iterable[KernelRecord], marks: dict[str, str] | None = None) -> None:
    headings = ["id", "workload", "arch", "device", ">latency us", ">speed-up", "created"]
    rows = [
        (
            record.id,
            record.workload,
            record.arch,
            record.device,
            number(timed_part(record).latency_us) or record.origin,
            number(record.vendor.speedup, "x") if record.vendor else None,
            moment(record.created_at),
            *([marks.get(record.id, "")] if marks else []),
        )
        for record in records
    ]
    print_table(headings + ([""] if marks else []), rows)
