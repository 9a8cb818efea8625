import io
import os
import socket

import httpx
import numpy as np
import pytest

import warptune
from warptune.jobs import tune_all
from warptune_schemas.job import BatchRequest, JobOptions, JobRequest
from warptune_schemas.workload import parse_workload
from warptune_service import proxies
from warptune_service.fleet import worker
from warptune_service.proxies import proxy_for

WORKLOAD = {"op": "matmul", "m": 9, "n": 10, "k": 11, "dtype": "int8"}


def test_tune_goes_to_the_named_server_which_keeps_the_kernel(remote, client, tmp_path):
    kernel = warptune.tune(WORKLOAD, trials=2, arch="cpu")
    assert kernel(np.ones((9, 11), np.int8), np.ones((10, 11), np.int8)).tolist() == [[11] * 10] * 9
    assert client.best(WORKLOAD, arch="cpu") == kernel.record
    assert client.load(kernel.record.id).record == kernel.record
    assert [path.name for path in (tmp_path / "home").iterdir()] == ["fetched"]


def test_events_give_each_trial_once(client):
    job = client.submit(JobRequest(workload=WORKLOAD | {"m": 40}, trials=3, arch="cpu"))
    events = list(client.events(job.id))
    assert [trial for event in events for trial in event.new_trials] == client.trials(job.id).items
    assert (events[-1].trials_done, client.wait(job.id).state) == (3, "succeeded")


def test_a_listing_is_a_batch_whose_options_reach_every_job(client, tmp_path):
    (tmp_path / "model.csv").write_text(
        "name,group,count,m,n,k,dtype\nup,mlp,2,3,10,11,int8\n,,,4,10,11,int8"
    )
    listing = warptune.workloads(tmp_path / "model.csv")
    jobs = client.submit_batch(BatchRequest(workloads=listing.to_json(), trials=1, arch="cpu", force=True))
    assert [(job.workload.m, job.trials, job.force) for job in jobs] == [(3, 1, True), (4, 1, True)]
    assert {client.wait(job.id).state for job in jobs} == {"succeeded"}


def test_refusals_carry_the_cause_and_the_status(client):
    with pytest.raises(warptune.InvalidWorkloadError, match="m: must be greater"):
        client.tune(WORKLOAD | {"m": 0})
    with pytest.raises(warptune.ServerError, match="memory") as refusal:
        client.tune(WORKLOAD | {"m": 10**9, "n": 10**9}, arch="cpu")
    assert refusal.value.status == 422
    with pytest.raises(warptune.ServerError) as refusal:
        client.kernel("a?b")
    assert refusal.value.status == 404


def test_a_server_that_is_away_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(warptune.ServerError, match=f"cannot reach the server at http://{address}"):
            warptune.Client(address).tune(WORKLOAD, arch="cpu")


@pytest.mark.parametrize("follow", [lambda c, job: c.wait(job), lambda c, job: list(c.events(job))[-1]])
def test_waiting_outlasts_a_lost_connection(client, monkeypatch, follow):
    job = client.submit(JobRequest(workload=WORKLOAD, trials=2, arch="cpu"))
    send, faults = httpx.Client.send, [httpx.ReadError("reset")]

    def flaky(*args, **kwargs):
        if faults:
            raise faults.pop()
        return send(*args, **kwargs)

    monkeypatch.setattr(httpx.Client, "send", flaky)
    assert (follow(client, job.id).state, faults) == ("succeeded", [])


@pytest.mark.parametrize("option", [{"trials": -1}, {"seconds": 0}, {"arch": "volta"}])
def test_a_bad_option_raises_our_error_and_is_named(client, option):
    workload = {"op": "matmul", "m": 1, "n": 1, "k": 1, "dtype": "int8"}
    for call in (warptune.tune, client.tune, client.best):
        with pytest.raises(warptune.WarptuneError, match=f"^{next(iter(option))}: "):
            call(workload, **option)


