"""Deleting, pruning and backing up, on both kinds of database."""

import os
import sqlite3
import subprocess
import threading
from contextlib import closing
from datetime import timedelta

import pytest
from tests.service.postgresql import find_programs
from tests.service.scripted import H100, keep, matmul, request, tune, until

from warptune_schemas.errors import WarptuneError
from warptune_schemas.job import BatchRequest, BestRequest, JobRequest
from warptune_schemas.problem import ConflictError, NotFoundError
from warptune_schemas.upkeep import PruneRequest
from warptune_service import upkeep
from warptune_service.backup import back_up
from warptune_service.jobs.priors import edition
from warptune_service.service import Service
from warptune_service.settings import Settings
from warptune_service.store import tables
from warptune_tuner.kernels.registry import templates

MONTH = PruneRequest(older_than="30d")


def let_pass(service, days):
    """Makes everything that is stored older."""
    jobs, trials, kernels, seconds = tables.jobs, tables.trials, tables.kernels, days * 86400
    entries = list(service.store.kernels.everything())
    with service.store.database.write() as connection:
        connection.execute(jobs.update().values(finished_at=jobs.c.finished_at - seconds))
        for table in (jobs, trials):
            connection.execute(table.update().values(created_at=table.c.created_at - seconds))
        for record in (entry.record for entry in entries):
            older = record.model_copy(update={"created_at": record.created_at - timedelta(days)})
            connection.execute(
                kernels.update().where(kernels.c.id == record.id).values(record=older.model_dump_json())
            )


def kernel_ids(service):
    return {record.id for record in service.kernels().items}


def trial_count(service):
    return len(list(service.store.trials.everything()))


def best(service, m=64):
    return service.best(BestRequest(workload=matmul(m), arch="cpu")).id


def test_deleting_the_best_serves_the_one_before_and_then_none(any_database, service):
    first, second, third = (tune(service, force=True) for _ in range(3))
    service.rollback(third.kernel.id)
    plan = service.delete(second.kernel.id, dry_run=True)
    assert (plan.was_best, plan.best, plan.jobs, best(service)) == (
        True,
        first.kernel.id,
        1,
        second.kernel.id,
    )
    assert service.delete(second.kernel.id) == plan.model_copy(update={"dry_run": False})
    assert best(service) == first.kernel.id
    for ask in (service.kernel, service.bundle, service.delete):
        with pytest.raises(NotFoundError):
            ask(second.kernel.id)
    assert [job.id for job in service.jobs().items] == [third.id, first.id]
    # The kernel that was rolled back does not return.
    assert service.delete(first.kernel.id).best is None
    with pytest.raises(NotFoundError):
        best(service)
    assert not service.delete(third.kernel.id).was_best
    again = tune(service)
    assert (again.trials_done, trial_count(service), kernel_ids(service)) == (0, 12, {again.kernel.id})


def test_a_kernel_that_is_pinned_or_being_retuned_is_not_deleted(service, script):
    kernel = tune(service).kernel.id
    service.pin(kernel)
    with pytest.raises(ConflictError, match="unpin it first"):
        service.delete(kernel)
    service.unpin(kernel)
    script.hold_after(0)
    job = service.submit(request(force=True))
    until(lambda: service.job(job.id).state == "running")
    with pytest.raises(ConflictError, match=f"job {job.id} is retuning"):
        service.delete(kernel)
    assert best(service) == kernel


def test_pruning_removes_only_what_is_old_and_unused(any_database, server):
    service, worker = server.service, server.add_worker()
    replaced, served = (tune(service, 1, force=True).kernel.id for _ in range(2))
    pinned, beside_pinned = (tune(service, 2, force=True).kernel.id for _ in range(2))
    service.pin(pinned)
    just_replaced = tune(service, 3).kernel.id
    outdated_prediction = tune(service, 4, trials=0).kernel.id
    measured, only_prediction = tune(service, 4).kernel.id, tune(service, 5, trials=0).kernel.id
    waiting = service.submit(request(6, arch="sm_80"))
    let_pass(service, 31)
    recent = tune(service, 3, force=True)
    service.executor.pool.remove(worker.info.id)
    everything, trials = kernel_ids(service), trial_count(service)
    kept = {served, pinned, just_replaced, recent.kernel.id, measured, only_prediction}
    bundle = service.bundle(pinned)

    plan = service.prune(PruneRequest(older_than="30d", dry_run=True))
    assert (plan.jobs, set(plan.kernels), plan.trials) == (
        8,
        {replaced, beside_pinned, outdated_prediction},
        0,
    )
    assert kernel_ids(service) == everything and len(service.jobs().items) == 10
    done = service.prune(PruneRequest(older_than="0s", before=plan.before))
    assert (done.jobs, set(done.kernels)) == (plan.jobs, set(plan.kernels))
    assert kernel_ids(service) == kept and trial_count(service) == trials
    assert [job.id for job in service.jobs().items] == [recent.id, waiting.id]
    assert (best(service, 2), service.bundle(pinned)) == (pinned, bundle)
    assert service.submit(request(1)).kernel.id == served
    assert service.rollback(just_replaced).best == just_replaced


