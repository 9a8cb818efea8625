"""Checkpoints that their makers' packages wrote, against the logits of the makers' own dequantisation."""

import copy
import json
import pickle
import sys
import tarfile
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tests.torch.helpers import OPTIONS, coverage, profiled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations.accelerate import compute_module_sizes

import warptune
from warptune.inputs.transformers import config_workloads
from warptune.torch import CheckpointError
from warptune_runtime.torch import load_checkpoint
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.weights.linear import quantised_layers

pytestmark = pytest.mark.filterwarnings(
    "error::warptune.torch.MissWarning", "ignore:input_activations in float4"
)

CASES = {
    "gptq": {"int4"},
    "gptq-zeros-desc-act": {"uint4"},
    "gptq-v2-short-group": {"uint4"},
    "gptq-mixed": {"uint4", "uint8"},
    "awq": {"uint4"},
    "ct-int4": {"int4"},
    "ct-mixed": {"uint4", "int8"},
    "ct-fp8": {"float8_e4m3fn"},
    "ct-w8a8": {"int8"},
    "ct-nvfp4": {"nvfp4"},
    "ct-mxfp4": {"mxfp4"},
    "old-ct-actorder": {"int4"},
    "ct-fp8-static": {"float8_e4m3fn"},
    "ct-mxfp8": {"float8_e4m3fn"},
    "gptq-fp8-rows": {"float8_e4m3fn"},
    "gptq-fp8-blocks": {"float8_e4m3fn"},
    "modelopt-fp8": {"float8_e4m3fn"},
    "modelopt-fp8-rows": {"float8_e4m3fn"},
    "modelopt-nvfp4": {"nvfp4"},
    "round-gptq": {"int4", "int8"},
    "round-zeros": {"uint4"},
    "round-awq": {"uint4"},
    "round-as-gptq": {"int4", "int8"},
    "round-as-awq": {"int4"},
}
OF_EXPERTS = {
    "mixtral-awq": "uint4",
    "qwen3_moe-ct-mixed": "uint4",
    "qwen3_moe-ct-nvfp4": "nvfp4",
    "qwen3_moe-gptq-zeros-desc-act": "uint4",
    "qwen3_moe-modelopt-nvfp4": "nvfp4",
    "nemotron_h-modelopt-nvfp4": "nvfp4",
    "llama4_text-ct-int4": "int4",
    "llama4_text-modelopt-fp8": "float8_e4m3fn",
    "llama4_text-modelopt-nvfp4": "nvfp4",
}
WITH_TOWERS = ("qwen3_vl-ct-int4", "mistral3-ct-int4")
WITH_ACTIVATIONS = (
    "ct-fp8", "ct-w8a8", "ct-fp8-static", "modelopt-fp8", "modelopt-fp8-rows", "llama4_text-modelopt-fp8",
)  # fmt: skip
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def written(tmp_path):
    """Unpacks a case, with these settings of its `quantization_config` and these tensors changed."""

    def written(case, change=None, **settings):
        folder = tmp_path / case
        folder.mkdir(exist_ok=True)
        with tarfile.open(Path(__file__).parents[1] / "fixtures/checkpoints/written.tar.xz") as archive:
            for member in archive:
                if member.name.startswith(f"{case}/"):
                    (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] |= settings
        (folder / "config.json").write_text(json.dumps(config))
        if change:
            tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
            change(tensors)
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return written


def load(folder, **options):
    own = {"device": "cpu", "max_rows": 8, "sizes": [1], "strict": True}
    return warptune.torch.from_pretrained(folder, **OPTIONS | own | options)


def error_of(model, folder):
    """Its 11 tokens are more than `max_rows`, which binds only the plain head."""
    expected = load_file(folder / "expected.st")
    return difference(
        model(expected["ids"].to(model.device), logits_to_keep=8).logits.cpu(), expected["logits"][:, -8:]
    )


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_its_makers_logits_on_our_kernels(written, case):
    folder = written(case)
    # One case has a plain o_proj, which `max_rows` binds.
    options = {"widen_activations": case in WITH_ACTIVATIONS, "max_rows": 16 if case == "gptq-mixed" else 8}
    model = load(folder, **options, dtype="float16")
    error, left = profiled(error_of, model, folder)
    # compressed-tensors rounds NVFP4 weights to bfloat16, and the kernels do not.
    assert left == 0 and error < {"ct-nvfp4": 1e-2}.get(case, 4e-3)
    assert coverage(model) == {"served": 8, "missed": {}}
    assert {each.workload.weight_dtype for each in model.warptune_report.swapped} == {*CASES[case], None}
    assert not {"gptqmodel", "awq", "compressed_tensors", "llmcompressor"} & sys.modules.keys()


