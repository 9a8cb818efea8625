"""Real vLLM engines on `cpu`, with a pack and without warptune.

vLLM's ordinary wheel has no quantised kernels for a CPU, so there it runs each checkpoint's plain twin.
"""

import json
import subprocess

import pytest
from tests.client.conftest import service, url  # noqa: F401
from tests.vllm import checkpoints
from tests.vllm.running import error_of, has_same_tokens, python_with, run_engines, tune

from warptune_runtime.torch.frontends.vllm.hooks import TESTED_VERSIONS

pytestmark = pytest.mark.timeout(1200)

NO_NATIVE_OPS = {
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}},
}
MODELS = {
    "dense": ("dense", None), "tied": ("tied", None), "experts": ("experts", None),
    "desc-act": ("dense", "desc-act"), "uint8": ("dense", "uint8"),
    **{form: ("experts", form) for form in checkpoints.FOR_EXPERTS},
}  # fmt: skip
ROUNDED_INPUTS = {"fp8": 0.12, "int8": 0.04, "fp8-static": 0.12, "fp8-blocks": 0.12}
"""With the error that rounding activations to 8 bits causes here. It can change a token."""
TWO_RANKS = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
COMPILED = {"enforce_eager": False, "compilation_config": {"custom_ops": ["none"], "mode": 3}}
STEPS = 3


def job(model, options=(), **own):
    return {"model": model, "options": NO_NATIVE_OPS | dict(options), **own}


@pytest.fixture(scope="module")
def files(tmp_path_factory, url):  # noqa: F811
    folder = tmp_path_factory.mktemp("models")
    common = ["--engine", "vllm", "--pack", folder / "pack", "--arch", "cpu", "--server", url, "--sizes", "1"]
    for name, (family, form) in MODELS.items():
        checkpoints.write(folder / name, family, form, **{"head_dim": 64} if form == "fp8-blocks" else {})
        tune(folder / name, *common, "--max-rows", 4 if form else 32)
    for name in ("dense", "awq"):
        tune(folder / name, *common, "--max-rows", 32, "--tensor-parallel", 2)
    tune(folder / "experts", *common, "--max-rows", 32, "--tensor-parallel", 2, "--expert-parallel")
    for name in ("experts", "gptq", "fp8-static"):
        checkpoints.write(folder / f"other-{name}", *MODELS[name], seed=1)
    checkpoints.write(folder / "unlisted", "dense", intermediate_size=192)
    checkpoints.write_adapter(folder / "adapter", folder / "dense")
    return folder


@pytest.fixture(scope="module", params=TESTED_VERSIONS)
def python(request):
    return python_with(request.param)


@pytest.fixture(scope="module")
def theirs(python, files, tmp_path_factory):
    jobs = {name: job(files / name / ("twin" if form else "")) for name, (_, form) in MODELS.items()}
    jobs["unlisted"] = job(files / "unlisted")
    jobs["adapter"] = job(files / "uint8/twin", {"enable_lora": True}, adapter=files / "adapter")
    return run_engines(python, tmp_path_factory.mktemp("vllm") / "theirs", jobs)


