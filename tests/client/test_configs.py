import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError

import warptune
from warptune_runtime.torch.weights.checkpoints import makers
from warptune_runtime.torch.weights.checkpoints.formats import Activations

FIXTURES = Path(__file__).parent / "fixtures" / "inputs"
LLAMA = json.loads((FIXTURES / "config.json").read_text())
MIXTRAL = LLAMA | {
    "architectures": ["MixtralForCausalLM"], "model_type": "mixtral",
    "num_local_experts": 4, "num_experts_per_tok": 2,
}  # fmt: skip
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 100}


@pytest.fixture
def read(tmp_path):
    def read(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return warptune.workloads(tmp_path, **options)

    return read


def sizes(listing):
    return {(entry.workload.n, entry.workload.k): entry.count for entry in listing}


def layer(listing, name):
    """The workload of the first layer whose name ends so, without its sizes, and how the layer differs."""
    entry = next(entry for entry in listing if any(item.endswith(name) for item in entry.names))
    reasons = {item.reason for item in listing.differences if item.name.endswith(name)}
    return str(entry.workload).split(" ", 2)[2], " ".join(reasons)


def test_every_projection_and_the_head():
    listing = warptune.workloads(FIXTURES / "config.json")
    assert sizes(listing) == {(704, 256): 6, (256, 704): 3, (256, 256): 6, (64, 256): 6, (1000, 256): 1}
    assert str(listing[0].workload) == "matmul [1..8192]x704x256 bfloat16"
    assert not listing.remarks()


@pytest.mark.parametrize("config", [GPT2, LLAMA | {"attention_bias": True}], ids=["gpt2", "llama"])
def test_a_config_agrees_with_a_run(read, config):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    ran = warptune.workloads(model, torch.ones(1, 7, dtype=torch.long))

    def layers(listing):
        matmuls = [
            (entry.workload, entry.names)
            for entry in listing
            if entry.workload.op == "matmul" and entry.workload.extents[1] in (7, 8192)
        ]
        return Counter(
            (name, w.n, w.k, w.b_layout, "bias" in w.steps)
            for w, names in matmuls
            for name in names
            if w.batch == 1
        )

    assert layers(read(config)) == layers(ran)


def test_a_missing_dtype_is_said_and_can_be_given(read):
    assert "names no dtype" in str(read(GPT2))
    assert layer(read(GPT2, dtype="fp16"), "c_fc") == ("float16 mk,kn bias", "")


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        (2, {(352, 256): 6, (256, 352): 3, (128, 256): 3, (256, 128): 3, (32, 256): 6, (500, 256): 1}),
        (8, {(88, 256): 6, (256, 88): 3, (32, 256): 9, (256, 32): 3, (125, 256): 1}),
    ],
)
def test_a_rank_holds_shards_and_at_least_one_whole_head(read, ranks, expected):
    assert sizes(read(LLAMA, tensor_parallel=ranks)) == expected


def test_a_model_with_no_plan_is_split_as_usual_and_that_is_said(read):
    listing = read(GPT2, tensor_parallel=2)
    assert sizes(listing) == {(96, 64): 2, (64, 32): 2, (128, 64): 2, (64, 128): 2, (50, 64): 1}
    assert "as in Megatron-LM" in str(listing)


def test_the_usual_split_is_that_of_a_model_with_a_plan(read, monkeypatch):
    planned = read(MIXTRAL, tensor_parallel=4)
    monkeypatch.setattr(transformers.MixtralForCausalLM, "tp_plan", {})
    usual = read(MIXTRAL, tensor_parallel=4)
    assert usual.entries == planned.entries
    assert usual.notices != planned.notices


def test_a_config_opens_as_transformers_saved_it(tmp_path):
    config = transformers.Mamba2Config(hidden_size=64, num_heads=2, n_groups=1, num_hidden_layers=2)
    assert float("inf") in config.time_step_limit
    config.save_pretrained(tmp_path)
    assert sizes(warptune.workloads(tmp_path))[64, 128] == 2


def test_a_model_of_images_has_its_convolutions(read):
    config = {"model_type": "resnet", "layer_type": "basic", "depths": [1], "hidden_sizes": [64]}
    listing = read(config)
    stem = next(entry.workload for entry in listing if entry.workload.in_channels == 3)
    assert (str(stem.span), stem.height, stem.kernel, stem.steps) == (
        "[1..32]",
        224,
        (7, 7),
        ("bias", "relu"),
    )
    assert sum(entry.count for entry in listing) == 3
    assert not listing.skipped
    assert "224x224 images" in str(listing)


def experts(listing):
    return {str(entry.workload): entry.count for entry in listing if ".experts" in entry.names[0]}


def test_experts_and_their_router(read):
    listing = read(MIXTRAL, tensor_parallel=2)
    assert experts(listing) == {"moe [1..8192]x256x352 bfloat16 experts=4 top_k=2": 3}
    assert layer(listing, "mlp.gate")[0] == "bfloat16" and not listing.skipped and not listing.differences