@pytest.mark.parametrize("case", OF_EXPERTS)
def test_quantised_experts_give_their_makers_logits(written, case):
    folder = written(case)
    model = load(
        folder, max_rows=16, dtype="float16", widen_activations=case in WITH_ACTIVATIONS, strict=False
    )
    with warnings.catch_warnings(action="ignore", category=warptune.torch.MissWarning):
        assert error_of(model, folder) < 4e-3
    [experts] = (layer for name, layer in quantised_layers(model).items() if name.endswith("experts"))
    assert experts.key().workload.with_span(1, 8).weight_dtype == OF_EXPERTS[case]
    # PyTorch runs Nemotron-H's float32 router, and its convolution at other lengths than the examples'.
    if not case.startswith("nemotron_h"):
        assert profiled(error_of, model, folder)[1] == 0 and not coverage(model)["missed"]


@pytest.mark.parametrize("case", WITH_TOWERS)
def test_a_vision_language_model_gives_its_makers_logits(written, case):
    folder = written(case)
    model = load(folder, max_rows=16)
    assert error_of(model, folder) < 4e-3
    assert type(model).__name__.endswith("ForConditionalGeneration")
    assert any(".vis" in name for name in quantised_layers(model))


def test_a_quantised_vision_tower_takes_images(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"head_dim": 16, "initializer_range": 0.2}
    text = sizes | {"model_type": "mistral", "vocab_size": 32, "num_key_value_heads": 2}
    towers = {"text_config": text, "vision_config": sizes | {"patch_size": 2, "image_size": 8}}
    plain = quantised_whole("mistral3", tmp_path, transformers.AutoModelForImageTextToText, **towers)
    ids, image = torch.tensor([[1, *[plain.config.image_token_id] * 4, 5]]), torch.randn(1, 3, 8, 8)
    given = {"input_ids": ids, "image_sizes": torch.tensor([[8, 8]])}
    with warnings.catch_warnings(action="ignore", category=warptune.torch.MissWarning):
        ours = load(tmp_path, strict=False)(pixel_values=image.half(), **given).logits
    assert difference(ours, plain(pixel_values=image, **given).logits) < 1e-2


@pytest.mark.parametrize("case", [*CASES, *OF_EXPERTS, *WITH_TOWERS])
def test_a_listing_has_the_workloads_that_the_model_runs(written, case):
    folder, widens = written(case), case in WITH_ACTIVATIONS
    layers = quantised_layers(load_checkpoint(folder, device="cpu", widen_activations=widens))
    fields = json.loads((folder / "config.json").read_text())
    listing = config_workloads(fields, None, widen_activations=widens)
    listed = {name: entry.workload for entry in listing for name in entry.names}
    assert {name: each for name, each in listed.items() if each.weights} == {
        name: layer.key().workload.with_span(1, 8192) for name, layer in layers.items()
    }


def test_a_running_model_is_listed_with_its_weights(written):
    listing = warptune.workloads(load(written("gptq-zeros-desc-act")), torch.ones(1, 3, dtype=torch.long))
    listed = {name: str(entry.workload) for entry in listing for name in entry.names}
    assert listed[UP] == "matmul 3x96x32 float16 weights=uint4 group=16"
    assert listed[UP.replace("up", "gate")] == listed[UP] + " silu"
    assert not any("_proj" in each.name or "lm_head" in each.name for each in listing.skipped)


class FloatShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = filter(torch.is_tensor, tree_leaves(result))
        self.seen |= {each.shape for each in tensors if each.is_floating_point() and not each.is_meta}
        return result


def test_no_quantised_layer_is_ever_a_matrix_of_floats(written):
    with FloatShapes() as shapes:
        model = load(written("awq"))
    held = {each.shape for each in model.state_dict().values() if each.is_floating_point()}
    assert (32, 32) in held and (96, 2) in shapes.seen
    assert not {(96, 32), (32, 96)} & (held | shapes.seen)


