"""The routes, their errors and their limits."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tests.service.scripted import CPU, keep, matmul, serving, tune, until

from warptune_schemas.bundle import read_bundle
from warptune_schemas.job import BestRequest
from warptune_schemas.workload import parse_workload
from warptune_service import intake
from warptune_service.fleet.joining import versions

JOB = {"workload": matmul(), "trials": 4}
BEST = "/v1/best?op=matmul&m=64&n=64&k=64&dtype=int8"


def refusal(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    return response.json()["detail"]


def test_from_a_request_to_a_bundle(any_database, server):
    http = server.http
    queued = http.post("/v1/jobs?wait=0.05", json=JOB)
    assert (queued.status_code, queued.json()["state"], queued.json()["arch"]) == (202, "queued", "cpu")
    assert "has been measured" in refusal(http.get(BEST), 404)
    server.add_worker()
    job = http.get(queued.headers["location"], params={"wait": 60}).json()
    record, again = job["kernel"], http.post("/v1/jobs", content=json.dumps(JOB))
    assert (job["state"], again.status_code, again.json()) == ("succeeded", 200, job)
    kernel = f"/v1/kernels/{record['id']}"
    assert http.get(BEST).json() == http.post("/v1/best", json={"workload": matmul()}).json() == record
    assert http.get(kernel).json() == record
    assert read_bundle(http.get(f"{kernel}/bundle").content).manifest.record.id == record["id"]
    assert http.get(f"{kernel}/source").text == "; scripted"
    assert http.delete(f"/v1/jobs/{job['id']}").json() == job
    assert [worker["arch"] for worker in http.get("/v1/workers").json()["items"]] == ["cpu"]
    metrics = http.get("/metrics").text
    assert (
        'warptune_jobs{state="succeeded"} 1.0' in metrics
        and 'warptune_trials_total{status="ok"} 4.0' in metrics
    )
    assert 'method="GET",route="/v1/kernels/{kernel_id}",status="200"' in metrics


def test_a_size_with_no_kernel_of_its_own_gets_one_whose_range_holds_it(any_database, server):
    server.add_worker()

    def tuned(**fields):
        job = server.http.post("/v1/jobs?wait=60", json={"workload": matmul() | fields, "trials": 1})
        return job.json()["kernel"]["id"]

    def best(m, more=""):
        return server.http.get(BEST.replace("m=64", f"m={m}") + more).json().get("id")

    ranged, own = tuned(m={"min": 2, "max": 8}), tuned(m=4)
    assert [best(m) for m in (1, 2, 3, 4, 8, 9, "3..5", "3..9")] == [
        None, ranged, ranged, own, ranged, None, ranged, None,
    ]  # fmt: skip
    assert best(3, "&predict=true") == ranged
    assert [best(3, more) for more in ("&epilogue=relu", "&b_layout=kn", "&arch=sm_90")] == [None] * 3
    for kernel in (tuned(m={"min": 3, "max": 4}), ranged):
        server.service.pin(kernel)
        assert best(3) == kernel
        server.service.unpin(kernel)


SPAN = {"min": 4, "max": 8}
IMAGE = {"batch": SPAN, "height": 6, "width": 6, "in_channels": 4, "out_channels": 8, "kernel": 3}
RANGED = {
    "attention": {"batch": SPAN, "heads": 2, "queries": SPAN, "keys": SPAN, "head_dim": 8},
    "conv2d": IMAGE | {"height": SPAN},
    "conv2d_dgrad": IMAGE | {"height": SPAN},
    "conv2d_wgrad": IMAGE,
    "conv3d": IMAGE | {"depth": SPAN},
    "grouped_matmul": {"m": SPAN, "n": 16, "k": 16, "groups": 2},
    "moe": {"m": SPAN, "experts": 4, "top_k": 2, "hidden": 16, "intermediate": 16},
}


def test_every_op_finds_the_range_that_holds_it(service):
    for op, fields in RANGED.items():
        ranged = {"op": op, "dtype": "float16", **fields}
        record = keep(service, ranged, {parse_workload(ranged).max_size: (1.0, None)})
        call = {name: 5 if value is SPAN else value for name, value in ranged.items()}
        assert service.best(BestRequest(workload=call, arch="sm_90")) == record


def test_events_carry_each_trial_once_and_can_resume(server):
    server.add_worker()
    path = server.http.post("/v1/jobs", json=JOB).headers["location"]

    def events(**headers):
        lines = server.http.get(f"{path}/events", headers=headers).text.splitlines()
        return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]

    seen, trials = events(), server.http.get(f"{path}/trials").json()["items"]
    assert [trial for event in seen for trial in event["new_trials"]] == trials
    assert seen[-1]["state"] == "succeeded"
    assert events(**{"Last-Event-ID": str(trials[1]["id"])})[0]["new_trials"] == trials[2:]


def test_lists_are_paged_and_filtered(any_database, server):
    server.add_worker()
    batch = server.http.post(
        "/v1/jobs/batch?wait=60", json={"workloads": [matmul(m) for m in (3, 2, 1)], "trials": 1}
    )
    assert batch.status_code == 200
    for path in ("/v1/jobs", "/v1/kernels"):
        first = server.http.get(path, params={"limit": 2}).json()
        second = server.http.get(path, params={"limit": 2, "cursor": first["next"]}).json()
        assert sorted(item["workload"]["m"] for item in first["items"] + second["items"]) == [1, 2, 3]
        assert second["next"] is None
    for query, count in [
        ("m=2", 1),
        ("dtype=I8&arch=CPU", 3),
        ("q=3x64+int8", 1),
        ("q=%25", 0),
        ("op=conv2d", 0),
    ]:
        assert len(server.http.get(f"/v1/kernels?{query}").json()["items"]) == count, query


def test_a_query_can_spell_any_workload(server):
    server.add_worker()
    conv = "op=conv2d&batch=1&height=8&width=8&in_channels=4&out_channels=4&dtype=fp16"
    fields = dict(pair.split("=") for pair in conv.split("&"))
    for workload, queries in [
        (matmul({"min": 1, "max": 4}), [BEST.replace("m=64", m) for m in ("m=1..4", 'm={"min":1,"max":4}')]),
        (
            fields | {"kernel": [3, 1], "epilogue": ["bias", "relu"]},
            [
                f"/v1/best?{conv}&kernel=3,1&epilogue=bias,relu",
                f"/v1/best?{conv}&kernel=[3,1]&epilogue=bias&epilogue=relu",
            ],
        ),
    ]:
        record = server.http.post("/v1/jobs?wait=60", json={"workload": workload, "trials": 1}).json()[
            "kernel"
        ]
        assert [server.http.get(query).json() for query in queries] == [record, record]


def test_several_devices_get_409(server):
    other = CPU.model_copy(update={"name": "Another processor"})
    for device in (CPU, other):
        server.add_worker(device)
        tune(server.service, device=device.key)
    for response in (server.http.get(BEST), server.http.post("/v1/jobs", json=JOB)):
        assert other.key in refusal(response, 409)
        assert response.json()["devices"] == sorted([CPU.key, other.key])


def test_bad_requests_name_their_cause_and_store_nothing(server):
    def post(body):
        return server.http.post("/v1/jobs", content=body if isinstance(body, bytes) else json.dumps(body))

    for response, status, words in [
        (post({"workload": matmul(0)}), 422, "workload.m: must be greater"),
        (post({"workload": matmul(colour=1)}), 422, "workload.colour: unknown field"),
        (post({"workload": matmul(dtype="float32")}), 422, "tfloat32"),
        (post({"workload": matmul(2**30, n=2**30)}), 422, "memory"),
        (post(JOB | {"trials": 10**6}), 422, "trials: must be less than or equal to 4096"),
        (post(JOB | {"trials": True}), 422, "trials"),
        (post(JOB | {"arch": "sm_70"}), 422, "sm_75"),
        (post(JOB | {"arch": "volta"}), 422, "arch"),
        (post(JOB | {"device": "a\0"}), 422, "device"),
        (post(JOB | {"\ud800": 1}), 422, ""),
        (post(b""), 422, "body"),
        (post(b'{"workload": '), 400, "not valid JSON"),
        (post(b'{"trials": 1, "trials": 2}'), 400, "given twice"),
        (post(b'{"seconds": NaN}'), 400, "NaN"),
        (post(b"\xff"), 400, "not valid JSON"),
        (post(b"[" * 17 + b"]" * 17), 400, "nesting is limited to 16"),
        (post(b"[" * 100_000), 400, "nesting is limited to 16"),
        (post({"workload": matmul() | dict.fromkeys(range(70_000), 0)}), 400, "limited to 64 fields"),
        (post(b" " * (2**20 + 1)), 413, "1048576 bytes"),
        (server.http.post("/v1/jobs", content=iter([b" " * 2**19] * 3)), 413, "1048576 bytes"),
        (server.http.post("/v1/jobs?wait=601", json=JOB), 422, "wait"),
        (server.http.post("/v1/jobs/batch", json=[matmul(), matmul(-1)]), 422, "workloads.1.workload.m"),
        (server.http.get(BEST.replace("k=64", "k=x")), 422, "k: must be a whole number"),
        (server.http.get(BEST + "&m=1"), 422, "m: is given twice"),
        (server.http.get("/v1/jobs?cursor=x"), 422, "cursor"),
        (server.http.get("/v1/jobs/0123456789abcdef/events"), 404, "no job"),
        (server.http.get("/v1/jobs/%00"), 404, "no job"),
        (server.http.get("/v1/kernels/0123456789abcdef/bundle"), 404, "no kernel"),
        (server.http.get("/v1/nothing"), 404, "/v1/nothing"),
    ]:
        assert words in refusal(response, status)
    assert server.http.get("/v1/jobs").json() == {"items": [], "next": None}


def test_a_full_queue_refuses_only_new_jobs(settings, script):
    with serving(settings.model_copy(update={"max_queue": 1})) as server:
        first = server.http.post("/v1/jobs", json=JOB).json()
        assert "limited to 1" in refusal(server.http.post("/v1/jobs", json={"workload": matmul(1)}), 429)
        assert server.http.post("/v1/jobs", json=JOB).json() == first


def test_a_batch_with_no_room_is_refused_before_its_workloads_are_planned(settings, script, monkeypatch):
    with serving(settings.model_copy(update={"max_queue": 2})) as server:
        monkeypatch.setattr(intake, "check_supported", lambda *_: pytest.fail("planned"))
        response = server.http.post("/v1/jobs/batch", json=[matmul(m) for m in (1, 2, 2, 3)])
        assert "no room for 3 more; send fewer" in refusal(response, 429)


@pytest.mark.parametrize("suffix", ["/events", "?wait=60"])
def test_an_open_request_ends_when_its_token_is_revoked(server, suffix):
    path, token = server.http.post("/v1/jobs", json=JOB).headers["location"], server.bearer("read")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(server.http.get, path + suffix, headers=token)
        until(lambda: server.service.signals._listeners)
        server.service.revoke_token(token["Authorization"].split()[1])
        try:
            assert answer.result(timeout=30).status_code == (200 if suffix == "/events" else 401)
        finally:
            server.http.delete(path)


def test_loopback_refuses_other_sites(server):
    for headers in [
        {"Host": "site.example"},
        {"Host": "127.0.0.1.site.example:8000"},
        {"Origin": "http://site.example"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
    ]:
        refusal(server.http.post("/v1/jobs", json=JOB, headers=headers), 403)
        refusal(server.http.get("/v1/jobs", headers=headers), 403)
    for headers in [{"Host": "localhost:8000"}, {"Host": "[::1]:8000"}, {"Origin": "http://localhost:8000"}]:
        assert server.http.get("/v1/jobs", headers=headers).json()["items"] == []


@pytest.mark.parametrize(
    "name", ["Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "Via", "X-Real-IP", "CF-Connecting-IP"]
)
def test_a_request_through_a_proxy_needs_a_token_even_on_loopback(server, name):
    for host in ("127.0.0.1:8000", "tuner.example"):
        headers = {name: "127.0.0.1", "Host": host}
        assert "through a proxy" in refusal(server.http.post("/v1/jobs", json=JOB, headers=headers), 401)
        refusal(server.http.get(BEST, headers=headers), 401)
        assert server.http.get("/healthz", headers=headers).status_code == 200
        assert server.http.get("/v1/jobs", headers=headers | server.bearer("read")).json()["items"] == []


def test_joining_and_administering_need_a_token_even_on_loopback(server):
    for path in ("/v1/workers/join", "/v1/import", "/v1/kernels/0123456789abcdef/rollback"):
        refusal(server.http.post(path), 401)
        refusal(server.http.post(path, headers=server.bearer("tune")), 403)


def test_off_loopback_every_route_but_one_needs_a_token(any_database, settings, script):
    # The test client calls the application directly, so nothing listens on this address.
    with serving(settings.model_copy(update={"host": "0.0.0.0"})) as server:
        http = server.http
        assert http.get("/healthz").status_code == 200
        read = server.bearer("read")
        paths = http.get("/openapi.json", headers=read).json()["paths"]
        for path in {*paths, "/", "/openapi.json"} - {"/healthz"}:
            for method in paths.get(path, ["get"]):
                refusal(http.request(method, path), 401)
        for scope, statuses in [
            ("read", [200, 403]),
            ("tune", [200, 202]),
            ("worker", [403, 403]),
            ("admin", [200, 202]),
        ]:
            headers = server.bearer(scope)
            responses = (
                http.get("/v1/jobs", headers=headers),
                http.post("/v1/jobs", json=JOB, headers=headers),
            )
            assert [response.status_code for response in responses] == statuses, scope
        refusal(http.get(BEST + "&predict=true", headers=read), 403)
        secret = read["Authorization"].split()[1]
        assert http.get("/", headers={"Accept": "text/html"}).headers["www-authenticate"].startswith("Basic")
        browser = {"Authorization": "Basic " + base64.b64encode(f":{secret}".encode()).decode()}
        assert http.get("/", headers=browser).status_code == 200
        server.service.revoke_token(secret)
        assert "revoked" in refusal(http.get("/v1/jobs", headers=read), 401)


@pytest.mark.parametrize("name", ["warptune", "template cpu"])
def test_a_worker_of_another_version_is_refused_with_both(server, name):
    body = {"versions": versions() | {name: "0.0.7"}}
    detail = refusal(server.http.post("/v1/workers/join", json=body, headers=server.bearer("worker")), 409)
    assert f"{name}: the worker has 0.0.7 and the server has {versions()[name]}" in detail


def test_history_pins_and_exchange_have_routes(server):
    server.add_worker()
    http, admin = server.http, server.bearer("admin")
    first, second = tune(server.service).kernel.id, tune(server.service, force=True).kernel.id
    assert http.post(f"/v1/kernels/{second}/rollback", headers=admin).json()["best"] == first
    assert http.get(BEST).json()["id"] == first
    assert http.put(f"/v1/kernels/{second}/pin", headers=admin).json()["pinned"]
    assert (
        http.delete(f"/v1/kernels/{second}/pin", headers=admin).json()
        == http.get(f"/v1/kernels/{first}/history").json()
    )
    report = http.post("/v1/import", content=http.get("/v1/export").content, headers=admin).json()
    assert report == {"kernels": 0, "trials": 0, "skipped": 10}
    assert [job["kind"] for job in http.post("/v1/revalidate", json={"force": True}).json()["items"]] == [
        "revalidate"
    ]


@pytest.mark.parametrize(
    ("m", "sizes", "cause"),
    [
        (64, [64], "a workload with a range"),
        ({"min": 2, "max": 8}, [4, 9], "2..8, and 9"),
        ({"min": 2, "max": 8}, ["x"] * 65, "at most 64 items"),
    ],
)
def test_sizes_must_fit_the_range(server, m, sizes, cause):
    one = server.http.post("/v1/jobs", json={"workload": matmul(m), "sizes": sizes})
    batch = server.http.post("/v1/jobs/batch", json={"workloads": [matmul(m)], "sizes": sizes})
    assert one.status_code == batch.status_code == 422
    assert cause in one.json()["detail"] and cause in batch.json()["detail"]