@pytest.fixture(scope="module")
def ours(python, files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    jobs = {name: job(files / name) for name in MODELS} | {
        "compiled": job(files / "gptq", COMPILED),
        "dense-ranks": job(files / "dense", TWO_RANKS),
        "awq-ranks": job(files / "awq", TWO_RANKS),
        "experts-ranks": job(files / "experts", TWO_RANKS | {"enable_expert_parallel": True}),
        "adapter": job(files / "uint8", {"enable_lora": True}, adapter=files / "adapter"),
        "float32": job(files / "dense", {"dtype": "float32"}),
        "unlisted": job(files / "unlisted", environment={"WARPTUNE_RECORD": str(folder / "missed.json")}),
    }
    for name in ("experts", "gptq", "fp8-static"):
        jobs[f"replaced-{name}"] = job(files / f"other-{name}", replacement=files / name)
    results = run_engines(python, folder / "ours", jobs, WARPTUNE_PACK=files / "pack")
    return type(results)(results | {"record": json.loads((folder / "missed.json").read_text())})


def assert_same(result, expected):
    assert has_same_tokens(result, expected)
    assert error_of(result, expected) < 0.01


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_runs_on_a_kernel_and_gives_the_tokens_of_vllm(name, python, ours, theirs):
    if name == "desc-act" and "0.36" in str(python):
        assert "no longer supported" in ours.get(name)["error"]
        return
    if name in ROUNDED_INPUTS:
        assert error_of(ours[name], theirs[name], steps=1) < ROUNDED_INPUTS[name]
    else:
        assert_same(ours[name], theirs[name])
    layers = 9 if MODELS[name][0] == "experts" else 5
    # From 0.36 the router has kernels of its own.
    served = layers - ("GateLinear chooses its own kernel" in ours[name]["log"])
    assert f"serves {served} of {layers} layers, 1 of them with their gate" in ours[name]["log"]
    assert ours[name]["served"] == [served * STEPS]


@pytest.mark.parametrize(("name", "bits"), [("experts", 16), ("gptq", 4.5), ("fp8", 8.3)])
def test_it_holds_one_copy_of_each_weight(name, bits, ours, theirs):
    plain_bytes = 2 * 2 * 128 * 128 + 2**13
    assert ours[name]["weight_bytes"] < theirs[name]["weight_bytes"] * bits / 16 + plain_bytes


def test_it_runs_under_compilation(ours, theirs):
    assert_same(ours["compiled"], theirs["gptq"])
    assert ours["compiled"]["served"] == ours["gptq"]["served"]


def test_a_pack_with_fusions_serves_steps_with_few_tokens(python, url, tmp_path):  # noqa: F811
    forms = {"norms": ("dense", None), "codes": ("dense", "fp8-static")}
    common = [
        "--engine",
        "vllm",
        "--pack",
        tmp_path / "pack",
        "--arch",
        "cpu",
        "--server",
        url,
        "--sizes",
        "1",
    ]
    jobs, in_bfloat16 = {}, {"dtype": "bfloat16", "max_num_batched_tokens": 80}
    for name, form in forms.items():
        checkpoints.write(tmp_path / name, *form, num_hidden_layers=2)
        tune(tmp_path / name, *common, "--max-rows", 32, "--dtype", "bfloat16", "--fuse")
        jobs[name] = job(tmp_path / name, in_bfloat16 | COMPILED, environment={"COMPILE_AS_ON_A_GPU": "1"})
        jobs[f"{name}-apart"] = job(tmp_path / name, in_bfloat16)
    results = run_engines(python, tmp_path / "run", jobs, WARPTUNE_PACK=tmp_path / "pack")
    assert "fuses an RMSNorm" in results["norms"]["log"] and "fuses FP8" in results["codes"]["log"]
    assert "does not use the pack's fusions" in results["norms-apart"]["log"]
    for name, limit in {"norms": 0.02, "codes": ROUNDED_INPUTS["fp8-static"]}.items():
        assert error_of(results[name], results[f"{name}-apart"], steps=1) < limit
        assert results[name]["served"] == results[f"{name}-apart"]["served"]


@pytest.mark.parametrize("name", ["dense", "awq", "experts"])
def test_two_ranks_give_the_tokens_of_one(name, ours, theirs):
    """The first has biases, the second splits every expert, and the third deals out whole experts."""
    assert_same(ours[f"{name}-ranks"], theirs[name])
    assert ours[f"{name}-ranks"]["served"] == ours[name]["served"] * 2


def test_an_adapter_adds_to_a_layer_before_its_gate(ours, theirs):
    assert_same(ours["adapter"], theirs["adapter"])
    assert error_of(ours["adapter"], ours["uint8"], steps=1) > 0.1
    assert "serves 5 of 5 layers, 0 of them with their gate" in ours["adapter"]["log"]
    assert ours["adapter"]["served"] == [5 * STEPS]


@pytest.mark.parametrize("name", ["experts", "gptq", "fp8-static"])
def test_weights_that_are_replaced_in_a_running_engine_are_used(name, ours):
    assert ours[f"replaced-{name}"]["logits"] == ours[name]["logits"]
    assert ours[f"replaced-{name}"]["served"] == ours[name]["served"]


def test_layers_with_no_kernel_stay_with_vllm_and_are_recorded(ours, theirs):
    assert_same(ours["unlisted"], theirs["unlisted"])
    assert "serves 3 of 5 layers" in ours["unlisted"]["log"]
    assert "down_proj to vLLM: the pack has no kernel for matmul" in ours["unlisted"]["log"]
    recorded = {
        (each["workload"]["n"], each["workload"]["k"], *each["workload"]["epilogue"])
        for each in ours["record"]
    }
    assert recorded == {(384, 128, "bias", "swiglu"), (384, 128, "bias"), (128, 192, "bias")}


def test_workers_on_other_hosts_are_told_of_the_pack(ours):
    assert "WARPTUNE_PACK" in ours["dense"]["copied_by_ray"]


def test_float32_is_not_rounded(ours):
    assert "serves 0 of 5 layers" in ours["float32"]["log"]
    assert "and 4 more to vLLM: its dtype is float32" in ours["float32"]["log"]


def test_it_does_nothing_unless_it_is_asked(theirs):
    assert not any(".torch" in name for name in theirs["dense"]["imported"])
    assert "warptune_runtime.plugin" in theirs["dense"]["imported"]


def test_a_wrong_argument_is_named_under_the_tvm_ffi_that_vllm_pins(python, files):
    program = """
import sys, torch
from warptune_runtime.torch.pack.file import read_pack
kernel = next(each.kernel for each in read_pack(sys.argv[1]).choices if len(each.kernel.arguments) == 3)
kernel(*torch.ones(2, 3, 5, dtype=torch.float16))
"""
    ran = subprocess.run([python, "-c", program, files / "pack"], capture_output=True, text=True)
    assert "ArgumentError: a must have shape" in ran.stderr


def test_a_layer_that_is_not_vllms_own_is_counted_and_named(python):
    program = """
import logging, sys
from torch import nn
from warptune_runtime.torch.frontends.vllm.layers import logger, take_over
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler(sys.stdout))
take_over(nn.ModuleDict({"router": nn.Linear(8, 4)}), has_adapters=False)
"""
    log = subprocess.run([python, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "serves 0 of 1 layers" in log
    assert "leaves router to vLLM: the model builds it as a plain nn.Linear" in log


def test_a_changed_hook_stops_vllm(python):
    program = """
from vllm import envs, plugins
envs.compile_factors = lambda config: {}
plugins.load_general_plugins()
"""
    ran = subprocess.run(
        [python, "-c", program], env={"WARPTUNE_RECORD": "unused"}, capture_output=True, text=True
    )
    assert ran.returncode == 1
    assert "whose hooks have changed: vllm.envs:compile_factors takes (config), not ()" in ran.stderr
