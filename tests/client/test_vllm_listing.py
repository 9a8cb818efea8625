"""`--engine vllm` lists the layers as vLLM runs them. tests/vllm shows that vLLM agrees."""

import json

import pytest

from warptune.cli.options import Selection
from warptune.inputs.transformers.vllm import with_sizes

LLAMA = {
    "model_type": "llama", "hidden_size": 256, "intermediate_size": 640, "num_hidden_layers": 2,
    "num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 1000,
}  # fmt: skip
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 6, "dtype": "float16"}


@pytest.fixture
def listed(command, tmp_path):
    def listed(config, options=""):
        (tmp_path / "config.json").write_text(json.dumps(config))
        ran = command(f"workloads config.json --engine vllm --json {options}")
        assert ran.status == 0, ran.err
        return json.loads(ran.out)

    return listed


def layers(entries):
    workloads = [entry["workload"] for entry in entries]
    return {(each["n"], each["k"], *each.get("epilogue", ())) for each in workloads if each["op"] == "matmul"}


def test_layers_are_joined_and_the_vocabulary_is_padded(listed):
    entries = listed(LLAMA)
    assert layers(entries) == {
        (320, 256),
        (256, 256),
        (1280, 256, "swiglu"),
        (1280, 256),
        (256, 640),
        (1024, 256),
    }
    assert {entry["workload"]["dtype"] for entry in entries} == {"bfloat16"}


def test_each_rank_has_a_whole_head_of_keys_and_only_the_first_adds_a_summed_bias(listed):
    assert layers(listed(LLAMA | {"attention_bias": True, "hidden_act": "relu"}, "--tensor-parallel 2")) == {
        (192, 256, "bias"), (256, 128, "bias"), (256, 128), (640, 256), (256, 320), (512, 256),
    }  # fmt: skip


def test_captured_sizes_get_the_full_search_except_in_the_kernel_for_adapters(listed):
    sizes = {next(iter(layers([entry]))): entry["sizes"] for entry in listed(LLAMA)}
    assert {1, 2, 4, 8, 248, 272, 512, 8192} <= set(sizes[1280, 256, "swiglu"])
    assert sizes[1280, 256] == [1]
    assert max(sizes[1024, 256]) == 1024


@pytest.mark.parametrize(("option", "expected"), [("", (6, 320)), ("--expert-parallel", (3, 640))])
def test_experts_are_split_or_dealt_out(listed, option, expected):
    workloads = [entry["workload"] for entry in listed(MIXTRAL, f"--tensor-parallel 2 {option}")]
    assert [(each["experts"], each["intermediate"]) for each in workloads if each["op"] == "moe"] == [
        expected
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("workloads config.json --engine sglang", "--engine must be vllm, not 'sglang'"),
        ("workloads list.json --engine vllm", "is no transformers config, so --engine does not apply"),
        (
            "tune config.json --pack p --tensor-parallel 2",
            "does not go with --pack, unless with --engine vllm",
        ),
        ("tune config.json --pack p --engine vllm --tensor-parallel 3", "3 ranks do not divide"),
        ("tune config.json --pack p --engine vllm --dtype float32", "--dtype is float16 or bfloat16"),
    ],
)
def test_bad_options_are_refused_by_name(command, tmp_path, line, cause):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "list.json").write_text('[{"op": "matmul", "m": 1, "n": 8, "k": 8, "dtype": "float16"}]')
    ran = command(line)
    assert (ran.status, cause in ran.err) == (2, True), ran.err
    assert not (tmp_path / "p").exists()


def test_sizes_widen_every_range_but_the_heads(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    listing = with_sizes(Selection(str(tmp_path), engine="vllm").read(), [32, 16384])
    sizes = {entry.workload.n: entry.sizes for entry in listing}
    assert (sizes[320], sizes[1024]) == ((32, 16384), (32, 1024))
