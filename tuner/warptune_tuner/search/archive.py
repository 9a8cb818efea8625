"""Trials as compact JSON Lines, compressed with xz when shipped.

A line holds trials of one workload, device and template version, with each knob's values in a column.
Lines stand alone, so a file can be appended to, and files can be joined.
"""

import collections
import json
import lzma
from collections.abc import Iterable, Iterator
from pathlib import Path

from warptune_schemas.device import Device
from warptune_schemas.trial import Trial
from warptune_schemas.workload import parse_workload

FORMAT = 1


def encode(trials: Iterable[Trial]) -> str:
    """Times keep four digits. Failures keep their status but not their reason."""
    groups = collections.defaultdict(list)
    for trial in trials:
        names = tuple(sorted(trial.schedule.keys() - {"template"}))
        # An imported trial's schedule may hold anything, or nothing.
        template = trial.schedule.get("template", "")
        groups[trial.workload, trial.device, template, trial.template_version, names].append(trial)
    lines = [
        {
            "format": FORMAT,
            "workload": workload.model_dump(mode="json"),
            "device": device.model_dump(mode="json"),
            "template": template,
            "template_version": version,
            "power_limit_w": group[0].power_limit_w,
            "knobs": {name: [trial.schedule[name] for trial in group] for name in names},
            "results": [
                float(f"{each.latency_us:.4g}") if each.status == "ok" else each.status for each in group
            ],
        }
        for (workload, device, template, version, names), group in groups.items()
    ]
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def decode(text: str) -> Iterator[Trial]:
    """A last line with no line end was cut short by a kill, and is skipped."""
    for line in map(json.loads, text.split("\n")[:-1]):
        if line["format"] != FORMAT:
            raise ValueError(
                f"trials of format {line['format']} need a newer warptune; this one reads {FORMAT}"
            )
        workload, device = parse_workload(line["workload"]), Device.model_validate(line["device"])
        for row, result in enumerate(line["results"]):
            failed = isinstance(result, str)
            yield Trial(
                workload=workload,
                schedule={"template": line["template"]}
                | {name: each[row] for name, each in line["knobs"].items()},
                device=device,
                template_version=line["template_version"],
                status=result if failed else "ok",
                latency_us=None if failed else result,
                power_limit_w=line["power_limit_w"],
            )


def groups(text: str) -> list[str]:
    """The lines of each workload and device. Decoded all at once, they take twenty times the memory."""
    found: dict[tuple[str, Device], list[str]] = collections.defaultdict(list)
    devices: dict[Device, Device] = {}
    for line in text.split("\n")[:-1]:
        first = next(decode(f"{line}\n"))
        found[first.workload.key, devices.setdefault(first.device, first.device)].append(f"{line}\n")
    return ["".join(lines) for lines in found.values()]


def read_text(path: Path) -> str:
    data = path.read_bytes()
    return (lzma.decompress(data) if path.suffix == ".xz" else data).decode()


def read(path: Path) -> list[Trial]:
    return list(decode(read_text(path)))


def write(path: Path, trials: Iterable[Trial]) -> None:
    data = encode(trials).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(data, preset=9 | lzma.PRESET_EXTREME) if path.suffix == ".xz" else data)
