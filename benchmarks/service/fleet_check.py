"""Takes a server through the main job, a restart and a separate worker, and prints what each step took.

    python -m benchmarks.service.fleet_check [--arch cpu] [--logs DIR]

On a GPU it needs PyTorch. The database and the build cache start empty.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

import warptune

WARPTUNE = [sys.executable, "-c", "from warptune.cli import main; main()"]


def matmul(m, n, k, dtype):
    return {"op": "matmul", "m": m, "n": n, "k": k, "dtype": dtype}


GPU_WORKLOADS = (
    matmul(260, 4096, 4096, "int8"),
    matmul(384, 3072, 2048, "float16"),
    matmul(96, 512, 512, "int8"),
)
CPU_WORKLOADS = matmul(26, 256, 256, "int8"), matmul(48, 96, 128, "float16"), matmul(16, 64, 64, "int8")


def require(condition, complaint):
    if not condition:
        raise SystemExit(f"FAILED: {complaint}")


@contextmanager
def running(arguments, log: Path, **environment) -> Iterator[subprocess.Popen]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARPTUNE_")}
    with log.open("w") as output:
        process = subprocess.Popen(
            [*WARPTUNE, *arguments], env=inherited | environment, stdout=output, stderr=output
        )
    try:
        yield process
    except BaseException:
        print(f"--- {log.name}\n{log.read_text()[-3000:]}", file=sys.stderr)
        raise
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            print(f"{log.stem} ignored SIGTERM for 15 s", file=sys.stderr)


def await_workers(http, process, count):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline and process.poll() is None:
        try:
            if len(workers := http.get("/v1/workers").json()["items"]) >= count:
                return workers
        except httpx.TransportError:
            pass
        time.sleep(0.1)
    raise SystemExit("FAILED: the server or its worker did not come up")


def tune(http, workload, **options):
    started = time.monotonic()
    job = http.post("/v1/jobs", params={"wait": 90}, json={"workload": workload, **options}).json()
    require(job.get("state") == "succeeded", job)
    kernel = job["kernel"]
    versus = f", {kernel['vendor']['speedup']:.2f}x the vendor" if kernel["vendor"] else ""
    seconds = time.monotonic() - started
    return job, f"{seconds:.1f} s, {job['trials_done']} trials, {kernel['latency_us']:.2f} us{versus}"


def time_predictions(http):
    times_ms = []
    for step in range(1, 10):
        workload = matmul(100 * step + 3, 1024 + 256 * step, 512 * step, ("int8", "float16")[step % 2])
        started = time.monotonic()
        record = http.post("/v1/best", json={"workload": workload, "predict": True}).json()
        times_ms.append(1e3 * (time.monotonic() - started))
        require(record.get("origin") == "predicted", record)
    return f"median {statistics.median(times_ms):.0f} ms, slowest {max(times_ms):.0f} ms"


def count_trials(http):
    return sum(job["trials_done"] for job in http.get("/v1/jobs").json()["items"])


def check_exact(bundle, workload, on_gpu):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, (workload[rows], workload["k"]), np.int8) for rows in "mn")
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    if on_gpu:
        import torch

        result = warptune.load(bundle)(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()).cpu().numpy()
    else:
        result = warptune.load(bundle)(a, b)
    require(np.array_equal(result, expected), "the bundle's result is not exact")
    print(f"bundle called from {'PyTorch' if on_gpu else 'NumPy'}: exact")


def check(scratch: Path, logs: Path, arch: list[str]):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, home = f"http://127.0.0.1:{port}", str(scratch / "server")
    serve, http = ["serve", "--port", str(port)], httpx.Client(base_url=url, timeout=120, trust_env=False)

    started = time.monotonic()
    with running([*serve, *arch], logs / "server.log", WARPTUNE_HOME=home) as server:
        worker = await_workers(http, server, 1)[0]
        print(f"server and worker up: {time.monotonic() - started:.1f} s, {worker['device']}")
        on_gpu = worker["arch"] != "cpu"
        first, second, third = GPU_WORKLOADS if on_gpu else CPU_WORKLOADS
        job, summary = tune(http, first)
        print(f"first job, while the worker warms up: {summary}")
        (scratch / "kernel.zip").write_bytes(http.get(f"/v1/kernels/{job['kernel']['id']}/bundle").content)
        print(f"new workload, default budget, running server: {tune(http, second)[1]}")
        print(f"prediction: {time_predictions(http)}")
        trials = count_trials(http)

    with running([*serve, "--no-worker"], logs / "restarted.log", WARPTUNE_HOME=home) as server:
        create = [*WARPTUNE, "token", "create", "--scope", "worker"]
        token = subprocess.check_output(create, env=os.environ | {"WARPTUNE_HOME": home}, text=True).strip()
        await_workers(http, server, 0)
        again = http.post("/v1/jobs", json={"workload": first})
        require(again.status_code == 200 and again.json()["kernel"] == job["kernel"], again.text)
        require(count_trials(http) == trials, "the repeated request ran trials")
        print("same POST after a restart: 200, the same kernel, no trial")
        queued = http.post("/v1/jobs", json={"workload": third, "trials": 8}).json()
        require(queued.get("state") == "queued", queued)
        print(f"with --no-worker: {queued['waiting']}")
        apart = {"WARPTUNE_HOME": str(scratch / "worker"), "WARPTUNE_TOKEN": token}
        with running(["worker", "--server", url, *arch], logs / "worker.log", **apart) as process:
            await_workers(http, process, 1)
            print(f"job on a separate worker: {tune(http, third, trials=8)[1]}")

    # Last, since a worker would take this process for an intruder on its GPU.
    check_exact(scratch / "kernel.zip", first, on_gpu)
    print(f"passed in {time.monotonic() - started:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", help="cpu, to leave a GPU alone")
    parser.add_argument("--logs", type=Path, help="keep the processes' logs in this folder")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        logs = options.logs or Path(scratch)
        logs.mkdir(parents=True, exist_ok=True)
        check(Path(scratch), logs, ["--arch", options.arch] if options.arch else [])


if __name__ == "__main__":
    main()
