"""The check of a kernel's first load, on the emulator and on a card."""

import pytest
from tests.client.unchecked import count_checks, near_miss, predicted_bundle, with_library
from tests.cuda.cases import case, conv, matmul

import warptune
from warptune_runtime import library
from warptune_runtime.kernel import Kernel
from warptune_runtime.verification import check as checking
from warptune_runtime.verification.memory import GpuMemory
from warptune_schemas.errors import WrongResultError
from warptune_schemas.workload import Matmul, parse_workload

CASES = {
    "matmul": matmul(70, 88, 72, steps="bias"),
    "quantised": Matmul(m=29, n=204, k=256, dtype="float16", weight_dtype="uint4", group_size=128),
    "conv": conv((1, 16, 4), (8, 40), 3, padding=1),
}
LLM = {"op": "matmul", "m": {"min": 1, "max": 2048}, "n": 4096, "k": 4096, "dtype": "bfloat16"}
EXPERTS = {"op": "moe", "m": 64, "experts": 32, "top_k": 4, "hidden": 2048, "intermediate": 768}


@pytest.mark.parametrize("name", CASES)
def test_a_right_kernel_passes_and_a_wrong_one_fails(gpu, built_for, monkeypatch, name):
    monkeypatch.setattr(library, "check_runnable", lambda _: None)
    monkeypatch.setattr(checking, "_SAMPLED_PER_BUNDLE", 0)
    monkeypatch.setattr(checking, "_LEAST_SAMPLED", 256)
    chosen = case(CASES[name], "wgmma", **{"swap": True} if CASES[name].weights else {})
    built, memory = built_for(chosen), GpuMemory(0)
    checking.check(predicted_bundle(chosen.workload, chosen.candidates, gpu.device, built), memory)
    mislabelled = predicted_bundle(near_miss(chosen.workload), chosen.candidates, gpu.device, built)
    with pytest.raises(WrongResultError, match="elements are wrong"):
        checking.check(mislabelled, memory)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fields",
    [
        LLM,
        LLM | {"m": 300, "weight_dtype": "uint4", "group_size": 128, "epilogue": ["swiglu"]},
        LLM | {"m": 300, "dtype": "float8_e4m3fn", "block_scale": 128, "quantise_from": "bfloat16"},
        EXPERTS | {"dtype": "bfloat16"},
    ],
    ids=["range", "quantised", "blocks", "experts"],
)
def test_a_predicted_kernel_is_checked_in_another_process(fields, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("WARPTUNE_HOME", str(tmp_path_factory.getbasetemp() / "first-load"))
    checks, workload = count_checks(monkeypatch), parse_workload(fields)
    right, other = (warptune.tune(each, trials=0) for each in (workload, near_miss(workload)))
    right.open()
    with pytest.raises(warptune.CheckError, match="elements are wrong"):
        Kernel(with_library(right.bundle, other.bundle)).open()
    assert checks == [1, 1]
