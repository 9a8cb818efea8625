"""`delete`, `prune`, `backup` and `cancel --model`, as they are typed."""

import io
import json
import os
from contextlib import closing

import pytest
from tests.service.scripted import keep, matmul

import warptune
from warptune_schemas.job import BatchRequest
from warptune_service.service import Service
from warptune_service.store import Store


@pytest.fixture
def kernels():
    """The ids of three local kernels for one workload, oldest first."""
    with Service() as service:
        return [keep(service, matmul(), (us, None)).id for us in (3.0, 2.0, 1.0)]


def listed(command):
    return [record["id"] for record in json.loads(command("kernels --json").out)][::-1]


@pytest.mark.parametrize("answer", ["", "n\n"])
def test_nothing_is_removed_without_a_yes(command, kernels, monkeypatch, answer):
    for line in (f"delete {kernels[0]}", "prune --older-than 0d"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        ran = command(line)
        assert ran.status == 1 and kernels[0] in ran.err and "nothing was removed; pass --yes" in ran.err
        assert json.loads(command(f"{line} --dry-run --yes --json").out)["dry_run"]
    assert command("prune --older-than 30 --yes").status == 2
    assert "Removed 0 finished jobs, 0 replaced kernels" in command("prune").out
    assert listed(command) == kernels


def test_what_is_removed_is_said_first_and_a_backup_still_has_it(command, kernels, monkeypatch, tmp_path):
    assert command("backup copy.db").status == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert f"{kernels[1]} will take its place" in command(f"delete {kernels[2]}").err
    ran = command("prune --older-than 0d --yes")
    assert "This removes 0 finished jobs, 1 replaced kernel," in ran.err and "1 replaced kernel," in ran.out
    assert listed(command) == [kernels[1]]
    with closing(Store(tmp_path / "copy.db")) as copy:
        assert [entry.record.id for entry in copy.kernels.everything()] == kernels


def test_fetched_bundles_are_pruned_and_a_deleted_kernel_is_forgotten(
    remote, service, command, monkeypatch, tmp_path
):
    def fetched():
        return [warptune.load(path).record.id for path in (tmp_path / "home/fetched").glob("*/*")]

    warptune.tune(matmul(21), 1, arch="cpu")
    os.utime(next((tmp_path / "home/fetched").glob("*/*")), (0, 0))
    recent = warptune.tune(matmul(22), 1, arch="cpu").record.id
    assert "scope admin" in command("prune --yes").err and len(fetched()) == 2
    assert json.loads(command("prune --fetched-only --yes --json").out)["fetched"] == 1
    assert fetched() == [recent] and len(list((tmp_path / "home/fetched").iterdir())) == 1
    monkeypatch.setenv("WARPTUNE_TOKEN", service.create_token("admin"))
    assert command("prune --yes").status == command(f"delete {recent} --yes").status == 0
    assert fetched() == [] and recent not in listed(command)


def test_a_models_jobs_are_cancelled_by_its_id(remote, client, command):
    batch = BatchRequest(workloads=[matmul(m, n=300, k=300) for m in (301, 302)], trials=500, arch="cpu")
    jobs, model = client.submit_batch(batch), client.add_model(batch)
    assert command("cancel").status == command(f"cancel {jobs[0].id} --model {model.id}").status == 2
    assert command(f"cancel --model {model.id}").out.count("cancelled") == 2
    assert {client.job(job.id).state for job in jobs} == {"cancelled"}