@pytest.mark.parametrize(
    ("settings", "weights", "arrangement"),
    [(None, "", " kn interleaved"), ({"quant_method": "mxfp4"}, " weights=mxfp4", "")],
)
def test_gpt_oss_has_its_biases_and_its_gate(read, settings, weights, arrangement):
    listing = read(
        MIXTRAL | {"model_type": "gpt_oss", "architectures": None, "quantization_config": settings}
    )
    steps = f"gate_up=bias+clamped_swiglu down=bias{arrangement}"
    assert experts(listing) == {f"moe [1..8192]x256x704 bfloat16 experts=4 top_k=2{weights} {steps}": 3}
    assert not listing.differences


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"model_type": "llama4_text", "architectures": None}, "must be transposed"),
        ({"hidden_act": "relu"}, "two grouped products: the gate of its experts is none of"),
    ],
)
def test_experts_that_are_no_moe_are_grouped_products(read, change, difference):
    listing = read(MIXTRAL | change)
    shapes = ("1408x256", "256x704")
    assert experts(listing) == {f"grouped_matmul [1..16384]x{each} bfloat16 groups=4": 3 for each in shapes}
    assert difference in str(listing)


def compressed(weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": group},
        "ignore": ["re:.*head", "o_proj"],
    }


LEFT_OUT = {"modules_to_not_convert": ["self_attn.o_proj"]}


@pytest.mark.parametrize(
    ("settings", "workload", "difference"),
    [
        (
            {"quant_method": "awq", "bits": 4, "group_size": 128, **LEFT_OUT},
            "bfloat16 weights=uint4 group=128",
            "",
        ),
        (
            {"quant_method": "gptq", "bits": 3, "group_size": 64, **LEFT_OUT},
            "bfloat16",
            "int3 in groups of 64",
        ),
        ({"quant_method": "gptq", "group_size": 24, **LEFT_OUT}, "bfloat16", "int4 in groups of 24"),
        (
            {"quant_method": "gptq", "sym": False, "group_size": 32, "desc_act": True, **LEFT_OUT},
            "bfloat16 weights=uint4 group=32",
            "permutes its input",
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", **LEFT_OUT},
            "bfloat16 weights=nvfp4 tensor_scale",
            "",
        ),
        (
            {
                "quant_method": "gptq",
                "bits": 8,
                "group_size": -1,
                "modules_in_block_to_quantize": [["mlp.up_proj"]],
            },
            "bfloat16 weights=int8",
            "",
        ),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128], **LEFT_OUT},
            "float8_e4m3fn block_scale=128 quantise_from=bfloat16",
            "",
        ),
        ({"quant_method": "fp8", "weight_block_size": [64, 64], **LEFT_OUT}, "float8_e4m3fn", "64x64"),
        (
            {"quant_method": "fp8", "ignored_layers": ["model.layers.*.self_attn*"]},
            "float8_e4m3fn quantise_from=bfloat16 scale",
            "",
        ),
        ({"quant_method": "novel", **LEFT_OUT}, "bfloat16", "novel, which is not read"),
        (compressed({"num_bits": 4, "group_size": 32}), "bfloat16 weights=int4 group=32", ""),
        (
            compressed({"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "token"}),
            "int8->bfloat16 quantise_from=bfloat16 scale",
            "",
        ),
    ],
)
def test_quantised_layers(read, settings, workload, difference):
    listing = read(LLAMA | {"quantization_config": settings})
    listed, reasons = layer(listing, "up_proj")
    assert listed == workload
    assert difference in reasons if difference else not reasons
    assert layer(listing, "o_proj") == layer(listing, "lm_head") == ("bfloat16", "")


MODELOPT = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*.o_proj"]}}


def test_settings_may_stand_beside_the_config(read, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    listing = read(LLAMA)
    assert layer(listing, "up_proj")[0] == "bfloat16 weights=nvfp4 tensor_scale"
    assert layer(listing, "o_proj")[0] == "bfloat16" and "float4 stay in 16 bits" in str(listing)
    (tmp_path / "hf_quant_config.json").write_text("[")
    with pytest.raises(warptune.InputFileError, match=r"hf_quant_config\.json is no JSON object"):
        read(LLAMA)


def test_modelopt_may_give_each_layer_its_algorithm(read):
    layers = {"model.layers.0.mlp.up_proj": "NVFP4", "model.layers.0.self_attn.q_proj": "FP8"}
    by_layer = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    listing = read(
        LLAMA | {"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": by_layer}}
    )
    assert [layer(listing, name)[0] for name in (*layers, "1.mlp.up_proj")] == [
        "bfloat16 weights=nvfp4 tensor_scale", "float8_e4m3fn quantise_from=bfloat16 fixed_scale scale",
        "bfloat16",
    ]  # fmt: skip


def test_deepseek_v4_has_experts_in_fp4(read):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 1, "expert_dtype": "fp4"}
    listing = read(config | {"quantization_config": settings})
    assert ["weights=mxfp4" in each for each in experts(listing)] == [True, True]
    assert (
        layer(listing, "shared_experts.up_proj")[0] == "float8_e4m3fn block_scale=128 quantise_from=bfloat16"
    )


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_quantised_model_has_the_dtype_that_it_would_be_loaded_in(read, dtype):
    listing = read(GPT2 | {"dtype": dtype, "quantization_config": {"quant_method": "gptq", "group_size": 32}})
    assert layer(listing, "c_fc") == ("float16 weights=int4 group=32 bias", "")
    assert "its activations are float16" in str(listing)