def test_a_model_keeps_its_predicted_kernels_when_their_jobs_are_pruned(any_database, server):
    service = server.service
    server.add_worker()
    measured = tune(service, 1).kernel
    order = {"workloads": [matmul(1), matmul(2)], "trials": 0}
    batch = server.http.post("/v1/jobs/batch", json=order).json()
    let_pass(service, 40)
    assert service.prune(MONTH).jobs == 2
    shown = [layer.kernel.id for layer in service.model(batch["model"]).layers]
    assert shown == [measured.id, batch["items"][1]["kernel"]["id"]]


def test_a_kernel_that_is_pinned_during_a_prune_stays(service, monkeypatch):
    old, _ = (tune(service, force=True).kernel.id for _ in range(2))
    let_pass(service, 31)
    monkeypatch.setattr(upkeep, "_retired_trials", lambda *_: service.pin(old) and [])
    assert service.prune(MONTH).kernels == [] and best(service) == old


def test_only_trials_of_an_outdated_template_are_retired(any_database, service, monkeypatch):
    tune(service)
    service.searcher.prior("cpu")
    service.store.trials.add_prior("cpu", edition(), 4, 4, b"")
    let_pass(service, 31)
    template = templates(False)["cpu"]
    version = template.version
    with monkeypatch.context() as patch:
        # A host without the template, or with an older one, cannot judge its trials.
        patch.setattr(upkeep, "templates", lambda gpu: {})
        assert service.prune(MONTH).trials == 0
    for installed, comparable_from, retired in [(-1, -1, 0), (1, 0, 0), (1, 1, 4)]:
        monkeypatch.setattr(type(template), "version", version + installed)
        monkeypatch.setattr(type(template), "comparable_from", version + comparable_from, raising=False)
        assert service.prune(PruneRequest(older_than="32d")).trials == 0
        assert service.prune(MONTH).trials == retired
    assert trial_count(service) == 0 == service.store.trials.prior("cpu", edition()).last_trial


def test_pruning_returns_the_space(any_database, service):
    old, _ = (keep(service, matmul(), (us, None)) for us in (2.0, 1.0))
    with service.store.database.write() as connection:
        bundles = tables.bundles
        connection.execute(
            bundles.update().where(bundles.c.kernel_id == old.id).values(content=os.urandom(2**22))
        )
    assert service.prune(PruneRequest(older_than="0d")).freed_bytes > 3 * 2**20
    assert sum(path.stat().st_size for path in service.settings.home.glob("warptune.db*")) < 2**20


def test_removing_needs_an_admin_and_an_unmistakable_request(server):
    server.add_worker()
    http, admin, tuner = server.http, server.bearer("admin"), server.bearer("tune")
    old, new = (f"/v1/kernels/{tune(server.service, force=True).kernel.id}" for _ in range(2))
    now = {"older_than": "0s"}
    for headers, status in [({}, 401), (tuner, 403)]:
        assert http.delete(new, headers=headers).status_code == status
        assert http.post("/v1/prune", json=now, headers=headers).status_code == status
    for body in ({}, {"older_than": 30}, {"older_than": "30"}, {"older_than": "-1d"}, now | {"dryrun": True}):
        assert http.post("/v1/prune", json=body, headers=admin).status_code == 422
    assert http.post("/v1/prune?dry_run=true", json=now, headers=admin).status_code == 422
    assert http.delete(f"{new}?dry-run=true", headers=admin).status_code == 422
    assert http.delete(f"{new}?dry_run=true", headers=admin).json()["was_best"]
    assert http.post("/v1/prune", json={"older_than": "99999999w"}, headers=admin).json()["jobs"] == 0
    assert http.get(old).status_code == http.get(new).status_code == 200
    assert http.post("/v1/prune", json=now, headers=admin).json()["jobs"] == 2
    assert http.delete(new, headers=admin).json()["best"] is None
    assert http.get(old).status_code == http.get(new).status_code == 404