def test_it_generates_compiles_and_is_copied(written):
    folder = written("gptq-zeros-desc-act")
    model, ids = load(folder), load_file(folder / "expected.st")["ids"]
    settings = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    tokens, left = profiled(model.generate, ids[:, :5], **settings)
    assert left == 0 and torch.equal(model(tokens[:, :-1]).logits[:, -3:].argmax(-1), tokens[:, -3:])
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for twin in (compiled, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert difference(twin(ids[:, :4], use_cache=False).logits, model(ids[:, :4]).logits) < 4e-3


def test_inductor_calls_a_layer_at_any_size(written):
    layer = load(written("awq")).get_submodule(UP)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for x in torch.randn(22, 32, dtype=torch.float16).split(19):
        assert torch.equal(compiled(x), layer(x))


def test_a_layer_takes_any_rows_and_refuses_what_it_cannot_run(written):
    layer = load(written("awq")).get_submodule(UP)
    x = torch.randn(3, 7, 64, dtype=torch.float16)[..., ::2]
    one_by_one = torch.stack([layer(row) for row in x.reshape(-1, 32)])
    assert difference(layer(x), one_by_one.view(3, 7, 96)) < 2e-3 and layer(x[:0]).shape == (0, 7, 96)
    with pytest.raises(warptune.ArgumentError, match="takes 32 features"):
        layer(x[..., :31])
    with pytest.raises(warptune.ArgumentError, match=r"loaded for torch\.float16"):
        layer.float()(x.float())
    with pytest.raises(warptune.ArgumentError, match="holds no weight matrix"):
        torch.nn.functional.linear(x, layer.weight)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="has no gradient"):
        layer(x.requires_grad_()).sum().backward()


