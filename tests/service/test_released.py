"""What release 0.1.0 stored opens whole.

That release wrote both fixtures, from one database. Only the kernel for 8x8x8 is real: a scripted runner gave
the rest. The large prior for sm_90 was left out.
"""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tests.service.scripted import request, serving

import warptune
from warptune_schemas.device import Device
from warptune_schemas.record import KernelFilter

FIXTURES = Path(__file__).with_name("fixtures")
EXPORT = gzip.decompress((FIXTURES / "released-export-1.jsonl.gz").read_bytes()).splitlines()
DUMP = gzip.decompress((FIXTURES / "released-database-0002.sql.gz").read_bytes()).decode()


def holds(new, old):
    """Whether `new` is `old`, but for fields that were added."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def rows(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.row_factory = sqlite3.Row
        names = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: [dict(row) for row in connection.execute(f"SELECT * FROM {name}")] for (name,) in names}


def assert_exports_the_same(service):
    new = [json.loads(line) for line in service.export_lines()][1:-1]
    for line, old in zip(new, map(json.loads, EXPORT[1:]), strict=True):
        assert holds(line, old), old


@pytest.fixture
def before(settings):
    settings.home.mkdir()
    with closing(sqlite3.connect(settings.database)) as connection:
        connection.executescript(DUMP)
    return rows(settings.database)


def test_its_export_imports_whole(any_database, service):
    assert json.loads(EXPORT[0])["version"] == 1
    report = service.import_lines(EXPORT)
    assert (report.kernels + report.trials, report.skipped) == (len(EXPORT) - 1, 0)
    assert_exports_the_same(service)


def test_its_database_keeps_every_row_and_serves_each(before, settings, script):
    assert before.pop("alembic_version") == [{"version_num": "0002"}]
    with serving(settings) as server:
        assert holds(rows(settings.database), before)
        assert_exports_the_same(server.service)
        for job in before["jobs"]:
            assert server.service.job(job["id"]).state == job["state"]
            assert len(server.service.trials(job["id"]).items) == job["trials_done"]
            assert server.http.get(f"/ui/jobs/{job['id']}").status_code == 200
        for bundle in before["bundles"]:
            assert server.service.bundle(bundle["kernel_id"]) == bundle["content"]
            assert server.http.get(f"/ui/kernels/{bundle['kernel_id']}").status_code == 200
        [real] = server.service.kernels(KernelFilter(q="8x8x8")).items
        a, b = np.random.default_rng(0).integers(-128, 128, (2, 8, 8), np.int8)
        np.testing.assert_array_equal(
            warptune.load(server.service.bundle(real.id))(a, b), a @ b.astype(int).T
        )


def test_its_unfinished_job_is_joined_and_resumed(before, settings, script):
    [queued] = [job for job in before["jobs"] if job["state"] == "queued"]
    [spec] = [device["spec"] for device in before["devices"] if device["id"] == queued["device_id"]]
    with serving(settings) as server:
        assert server.service.submit(request(7)).id == queued["id"]
        server.add_worker(Device.model_validate_json(spec))
        job = server.service.wait(queued["id"], timeout=60)
    assert (queued["trials_done"], job.state, job.trials_done) == (2, "succeeded", 4)
