"""Quantised experts, and block-FP8 and MXFP4 checkpoints, against their dequantised weights."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tests.torch.helpers import OPTIONS, moe_model, profiled, routed
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import warptune
from warptune.torch import CheckpointError
from warptune_runtime.torch import load_checkpoint, load_pack
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.weights.checkpoints.experts import Common
from warptune_runtime.torch.weights.checkpoints.formats import Format
from warptune_runtime.torch.weights.linear import QuantisedLinear, quantised_layers
from warptune_runtime.torch.weights.matrix import QuantisedWeights
from warptune_schemas.preparing import prepare
from warptune_schemas.weights import WeightLayout

pytestmark = pytest.mark.filterwarnings("ignore:.*tfloat32:warptune.torch.MissWarning")

IDS = torch.tensor([[1, 7, 19, 4, 30, 11, 2]])
EXPERTS = "model.layers.0.mlp.experts"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
IN_BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
IN_RUNS = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}
COMPRESSED = {
    "quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head", "re:.*gate$"],
    "config_groups": {"0": {"targets": ["Linear"], "weights": IN_BLOCKS, "input_activations": IN_RUNS}},
}  # fmt: skip


def rewrite(folder, change, settings=None):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def block_fp8(folder, kind="qwen3_moe", settings=FP8, intermediate=128, **own):
    """Returns the model that has the checkpoint's weights. Blocks differ in scale by up to four times."""
    # Every expert is chosen, so that rounding cannot change the routing.
    sizes = {"hidden_size": 160, "intermediate_size": intermediate, "moe_intermediate_size": intermediate}
    moe_model(kind, **sizes | {"num_experts_per_tok": 4} | own, dtype=torch.bfloat16).save_pretrained(folder)
    suffix, values = "_scale_inv" if settings is FP8 else "_scale", {}

    def quantise(tensors):
        for name in [name for name in tensors if "_proj" in name or ".experts." in name]:
            if name.endswith(".weight"):
                n, k = tensors[name].shape
                scales = 2 ** (2 * torch.rand(-(-n // 128), -(-k // 128)) - 9)
                spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
                codes = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
                tensors[name], tensors[name + suffix], values[name] = codes, scales, codes.float() * spread

    plain = load_file(folder / "model.safetensors")
    plain = {name: each.float() for name, each in plain.items()}
    config = transformers.AutoConfig.from_pretrained(folder)
    rewrite(folder, quantise, settings)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=plain | values, dtype=torch.float32)


def mxfp4(folder):
    moe_model("gpt_oss", intermediate_size=64, dtype=torch.bfloat16).save_pretrained(folder)

    def quantise(tensors):
        for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
            experts, k, n = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 126, (experts, n, k // 32), dtype=torch.uint8)

    return rewrite(folder, quantise, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


def load(folder, **options):
    return warptune.torch.from_pretrained(folder, **OPTIONS | {"device": "cpu", "max_rows": 8} | options)


def assert_listed(model, folder):
    listed = {name: entry.workload for entry in warptune.workloads(folder) for name in entry.names}
    ran = {name: entry.workload for entry in warptune.workloads(model, IDS) for name in entry.names}
    for name, layer in quantised_layers(model).items():
        assert listed[name] == layer.key().workload.with_span(1, 8192)
        assert str(ran[name]).startswith(str(layer.key().workload.with_span(1, 8)).replace("[1..8]", "7"))


@pytest.mark.parametrize(
    ("kind", "settings", "intermediate"),
    [("qwen3_moe", FP8, 128), ("mixtral", FP8, 48), ("deepseek_v3", FP8, 128), ("olmoe", COMPRESSED, 128)],
)
def test_a_block_fp8_checkpoint_multiplies_in_fp8(tmp_path, kind, settings, intermediate):
    plain, model = block_fp8(tmp_path, kind, settings, intermediate), load(tmp_path)
    out, left = profiled(model, IDS)
    assert left == (kind == "deepseek_v3") and difference(out.logits, plain(IDS).logits) < 0.12
    assert all(
        layer.key().workload.with_span(1, 8).block_scale == 128 for layer in quantised_layers(model).values()
    )
    assert_listed(model, tmp_path)


def in_fp8(x):
    """Each run of 128 is scaled by the least power of two that brings it within range."""
    runs = functional.pad(x.float(), (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scales = (runs.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return ((runs / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)[..., : x.shape[-1]]


def test_block_fp8_layers_round_only_their_activations(tmp_path):
    plain, model = block_fp8(tmp_path, "mixtral", intermediate=48), load(tmp_path)
    x, ids, weights = routed(11, hidden=160, top_k=4, dtype=torch.bfloat16)
    ours, theirs = (each.get_submodule("model.layers.0.self_attn.q_proj") for each in (model, plain))
    assert difference(ours(x), theirs(in_fp8(x))) < 5e-3
    theirs = plain.get_submodule(EXPERTS)
    inner = theirs._apply_gate(torch.einsum("tk,tenk->ten", in_fp8(x), theirs.gate_up_proj[ids]))
    terms = torch.einsum("tek,tenk->ten", in_fp8(inner.bfloat16()), theirs.down_proj[ids])
    assert (
        difference(model.get_submodule(EXPERTS)(x, ids, weights), (terms * weights[..., None]).sum(1)) < 2e-2
    )


def test_block_fp8_may_keep_its_activations_in_16_bits(tmp_path):
    plain, model = block_fp8(tmp_path), load(tmp_path, widen_activations=True, dtype="float16")
    assert difference(model(IDS).logits, plain(IDS).logits) < 5e-3
    assert model.get_submodule(EXPERTS).key().workload.with_span(1, 8).weight_dtype == "float8_e4m3fn"


def test_what_transformers_quantises_to_fp8_is_read(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 4}
    plain = moe_model("qwen3_moe", **sizes)
    plain.save_pretrained(tmp_path)
    writer = Fp8Quantize(FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config()))

    def quantise(tensors):
        tensors |= writer.convert({name: each for name, each in tensors.items() if ".experts." in name})

    layer = load_checkpoint(rewrite(tmp_path, quantise, FP8), device="cpu").get_submodule(EXPERTS)
    gate_up = layer.prepared.float() * layer.block_scales.repeat_interleave(128, 1)
    assert difference(gate_up, plain.get_submodule(EXPERTS).gate_up_proj) < 2**-4


def test_gpt_oss_runs_on_its_mxfp4_weights(tmp_path):
    model, widened = load(mxfp4(tmp_path), strict=True), transformers.Mxfp4Config(dequantize=True)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=widened).float()
    ours, given = model.get_submodule(EXPERTS), routed(19, gain=4, dtype=torch.bfloat16)
    assert str(ours.key().workload.with_span(1, 8)) == (
        "moe [1..8]x32x64 bfloat16 experts=4 top_k=2 weights=mxfp4 gate_up=bias+clamped_swiglu down=bias"
    )
    expected = plain.get_submodule(EXPERTS)(given[0].float(), given[1], given[2].float())
    assert difference(ours(*given), expected) < 1e-2
    out, left = profiled(model, IDS)
    assert left == 0 and difference(out.logits, plain(IDS).logits) < 3e-2
    assert_listed(model, tmp_path)
    with pytest.raises(warptune.ArgumentError, match=r"ids and weights of \[tokens, 2\]"):
        ours(*routed(3, top_k=3, dtype=torch.bfloat16))


@pytest.mark.parametrize("write", [block_fp8, mxfp4])
def test_quantised_experts_generate_compile_and_are_copied_and_packed(tmp_path, write):
    write(tmp_path)
    model = load(tmp_path)
    assert model.generate(IDS, max_new_tokens=2, do_sample=False, eos_token_id=None).shape == (1, 9)
    torch.compiler.reset()
    torch.save(model, tmp_path / "saved")
    for twin in (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        copy.deepcopy(model),
        torch.load(tmp_path / "saved", weights_only=False),
        load_pack(tmp_path, warptune.torch.save_pack(model, tmp_path / "pack")),
    ):
        assert torch.equal(twin(IDS, use_cache=False).logits, model(IDS, use_cache=False).logits)


@pytest.mark.parametrize(
    "write", [block_fp8, mxfp4, lambda folder: moe_model("gpt_oss").save_pretrained(folder)]
)
def test_a_pack_is_tuned_from_a_config_of_experts(tmp_path, command, write):
    write(tmp_path)
    ran = command("tune . --pack pack --arch cpu --trials 0 --max-rows 8 --min-speedup 0")
    assert ran.status == 0, ran.err
    model = load_pack(tmp_path, tmp_path / "pack", strict=True)
    assert torch.equal(model(IDS).logits, load(tmp_path)(IDS).logits)


def dense(weights):
    scales = weights.scales.repeat_interleave(weights.group_size or 64, 1)
    zeros = 0 if weights.zeros is None else weights.zeros.repeat_interleave(weights.group_size or 64, 1)
    return (weights.codes.float() - zeros) * scales


def test_experts_of_unlike_groups_and_zero_points_keep_their_values():
    def weights(kind, size):
        codes, shape = torch.randint(16, (8, 64)), (8, 64 // (size or 64))
        if kind == "uint4":
            return QuantisedWeights(
                kind, size, codes.byte(), torch.rand(shape), torch.randint(16, shape).byte()
            )
        return QuantisedWeights(kind, size, (codes - 8).char(), torch.rand(shape))

    given = [weights("int4", 32), weights("uint4", None), weights("int4", 16), weights("uint4", 32)]
    common = Common.of(
        [(Format(weight_dtype=each.weight_dtype, group_size=each.group_size), 64) for each in given]
    )
    for old in given:
        new = common.restate(old)
        assert new[:2] == ("uint4", 16) and torch.equal(dense(new), dense(old))
    with pytest.raises(ValueError, match="mix int4 and int8"):
        Common.of([(Format(weight_dtype=kind), 64) for kind in ("int4", "int8")])


def renamed(old, new):
    return lambda tensors: tensors.update(
        {name.replace(old, new): tensors.pop(name) for name in list(tensors)}
    )


def dividing(tensors):
    tensors.update({name: 1 / each for name, each in tensors.items() if name.endswith("scale_inv")})


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (len, {"fmt": "float8_e4m3fn"}),
        (renamed("weight_scale_inv", "scale"), {}),
        (dividing, {"weight_scale_method": "block", "weight_scale_semantics": "inverse"}),
    ],
)
def test_other_spellings_of_block_fp8_give_the_same_weights(tmp_path, change, settings):
    block_fp8(tmp_path)
    usual = load_checkpoint(tmp_path, device="cpu")
    other = load_checkpoint(rewrite(tmp_path, change, FP8 | settings), device="cpu")
    for ours, theirs in zip(usual.buffers(), other.buffers(), strict=True):
        assert torch.allclose(ours.float(), theirs.float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "router"), [("qwen3_moe", "gate"), ("deepseek_v3", "gate"), ("gpt_oss", "router")]
)
def test_a_quantised_router_gets_its_weights_back(tmp_path, kind, router):
    model, name = moe_model(kind), f"model.layers.0.mlp.{router}"
    for tensor in model.get_submodule(name).state_dict().values():
        tensor.copy_(torch.randint(-8, 8, tensor.shape) / 4)
    model.save_pretrained(tmp_path)

    def quantise(tensors):
        tensors[f"{name}.weight"] = (tensors[f"{name}.weight"] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}.weight_scale_inv"] = torch.full((1, 1), 0.25)

    loaded = load_checkpoint(rewrite(tmp_path, quantise, FP8), device="cpu")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("kind", ["int4", "uint8", "mxfp4", "nvfp4", "float8_e4m3fn"])
def test_dequantised_weights_are_those_that_a_kernel_multiplies_by(kind):
    size = 32 if kind == "mxfp4" else 16
    codes, scales = torch.randint(16, (8, 64)).byte(), 2.0 ** torch.randint(-2, 2, (8, 64 // size))
    weights = {
        "int4": QuantisedWeights(kind, size, codes.char() - 8, scales, order=torch.randperm(64).int()),
        "uint8": QuantisedWeights(kind, size, codes, scales, torch.randint(16, scales.shape).byte()),
        "mxfp4": QuantisedWeights(kind, size, codes, (scales.log2() + 127).byte()),
        "nvfp4": QuantisedWeights(
            kind, size, codes, scales.to(torch.float8_e4m3fn), tensor_scale=torch.tensor(2.0)
        ),
    }.get(kind) or QuantisedWeights(kind, size, codes.to(torch.float8_e4m3fn), scales)
    layer, eye = QuantisedLinear(weights, None, torch.float16), torch.eye(64).half()
    warptune.torch.optimize(layer, eye[:1], **OPTIONS)
    assert torch.equal(layer(eye).T.float(), weights.dequantised())


def test_a_large_matrix_is_prepared_in_slices_that_add_up():
    codes, scales, zeros = (
        torch.randint(16, (1100, 512)).byte(),
        torch.rand(1100, 4),
        torch.randint(16, (1100, 4)).byte(),
    )
    whole = prepare(WeightLayout("uint4", "float16", 1100, 512, 128), codes, scales.half(), zeros)
    weights = QuantisedWeights("uint4", 128, codes, scales, zeros)
    assert torch.equal(weights.prepared(torch.float16), whole)
    scales[515, 1] = torch.inf
    with pytest.raises(ValueError, match=r"scales\[3, 1\].*counting from row 512"):
        weights.prepared(torch.float16)


def test_a_list_gives_each_layer_its_top_k(tmp_path):
    own = {"num_hidden_layers": 2, "num_experts_per_tok": [4, 1], "head_dim": 16}
    plain = block_fp8(tmp_path, "hunyuan_v1_moe", **own)
    model = load(tmp_path, widen_activations=True, dtype="float16")
    assert [layer.mlp.experts.top_k for layer in model.model.layers] == [4, 1]
    assert difference(model(IDS).logits, plain(IDS).logits) < 1e-2
    listed = {name: entry.workload for entry in warptune.workloads(tmp_path) for name in entry.names}
    assert [listed[f"model.layers.{at}.mlp.experts"].top_k for at in range(2)] == [4, 1]


def test_experts_with_no_gate_multiply_in_fp8_blocks(tmp_path):
    own = {
        "layers_block_type": ["attention", "moe"],
        "num_hidden_layers": 2,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 32,
    }
    plain, model = block_fp8(tmp_path, "nemotron_h", intermediate=48, **own), load(tmp_path)
    name, (x, ids, weights) = (
        "model.layers.1.mixer.experts",
        routed(11, hidden=160, top_k=4, dtype=torch.bfloat16),
    )
    theirs = plain.get_submodule(name)
    inner = theirs.act_fn(torch.einsum("tk,tenk->ten", in_fp8(x), theirs.up_proj[ids]))
    terms = torch.einsum("tek,tenk->ten", in_fp8(inner.bfloat16()), theirs.down_proj[ids])
    assert difference(model.get_submodule(name)(x, ids, weights), (terms * weights[..., None]).sum(1)) < 2e-2
    listed = {name: entry.workload for entry in warptune.workloads(tmp_path) for name in entry.names}
    assert listed[name] == model.get_submodule(name).key().workload.with_span(1, 8192)


def stacking(is_transposed):
    def change(tensors):
        for suffix in ("", "_scale_inv"):
            for stack, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
                experts = [
                    torch.cat([tensors.pop(f"{EXPERTS}.{at}.{part}_proj.weight{suffix}") for part in parts])
                    for at in range(4)
                ]
                whole = torch.stack(experts)
                tensors[f"{EXPERTS}.{stack}_proj{suffix}"] = whole.mT.contiguous() if is_transposed else whole

    return change


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacks_of_experts_may_be_transposed(tmp_path, is_transposed):
    """Qwen3-VL's are."""
    block_fp8(tmp_path)
    apart = load_checkpoint(tmp_path, device="cpu")
    stacked = load_checkpoint(rewrite(tmp_path, stacking(is_transposed)), device="cpu")
    for ours, theirs in zip(apart.buffers(), stacked.buffers(), strict=True):
        assert torch.equal(ours.float(), theirs.float())


def test_a_square_stack_that_may_be_transposed_is_refused(tmp_path):
    block_fp8(tmp_path, hidden_size=128)
    with pytest.raises(CheckpointError, match="its down is square"):
        load_checkpoint(rewrite(tmp_path, stacking(True)), device="cpu")


def test_fp4_experts_beside_fp8_layers_are_those_that_transformers_dequantises(tmp_path):
    block_fp8(tmp_path)
    stored = {}

    def to_fp4(tensors):
        for name in [name for name in tensors if ".experts." in name and name.endswith(".weight")]:
            n, k = tensors[name].shape
            del tensors[f"{name}_scale_inv"]
            scales = torch.randint(120, 124, (n, k // 32)).byte().view(torch.float8_e8m0fnu)
            stored[name] = torch.randint(-128, 128, (n, k // 2)).char(), scales
            tensors[name], tensors[name.replace(".weight", ".scale")] = stored[name]

    rewrite(tmp_path, to_fp4, FP8 | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"})
    experts = load(tmp_path, widen_activations=True).get_submodule(EXPERTS)
    reader = Fp8Dequantize(FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config()))
    gate, up, down = (
        reader._dequantize_one(*stored[f"{EXPERTS}.2.{part}_proj.weight"]).float()
        for part in ("gate", "up", "down")
    )
    x = torch.randn(3, 160).bfloat16()
    ours = experts(x, torch.full((3, 4), 2), torch.full((3, 4), 0.25))
    assert difference(ours, (functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T) < 1e-2


MEASURE = """
import re, sys
from pathlib import Path
from warptune_runtime.torch import load_checkpoint

def memory(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

load_checkpoint(sys.argv[1], device="cpu")  # This imports everything.
Path("/proc/self/clear_refs").write_text("5")
before = memory("VmRSS")
model = load_checkpoint(sys.argv[2], device="cpu")
print(memory("VmHWM") - before, sum(each.nbytes for each in model.state_dict().values()))
"""


def gptq_experts(folder, count):
    """Two layers whose experts have random codes."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 512, "num_local_experts": 1, "num_hidden_layers": 2}
    model = moe_model("qwen3_moe", **sizes, num_experts_per_tok=1)
    model.config.num_local_experts = count
    model.config.save_pretrained(folder)
    tensors = {name: each for name, each in model.state_dict().items() if ".mlp." not in name}
    for layer in range(2):
        tensors[f"model.layers.{layer}.mlp.gate.weight"] = torch.randn(count, 256).half()
        for at in range(count):
            for part, (n, k) in {"gate": (512, 256), "up": (512, 256), "down": (256, 512)}.items():
                name = f"model.layers.{layer}.mlp.experts.{at}.{part}_proj"
                tensors[f"{name}.qweight"] = torch.randint(2**31, (k // 8, n), dtype=torch.int32)
                tensors[f"{name}.qzeros"] = torch.full((k // 128, n // 8), 0x77777777, dtype=torch.int32)
                tensors[f"{name}.scales"] = torch.ones(k // 128, n).half()
    save_file(tensors, folder / "model.safetensors")
    return rewrite(folder, len, {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True})


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_loading_holds_less_than_one_layer_beyond_the_result(tmp_path):
    folders = gptq_experts(tmp_path / "small", 2), gptq_experts(tmp_path / "large", 128)
    ran = subprocess.run(
        [sys.executable, "-c", MEASURE, *folders], capture_output=True, text=True, check=True
    )
    peak, held = map(int, ran.stdout.split())
    assert held > 50e6 and peak < held + held / 2


UP = f"{EXPERTS}.2.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (
            lambda tensors: tensors.pop(f"{UP}_scale_inv"),
            {},
            "expert 2, up: it has no weight_scale",
        ),
        (renamed("experts.2.", "experts.4."), {}, "expert 2, down: it is missing, or is not quantised"),
        (lambda tensors: tensors.update({f"{UP}_scale_inv": torch.ones(1, 2).byte()}), {}, "is torch.uint8"),
        (lambda tensors: tensors[f"{UP}_scale_inv"].fill_(torch.nan), {}, "expert 2: .* not finite"),
        (lambda tensors: tensors[UP].view(torch.uint8).fill_(255), {}, "expert 2: one of its codes is NaN"),
        (lambda tensors: tensors.update({UP: tensors[UP].view(torch.int8)}), {}, "its weight is torch.int8"),
        (len, {"weight_block_size": [64, 64]}, "blocks of 64x64 are not supported; widen_activations"),
        (len, {"activation_scheme": "static"}, "static fp8 activations"),
        (len, {"fmt": "e5m2"}, "fmt e5m2 is not supported"),
    ],
)
def test_faulty_fp8_is_refused_by_name(tmp_path, change, settings, words):
    block_fp8(tmp_path)
    with pytest.raises(CheckpointError, match=words):
        load_checkpoint(rewrite(tmp_path, change, FP8 | settings), device="cpu")


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("down_proj_scales", (4, 32, 1), r"expert 0, down: its weight_scales has shape \[32, 1\]"),
        ("down_proj_bias", (3, 32), "not stacks of the 4 experts"),
    ],
)
def test_faulty_mxfp4_is_refused_by_name(tmp_path, name, shape, words):
    rewrite(mxfp4(tmp_path), lambda tensors: tensors.update({f"{EXPERTS}.{name}": torch.ones(shape).byte()}))
    with pytest.raises(CheckpointError, match=words):
        load_checkpoint(tmp_path, device="cpu")
