"""Each format beside vLLM's own kernels, on a GPU. It needs vLLM in the tests' own environment."""

import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from tests.client.conftest import service, url  # noqa: F401
from tests.vllm import checkpoints
from tests.vllm.running import error_of, run_engines, tune

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

MODELS = {
    "plain": ("experts", None), "desc-act": ("dense", "desc-act"), "uint8": ("dense", "uint8"),
    **{form: ("experts", form) for form in checkpoints.FOR_EXPERTS},
    "gptq": ("dense", "gptq"),  # vLLM's own kernels stall on GPTQ experts this small.
}  # fmt: skip
ROUNDED_INPUTS = {"fp8": 0.12, "int8": 0.04, "fp8-static": 0.12, "fp8-blocks": 0.12}
SIZES = {"head_dim": 64, "hidden_size": 256, "initializer_range": 0.05}
TUNING = "--engine", "vllm", "--sizes", 1, "--max-rows", 16
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [4, 16]}}


@pytest.fixture(scope="module")
def results(tmp_path_factory, url):  # noqa: F811
    pytest.importorskip("vllm")
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        checkpoints.write(folder / name, *model, **SIZES)
    checkpoints.write(folder / "other", *MODELS["awq"], seed=1, **SIZES)
    checkpoints.write_adapter(folder / "adapter", folder / "desc-act/twin")
    jobs = {name: {"model": folder / name} for name in MODELS}
    jobs["fp8"]["options"] = GRAPHS
    jobs["adapter"] = jobs["desc-act"] | {"options": {"enable_lora": True}, "adapter": folder / "adapter"}
    replaced = {"model": folder / "other", "options": GRAPHS, "replacement": folder / "awq"}
    pack = {"WARPTUNE_PACK": folder / "pack"}

    def run(side, name, job, after=(), **variables):
        wait(after)
        return run_engines(sys.executable, folder / f"{side}-{name}", {name: job}, **variables)[name]

    # Each engine has a process of its own, so that one that fails or stalls costs only its own test.
    with ThreadPoolExecutor(2 * len(jobs) + 2) as threads:
        theirs = {name: threads.submit(run, "theirs", name, job) for name, job in jobs.items()}
        for name in MODELS:
            tune(folder / name, *TUNING, "--pack", folder / "pack", "--server", url)
        ours = {name: threads.submit(run, "ours", name, job, **pack) for name, job in jobs.items()}
        ours["graphs"] = threads.submit(run, "ours", "graphs", replaced, **pack)
        ours["cached"] = threads.submit(run, "ours", "cached", replaced, [ours["graphs"]], **pack)
        yield {name: (own, theirs.get(name, theirs["awq"])) for name, own in ours.items()}


@pytest.mark.parametrize("name", [*MODELS, "adapter", "graphs", "cached"])
def test_logits_agree_with_those_of_vllms_kernels(name, results):
    """The last two replace their weights under CUDA graphs, and the very last loads its compiled graph."""
    ours, theirs = (each.result() for each in results[name])
    error = error_of(ours, theirs, 1 if name in ROUNDED_INPUTS else None)
    print(f"{name}: error {error:.4f}, {ours['log']}")
    assert ours["coverage"]["served"] and "leaves" not in ours["log"]
    assert error < ROUNDED_INPUTS.get(name, 0.01)