def test_a_models_jobs_are_cancelled_together(any_database, server, script):
    service = server.service
    server.add_worker()
    done = tune(service, 1)
    script.hold_after(0)
    batch = server.http.post(
        "/v1/jobs/batch", json={"workloads": [matmul(m) for m in (1, 2, 3)], "trials": 4}
    ).json()
    larger = service.submit(request(2, trials=8))
    others = [service.submit(request(4)), service.submit(request(2, arch="sm_80"))]
    path = f"/v1/models/{batch['model']}/jobs"
    assert server.http.delete(path, headers=server.bearer("read")).status_code == 403
    cancelled = {job["id"]: job["state"] for job in server.http.delete(path).json()["items"]}
    assert cancelled == dict.fromkeys([*(job["id"] for job in batch["items"][1:]), larger.id], "cancelled")
    assert service.job(done.id).state == "succeeded" and not any(service.job(job.id).done for job in others)
    assert server.http.delete(path).json()["items"] == []
    assert server.http.delete("/v1/models/0123456789abcdef/jobs").status_code == 404


def test_cancelling_a_model_spares_another_cards_jobs(server):
    service = server.service
    ours, theirs = (
        service.submit(JobRequest(workload=matmul(), device=name)) for name in (H100.name, "H200")
    )
    model = service.add_model(BatchRequest(workloads=[matmul()], device=H100.name))
    assert [job.id for job in service.cancel_model(model.id)] == [ours.id]
    assert service.job(theirs.id).state == "queued"


def test_a_backup_made_during_writes_restores_whole(
    any_database, service, script, request, tmp_path, monkeypatch
):
    kernel, token = tune(service).kernel, service.create_token("read")
    script.hold_after(2)
    running = service.submit(JobRequest(workload=matmul(8), arch="cpu", trials=6))
    until(lambda: service.job(running.id).trials_done == 2)
    stop = threading.Event()

    def write():
        while not stop.wait(0.001):
            keep(service, matmul(9), (1.0, None), served=False)

    monkeypatch.setenv("PATH", str(find_programs()), prepend=os.pathsep)
    writer, file = threading.Thread(target=write), tmp_path / "restored/warptune.db"
    writer.start()
    try:
        until(lambda: len(kernel_ids(service)) > 2)
        back_up(service.settings.database, file)
    finally:
        stop.set()
        writer.join()
    assert [path.name for path in file.parent.iterdir()] == [file.name]
    url = any_database and request.getfixturevalue("postgresql").new_database()
    if url:
        subprocess.run(["pg_restore", "--no-owner", "--exit-on-error", f"--dbname={url}", file], check=True)
    service.cancel(running.id)
    script.resume()
    with Service(Settings(home=file.parent, database_url=url)) as restored:
        assert best(restored) == kernel.id and restored.bundle(kernel.id) == service.bundle(kernel.id)
        assert all(restored.store.kernels.bundle(each) for each in kernel_ids(restored))
        assert restored.revoke_token(token).scope == "read"
        with restored.store.database.write() as connection:
            connection.execute(tables.jobs.update().values(lease_until=0))
        resumed = tune(restored, 8, trials=6)
        assert (resumed.id, resumed.trials_done) == (running.id, 6)


def test_a_backup_changes_no_database_and_a_failed_one_keeps_the_last(tmp_path, postgresql):
    source, file = tmp_path / "old.db", tmp_path / "backup"
    with closing(sqlite3.connect(source)) as connection:
        connection.executescript("CREATE TABLE alembic_version AS SELECT '0002' AS version_num")
    content = source.read_bytes()
    back_up(source, file)
    saved = file.read_bytes()
    assert b"0002" in saved and source.read_bytes() == content
    (tmp_path / "damaged.db").write_bytes(b"x" * 4096)
    (tmp_path / "live.db-wal").touch()
    for location, target, cause in [
        (tmp_path / "absent.db", file, "there is no database"),
        (tmp_path / "damaged.db", file, "not a database"),
        (postgresql.new_database().replace("@", ":secret@") + "_absent", file, r":\*\*\*@.*does not exist"),
        (source, source, "in use"),
        (source, tmp_path / "live.db", "in use"),
        (source, tmp_path, "not a regular file"),
    ]:
        with pytest.raises(WarptuneError, match=cause):
            back_up(location, target)
    assert (file.read_bytes(), source.read_bytes()) == (saved, content)
    assert {path.name for path in tmp_path.iterdir()} == {"old.db", "backup", "damaged.db", "live.db-wal"}