def test_sizes_reach_the_job_from_every_entry(remote, client, command, tmp_path):
    def ranged(n, top=4):
        return parse_workload(WORKLOAD | {"m": {"min": 1, "max": top}, "n": n})

    options = {"trials": 0, "arch": "cpu"}
    warptune.tune(ranged(1), sizes=[2], **options)
    client.tune(ranged(2), sizes=(3, 1), **options)
    mixed = [ranged(3), ranged(4, top=2), parse_workload(WORKLOAD | {"n": 5}), ranged(6)]
    tune_all(client, mixed, JobOptions(sizes=[2, 4], **options), sizes={ranged(6): [3]})
    client.submit_batch(
        BatchRequest(workloads=[ranged(7).model_dump(), WORKLOAD | {"n": 8}], sizes=[4], **options)
    )
    assert (
        command("tune matmul --m 1..4 --n 9 --k 11 --dtype int8 --trials 0 --arch cpu --sizes 4,2").status
        == 0
    )
    found = {job.workload.n: job.sizes for job in client.jobs(limit=9).items}
    assert found == {1: [2], 2: [1, 3], 3: [2, 4], 4: [2], 5: None, 6: [3], 7: [4], 8: None, 9: [2, 4]}
    for sizes in ({"options": JobOptions(sizes=[5])}, {"options": JobOptions(), "sizes": {ranged(1): [5]}}):
        with pytest.raises(warptune.WarptuneError, match=r"^sizes: must lie in 1\.\.4, and 5"):
            tune_all(client, [ranged(1)], **sizes)


@pytest.mark.parametrize(("name", "value"), [("ALL_PROXY", "socks5://127.0.0.1:1"), ("NO_PROXY", "fd00::/8")])
def test_no_proxy_setting_keeps_a_client_from_loopback(url, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with warptune.Client(url) as client:
        assert client.workers()


def test_a_proxy_is_chosen_as_the_environment_says(monkeypatch):
    """Nothing connects."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:2")
    monkeypatch.setenv("NO_PROXY", "2001:db8::/32, 192.0.2.0/24,.near.example,port.example:81")
    for near in ("127.0.0.2", "[2001:db8::1]:80", "192.0.2.7", "a.near.example", "port.example:81"):
        assert proxy_for(httpx.URL(f"http://{near}")) is None
    assert proxy_for(httpx.URL("http://port.example")) == "socks5://127.0.0.1:1"
    assert proxy_for(httpx.URL("https://far.example")) == "http://127.0.0.1:2"
    warptune.Client("far.example").close()
    monkeypatch.setenv("ALL_PROXY", "socks4://127.0.0.1:1")
    with pytest.raises(warptune.WarptuneError, match="ALL_PROXY: must be"):
        warptune.Client("far.example")


def test_an_import_is_streamed_and_a_long_line_stops_it(url, service):
    with warptune.Client(url, service.create_token("admin")) as client:
        lines = [line.encode() for line in client.export_lines()]
        assert client.import_lines(lines).skipped == len(lines) - 2
        with pytest.raises(warptune.ServerError, match="line 2: Invalid JSON"):
            client.import_lines([lines[0], *[b"x" * 1000] * 10_000])
        with pytest.raises(warptune.WarptuneError, match="line 101: a line is limited"):
            client.import_lines(io.BytesIO(lines[0] + b"\n" * 99 + bytes(2**22)))


def test_a_token_leaves_the_host_only_over_tls_unless_the_user_opts_in(monkeypatch, command):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("nothing may connect"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("nothing may be looked up"))
    exposed = [("far.example", "wt_1"), ("HTTP://192.0.2.1:80", "wt_1"), ("http://:wt_1@far.example", None)]
    for url, token in exposed:
        with pytest.raises(warptune.WarptuneError, match=r"unencrypted to .*WARPTUNE_ALLOW_HTTP=1"):
            warptune.Client(url, token)
    for url in ("https://far.example", "localhost:1", "http://127.0.0.2", "http://[::1]:1"):
        warptune.Client(url, "wt_1").close()
    monkeypatch.setenv("WARPTUNE_TOKEN", "wt_1")
    for line in ("worker", "jobs", "tune matmul --m 1 --n 1 --k 1 --dtype int8"):
        ran = command(f"{line} --server far.example")
        assert ran.status == 2 and "WARPTUNE_ALLOW_HTTP=1" in ran.err and "wt_1" not in ran.err
    monkeypatch.setenv("WARPTUNE_ALLOW_HTTP", "1")
    for url, token in exposed:
        warptune.Client(url, token).close()


def test_a_servers_own_worker_needs_no_opt_in_and_uses_no_proxy(monkeypatch):
    """Nothing connects."""
    monkeypatch.setattr(proxies, "proxy_for", lambda url: pytest.fail("the token would leave the host"))
    assert (
        worker._http_client("http://192.0.2.1", "wt_1", True, beside_server=True).base_url.host == "192.0.2.1"
    )
