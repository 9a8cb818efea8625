"""Race the winners of `warptune bench` against other libraries that take the same formats.

    python -m benchmarks.peers.race llm.jsonl peers.jsonl

The peers are PyTorch's kernels, humming-kernels 0.1.21.post1, sgl-deep-gemm 0.1.4, which needs nvcc, and the
FlashAttention 3 of vLLM 0.26.0. They compile in many processes at once, which then race one at a time. Rows
are appended as they arrive. The same command resumes, and with nothing left to race it needs no GPU to print
the tables.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from benchmarks.peers.operands import Operands
from benchmarks.peers.peer_calls import peers_of
from benchmarks.peers.racing import Entrant, Track, mean_and_worst, reason

from warptune_runtime.processor import usable_cores
from warptune_runtime.reference.routing import Routing
from warptune_schemas.errors import WrongResultError
from warptune_schemas.trial import Candidate, Schedule
from warptune_schemas.workload import Workload, parse_workload
from warptune_tuner import devices
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.builder import Builder
from warptune_tuner.measure.cuda.tensors import Rotation

Row = dict[str, Any]

_GRACE_SECONDS = 20
"""For a compilation that is under way at the deadline, and for one race."""
_FEW_ROWS = 128
_SLOW = 1.1


@dataclass(frozen=True)
class Heat:
    group: str
    workload: Workload
    schedule: Schedule
    routing: Routing


def read_rows(path: Path) -> list[Row]:
    """A last line that a kill cut short is skipped."""
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def heats_left(records: Sequence[Row], rows: Sequence[Row]) -> list[Heat]:
    done = {(parse_workload(row["workload"]), row["routing"]) for row in rows}
    timed = [(each, parse_workload(each["workload"])) for each in records if "schedule" in each]
    return [
        Heat(record["group"], workload, record["schedule"], routing)
        for record, workload in timed
        for routing in ("uniform", "skewed")[: 1 + workload.routed]
        if peers_of(workload) and (workload, routing) not in done
    ]


def shares(heats: Sequence[Heat], count: int) -> list[list[Heat]]:
    """About equal in time to compile. A workload's routings stay together, as they share kernels."""

    def cost(heat: Heat) -> int:
        return 2 if heat.workload.op == "moe" else 1

    parts: list[list[Heat]] = [[] for _ in range(count)]
    for workload in dict.fromkeys(
        heat.workload for heat in sorted(heats, key=lambda each: -each.workload.routed)
    ):
        min(parts, key=lambda part: sum(map(cost, part))).extend(
            each for each in heats if each.workload == workload
        )
    return [part for part in parts if part]


def _entrants(
    heat: Heat, failed: dict[str, str], parent: Connection, deadline: float = float("inf")
) -> Iterator[tuple[str, Entrant]]:
    """Each has been called once. The parent hears whose turn it is, to know whom to blame for a crash."""
    operands = Operands(heat.workload, heat.routing)
    for name, peer in peers_of(heat.workload).items():
        if time.time() > deadline:
            failed.setdefault(name, "no time was left to compile it")
        if name in failed:
            continue
        parent.send(name)
        try:
            entrant = peer(operands)
            entrant.call(*entrant.tensors)
        except Exception as error:
            failed[name] = reason(error)
        torch.cuda.synchronize()
        parent.send("")
        if name not in failed:
            yield name, entrant


def work(heats: Sequence[Heat], banned: dict[str, str], deadline: float, parent: Connection) -> None:
    """Compile, then answer each kernel that the parent sends with a row."""
    # Inductor would start a pool of compilers in every one of these processes.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    track = Track()
    failures = [
        {name: why for name, why in banned.items() if name in peers_of(each.workload)} for each in heats
    ]
    for heat, failed in zip(heats, failures, strict=True):
        for _ in _entrants(heat, failed, parent, deadline):
            torch.cuda.empty_cache()
        if heat.workload.weights:
            Rotation(track.gpu, heat.workload)  # Draws our weights now, while others compile.
    torch.cuda.empty_cache()
    parent.send(None)
    for heat, failed in zip(heats, failures, strict=True):
        built = parent.recv()
        try:
            result = track.race(heat.workload, [built], dict(_entrants(heat, failed, parent)), heat.routing)
            parent.send(asdict(result) | {"failed": failed | result.failed})
        except WrongResultError as error:
            parent.send({"error": str(error)})
        torch.cuda.empty_cache()


