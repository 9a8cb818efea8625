"""Loads a server that holds many kernels and trials, on loopback. Needs `wrk`.

    python -m benchmarks.service.load [--database-url URL] [--kernels 100000] [--jobs 1000]

The database must be empty: it is filled with made-up records. The thousand jobs run on a real Dask worker
whose runner answers at once, so they exercise the server and not the compiler.
"""

import argparse
import asyncio
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil

from warptune_schemas.record import KernelRecord
from warptune_schemas.trial import Trial
from warptune_schemas.workload import Matmul
from warptune_service.fleet.worker import run_worker
from warptune_service.jobs import workers
from warptune_service.jobs.priors import MAX_FIT_TRIALS
from warptune_service.settings import Settings
from warptune_service.store import Store, tables
from warptune_service.store.devices import register
from warptune_service.store.kernels import Entry, kernel_row
from warptune_service.store.trials import trial_row
from warptune_tuner import search
from warptune_tuner.devices import local_slots, toolchain
from warptune_tuner.measure.builder import choice
from warptune_tuner.measure.outcome import Outcome

WARPTUNE = [sys.executable, "-c", "from warptune.cli import main; main()"]
CPU = local_slots("cpu")[0].device
TRIALS_PER_KERNEL = 10
CONNECTIONS = 8
ARCHS = ("cpu", "sm_90")
RANDOM_BEST = """
request = function()
  local index = math.random(0, %d)
  local sizes = "&m=" .. (64 + index %% 1000) .. "&n=" .. (64 + math.floor(index / 1000))
  return wrk.format("GET", "/v1/best?op=matmul&k=64&dtype=int8&arch=cpu" .. sizes)
end
"""


