"""A stored binary with a known race reaches nobody, and the next request replaces it."""

from dataclasses import replace

import pytest
from tests.client.hosting import serving
from tests.cuda.racing import earlier_bundle, one_row_past_a_fragment
from tests.service.scripted import H100

from warptune.offline import RememberingClient
from warptune.standalone import write_sources
from warptune_runtime import CheckError, Kernel
from warptune_runtime.torch.dispatch.source import Choice
from warptune_runtime.torch.pack.file import Pack, read_pack, write_pack
from warptune_runtime.torch.pack.save import add_to_pack
from warptune_schemas.bundle import Bundle, pack_bundle
from warptune_schemas.job import BatchRequest, JobRequest
from warptune_schemas.problem import ConflictError
from warptune_schemas.upkeep import PruneRequest
from warptune_service.store.kernels import Entry, NewKernel, set_best

CAUSE = "may read its sums before they are complete"


def built(folders, races):
    return earlier_bundle(folders.mktemp("build"), *one_row_past_a_fragment(1, "bfloat16"), races=races)


@pytest.fixture(scope="module")
def racing(tmp_path_factory):
    return built(tmp_path_factory, races=True)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return built(tmp_path_factory, races=False)


def serve(server, bundle, *, pinned=False):
    record = bundle.manifest.record
    server.add_worker(H100)
    server.service.store.kernels.add(NewKernel(Entry(record), pack_bundle(bundle.manifest, bundle.files)))
    with server.service.store.database.write() as connection:
        set_best(connection, record, pinned=pinned, trials_given=0)
    return record


def renamed(bundle, kernel_id):
    record = bundle.manifest.record.model_copy(update={"id": kernel_id})
    return Bundle(bundle.manifest.model_copy(update={"record": record}), bundle.files)


def best(server, record, **options):
    workload = record.workload.model_dump(mode="json")
    return server.http.post("/v1/best", json={"workload": workload, "arch": "sm_90", **options})


def ask(server, record, **options):
    job = server.service.submit(JobRequest(workload=record.workload, arch="sm_90", **options))
    return server.service.wait(job.id, timeout=60)


@pytest.mark.parametrize("part", ["bundle", "source"])
def test_the_server_keeps_the_record_and_refuses_the_code(server, racing, part):
    record = serve(server, racing)
    answer = server.http.get(f"/v1/kernels/{record.id}/{part}")
    assert answer.status_code == 409 and CAUSE in answer.json()["detail"]
    assert server.service.kernel(record.id) == record
    page = server.http.get(f"/ui/kernels/{record.id}")
    assert page.status_code == 200 and "has a known race" in page.text


@pytest.mark.parametrize("options", [{}, {"seconds": 1e-6}])
def test_a_request_builds_the_same_schedule_again(server, script, racing, options):
    record, script.incumbent_wins = serve(server, racing), True
    job = ask(server, record, **options)
    assert (job.state, job.kind, job.trials_done) == ("succeeded", "revalidate", 1)
    assert job.kernel.id != record.id and job.kernel.schedule == record.schedule
    assert server.http.get(f"/v1/kernels/{job.kernel.id}/bundle").status_code == 200
    assert ask(server, record).kernel == job.kernel and len(script.measured) == 1


def test_so_does_a_batch(server, racing):
    record = serve(server, racing)
    [job] = server.service.submit_batch(BatchRequest(workloads=[record.workload.model_dump()], arch="sm_90"))
    assert server.service.wait(job.id, timeout=60).kernel.id != record.id


def test_a_request_that_cannot_wait_gets_a_prediction(server, script, racing):
    job = ask(server, serve(server, racing), trials=0)
    assert job.kernel.origin == "predicted" and not script.measured


def test_asking_for_the_best_passes_over_it(server, racing):
    record = serve(server, racing)
    answer = best(server, record)
    assert answer.status_code == 404 and "known race; tune it again" in answer.json()["detail"]
    assert best(server, record, predict=True).json()["origin"] == "predicted"


def test_a_pin_stays_and_the_refusal_names_it(server, script, racing):
    record = serve(server, racing, pinned=True)
    with pytest.raises(ConflictError, match="unpin it"):
        ask(server, record)
    with pytest.raises(CheckError, match="unpin it"):
        server.service.bundle(record.id)
    assert best(server, record, predict=True).status_code == 409
    assert server.service.history(record.id).pinned and not script.measured


def test_a_sound_binary_of_the_same_version_is_served_as_it_is(server, script, sound):
    record = serve(server, sound)
    assert ask(server, record).kernel == record and not script.measured
    assert best(server, record).json()["id"] == record.id
    assert "known race" not in server.http.get(f"/ui/kernels/{record.id}").text
    assert server.service.bundle(record.id) == pack_bundle(sound.manifest, sound.files)


def test_standalone_writes_nothing(racing, tmp_path):
    with pytest.raises(CheckError, match=CAUSE):
        write_sources(racing, tmp_path, "kernel")
    assert not list(tmp_path.iterdir())


def test_it_is_never_made_the_best_again(server, racing):
    record = serve(server, racing)
    renewed = ask(server, record).kernel
    for change in (server.service.pin, server.service.rollback):
        with pytest.raises(ConflictError, match="known race"):
            change(record.id)
    assert server.service.history(record.id).best == renewed.id


def test_a_deletion_passes_over_it(server, racing, sound):
    first, _, last = (
        serve(server, renamed(each, str(at) * 16)) for at, each in enumerate([sound, racing, sound])
    )
    assert server.service.delete(last.id).best == first.id


def test_pruning_keeps_the_sound_kernel_before_it(any_database, server, racing, sound):
    first, last = (serve(server, renamed(each, str(at) * 16)) for at, each in enumerate([sound, racing]))
    everything = PruneRequest(older_than="0s")
    assert not server.service.prune(everything).kernels
    assert server.service.rollback(last.id).best == first.id
    assert server.service.prune(everything).kernels == [last.id]


def test_saving_to_a_pack_takes_it_out(racing, sound, tmp_path):
    old, new = (Choice(Kernel(each), spans=((1, 1),), limit=1) for each in (racing, sound))
    path = write_pack(Pack([old]), tmp_path / "model.pack")
    with pytest.warns(UserWarning, match=f"left out of the pack: it {CAUSE}"):
        add_to_pack(path, [replace(new, spans=())])
    assert [each.kernel.record for each in read_pack(path).choices] == [sound.manifest.record]


def test_a_client_refuses_it_from_an_earlier_server_and_in_an_outage(server, racing, tmp_path, monkeypatch):
    monkeypatch.setenv("WARPTUNE_HOME", str(tmp_path / "client"))
    record = serve(server, racing)
    monkeypatch.setattr(server.service, "bundle", server.service.store.kernels.bundle)
    with serving(server.service) as url, RememberingClient(url) as client:
        with pytest.raises(CheckError, match=CAUSE):
            client.bundle(record.id)
        # An earlier client kept it.
        client._keep(record, server.service.bundle(record.id))
    with RememberingClient(url, say=print) as client, pytest.raises(CheckError, match=CAUSE):
        client.bundle(client.submit(JobRequest(workload=record.workload, arch="sm_90")).kernel.id)
