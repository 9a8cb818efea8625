"""A runner that builds nothing and does as a test says. Everything around it is real."""

import json
import secrets
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise

from fastapi.testclient import TestClient

from warptune_schemas.bundle import make_manifest, pack_bundle
from warptune_schemas.job import JobRequest
from warptune_schemas.record import KernelRecord
from warptune_schemas.trial import Check, Trial, Vendor
from warptune_schemas.workload import parse_workload
from warptune_service import service as service_module
from warptune_service.api.app import create_app
from warptune_service.jobs import workers
from warptune_service.jobs.searcher import Searcher
from warptune_service.service import Service
from warptune_service.store.kernels import Entry, NewKernel
from warptune_tuner.devices import Slot, local_slots, toolchain
from warptune_tuner.kernels.cuda.arch import reference_device
from warptune_tuner.kernels.registry import template_version
from warptune_tuner.measure.builder import choice
from warptune_tuner.measure.outcome import Outcome

CPU = local_slots("cpu")[0].device
H100 = reference_device("sm_90")
FILES = {"kernel.so": b"scripted", "kernel.ll": b"; scripted"}


def matmul(m=64, **changes):
    return {"op": "matmul", "m": m, "n": 64, "k": 64, "dtype": "int8", **changes}


def request(m=64, **options):
    return JobRequest(workload=matmul(m), **{"arch": "cpu", "trials": 4, **options})


def tune(service, m=64, **options):
    job = service.wait(service.submit(request(m, **options)).id, timeout=60)
    assert job.state == "succeeded", job
    return job


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


def latency_us(candidate):
    return 10 + zlib.crc32(json.dumps(candidate.schedule, sort_keys=True).encode()) % 1000 / 100


def beside(ours_us, vendor_us):
    return Vendor(library="cuBLASLt", latency_us=vendor_us, speedup=vendor_us / ours_us)


def keep(service, workload, times, device=H100, *, served=True):
    """Stores a measured kernel. `times` is ours and the vendor's; for a range, those by each bucket's top."""
    workload = parse_workload(workload)

    def figures(ours_us, vendor_us):
        vendor = beside(ours_us, vendor_us) if vendor_us else None
        return {"schedule": {"template": "wgmma", "tile_m": 64}, "latency_us": ours_us, "vendor": vendor}

    if workload.span:
        edges = pairwise([workload.span.min - 1, *times])
        buckets = [{"min": below + 1, "max": top, **figures(*times[top])} for below, top in edges]
        fields = {"buckets": buckets, "vendor": buckets[-1]["vendor"]}
    else:
        fields = figures(*times)
    fields |= {"arch": device.arch, "device": device.name, "hardware": device, "origin": "measured"}
    record = KernelRecord(id=secrets.token_hex(8), workload=workload, created_at=datetime.now(UTC), **fields)
    manifest = make_manifest(record, FILES, host="linux-x86_64", workspace_bytes=0)
    service.store.kernels.add(NewKernel(Entry(record), pack_bundle(manifest, FILES)))
    if served:
        service.pin(record.id), service.unpin(record.id)
    return record


class Script:
    def __init__(self, monkeypatch):
        self.measured = []
        """Each runner and candidate, in order."""
        self.vendor_timed = []
        self.permits = None
        """If a semaphore, each trial needs one."""
        self.before_trial = lambda runner, candidate: None
        """May raise, or return the status of a failure."""
        self.reason = "as scripted"
        self.incumbent_wins = False
        self.incumbent_us = None
        self.rejects = False
        self.toolchain = {}
        monkeypatch.setattr(workers, "Runner", lambda slot, _cache: ScriptedRunner(self, slot))
        monkeypatch.setattr(workers, "toolchain", lambda device: toolchain(device) | self.toolchain)
        # Searching in this process spares each test a child.
        monkeypatch.setattr(service_module, "ServerSearcher", Searcher)

    def hold_after(self, trials):
        self.permits = threading.Semaphore(trials)

    def resume(self):
        self.permits = None


class ScriptedRunner:
    batch = 4

    def __init__(self, script, slot):
        self.script, self.device, self.ordinal = script, slot.device, slot.ordinal

    def warm(self):
        pass

    def close(self):
        pass

    def _trial(self, candidate, failure):
        return Trial(
            **dict(candidate),
            device=self.device,
            template_version=template_version(candidate.schedule["template"]),
            status=failure or "ok",
            reason=failure and self.script.reason,
            latency_us=None if failure else latency_us(candidate),
        )

    def start(self, candidates):
        return candidates

    def vendor_us(self, workload, cancel):
        self.script.vendor_timed.append(workload)
        return 12.5

    def measure(self, candidates, cancel):
        for candidate in candidates:
            while (permits := self.script.permits) and not permits.acquire(timeout=0.01):
                if cancel.is_set():
                    return
            failure = self.script.before_trial(self, candidate)
            self.script.measured.append((self, candidate))
            yield self._trial(candidate, failure)

    def finish(self, workload, finalists, *, incumbent, vendor, cancel):
        ranked = sorted(finalists, key=latency_us)
        rejected = [self._trial(ranked.pop(0), "wrong_result")] if self.script.rejects else []
        incumbent_won = bool(incumbent) and self.script.incumbent_wins
        fastest = {each.workload: each for each in reversed(ranked)}.values()
        winners = incumbent if incumbent_won else sorted(fastest, key=lambda each: each.workload.extents[1])
        vendors = [beside(latency_us(each) + 0.25, 12.5) if self.device.is_gpu else None for each in winners]
        return Outcome(
            files=FILES,
            workspace_bytes=0,
            choices=[
                choice(each, latency_us(each) + 0.25, None, vendor)
                if vendor
                else choice(each, latency_us(each))
                for each, vendor in zip(winners, vendors, strict=True)
            ],
            vendor=vendors[-1],
            check=Check(passed=("reference",), error_to_bound=0),
            toolchain=workers.toolchain(self.device),
            host="linux-x86_64",
            incumbent_won=incumbent_won,
            incumbent_us=self.script.incumbent_us if incumbent else None,
            rejected=rejected,
        )


@dataclass
class Server:
    """A fleet's service and its API, with local workers in place of remote ones."""

    service: Service
    http: TestClient
    workers: list = field(default_factory=list)

    def add_worker(self, device=CPU):
        worker = workers.LocalWorker(Slot(device, len(self.workers)), self.service.settings.cache_dir)
        self.workers.append(worker)
        self.service.store.devices.add(device)
        self.service.executor.pool.add(worker)
        return worker

    def bearer(self, scope):
        return {"Authorization": f"Bearer {self.service.create_token(scope)}"}


@contextmanager
def serving(settings):
    with ExitStack() as stack:
        service = stack.enter_context(Service(settings, fleet=True))
        http = stack.enter_context(TestClient(create_app(service), base_url="http://127.0.0.1:8000"))
        server = Server(service, http)
        try:
            yield server
        finally:
            service.stop_jobs()
            for worker in server.workers:
                worker.close()
