"""The pages, in a real browser."""

import httpx
import pytest
from playwright.sync_api import expect
from tests.client.hosting import serving, submit, watched

import warptune
from warptune_schemas.job import JobRequest
from warptune_schemas.trial import Trial, Vendor
from warptune_service.service import Service
from warptune_service.settings import Settings
from warptune_service.web import charts

MARKUP = '"><img src=x onerror=alert(1)><b id=injected>'


@pytest.fixture
def page(browser, url):
    with watched(browser, url) as page:
        yield page


def test_a_workload_goes_from_the_form_through_a_live_job_to_a_download(page):
    page.goto("/")
    page.get_by_label("Operation").select_option("conv2d")
    submit(
        page,
        height="9",
        width="9",
        in_channels="3",
        kernel="3x1",
        epilogue="bias, relu",
        arch="cpu",
        trials="4",
    )
    expect(page.locator("h1")).to_contain_text("conv2d 1x9x9 3->64 float16 kernel=(3,1) bias+relu")
    page.evaluate("window.stayed = true")
    expect(page.locator("#state")).to_have_text("succeeded")
    expect(page.locator("#search circle")).to_have_count(4)
    assert page.evaluate("window.stayed")

    page.get_by_role("link", name="Open the kernel").click()
    expect(page.locator(".facts")).to_contain_text("Passed: reference")
    expect(page.locator("#roofline circle")).to_be_visible()
    expect(page.locator(".source")).to_contain_text("define ")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the bundle").click()
    assert page.url.endswith(warptune.load(download.value.path()).record.id)


def test_the_form_takes_quantised_weights(page):
    page.goto("/")
    submit(page, m="4", n="10", k="40", group_size="32", arch="cpu", trials="1")
    expect(page.get_by_role("alert")).to_contain_text("group_size needs a weight_dtype")
    page.get_by_label("Weight dtype").select_option("uint4")
    submit(page)
    expect(page.locator("#state")).to_have_text("succeeded")
    page.get_by_role("link", name="Open the kernel").click()
    expect(page.locator("h1")).to_contain_text("matmul 4x10x40 float16 weights=uint4 group=32")
    expect(page.locator("#roofline circle")).to_be_visible()


def test_the_form_takes_an_expert_layer(page):
    page.goto("/")
    page.get_by_label("Operation").select_option("moe")
    sizes = {"m": "3", "experts": "4", "top_k": "5", "hidden": "16", "intermediate": "8"}
    submit(page, **sizes, gate_up_epilogue="bias + geglu", arch="cpu", trials="1")
    expect(page.get_by_role("alert")).to_contain_text("top_k (5) is above experts")
    submit(page, top_k="2")
    expect(page.locator("#state")).to_have_text("succeeded", timeout=120_000)
    page.get_by_role("link", name="Open the kernel").click()
    expect(page.locator("h1")).to_contain_text("moe 3x16x8 float16 experts=4 top_k=2 gate_up=bias+geglu")
    expect(page.locator("#roofline circle")).to_be_visible()


@pytest.mark.parametrize(
    ("op", "sides"), [("attention", ("queries", "keys")), ("conv2d_dgrad", ("height", "width"))]
)
def test_the_form_limits_the_product_of_ranges(page, op, sides):
    page.goto("/")
    page.get_by_label("Operation").select_option(op)
    submit(page, **dict.fromkeys(sides, "3..99999"), arch="cpu", trials="0")
    expect(page.get_by_role("alert")).to_contain_text("limit it with size")
    submit(page, size="9..20")
    expect(page.locator("h1")).to_contain_text("size=[9..20]")


def test_a_running_job_can_be_cancelled(page, service):
    workload = {"op": "matmul", "m": 300, "n": 300, "k": 300, "dtype": "int8"}
    job = service.submit(JobRequest(workload=workload, arch="cpu", trials=500))
    page.goto(f"/ui/jobs/{job.id}")
    expect(page.locator("#search circle").first).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#state")).to_have_text("cancelled")


def test_kernels_can_be_searched_and_workers_are_listed(page, kernel_for):
    record = kernel_for(m={"min": 2, "max": 8}, n=6, k=7, dtype="bfloat16", epilogue=["bias"]).record
    kernel_for(m=5, n=6, k=7, dtype="int8")
    page.goto("/ui/kernels")
    page.get_by_role("searchbox").fill("x6x7 bias")
    page.get_by_role("button", name="Search").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name=str(record.workload)).click()
    expect(page.locator("#buckets tbody th").first).to_contain_text("2")
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("tbody")).to_contain_text("idle")


def test_a_users_text_stays_text(page):
    page.goto("/")
    submit(page, m=MARKUP)
    expect(page.get_by_role("alert")).to_contain_text("m: must be a whole number, not '\"><img src=x")
    assert page.locator("main img").count() == 0
    for path, status in [("/ui/kernels?q=", 200), ("/ui/kernels?arch=", 422), ("/ui/jobs/", 404)]:
        assert page.goto(path + MARKUP).status == status
        assert page.locator("main img, #injected").count() == 0
    page.goto(f"/ui/kernels?q={MARKUP}")
    expect(page.get_by_role("searchbox")).to_have_value(MARKUP)


def test_the_pages_work_behind_a_token(browser, tmp_path):
    with Service(Settings(home=tmp_path, require_token=True)) as service, serving(service) as url:
        assert httpx.get(url, trust_env=False).status_code == 401
        login = {"username": "", "password": service.create_token("tune")}
        with browser.new_context(http_credentials=login) as context:
            page = context.new_page()
            assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
            submit(page, arch="cpu", trials="0")
            expect(page.locator(".stats")).to_contain_text("neither run nor checked")


def test_the_charts_put_each_figure_in_its_place(kernel_for):
    record = kernel_for(m=5, n=6, k=7, dtype="int8").record
    common = {"workload": record.workload, "schedule": {}, "device": record.hardware, "template_version": 1}
    trials = [Trial(**common, status="ok" if us else "crashed", latency_us=us) for us in (8, None, 9, 4, 5)]
    chart = charts.search_chart(trials, planned=0, vendor_us=2)
    assert (chart.best, chart.failures) == ([(1, 8), (4, 8), (4, 4), (5, 4)], [2])
    assert charts.TOP < chart.y.at(9) < chart.y.at(4) < chart.y.at(2) < charts.BOTTOM

    vendor = Vendor(library="cuBLASLt", latency_us=2 * record.latency_us, speedup=2)
    roofline = charts.roofline(record.model_copy(update={"vendor": vendor}))
    assert roofline.kernel == (2 * 5 * 6 * 7 / (35 + 42 + 120), record.tflops)
    assert roofline.vendor[1] == pytest.approx(record.tflops / 2) and roofline.is_memory_bound
