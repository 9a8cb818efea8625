"""Each format beside vLLM's own kernels, on a GPU. It needs vLLM in the tests' own environment."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tests.client.conftest import service, url  # noqa: F401
from tests.vllm import checkpoints
from tests.vllm.running import error_of, run_engines, tune

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

MODELS = {
    "plain": ("experts", None), "desc-act": ("dense", "desc-act"), "uint8": ("dense", "uint8"),
    **{form: ("experts", form) for form in checkpoints.FOR_EXPERTS},
}  # fmt: skip
ROUNDED_INPUTS = {"fp8": 0.12, "int8": 0.04, "fp8-static": 0.12, "fp8-blocks": 0.12}
SIZES = {"head_dim": 64, "hidden_size": 256, "initializer_range": 0.05}
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [4, 16]}}


@pytest.fixture(scope="module")
def results(tmp_path_factory, url):  # noqa: F811
    pytest.importorskip("vllm")
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        checkpoints.write(folder / name, *model, **SIZES)
    checkpoints.write(folder / "other", *MODELS["gptq"], seed=1, **SIZES)
    checkpoints.write_adapter(folder / "adapter", folder / "desc-act/twin")
    formats = {name: {"model": folder / name} for name in MODELS}
    adapter = {"model": folder / "desc-act", "options": {"enable_lora": True}, "adapter": folder / "adapter"}
    replaced = {"model": folder / "other", "options": GRAPHS, "replacement": folder / "gptq"}
    compiled = {"fp8": formats.pop("fp8") | {"options": GRAPHS}}
    groups = [*(dict(list(formats.items())[first::2]) for first in (0, 1)), compiled, {"adapter": adapter}]

    def run(at, jobs, **variables):
        return run_engines(
            sys.executable, folder / f"{'ours' if variables else 'theirs'}-{at}", jobs, **variables
        )

    def run_twice():
        return [run(name, {name: replaced}, WARPTUNE_PACK=folder / "pack") for name in ("graphs", "cached")]

    common = [
        "--engine",
        "vllm",
        "--pack",
        folder / "pack",
        "--server",
        url,
        "--sizes",
        "1",
        "--max-rows",
        16,
    ]
    with ThreadPoolExecutor(16) as threads:
        theirs = [threads.submit(run, *each) for each in enumerate(groups)]
        for name in MODELS:
            tune(folder / name, *common)
        twice = threads.submit(run_twice)
        ours = [threads.submit(run, *each, WARPTUNE_PACK=folder / "pack") for each in enumerate(groups)]
    sides = [each.result() for each in ours] + twice.result(), [each.result() for each in theirs]
    return [{name: group for group in side for name in group} for side in sides]


@pytest.mark.parametrize("name", [*MODELS, "adapter", "graphs", "cached"])
def test_logits_agree_with_those_of_vllms_kernels(name, results):
    """The last two replace their weights under CUDA graphs, and the very last loads its compiled graph."""
    own = name if name in results[1] else "gptq"
    ours, theirs = results[0][name][name], results[1][own][own]
    error = error_of(ours, theirs, 1 if name in ROUNDED_INPUTS else None)
    print(f"{name}: error {error:.4f}, {ours['log']}")
    assert ours["coverage"]["served"] and "leaves" not in ours["log"]
    assert error < ROUNDED_INPUTS.get(name, 0.01)
