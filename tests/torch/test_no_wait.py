"""`wait=False` gives predictions and leaves the real jobs to the server, where the model has a page."""

import json
from datetime import UTC, datetime

import pytest
import torch
from tests.client.hosting import serving
from tests.torch.helpers import assert_served, optimize
from torch import nn

import warptune
from warptune.progress import Forecast
from warptune_runtime.torch.pack.file import read_pack
from warptune_schemas.job import Job
from warptune_schemas.workload import parse_workload
from warptune_service.service import Service
from warptune_service.settings import Settings


def matmul(m, n=40):
    return {"op": "matmul", "m": m, "n": n, "k": 24, "dtype": "float16"}


def finish_jobs(client):
    return [client.wait(job.id).state for job in client.jobs().items if not job.done]


def newest_model(client):
    return client.model(client.models().items[0].id)


def test_a_workload_is_predicted_now_and_measured_the_next_time(client):
    assert warptune.tune(matmul(3), trials=2, wait=False).record.origin == "predicted"
    assert client.wait(client.jobs().items[0].id).trials_done == 2
    jobs = client.jobs().items
    assert client.tune(matmul(3), trials=2, wait=False).record.origin == "measured"
    assert client.jobs().items == jobs


def test_without_a_server_nothing_would_go_on_tuning(monkeypatch):
    monkeypatch.delenv("WARPTUNE_SERVER")
    with pytest.raises(warptune.WarptuneError, match=r"wait: .*WARPTUNE_SERVER"):
        warptune.tune(matmul(3), wait=False)


def test_a_model_runs_on_predictions_and_has_a_page(client, tmp_path):
    class Tower(nn.Sequential):
        pass

    model = Tower(nn.Linear(8, 56), nn.Linear(56, 56), nn.Linear(56, 56)).half().eval()
    x = torch.randn(2, 8).half()

    def origins():
        fast = optimize(model, x, trials=1, max_rows=4, wait=False)
        assert_served(fast, model, x)
        pack = read_pack(warptune.torch.save_pack(fast, tmp_path / "tower.pack"))
        return {each.kernel.record.origin for each in pack.choices}

    assert origins() == {"predicted"}
    page = newest_model(client)
    assert page.name == "Tower" and {each.job.trials for each in page.layers} == {1}
    assert sorted((each.count, each.names) for each in page.layers) == [(1, ["0"]), (2, ["1", "2"])]
    assert set(finish_jobs(client)) <= {"succeeded"}
    assert origins() == {"measured"}


@pytest.mark.parametrize(("output", "n"), [("--json", 72), ("--pack model.pack", 80)])
def test_the_command_does_not_wait_and_names_the_page(command, client, tmp_path, output, n):
    listed = [{"workload": matmul(2, n), "count": 3, "names": ["up"]}, matmul(5, n)]
    (tmp_path / "layers.json").write_text(json.dumps(listed))
    ran = command(f"tune layers.json --trials 1 --no-wait {output}")
    page = newest_model(client)
    assert ran.status == 0 and "goes on with 2 jobs" in ran.err and f"/ui/models/{page.id}" in ran.err
    assert sorted((each.count, each.names) for each in page.layers) == [(1, []), (3, ["up"])]
    finish_jobs(client)
    assert "goes on" not in command(f"tune layers.json --trials 1 --no-wait {output}").err


def test_the_caller_is_told_when_no_worker_can_run_its_jobs(command, tmp_path, capsys, monkeypatch):
    with Service(Settings(home=tmp_path / "server"), fleet=True) as service, serving(service) as url:
        ran = command(f"tune matmul --m 2 --n 8 --k 8 --dtype float16 --arch cpu --no-wait --server {url}")
        monkeypatch.setenv("WARPTUNE_SERVER", url)
        warptune.tune(matmul(3), arch="cpu", wait=False)
    remark = "has queued 1 job, but no worker with cpu is connected"
    assert ran.status == 0 and remark in ran.err and remark in capsys.readouterr().err


def test_a_full_queue_does_not_cost_the_predictions(command, tmp_path):
    (tmp_path / "layers.json").write_text(json.dumps([matmul(2), matmul(3)]))
    settings = Settings(home=tmp_path / "server", max_queue=1)
    refusal = pytest.warns(UserWarning, match="refused 1 job: the queue is limited")
    with Service(settings, fleet=True) as service, serving(service) as url, refusal:
        ran = command(f"tune layers.json --arch cpu --no-wait --json --server {url}")
    assert ran.status == 0 and [each["origin"] for each in json.loads(ran.out)] == ["predicted"] * 2


def test_the_time_left_follows_the_pace_and_ignores_stored_kernels():
    workloads = [parse_workload(matmul(m)) for m in (1, 2, 3, {"min": 1, "max": 9})]
    forecast = Forecast(workloads, now=100)

    def update(index, state, **fields):
        known = {"id": "0", "workload": workloads[index], "arch": "cpu", "created_at": datetime.now(UTC)}
        forecast.update(index, Job(**known, state=state, **fields))

    update(0, "succeeded")
    update(1, "running")
    assert forecast.seconds_left(now=101) is None
    update(1, "succeeded")
    assert forecast.seconds_left(now=102) == pytest.approx(22)
    update(3, "running", trials_done=8, trials_planned=8)
    assert forecast.seconds_left(now=112) == pytest.approx(12)