def in_shards(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def test_shards_may_split_a_layer_and_settings_may_stand_in_their_own_file(written):
    folder = in_shards(written("gptq"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    assert error_of(load(folder), folder) < 4e-3


def test_a_plain_checkpoint_is_loaded_and_optimised(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).eval()
    plain.save_pretrained(tmp_path)
    model, ids = load(tmp_path), torch.arange(5)[None]
    out, left = profiled(model, ids)
    assert left == 0 and model.dtype == torch.float16 and difference(out.logits, plain(ids).logits) < 4e-3


def to_gptq(tensors, name, weight):
    """Rounds `weight`, which is [n, k], in place, to 8 bits with one scale to a row."""
    n, scales = len(weight), (weight.abs().amax(1, keepdim=True) / 127).half()
    codes = (weight / scales).round().clamp(-127, 127)
    weight.copy_(codes * scales)
    tensors.pop(f"{name}.weight", None)
    tensors[f"{name}.qweight"] = (codes + 128).to(torch.uint8).contiguous().view(torch.int32).T.contiguous()
    tensors[f"{name}.qzeros"] = torch.full((1, n), 127, dtype=torch.uint8).view(torch.int32)
    tensors[f"{name}.scales"] = scales.T.contiguous()


def quantised_whole(kind, folder, auto=transformers.AutoModelForCausalLM, **sizes):
    """A model whose every linear layer, the head too, has the weights of the checkpoint in `folder`."""
    config = transformers.AutoConfig.for_model(
        kind, **sizes, tie_word_embeddings=False, initializer_range=0.2
    )
    plain = auto.from_config(config).eval()
    tensors = dict(plain.state_dict())
    for name, part in plain.named_modules():
        if isinstance(part, torch.nn.Linear | transformers.Conv1D):
            to_gptq(tensors, name, part.weight if isinstance(part, torch.nn.Linear) else part.weight.T)
    config.quantization_config = {"quant_method": "gptq", "bits": 8, "group_size": -1, "lm_head": True}
    config.save_pretrained(folder)
    save_file(tensors, folder / "gptq_model-8bit.safetensors")
    return plain


def test_transposed_layers_and_the_head_may_be_quantised(tmp_path):
    plain = quantised_whole("gpt2", tmp_path, vocab_size=32, n_embd=32, n_inner=32, n_layer=1, n_head=2)
    model, ids = load(tmp_path), torch.arange(11)[None]
    assert len(quantised_layers(model)) == 5 and difference(model(ids).logits, plain(ids).logits) < 4e-3


def of_weights(**weights):
    return {"config_groups": {"0": {"targets": ["Linear"], "weights": weights}}}


def with_inputs(weights, **inputs):
    return {"config_groups": {"0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}}


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method bitsandbytes is not supported"),
        ("gptq", {"bits": 3}, "3-bit weights are not supported"),
        ("gptq", {"checkpoint_format": "marlin"}, "format marlin is not supported"),
        ("gptq", {"group_size": 24}, "group_size 24 is not supported"),
        (
            "gptq",
            {"group_size": 64},
            r"q_proj: its scales has shape \[2, 32\], where the config implies \[1, 32\]",
        ),
        ("gptq", {"dynamic": 3}, "quantization_config is malformed"),
        ("awq", {"version": "gemv"}, "version gemv is not supported"),
        ("awq", {"quant_method": "compressed-tensors"}, "the setting bits = 4 is not supported"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "a transform_config"),
        ("ct-int4", of_weights(num_bits=4, group_size=16, symmetric=False), "has no weight_zero_point"),
        ("ct-int4", of_weights(num_bits=4, group_size=16, actorder="group"), "has no weight_g_idx"),
        ("ct-int4", of_weights(num_bits=8, group_size=16), "its weight_packed has shape"),
        ("ct-int4", of_weights(num_bits=4, group_size=16, offset=0.5), "the setting offset = 0.5"),
        ("ct-int4", of_weights(num_bits=4, group_size=16, dynamic=True), "the setting dynamic = True"),
        ("gptq", {"rotation": "hadamard"}, "the setting rotation = 'hadamard' is not supported"),
        ("gptq", {"dynamic": {".*up_proj": {"adapter": {"rank": 8}}}}, "the setting adapter"),
        ("gptq", {"version": "marlin"}, "format marlin is not supported"),
        ("gptq", {"bits": "4"}, "malformed: bits must be of type int"),
        ("gptq", {"dynamic": {"(": {}}}, "malformed: .* is no regular expression"),
        ("gptq", {"format": "gptq_v2"}, "checkpoint_format gptq is not supported with format gptq_v2"),
        ("gptq", {"pack_dtype": "int16"}, "qweight is torch.int32, where the config implies torch.int16"),
        ("gptq", {"format": None, "checkpoint_format": "gptq_v2"}, "symmetric, but it has a zero point of 7"),
        ("gptq-zeros-desc-act", {"sym": True}, "symmetric, but it has a zero point"),
        ("gptq-zeros-desc-act", {"meta": None}, "up_proj: it has a zero point of 0"),
        ("gptq-fp8-rows", {"weight_scale_semantics": "other"}, "weight_scale_semantics other"),
        ("awq", {"zero_point": False}, "symmetric, but it has a zero point"),
        ("round-gptq", {"packing_format": "auto_round:mlx"}, "packing_format auto_round:mlx"),
        ("round-gptq", {"data_type": "mx_fp"}, "data_type mx_fp"),
        ("round-gptq", {"act_bits": 8}, "act_bits 8"),
        (
            "round-gptq",
            {"extra_config": {"up_proj": {"bits": 16}, "down_proj": {"bits": 8}}},
            "gives it no format",
        ),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo NVFP4_AWQ is not supported"),
        ("modelopt-nvfp4", {"group_size": 32}, "NVFP4 with group_size 32"),
        (
            "ct-fp8",
            {"kv_cache_scheme": {"type": "float"}},
            "kv_cache_scheme in float8 are not supported; widen",
        ),
        (
            "ct-w8a8",
            with_inputs({"strategy": "channel"}, strategy="token", symmetric=False),
            "input_activations in int8 are not supported; widen_activations=True",
        ),
        (
            "ct-int4",
            with_inputs({"num_bits": 4, "group_size": 16}, strategy="token"),
            "input_activations in int8 are not supported; widen_activations=True",
        ),
    ],
)
def test_a_scheme_that_no_kernel_takes_is_refused_by_name(written, case, settings, words):
    with pytest.raises(CheckpointError, match=words):
        load(written(case, **settings))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(f"{UP}.qzeros"), "up_proj: it has no qzeros"),
        (lambda tensors: tensors.pop(f"{UP}.qweight"), "it lacks .*up_proj.weight"),
        (lambda tensors: tensors.pop("model.norm.weight"), "it lacks model.norm.weight"),
        (lambda tensors: tensors[f"{UP}.scales"].fill_(torch.inf), "up_proj: scales.* not finite"),
        (
            lambda tensors: tensors.update({f"{UP}.scales": torch.full((2, 96), 1e-9)}),
            "too small for float16",
        ),
        (lambda tensors: tensors[f"{UP}.g_idx"].fill_(1), "g_idx does not give each group 16"),
        (lambda tensors: tensors.update({f"{UP}.outliers": torch.ones(2)}), "its outliers is not supported"),
        (lambda tensors: tensors.update({f"{UP}.qweight": torch.ones(4, 95).int()}), r"shape \[4, 95\]"),
    ],
)
def test_a_damaged_checkpoint_names_its_layer(written, change, words):
    with pytest.raises(CheckpointError, match=words):
        load(written("gptq", change))