def stored_workload(index):
    return Matmul(m=64 + index % 1000, n=64 + index // 1000, k=64, dtype="int8")


def made_up_trial(candidate, latency_us):
    fields = dict(choice(candidate)) | {"latency_us": latency_us}
    return Trial(**fields, device=CPU, status="ok")


def fill(store, count):
    budget = {"trials": TRIALS_PER_KERNEL, "batch": TRIALS_PER_KERNEL, "seed": 0}
    candidates = search.propose(stored_workload(0), CPU, [], **budget)
    trials = [made_up_trial(each, 10.0 + rank) for rank, each in enumerate(candidates)]
    shared = {"arch": "cpu", "device": CPU.name, "hardware": CPU, "toolchain": toolchain(CPU)}
    shared |= {"origin": "measured", "schedule": trials[0].schedule, "latency_us": 10.0}
    for start in range(0, count, 2000):
        with store.database.write() as connection:
            device_id, kernels, bests, rows = register(connection, CPU, known=True), [], [], []
            for index in range(start, min(count, start + 2000)):
                workload, name = stored_workload(index), f"{index:016x}"
                record = KernelRecord(id=name, workload=workload, created_at=datetime.now(UTC), **shared)
                kernels.append(kernel_row(Entry(record), device_id))
                line = {"workload_key": workload.key, "device_id": device_id}
                bests.append(line | {"kernel_id": name, "pinned": False, "trials_given": len(trials)})
                for rank, trial in enumerate(trials):
                    moved = trial.model_copy(update={"workload": workload})
                    rows.append(trial_row(moved, f"{name}{rank:02x}", None, device_id, time.time()))
            for table, values in ((tables.kernels, kernels), (tables.bests, bests), (tables.trials, rows)):
                connection.execute(table.insert(), values)
    # The cost model grows with the workloads among the newest trials, so end as many short jobs would.
    rows = []
    for index in range(MAX_FIT_TRIALS):
        moved = trials[index % 2].model_copy(update={"workload": stored_workload(count + index // 2)})
        rows.append(trial_row(moved, f"{index:032x}", None, device_id, time.time()))
    with store.database.write() as connection:
        connection.execute(tables.trials.insert(), rows)


class InstantRunner:
    batch = 8

    def __init__(self, *_):
        self.warm = self.close = lambda: None

    def start(self, candidates):
        return candidates

    def measure(self, candidates, _cancel):
        return (made_up_trial(each, 10.0 + rank) for rank, each in enumerate(candidates))

    def finish(self, _workload, finalists, **_):
        files, choices = {"kernel.so": os.urandom(50_000)}, [choice(finalists[0], 10.0)]
        return Outcome(files=files, workspace_bytes=0, choices=choices, toolchain={}, host="none")


@contextmanager
def running(command, environment):
    process = subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def until(condition):
    for _ in range(3000):
        try:
            if condition():
                return
        except httpx.TransportError:
            pass
        time.sleep(0.2)
    raise SystemExit("the server did not get there in ten minutes")


def wrk(url, seconds, *options):
    """Requests per second, and the 99th percentile in milliseconds."""
    command = ["wrk", "--latency", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", *options, url]
    report = subprocess.check_output(command, text=True)
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(report)
    value, unit = re.search(r"99%\s+([\d.]+)(us|ms|s)", report).groups()
    return float(re.search(r"Requests/sec:\s+([\d.]+)", report)[1]), float(value) * {
        "us": 1e-3,
        "ms": 1,
        "s": 1e3,
    }[unit]


def measure_rates(url, script):
    rounds = [(wrk(f"{url}/healthz", 2)[0], wrk(url, 2, "-s", script)[0]) for _ in range(5)]
    health, best = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    ratio = statistics.median(best / health for health, best in rounds)
    print(f"/healthz {health:.0f}/s, /v1/best {best:.0f}/s, median ratio of 5 rounds {ratio:.2f}")


async def post_at_once(url, body):
    async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
        responses = await asyncio.gather(*(http.post("/v1/jobs", json=body) for _ in range(100)))
    return {response.raise_for_status().json()["id"] for response in responses}


def measure_under_a_job(http, url, script, environment):
    body = {"workload": {"op": "matmul", "m": 256, "n": 256, "k": 256, "dtype": "int8"}, "trials": 4000}
    [job_id, *others] = asyncio.run(post_at_once(url, body))
    print(f"100 identical POSTs at once: {1 + len(others)} job")
    with running([*WARPTUNE, "worker", "--server", url, "--arch", "cpu"], environment):
        until(lambda: http.get(f"/v1/jobs/{job_id}").json()["trials_done"])
        rate, p99_ms = wrk(url, 20, "-s", script)
        trials = http.delete(f"/v1/jobs/{job_id}").json()["trials_done"]
    print(f"/v1/best while a real job runs ({trials} trials): {rate:.0f}/s, p99 {p99_ms:.1f} ms")


class Memory:
    """The summed resident size of a server and all of its children, read 20 times a second."""

    def __init__(self, pid):
        self._server, self._done, self.peak = psutil.Process(pid), threading.Event(), []
        threading.Thread(target=self._watch, daemon=True).start()

    def sizes_mb(self):
        sizes = []
        with suppress(psutil.NoSuchProcess):
            for process in (self._server, *self._server.children(recursive=True)):
                # Between fork and exec, a child shows its parent's memory as its own.
                if process == self._server or process.cmdline() != self._server.cmdline():
                    sizes.append(round(process.memory_info().rss / 1e6))
        return sizes

    def close(self):
        self._done.set()

    def _watch(self):
        while not self._done.wait(0.05):
            self.peak = max(self.peak, self.sizes_mb(), key=sum)


def measure_growth(http, url, script, memory, environment, count):
    readings, started = [], time.monotonic()
    with running([sys.executable, __file__, "--instant-worker", url], environment):
        for start in range(0, count, 100):
            workloads = [
                {"op": "matmul", "m": 8 + m, "n": 32, "k": 32, "dtype": "int8"}
                for m in range(start, start + 100)
            ]
            batch = http.post("/v1/jobs/batch?wait=300", json={"workloads": workloads, "trials": 2})
            for job in batch.raise_for_status().json()["items"]:
                if job["state"] != "succeeded":
                    raise SystemExit(f"a job is {job['state']}: {job['error']}")
            readings.append(sum(memory.sizes_mb()))
    print(f"{count} jobs in {time.monotonic() - started:.0f} s; MB after each hundred: {readings}")
    rate, p99_ms = wrk(url, 40, "-s", script)
    print(f"/v1/best while the cost model is refitted: {rate:.0f}/s, p99 {p99_ms:.1f} ms")
    print(f"peak since the start: {sum(memory.peak)} MB, by process {memory.peak}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database-url")
    parser.add_argument("--kernels", type=int, default=100_000)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--instant-worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.instant_worker:
        workers.Runner = InstantRunner
        return run_worker(options.instant_worker, arch="cpu")
    sys.stdout.reconfigure(line_buffering=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory() as home,
        httpx.Client(base_url=url, timeout=400, trust_env=False) as http,
    ):
        with closing(Store(Settings(home=home, database_url=options.database_url).database)) as store:
            fill(store, options.kernels)
            worker = {"WARPTUNE_HOME": home, "WARPTUNE_TOKEN": store.tokens.create("worker", "load")}
        print(f"stored {options.kernels} kernels, with {TRIALS_PER_KERNEL} trials each")
        script = Path(home, "best.lua")
        script.write_text(RANDOM_BEST % (options.kernels - 1))
        environment = {"WARPTUNE_HOME": home, "WARPTUNE_DATABASE_URL": options.database_url or ""}
        with (
            running([*WARPTUNE, "serve", "--no-worker", "--port", str(port)], environment) as server,
            closing(Memory(server.pid)) as memory,
        ):
            # A prediction waits for the first fit of the prior, which would otherwise overlap the rates.
            first = {"workload": {"op": "matmul", "m": 1, "n": 8, "k": 8, "dtype": "int8"}, "predict": True}
            until(lambda: all(http.post("/v1/best", json=first | {"arch": a}).is_success for a in ARCHS))
            print(f"peak while starting: {sum(memory.peak)} MB, by process {memory.peak}")
            measure_rates(url, script)
            measure_under_a_job(http, url, script, worker)
            measure_growth(http, url, script, memory, worker, options.jobs)
    return None


if __name__ == "__main__":
    main()
