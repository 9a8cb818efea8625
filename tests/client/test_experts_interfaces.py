"""`grouped_matmul`, `moe` and `block_scale` through the command line, the API, tables and the export."""

import json
import subprocess
import sys

import httpx
import pytest

import warptune

MOE = {
    "m": 3, "experts": 4, "top_k": 2, "hidden": 32, "intermediate": 16, "dtype": "float16",
    "weight_dtype": "int4", "gate_up_epilogue": "bias,swiglu",
}  # fmt: skip
GROUPED = {
    "m": 5, "groups": 3, "n": 8, "k": 136, "dtype": "e4m3", "block_scale": 128, "quantise_from": "bf16",
}  # fmt: skip
CALLER = """
import sys
sys.modules.update(dict.fromkeys(["warptune", "warptune_schemas", "warptune_runtime", "tvm"]))
import json, numpy as np, tvm_ffi
from kernel_weights import DOWN, GATE_UP, prepare_experts

rng = np.random.default_rng(0)
up, down = (rng.integers(-8, 8, shape, np.int8) for shape in ((4, 32, 32), (4, 32, 16)))
x, out = rng.normal(size=(3, 32)).astype(np.float16), np.empty((3, 32), np.float16)
ids, weights = np.int32([[0, 3], [2, 1], [3, 2]]), rng.random((3, 2), np.float32)
scales, bias = np.full((4, 32, 1), 1 / 16, np.float16), np.ones((4, 32), np.float16)
workspace = np.empty(json.load(open("kernel.json"))["workspace_bytes"], np.uint8)
prepared = prepare_experts(GATE_UP, up, scales), prepare_experts(DOWN, down, scales)
tvm_ffi.load_module("./kernel.so")["run"](x, *prepared, ids, weights, bias, out, workspace)
gate, gated = np.split(np.einsum("tk,tenk->ten", x, up[ids] / 16) + 1, 2, axis=-1)
expected = np.einsum("tek,tenk,te->tn", gate / (1 + np.exp(-gate)) * gated, down[ids] / 16, weights)
assert np.abs(out - expected).max() < 2e-3 * np.abs(expected).max()
"""


@pytest.fixture
def tune(command, remote):
    def tune(op, fields):
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in fields.items())
        [record] = json.loads(command(f"tune {op} {flags} --arch cpu --trials 1 --out b --json").out)
        return record["id"]

    return tune


@pytest.mark.parametrize(
    ("op", "fields", "found", "missed"),
    [
        (
            "moe",
            MOE,
            ["moe m=3 top_k=2", "experts=4 hidden=32 int4", "gate_up_epilogue=bias+swiglu", "3x32x16"],
            ["matmul", "m=6", "n=32", "top_k=4", "gate_up_epilogue=swiglu"],
        ),
        (
            "grouped_matmul",
            GROUPED,
            ["grouped_matmul groups=3 m=5", "fp8 block_scale=128", "quantise_from=bf16"],
            ["matmul", "moe", "groups=4", "quantise_from=fp16"],
        ),
    ],
)
def test_flags_tune_a_kernel_that_queries_and_searches_find(tune, url, op, fields, found, missed):
    kernel = tune(op, fields)
    with httpx.Client(base_url=url, trust_env=False) as api:
        assert api.get("/v1/best", params={"op": op, "arch": "cpu"} | fields).json()["id"] == kernel
        hits = [
            words for words in found + missed if kernel in api.get("/v1/kernels", params={"q": words}).text
        ]
        assert hits == found and api.get(f"/ui/kernels/{kernel}").status_code == 200


def test_a_fixed_scale_is_a_flag_a_query_field_and_a_column(tune, url, tmp_path):
    fields = {"m": 5, "n": 8, "k": 24, "dtype": "e4m3", "quantise_from": "bf16"}
    kernel = tune("matmul --fixed-scale", fields)
    with httpx.Client(base_url=url, trust_env=False) as api:
        query = {"op": "matmul", "arch": "cpu"} | fields
        assert api.get("/v1/best", params=query | {"fixed_scale": "true"}).json()["id"] == kernel
        assert api.get("/v1/best", params=query).status_code == 404
        assert kernel in api.get("/v1/kernels", params={"q": "fixed_scale quantise_from=bf16"}).text
        assert "input_scale" in api.get(f"/ui/kernels/{kernel}").text
    (tmp_path / "shapes").write_text("m,n,k,dtype,quantise_from,fixed_scale\n1,2,3,e4m3,bf16,TRUE")
    [entry] = warptune.workloads(tmp_path / "shapes")
    assert str(entry.workload) == "matmul 1x2x3 float8_e4m3fn quantise_from=bfloat16 fixed_scale"


def test_an_exported_moe_prepares_both_of_its_weights(tune, command, tmp_path):
    tune("moe", MOE)
    assert command("standalone b --out build").status == 0
    subprocess.run([sys.executable, "-c", CALLER], cwd=tmp_path / "build", check=True)


@pytest.mark.parametrize(
    ("table", "workloads", "remark"),
    [
        (
            "tokens,num_experts,topk,hidden_size,moe_intermediate_size,dtype\n1..64,8,2,256,128,bf16",
            ["moe [1..64]x256x128 bfloat16 experts=8 top_k=2"],
            "",
        ),
        (
            "m,n,k,groups,experts,top_k,hidden,intermediate,dtype,block_scale,down_epilogue\n"
            "1,2,3,,,,,,e4m3,128,\n1,2,3,4,,,,,fp16,,\n1,,,,4,2,16,8,fp16,,scale+bias",
            [
                "matmul 1x2x3 float8_e4m3fn block_scale=128",
                "grouped_matmul 1x2x3 float16 groups=4",
                "moe 1x16x8 float16 experts=4 top_k=2 down=scale+bias",
            ],
            "",
        ),
        (
            "m,n,k,dtype,hidden,experts\n1,2,3,fp16,4096,8",
            ["matmul 1x2x3 float16"],
            "ignored: hidden, experts",
        ),
    ],
)
def test_tables(tmp_path, table, workloads, remark):
    (tmp_path / "shapes").write_text(table)
    listing = warptune.workloads(tmp_path / "shapes")
    assert [str(entry.workload) for entry in listing] == workloads
    assert remark in str(listing) if remark else not listing.remarks()