def without(name):
    return lambda tensors: tensors.pop(name)


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name)).contiguous()})


def with_nan(tensor):
    return tensor.index_fill(0, torch.tensor(3), torch.nan)


@pytest.mark.parametrize(
    ("case", "change", "words"),
    [
        ("ct-fp8", without(f"{UP}.weight_scale"), "up_proj: it has no weight_scale"),
        ("ct-w8a8", without(f"{UP}.weight_scale"), "up_proj: it has no weight_scale"),
        ("ct-mixed", without(f"{UP}.weight_zero_point"), "up_proj: it has no weight_zero_point"),
        ("ct-nvfp4", without(f"{UP}.weight_global_scale"), "up_proj: it has no weight_global_scale"),
        ("modelopt-nvfp4", without(f"{UP}.weight_scale_2"), "up_proj: it has no weight_scale_2"),
        ("old-ct-actorder", without(f"{UP}.weight_g_idx"), "up_proj: it has no weight_g_idx"),
        ("gptq-zeros-desc-act", without(f"{UP}.g_idx"), "up_proj: it has no g_idx"),
        ("gptq", changed(f"{UP}.qweight", torch.Tensor.long), "its qweight is torch.int64"),
        ("gptq", changed(f"{UP}.qzeros", torch.Tensor.long), "its qzeros is torch.int64"),
        ("awq", changed(f"{UP}.qzeros", torch.Tensor.long), "its qzeros is torch.int64"),
        ("ct-int4", changed(f"{UP}.weight_packed", torch.Tensor.long), "its weight_packed is torch.int64"),
        (
            "ct-mixed",
            changed(f"{UP}.weight_zero_point", torch.Tensor.char),
            "its weight_zero_point has shape",
        ),
        ("gptq", changed(f"{UP}.scales", torch.Tensor.int), "its scales is torch.int32"),
        ("ct-fp8", changed(f"{UP}.weight_scale", torch.Tensor.byte), "its weight_scale is torch.uint8"),
        ("ct-nvfp4", changed(f"{UP}.weight_global_scale", torch.zeros_like), "its weight_global_scale is 0"),
        ("gptq-fp8-rows", changed(f"{UP}.weight_scale_inv", torch.zeros_like), "up_proj: .*not finite"),
        ("ct-mxfp8", changed(f"{UP}.weight_scale", lambda each: each | 255), "up_proj: .*not finite"),
        ("ct-fp8", changed(f"{UP}.scale", lambda _: torch.ones(96, 1)), "both scale and weight_scale"),
        ("modelopt-nvfp4", changed(f"{UP}.pre_quant_scale", lambda _: torch.ones(32)), "its pre_quant_scale"),
        ("gptq", changed("model.layers.0.self_attn.q_proj.bias", with_nan), "q_proj: its bias is not finite"),
        ("gptq", changed("model.norm.weight", with_nan), "model.norm.weight is not finite"),
        ("gptq", changed("model.norm.weight", lambda each: each[1:]), r"norm.weight has shape \[31\]"),
        ("gptq", changed("model.norm.scale", lambda _: torch.ones(1)), "model.norm.scale is not supported"),
    ],
)
def test_a_tensor_that_does_not_fit_the_config_is_named(written, case, change, words):
    with pytest.raises(CheckpointError, match=words):
        load_checkpoint(written(case, change), device="cpu", widen_activations=True)


def test_settings_that_cannot_change_a_weight_are_let_through(written):
    folder = written("gptq", damp_percent=0.1, use_exllama=True, rotation=None, novel=False, _note="mine")
    assert error_of(load(folder), folder) < 4e-3