class Worker:
    def __init__(self, heats: Sequence[Heat], banned: dict[str, str], deadline: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.heats, self.peer, (self.connection, theirs) = heats, "", context.Pipe()
        self.process = context.Process(target=work, args=(heats, banned, deadline, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def answer(self, deadline: float) -> Row | None:
        """Raises `ChildProcessError` if the worker dies or is late, and then leaves none of it running."""
        with contextlib.suppress(EOFError, ConnectionError):
            while self.connection.poll(max(0, deadline - time.time())):
                if not isinstance(message := self.connection.recv(), str):
                    return message
                self.peer = message
        self.stop()
        raise ChildProcessError(f"a process died or ran out of time, in {self.peer or 'no peer'}")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def race_all(heats: Sequence[Heat], banned: dict[str, str], seconds: float, out: Path) -> None:
    """A peer that takes its process down is added to `banned`."""
    device, deadline = devices.local_slots()[0].device, time.time() + seconds
    workers = [Worker(part, banned, deadline) for part in shares(heats, usable_cores())]

    @contextlib.contextmanager
    def surviving(worker: Worker) -> Iterator[None]:
        try:
            yield
        except (ChildProcessError, ConnectionError) as error:
            print(f"{error}, with {', '.join(str(each.workload) for each in worker.heats)}", file=sys.stderr)
            workers.remove(worker)
            if worker.peer:
                banned[worker.peer] = str(error)

    with (
        tempfile.TemporaryDirectory() as cache,
        Builder(cache) as builder,
        out.open("a", buffering=1) as lines,
    ):
        builds = {
            workload: builder.submit(
                workload, [Candidate(workload=workload, schedule=schedule)], device, threading.Event()
            )
            for workload, schedule in {heat.workload: heat.schedule for heat in heats}.items()
        }
        for worker in list(workers):
            with surviving(worker):
                worker.answer(deadline + _GRACE_SECONDS)
        print(f"Compiled in {time.time() - deadline + seconds:.0f} s", file=sys.stderr)
        for worker in list(workers):
            with surviving(worker):
                for heat in worker.heats:
                    if not isinstance(built := builds[heat.workload].result(), Built):
                        raise ChildProcessError(f"{heat.workload} does not build: {built.reason}")
                    worker.connection.send(built)
                    row = {"group": heat.group, "workload": heat.workload.model_dump(mode="json")}
                    row |= {"routing": heat.routing, "device": device.name}
                    print(json.dumps(row | worker.answer(time.time() + _GRACE_SECONDS)), file=lines)
            worker.process.kill()


def _rows(row: Row) -> int:
    return row["workload"].get("queries") or row["workload"]["m"]


def _best(row: Row, counts: Callable[[str], bool] = lambda _: True) -> str | None:
    return min(filter(counts, row.get("us", {})), key=lambda name: row["us"][name], default=None)


def group_table(rows: Sequence[Row]) -> Iterator[str]:
    yield (
        f"| Group | Routing | Against | Workloads | Speed-up | Worst | With m up to {_FEW_ROWS} | Worst "
        "| Without dependent launch | Worst |\n|---|---|---|" + "--:|" * 7
    )
    contests = {
        "The best peer": lambda name: True,
        "The best but DeepGEMM": lambda name: not name.startswith("deepgemm"),
        "DeepGEMM": lambda name: name.startswith("deepgemm"),
    }
    for key in sorted({(row["group"], row["routing"]) for row in rows}):
        own = [row for row in rows if (row["group"], row["routing"]) == key]
        apart = any(_best(row, contests["DeepGEMM"]) for row in own)
        for title, counts in list(contests.items())[: 3 if apart else 1]:
            times = [(row, row["us"][name]) for row in own if (name := _best(row, counts))]
            cells = (
                mean_and_worst(us / row["ours_us"] for row, us in times),
                mean_and_worst(us / row["ours_us"] for row, us in times if _rows(row) <= _FEW_ROWS),
                mean_and_worst(us / row["ours_serial_us"] for row, us in times),
            )
            yield f"| {' | '.join((*key, title, f'{len(times)} of {len(own)}', *cells))} |"


def workload_table(rows: Sequence[Row]) -> Iterator[str]:
    yield "| Workload | Routing | Ours, us | TB/s | Best peer | Its time, us | Speed-up |"
    yield "|---|---|--:|--:|---|--:|--:|"
    for row in sorted(rows, key=lambda row: (row["group"], row["routing"], _rows(row))):
        if name := _best(row):
            workload, ours, theirs = parse_workload(row["workload"]), row["ours_us"], row["us"][name]
            # The count of bytes assumes uniform routing.
            rate = f"{workload.moved_bytes / ours / 1e6:.2f}" * (row["routing"] == "uniform")
            figures = f"{ours:.2f} | {rate} | {name} | {theirs:.2f} | {theirs / ours:.2f}"
            yield f"| {workload} | {row['routing']} | {figures} |"


def remarks(rows: Sequence[Row], recorded: Sequence[Row]) -> Iterator[str]:
    """Failures, and baselines that are slower than in an independent run."""
    earlier = {parse_workload(row["workload"]): row["us"] for row in recorded}
    for row in rows:
        workload = parse_workload(row["workload"])
        if "error" in row:
            yield f"{workload}, {row['routing']}: the race failed: {row['error']}"
        for name, why in row.get("failed", {}).items():
            yield f"{workload}, {row['routing']}: {name} failed: {why:.160}"
        for name, before in earlier.get(workload, {}).items():
            if row["routing"] == "uniform" and (now := row.get("us", {}).get(name, 0)) > _SLOW * before:
                yield f"{workload}: {name} took {now:.2f} us, {now / before - 1:.0%} over {before} before"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="from warptune bench --output")
    parser.add_argument("out", type=Path, help="the .jsonl file to append to")
    parser.add_argument("--seconds", type=float, default=300, help="start no compilation after this long")
    parser.add_argument("--recorded", type=Path, default=Path(__file__).with_name("peers-h100.jsonl"))
    options = parser.parse_args(arguments)
    if not (records := read_rows(options.results)):
        parser.error(f"{options.results} holds no results")
    banned: dict[str, str] = {}
    # The second pass is for the heats of processes that died.
    for _ in range(2):
        if heats := heats_left(records, read_rows(options.out)):
            if not torch.cuda.is_available():
                sys.exit("racing needs a GPU, and a PyTorch for CUDA")
            race_all(heats, banned, options.seconds, options.out)
    rows = read_rows(options.out)
    missing = [f"{each.workload}, {each.routing}: not raced" for each in heats_left(records, rows)]
    parts = workload_table(rows), [*remarks(rows, read_rows(options.recorded)), *missing], group_table(rows)
    print(*map("\n".join, parts), sep="\n\n")
    sys.exit(bool(missing) or any("error" in row for row in rows))


if __name__ == "__main__":
    main()