def test_what_the_loader_would_refuse_is_said(read):
    listing = read(LLAMA | {"quantization_config": {"quant_method": "gptq", "rotation": "hadamard"}})
    assert "from_pretrained would refuse it: the setting rotation" in str(listing)


def test_gptq_leaves_a_vision_tower_plain(read):
    config = {"model_type": "mistral3", "text_config": LLAMA, "vision_config": {"num_hidden_layers": 1}}
    listing = read(config | {"quantization_config": {"quant_method": "gptq"}})
    quantised = {name for entry in listing for name in entry.names if entry.workload.weights}
    assert len(quantised) == 21 and all("language_model" in name for name in quantised)


@pytest.mark.parametrize(
    ("architectures", "notice"), [(["Qwen3_VLForConditionalGeneration"], False), (["Mine"], True)]
)
def test_an_architecture_that_is_spelt_another_way_keeps_its_head(read, architectures, notice):
    towers = {"text_config": {"num_hidden_layers": 1, "vocab_size": 77}, "vision_config": {"depth": 1}}
    listing = read({"model_type": "qwen3_vl", "architectures": architectures, **towers})
    assert (77, 4096) in sizes(listing) and ("no known architecture" in str(listing)) == notice


@pytest.mark.parametrize(
    ("settings", "dtype", "per", "scale"),
    [
        (
            compressed({"num_bits": 8}, {"num_bits": 8, "strategy": "token", "dynamic": True}),
            "int8",
            "token",
            None,
        ),
        (compressed({"num_bits": 8}, {"num_bits": 8, "symmetric": False}), "uint8", "tensor", "input_scale"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "float8_e4m3fn", "tensor", "input_scale"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "float8_e4m3fn", "tensor", None),
        ({"quant_algo": "FP8"}, "float8_e4m3fn", "tensor", "input_scale"),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "float8_e4m3fn", "token", None),
    ],
)
def test_the_parser_describes_a_layers_activations(settings, dtype, per, scale):
    form = makers.parse(settings).format_of(["model.layers.0.mlp.up_proj"])
    assert form.activations == Activations(dtype, per, scale=scale)
    assert ("input_scale" in form.tensors(8, 32)) == bool(scale)


def test_layers_are_matched_by_their_names_in_the_checkpoint(read):
    settings = compressed({"num_bits": 4})
    settings["ignore"] = ["language_model.lm_head", r"re:.*experts\.\d+\.down_proj"]
    listing = read(MIXTRAL | {"quantization_config": settings})
    assert ["int4" in layer(listing, name)[0] for name in ("gate_up_proj", "down_proj", "lm_head")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("config", "ranks", "message"),
    [
        (
            LLAMA | {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}},
            1,
            "no model_type 'mine'",
        ),
        (LLAMA | {"hidden_size": "wide"}, 1, "cannot build this model: .*hidden_size"),
        (LLAMA | {"quantization_config": {"config_groups": 3}}, 1, "quantization_config is malformed"),
        (LLAMA | {"num_hidden_layers": 10**7}, 1, "num_hidden_layers is 10000000, and the limit is 4096"),
        ({"model_type": "qwen3_vl", "vision_config": {"depth": 10**7}}, 1, "depth is 10000000"),
        ({"model_type": "resnet", "depths": [1, 10**7]}, 1, "depths is 10000000"),
        (LLAMA | {"quantization_config": "gptq"}, 1, "quantization_config is malformed"),
        (LLAMA, 3, "3 ranks do not divide its 8 attention heads"),
        ({"model_type": "swin"}, 2, "no tensor-parallel plan for Swin"),
        (LLAMA, 0, "must be 1 or more"),
        (LLAMA | {"num_attention_heads": 16, "num_key_value_heads": 3}, 2, "cannot share its 3 key-value"),
        ({"op": "matmul"}, 2, "is no transformers config"),
    ],
)
def test_a_bad_config_names_the_cause(read, config, ranks, message):
    with pytest.raises(warptune.InputFileError, match=message):
        read(config, tensor_parallel=ranks)


def test_a_name_is_looked_up_on_the_hub(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(MODELOPT))
    hub, fetched = {"someone/model-1.5B": FIXTURES, "someone/NVFP4": tmp_path}, []

    def download(name, file):
        if not (hub[name] / file).exists():
            raise EntryNotFoundError(file)
        fetched.append(file)
        return hub[name] / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "weights=nvfp4" in str(warptune.workloads("someone/NVFP4"))
    assert fetched == ["config.json", "hf_quant_config.json"]
    assert warptune.workloads("someone/model-1.5B") == warptune.workloads(FIXTURES)
    with pytest.raises(warptune.InputFileError, match="no such file, and the model hub"):
        warptune.workloads("someone/else")
    with pytest.raises(warptune.InputFileError, match="No such file or directory"):
        warptune.workloads("folder/shapes.csv")
