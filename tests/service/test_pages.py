"""The pages in a real browser, with an H100's records and a worker that does as a test says."""

import json
import re

import pytest
from playwright.sync_api import expect
from tests.client import hosting
from tests.client.hosting import submit, watched
from tests.service.scripted import H100, keep, matmul, request, tune, until

from warptune_schemas.job import BatchRequest, JobRequest
from warptune_schemas.problem import UnavailableError
from warptune_service.jobs import searching

PHONE = {"width": 360, "height": 640}
RANGE = {"min": 1, "max": 512}
TIMES = {8: (10.0, 15.0), 64: (12.0, 16.0), 512: (40.0, 36.0)}
# An attribute that an update adds comes last, wherever the server wrote it.
SORTED_HTML = """(live) => {
  const copy = live.cloneNode(true);
  for (const node of copy.querySelectorAll("*"))
    for (const name of node.getAttributeNames().sort())
      node.setAttributeNode(node.removeAttributeNode(node.getAttributeNode(name)));
  return copy.innerHTML;
}"""
CONTRASTS = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (...colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const grounds = (node) =>
    node ? [...grounds(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  return [...document.querySelectorAll(".badge, a, button, .quiet, small, th, .notice")].map((node) => {
    const ratio = light(getComputedStyle(node).color) / light(...grounds(node));
    return [Math.max(ratio, 1 / ratio), node.outerHTML];
  });
}"""


@pytest.fixture
def service(server, monkeypatch):
    # Fitting the shipped trials takes many seconds.
    monkeypatch.setattr(searching, "shipped_archive", lambda arch: "")
    return server.service


@pytest.fixture
def page(browser, service):
    with hosting.serving(service) as url, watched(browser, url) as page:
        yield page


def cells(row):
    return [" ".join(text.split()) for text in row.locator("th, td").all_inner_texts()]


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_any_number_of_running_jobs_can_be_open_at_once(page, server, script):
    script.hold_after(0)
    server.add_worker()
    tabs = [page.context.new_page() for _ in range(7)]
    for m, tab in enumerate(tabs, 1):
        tab.goto(f"/ui/jobs/{server.service.submit(request(m)).id}", timeout=20_000)
    assert page.goto("/ui/kernels", timeout=20_000).ok
    script.resume()
    for tab in tabs:
        expect(tab.locator("#state")).to_have_text("succeeded")


def test_an_update_keeps_the_focus_and_the_scroll(page, server, script):
    script.hold_after(1)
    script.before_trial = lambda *_: None if script.measured else "crashed"
    server.add_worker()
    job = server.service.submit(request(trials=8))
    page.set_viewport_size(PHONE)
    page.goto(f"/ui/jobs/{job.id}")
    table, cancel = page.locator("#failed"), page.get_by_role("button", name="Cancel")
    scrolled = table.evaluate("box => (box.scrollLeft = 20, box.scrollLeft)")
    cancel.focus()
    script.permits.release(2)
    expect(page.locator("#search circle")).to_have_count(2)
    assert table.evaluate("box => box.scrollLeft") == scrolled > 0
    expect(cancel).to_be_focused(timeout=1)

    page.set_viewport_size({"width": 610, "height": 640})
    page.goto("/ui/jobs")
    link = page.get_by_role("link", name=str(job.workload))
    link.focus()
    page.locator("#jobs").evaluate("box => (box.scrollLeft = 50)")
    server.service.submit(request(3))
    expect(page.locator("tbody tr")).to_have_count(2)
    assert page.locator("#jobs").evaluate("box => box.scrollLeft") == 50
    expect(link).to_be_focused(timeout=1)


def test_a_queued_job_starts_when_its_gpu_joins_and_is_set_beside_the_vendor(page, server, script):
    script.hold_after(2)
    page.goto("/")
    submit(page, m="64", n="64", k="64", arch="sm_90", trials="4")
    expect(page.locator("#waiting")).to_contain_text("no worker with sm_90 is connected")
    server.add_worker(H100)
    expect(page.locator("#state")).to_have_text("running")
    expect(page.locator(".key.vendor")).to_have_text("Vendor: 12.5 µs")
    expect(page.locator("#waiting")).to_have_count(0)
    script.resume()
    expect(page.locator(".key.vendor")).to_have_text("cuBLASLt: 12.5 µs")

    [job] = server.service.jobs().items
    times = [trial.latency_us for trial in server.service.trials(job.id).items]
    line_y = middle(page.locator("polyline.vendor"))[1]
    assert [middle(dot)[1] > line_y for dot in page.locator("circle").all()] == [us < 12.5 for us in times]
    expect(page.locator(".stats")).to_contain_text(f"{12.5 / job.kernel.latency_us:.2f}\u00d7")
    expect(page.locator("#final")).to_contain_text(
        f"took {min(times):.1f} µs, and the kernel takes {job.kernel.latency_us:.1f} µs. A trial is a brief"
    )
    # What was updated piece by piece is what a fresh load gives.
    updated = page.locator("#live").evaluate(SORTED_HTML)
    page.reload()
    assert page.locator("#live").evaluate(SORTED_HTML) == updated

    script.incumbent_wins = True
    page.goto(f"/ui/jobs/{server.service.submit(JobRequest(workload=job.workload, trials=2, force=True)).id}")
    expect(page.locator("#final")).to_contain_text("The kernel was stored before this job")


def test_a_gpu_kernel_is_drawn_under_its_roofline(page, service):
    record = keep(service, matmul(4096, n=4096, k=4096, dtype="float16"), (200.0, 180.0))
    page.goto(f"/ui/kernels/{record.id}")
    expect(page.locator(".stats")).to_contain_text("687 TFLOP/s")
    expect(page.locator(".stats")).to_contain_text("0.90\u00d7 the vendor wins")
    expect(page.locator("#roofline figcaption")).to_contain_text("of the compute roof")
    ours, theirs = middle(page.locator("circle.kernel")), middle(page.locator("circle.rival"))
    assert ours[0] == pytest.approx(theirs[0], abs=0.1)
    assert page.locator("polyline.roof").bounding_box()["y"] < theirs[1] < ours[1]
    expect(page.locator("pre.source")).to_have_text("; scripted")


def test_a_range_is_plotted_against_its_size_and_listed_at_its_largest(page, service):
    record = keep(service, matmul(RANGE), TIMES)
    service.submit(JobRequest(workload=record.workload))
    page.goto("/ui/jobs")
    assert cells(page.locator("tbody tr"))[2:4] == ["40.0 at m = 512", "0.90\u00d7"]
    page.goto(f"/ui/kernels/{record.id}")
    ours, theirs = (
        list(map(middle, page.locator(f"#sizes .{k}:is(circle)").all())) for k in ("kernel", "rival")
    )
    assert [a[1] > b[1] for a, b in zip(ours, theirs, strict=True)] == [True, True, False]
    assert ours[1][0] - ours[0][0] == pytest.approx(ours[2][0] - ours[1][0], abs=1)
    assert cells(page.locator("#buckets tbody tr").nth(1))[:3] == ["9 to 64", "12.0", "1.33\u00d7"]


def test_the_served_kernel_is_marked_and_a_replaced_one_leads_to_it(page, service):
    old, new = (keep(service, matmul(), (us, 9.0)) for us in (5.0, 4.0))
    page.goto("/ui/kernels")
    expect(page.locator("tbody .badge")).to_have_text(["served", "not served"])
    page.goto(f"/ui/kernels/{old.id}")
    expect(page.locator("#successor")).to_contain_text("has been replaced")
    page.locator("#successor a").click()
    expect(page.locator("h1 .badge")).to_have_text("served")
    assert page.url.endswith(new.id) and not page.locator("#successor").count()
    service.pin(old.id)
    page.reload()
    expect(page.locator("#successor")).to_contain_text("an earlier kernel, which is pinned and takes 5.00 µs")


def test_a_list_of_workloads_becomes_a_models_page(page, server, service):
    keep(service, matmul(RANGE), TIMES), keep(service, matmul(), (5.0, 10.0))
    page.goto("/")
    page.get_by_label("Operation").select_option("json")
    layers = [matmul(count=12), {"workload": matmul(RANGE), "names": ["lm_head"]}, matmul(7)]
    submit(page, json=str(layers).replace("'", '"'))
    rows = page.locator("tbody tr")
    expect(rows.last).to_contain_text("queued")
    assert cells(rows.first)[1:] == ["60.0%", "2.00\u00d7", "12", "5.00", "10.0"]
    assert cells(rows.nth(1))[0].endswith("lm_head")
    expect(page.locator(".stats")).to_contain_text(re.compile(r"100 µs.*1\.56.*2 of 3", re.DOTALL))
    page.get_by_label("At m").fill("5")
    page.get_by_role("button", name="Show").click()
    expect(rows.nth(1)).to_contain_text("14.3%")
    server.add_worker(H100)
    expect(page.locator(".stats")).to_contain_text("3 of 3")
    page.get_by_role("link", name="Models").click()
    expect(page.locator("tbody a")).to_have_count(1)


def test_jobs_are_filtered_by_state(page, service):
    service.cancel(service.submit(request(1)).id), service.submit(request(2))
    page.goto("/ui/jobs")
    page.get_by_role("link", name="cancelled 1").click()
    expect(page.locator("tbody a")).to_have_text(["matmul 1x64x64 int8"])
    page.get_by_role("link", name="failed 0").click()
    expect(page.locator("#live")).to_contain_text("No job is in this state")


def test_a_forms_error_is_shown_at_its_field_until_that_is_mended(page, service):
    page.set_viewport_size(PHONE)
    page.goto("/")
    alert = page.get_by_role("alert")
    submit(page, epilogue="rleu")
    expect(alert).to_contain_text("not 'rleu'")
    for each in (alert, page.locator("[name=epilogue][aria-invalid]:focus")):
        expect(each).to_be_in_viewport(ratio=0.99)
    page.get_by_label("Epilogue").fill("relu")
    expect(alert).to_be_hidden()
    page.get_by_label("Operation").select_option("matmul_chain")
    for widths, text in [
        ("64", "widths: must have at least 2 items, not 1"),
        ("64, ?", "widths: must be a whole"),
    ]:
        submit(page, widths=widths)
        expect(alert).to_have_text(re.compile(f"^{text}[^\n]*$"))
    page.get_by_label("Operation").select_option("json")
    for text, cause in [
        ('{"op": "matmul", "m": 8, "m": 9, "n": 8, "k": 8, "dtype": "int8"}', "'m' is given twice"),
        ('{"op": "matmul", "m": 8, "n": 8, "k": 8, "dtype": "fp16", "epilogue": "relu"}', "must be a list"),
        ('{"op": ', "The workload is not valid JSON"),
    ]:
        submit(page, json=text)
        expect(alert).to_contain_text(cause)
    assert not service.jobs().items


def marked(page):
    return sorted(page.locator("[aria-invalid]").evaluate_all("fields => fields.map((each) => each.name)"))


def test_each_error_marks_its_own_fields_and_goes_when_one_of_them_changes(page, service):
    alerts = page.get_by_role("alert")
    for op, fields, names, start in [
        ("matmul", {"m": "1..8", "sizes": "9"}, ["sizes"], "sizes: must lie in 1..8"),
        ("matmul", {"sizes": "0"}, ["sizes"], "sizes: must be greater"),
        ("matmul", {"m": "9..2"}, ["m"], "m: min (9) is above"),
        ("matmul", {"n": "7", "epilogue": "swiglu"}, ["epilogue", "n"], "a gate halves"),
        ("matmul", {"m": "900000000", "n": "900000000"}, ["k", "m", "n"], ""),
        ("conv2d", {"groups": "5"}, ["groups", "in_channels"], "groups (5) does not divide"),
        ("conv2d", {"height": "2"}, ["height", "kernel", "padding"], "kernel spans 3 pixels"),
        ("conv2d", {"stride": "0"}, ["stride"], "stride: must be greater"),
    ]:
        page.goto("/ui/jobs"), page.goto("/")
        page.get_by_label("Operation").select_option(op)
        submit(page, **fields)
        expect(alerts).to_have_text([re.compile(f"^{re.escape(start)}")])
        assert marked(page) == names
    submit(page, width="x", trials="-1")
    expect(alerts).to_have_count(3)
    page.get_by_label("Stride").fill("2")
    expect(alerts).to_have_text([re.compile("^width: "), re.compile("^trials: ")])
    assert marked(page) == ["trials", "width"]


def test_a_whole_request_is_taken_as_json_with_the_forms_options(page, service):
    for body, title in [
        ({"name": "tiny", "workloads": [matmul(1), matmul(2)]}, "tiny"),
        ({"workload": matmul(3), "force": True}, "matmul 3x64x64"),
    ]:
        page.goto("/")
        page.get_by_label("Operation").select_option("json")
        submit(page, json=f" {json.dumps(body)}\n", trials="5")
        expect(page.locator("h1")).to_contain_text(title)
    assert [(job.trials, job.force) for job in service.jobs().items] == [(5, True), (5, False), (5, False)]
    page.go_back()
    page.get_by_label("Retune").check()
    submit(page)
    expect(page.get_by_role("alert")).to_have_text("force: is given in the JSON too")


def test_a_click_is_not_lost_while_the_scripts_load(page, service):
    def slowly(route):
        page.wait_for_timeout(1000)
        route.continue_()

    job = service.submit(JobRequest(workload=matmul(2), arch="sm_90"))
    page.route("**/api.js", slowly)
    page.goto(f"/ui/jobs/{job.id}", wait_until="commit")
    page.get_by_role("button", name="Cancel").click()
    assert service.wait(job.id, timeout=20).state == "cancelled"


def test_a_models_page_says_why_it_waits_refuses_a_foreign_size_and_cancels(page, service):
    batch = BatchRequest(workloads=[matmul(RANGE), matmul(2)], arch="sm_90")
    service.submit_batch(batch)
    page.goto(f"/ui/models/{service.add_model(batch).id}")
    expect(page.locator("#waiting-1")).to_contain_text("2 jobs are queued: no worker with sm_90 is connected")
    page.get_by_label("At m").fill("513")
    page.get_by_role("button", name="Show").click()
    expect(page.get_by_role("alert")).to_contain_text("The size must lie in 1..512, and 513 does not")
    page.get_by_role("button", name="Cancel its jobs").click()
    expect(page.locator("tbody .badge")).to_have_text(["cancelled"] * 2)
    expect(page.locator("#waiting-1, [data-cancel]")).to_have_count(0)


def test_a_resubmitted_job_shows_the_trials_that_it_reuses(page, server, service, script):
    server.add_worker()
    ranged = JobRequest(workload=matmul({"min": 1, "max": 2}), arch="cpu", trials=12)
    script.hold_after(9)
    first = service.submit(ranged)
    until(lambda: service.job(first.id).trials_done == 9)
    service.cancel(first.id)
    earlier = [trial.latency_us for trial in service.trials(first.id).items if trial.workload.max_size == 2]
    page.goto(f"/ui/jobs/{service.submit(ranged).id}")
    expect(page.locator("#search circle.reused")).to_have_count(len(earlier))
    expect(page.locator(".stats")).to_contain_text(
        re.compile(rf"{min(earlier):.1f} µs.*Reused trials\s*9", re.DOTALL)
    )
    expect(page.locator("#fastest td").first).to_have_text(f"{min(earlier):.1f}reused")
    script.resume()
    least = until(lambda: (job := service.jobs().items[0]).done and job).best_latency_us
    expect(page.locator("#final")).to_contain_text(f"The best trial took {least:.1f} µs")
    page.goto(f"/ui/jobs/{first.id}")
    expect(page.locator("#search circle")).to_have_count(len(earlier))


def test_a_retune_shows_the_old_kernels_time_from_the_same_contest(page, server, service, script):
    server.add_worker()
    old, script.incumbent_us = tune(service), 131.0
    new = tune(service, force=True)
    page.goto(f"/ui/jobs/{old.id}")
    expect(page.locator("#successor")).to_contain_text(
        "In the same contest, this kernel's schedule took 131 µs"
    )
    page.goto(f"/ui/kernels/{new.kernel.id}")
    expect(page.locator("#incumbent")).to_contain_text("whose schedule took 131 µs in the same contest")
    expect(page.locator(".list tbody tr").first).to_contain_text("against 131")


def test_going_back_finds_the_form_as_it_was_left(page, service):
    page.goto("/")
    page.get_by_label("Operation").select_option("conv2d")
    submit(page, batch="1..4", height="9", epilogue="bias, swiglu", sizes="2", trials="3")
    expect(page.locator("h1")).to_contain_text("conv2d [1..4]x9x56 64->64 float16 kernel=3 bias+swiglu")
    page.go_back()
    for name, text in {"op": "conv2d", "batch": "1..4", "height": "9", "sizes": "2", "trials": "3"}.items():
        expect(page.locator(f"[name={name}]:enabled")).to_have_value(text)
    page.get_by_label("Operation").select_option("matmul")
    page.get_by_label("Batch-invariant").check()
    submit(page, sizes="")
    expect(page.locator("h1")).to_contain_text("matmul 260x1024x1024 float16 batch_invariant bias+swiglu")


def test_faults_are_told_in_plain_words(page, service):
    for path, status, text in [
        ("/ui/nothing", 404, "there is no page at /ui/nothing"),
        ("/ui/models/0", 404, "there is no model"),
        ("/ui/jobs?state=done", 422, "state: must be 'queued'"),
    ]:
        assert page.goto(path).status == status
        expect(page.get_by_role("alert")).to_contain_text(text)
    page.goto("/ui")
    page.context.set_offline(True)
    submit(page)
    expect(page.get_by_role("alert")).to_have_text("The server is not answering.")
    expect(page.get_by_role("status")).to_contain_text("out of date")
    page.context.set_offline(False)
    expect(page.get_by_role("status")).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_no_page_keeps_an_error_once_the_server_is_back(page, service, monkeypatch):
    page.goto(f"/ui/jobs/{service.submit(request(3)).id}")
    page.context.set_offline(True)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was cancelled")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()

    def away(*_):
        raise UnavailableError("the database is not answering")

    record = keep(service, matmul(), (1.0, None))
    for method, place in [("source", "pre.source"), ("kernel", "#cause")]:
        with monkeypatch.context() as patch:
            patch.setattr(service, method, away)
            page.goto(f"/ui/kernels/{record.id}")
            expect(page.locator(place)).to_contain_text("not answering")
        expect(page.locator("pre.source")).to_have_text("; scripted")


def test_every_page_fits_a_phone_and_can_be_read(page, server, service, script):
    server.add_worker()
    script.before_trial = lambda *_: None if script.measured else "crashed"
    job, record = tune(service), keep(service, matmul(RANGE, epilogue=["bias"] * 9, dtype="fp16"), TIMES)
    script.hold_after(0)
    service.submit(request(2)), service.cancel(service.submit(request(3)).id)
    model = service.add_model(BatchRequest(workloads=[{"workload": record.workload, "names": ["x" * 90]}]))
    paths = ["", "ui/jobs", "ui/kernels", "ui/models", "ui/workers"]
    page.set_viewport_size(PHONE)
    for path in [*paths, f"ui/jobs/{job.id}", f"ui/kernels/{record.id}", f"ui/models/{model.id}"]:
        page.goto(f"/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], path
        for figure in page.locator("figure").all():
            assert figure.evaluate("box => box.scrollWidth <= box.clientWidth"), path
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            assert [each for each in page.evaluate(CONTRASTS) if each[0] < 4.5] == []
