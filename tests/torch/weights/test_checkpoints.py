"""Checkpoints that their makers' packages wrote, against the logits of the makers' own dequantisation."""

import copy
import json
import pickle
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tests.torch.helpers import OPTIONS, coverage, profiled
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import warptune
from warptune.torch import CheckpointError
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
}
OF_EXPERTS = {
    "mixtral-awq": "uint4",
    "qwen3_moe-ct-mixed": "uint4",
    "qwen3_moe-ct-nvfp4": "nvfp4",
    "qwen3_moe-gptq-zeros-desc-act": "uint4",
}
WITH_ACTIVATIONS = ("ct-fp8", "ct-w8a8")
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def written(tmp_path):
    """Unpacks a case, with these settings of its `quantization_config` and these tensors changed."""

    def written(case, change=None, **settings):
        folder = tmp_path / case
        folder.mkdir(exist_ok=True)
        with tarfile.open(
            Path(__file__).parents[2] / "client/fixtures/checkpoints/written.tar.xz"
        ) as archive:
            for name in ("config.json", "model.safetensors", "expected.st"):
                (folder / name).write_bytes(archive.extractfile(f"{case}/{name}").read())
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
    return difference(model(expected["ids"], logits_to_keep=8).logits, expected["logits"][:, -8:])


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_its_makers_logits_on_our_kernels(written, case):
    folder = written(case)
    # One case has a plain o_proj, which `max_rows` binds.
    model = load(
        folder, widen_activations=case in WITH_ACTIVATIONS, max_rows=16 if case == "gptq-mixed" else 8
    )
    error, left = profiled(error_of, model, folder)
    # compressed-tensors rounds NVFP4 weights to bfloat16, and the kernels do not.
    assert left == 0 and error < {"ct-mxfp4": 3e-2, "ct-nvfp4": 1e-2}.get(case, 4e-3)
    assert coverage(model) == {"served": 8, "missed": {}}
    assert {each.workload.weight_dtype for each in model.warptune_report.swapped} == {*CASES[case], None}
    assert not {"gptqmodel", "awq", "compressed_tensors", "llmcompressor"} & sys.modules.keys()


@pytest.mark.parametrize("case", OF_EXPERTS)
def test_quantised_experts_give_their_makers_logits(written, case):
    folder = written(case)
    model = load(folder, max_rows=16)
    error, left = profiled(error_of, model, folder)
    assert left == 0 and error < 4e-3 and not coverage(model)["missed"]
    assert model.model.layers[0].mlp.experts.key().workload.with_span(1, 8).weight_dtype == OF_EXPERTS[case]


@pytest.mark.parametrize("case", [*(case for case in CASES if case not in WITH_ACTIVATIONS), *OF_EXPERTS])
def test_a_listing_has_the_workloads_that_the_model_runs(written, case):
    from warptune_runtime.torch.weights.checkpoints.loading import load

    folder = written(case)
    layers = quantised_layers(load(str(folder), None, torch.device("cpu"), False, {}))
    listed = {name: entry.workload for entry in warptune.workloads(folder) for name in entry.names}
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


def test_shards_may_split_a_layer_and_settings_may_stand_in_their_own_file(written):
    folder = written("gptq")
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    files = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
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


def quantised_whole(kind, folder, **sizes):
    """A model whose every linear layer, the head too, has the weights of the checkpoint in `folder`."""
    config = transformers.AutoConfig.for_model(
        kind, **sizes, tie_word_embeddings=False, initializer_range=0.2
    )
    plain = transformers.AutoModelForCausalLM.from_config(config).eval()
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


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method bitsandbytes is not supported"),
        ("gptq", {"bits": 3}, "3-bit weights are not supported"),
        ("gptq", {"checkpoint_format": "marlin"}, "format marlin is not supported"),
        ("gptq", {"group_size": 24}, "group_size 24 is not supported"),
        ("gptq", {"group_size": 64}, "q_proj: its 2 groups of 32 features do not fit"),
        ("gptq", {"dynamic": 3}, "quantization_config is malformed"),
        ("awq", {"version": "gemv"}, "version gemv is not supported"),
        ("awq", {"quant_method": "compressed-tensors"}, "no layer has a weight_scale"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "a transform_config"),
        ("ct-int4", of_weights(num_bits=4, group_size=16, symmetric=False), "has no weight_zero_point"),
        ("ct-w8a8", {}, "input_activations in int8 are not supported; widen_activations=True"),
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