def test_another_makers_first_format_is_read_if_no_zero_point_is_0(written):
    def as_first_format(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] -= 0x11111111
        for name in ("qweight", "qzeros", "scales", "g_idx"):
            del tensors[f"{UP}.{name}"]
        tensors[f"{UP}.weight"] = torch.zeros(96, 32).half()

    # Only the toy's up_proj has zero points of 0.
    second = quantised_layers(load_checkpoint(written("round-zeros"), device="cpu"))
    folder = written("round-zeros", as_first_format, packing_format="auto_round:auto_gptq")
    first = quantised_layers(load_checkpoint(folder, device="cpu"))
    assert len(first) == 6 and all(torch.equal(first[name].prepared, second[name].prepared) for name in first)


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
    return folder


def test_modelopts_settings_may_stand_beside_the_config_and_ask_for_a_quantised_cache(written):
    k_scale = changed("model.layers.0.self_attn.k_proj.k_scale", lambda _: torch.ones(()))
    folder = edit_config(written("modelopt-nvfp4", k_scale), quantization_config=None)
    settings = json.loads((folder / "hf_quant_config.json").read_text())
    settings["quantization"]["kv_cache_quant_algo"] = "FP8"
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match="KV cache stay in 16 bits"):
        assert error_of(load(folder, dtype="float16"), folder) < 4e-3


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "part-1.safetensors").unlink(), "part-1.safetensors"),
        (lambda folder: cut(folder / "part-1.safetensors"), "is damaged"),
        (lambda folder: cut(folder / "model.safetensors.index.json"), "its index of shards is damaged"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{}"), "weight_map"),
        (lambda folder: cut(folder / "config.json"), "its config.json is damaged"),
        (lambda folder: edit_config(folder, vocab_size=33), r"embed_tokens.weight has shape \[32, 32\]"),
        (lambda folder: edit_config(folder, num_hidden_layers=10**7), "num_hidden_layers is 10000000"),
    ],
)
def test_a_damaged_file_is_named(written, is_quantised, damage, words):
    folder = written("gptq")
    if not is_quantised:
        config = transformers.AutoConfig.from_pretrained(edit_config(folder, quantization_config=None))
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    damage(in_shards(folder))
    with pytest.raises(CheckpointError, match=words):
        load_checkpoint(folder, device="cpu")


SPREAD = {
    "model.embed_tokens": "cpu:0",
    "lm_head": "cpu:0",
    "model.norm": "cpu:1",
    "model.rotary_emb": "cpu:0",
}
BY_BLOCK = SPREAD | {"model.layers.0": "cpu:1"}
BY_LAYER = SPREAD | {
    f"model.layers.0.{name}": f"cpu:{at % 2}"
    for at, name in enumerate(
        [
            "self_attn",
            "input_layernorm",
            "post_attention_layernorm",
            "mlp.up_proj",
            "mlp.gate_proj",
            "mlp.down_proj",
        ]
    )
}


@pytest.mark.parametrize("device_map", ["auto", BY_BLOCK, BY_LAYER])
def test_a_device_map_places_the_layers(written, device_map, monkeypatch):
    """accelerate takes the CPU's numbered names for several devices, but cannot move a parameter to one."""
    monkeypatch.setattr("accelerate.hooks.set_module_tensor_to_device", lambda *_, **__: None)
    folder = written("gptq")
    model = load(folder, device=None, device_map=device_map)
    assert error_of(model, folder) < 4e-3
    assert hasattr(model.get_submodule(UP), "_hf_hook") == (device_map is BY_LAYER)


def test_a_device_map_counts_the_quantised_layers_bytes(written, monkeypatch):
    sizes = {}

    def plan(model, device_map, max_memory, quantiser):
        sizes.update(compute_module_sizes(model, quantiser)[0])
        return {"": "cpu"}

    monkeypatch.setattr("transformers.modeling_utils._get_device_map", plan)
    load_checkpoint(folder := written("gptq"), device_map="auto")
    stored = load_file(folder / "model.safetensors")
    assert sizes[UP] == sum(each.nbytes for name, each in stored.items() if name.startswith(UP))


def test_a_device_map_may_not_offload(written):
    for place, words in (("disk", "to disk"), ("cpu", "to the CPU")):
        with pytest.raises(CheckpointError, match=f"offloads layers {words}"):
            load_checkpoint(written("gptq"), device_map={"model": 0, "lm_head": place})
    with pytest.raises(TypeError, match="a device or a device_map"):
        load_checkpoint(written("gptq"), device="cpu", device_map="auto")
