"""transformers' expert layers with 16-bit weights, through `optimize`, the backend, packs and listings."""

import copy

import pytest
import torch
import transformers
from tests.torch.helpers import OPTIONS, coverage, moe_model, optimize, profiled, routed, twin_of
from torch import nn

import warptune
from warptune.torch import MissError
from warptune_runtime.torch import load_pack
from warptune_runtime.torch.dispatch.report import difference

IDS = torch.tensor([[1, 7, 19, 4, 30, 11, 2]])
GPT_OSS = "moe [1..32]x32x16 float16 experts=4 top_k=2 gate_up=bias+clamped_swiglu down=bias kn interleaved"


def experts_of(kind, **settings):
    return moe_model(kind, **settings).model.layers[0].mlp.experts


def exactly(layer, x, ids, weights):
    """The model's own loop over its experts, in float32."""
    return type(layer).forward.__wrapped__(copy.deepcopy(layer).float(), x.float(), ids, weights.float())


class Block(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        self.experts = experts_of(kind, **settings)
        self.eval()

    def forward(self, x, ids, weights):
        return self.experts(x, ids, weights)


@pytest.mark.filterwarnings("ignore:.*tfloat32:warptune.torch.MissWarning", "error:.*experts")
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "olmoe", "deepseek_v3", "gpt_oss"])
def test_a_models_experts_run_on_a_kernel(kind):
    model = moe_model(kind)
    fast = optimize(model, IDS)
    [decision] = [each for each in fast.warptune_report.decisions if each.name.endswith(".experts")]
    assert decision.swapped and (decision.workload.op, decision.workload.top_k) == ("moe", 2)
    for ids in (IDS, IDS[:, :1], IDS.repeat(3, 1)):
        out, left = profiled(fast, ids)
        # DeepSeek's router multiplies in float32.
        assert left == (kind == "deepseek_v3") and difference(out.logits, model(ids).logits) < 1e-2
    settings = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    assert torch.equal(fast.generate(IDS, **settings), model.generate(IDS, **settings))
    assert all("tfloat32" in reason for reason in coverage(fast)["missed"])


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_the_clamped_gate_and_the_biases_are_exact(implementation):
    layer, given = experts_of("gpt_oss"), routed(9, gain=8)
    layer.config._experts_implementation = implementation
    assert (given[0] @ layer.gate_up_proj[0]).abs().median() > 5
    fast = optimize(layer, given, strict=True)
    assert [str(each.workload) for each in fast.warptune_report.decisions] == [GPT_OSS]
    by_name = dict(zip(("hidden_states", "router_indices", "routing_weights"), given, strict=True))
    assert difference(fast(**by_name), exactly(layer, *given)) < 2e-3
    assert fast(*routed(0)).shape == (0, 32) and coverage(fast) == {"served": 1, "missed": {}}


def test_a_gelu_gate_is_told_from_silu():
    layer, given = experts_of("mixtral", hidden_act="gelu_pytorch_tanh"), routed(5)
    assert difference(optimize(layer, given, strict=True)(*given), exactly(layer, *given)) < 2e-3


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_changed_weight_is_noticed(kind):
    layer, given = experts_of(kind), routed(5)
    fast = optimize(layer, given, strict=True)
    layer.load_state_dict({name: -tensor.flip(0) for name, tensor in layer.state_dict().items()})
    assert difference(fast(*given), exactly(layer, *given)) < 2e-3
    layer.down_proj.data = layer.down_proj.data * 2
    assert difference(fast(*given), exactly(layer, *given)) < 2e-3
    # Like a fused optimiser's step, this leaves `_version` alone.
    for tensor in layer.parameters():
        tensor.data.neg_()
    assert difference(fast(*given), exactly(layer, *given)) < 2e-3


def test_a_pack_whose_kernel_needs_the_weights_rearranged_still_serves(tmp_path, command):
    layer, given = experts_of("gpt_oss"), routed(5, gain=8)
    in_rows = next(iter(warptune.workloads(Block("gpt_oss"), given))).workload.in_rows()
    (tmp_path / "layer.json").write_text(f"[{in_rows.model_dump_json()}]")
    assert command("tune layer.json --pack old.pack --trials 0 --arch cpu").status == 0
    packed = load_pack(twin_of(layer), tmp_path / "old.pack", strict=True)
    assert difference(packed(*given), exactly(layer, *given)) < 2e-3


def test_batch_invariant_experts_give_a_token_the_same_bits_in_any_batch():
    layer, given = experts_of("mixtral"), routed(70)
    fast = optimize(layer, routed(5), batch_invariant=True, strict=True, min_speedup=1000)
    assert fast.warptune_report.decisions[0].workload.batch_invariant
    whole = fast(*given)
    assert difference(whole, exactly(layer, *given)) < 2e-3
    for tokens in (slice(3, 4), slice(10, 19), slice(30, 70)):
        assert torch.equal(fast(*(each[tokens] for each in given)), whole[tokens])


@pytest.mark.parametrize(
    ("kind", "settings", "change", "words"),
    [
        ("mixtral", {"hidden_act": "relu"}, None, "the gate of its experts is none of"),
        ("mixtral", {"hidden_act": "gelu"}, None, "the gate of its experts is none of"),
        ("gpt_oss", {}, lambda layer: setattr(layer, "limit", 9.0), "the gate of its experts is none of"),
        ("mixtral", {}, lambda layer: layer.register_buffer("gain", torch.ones(1)), "a layer with gain"),
        ("mixtral", {}, lambda layer: layer.float(), "float16 and bfloat16 only"),
    ],
)
def test_experts_that_no_kernel_computes_say_why(kind, settings, change, words):
    layer = experts_of(kind, **settings)
    if change:
        change(layer)
    given = routed(5, dtype=layer.down_proj.dtype)
    with pytest.warns(warptune.torch.MissWarning, match=words):
        fast = optimize(layer, given)
        assert torch.equal(fast(*given), layer(*given))
    assert [words in each.reason for each in fast.warptune_report.decisions] == [True]


def test_calls_that_a_kernel_cannot_take_are_misses():
    fast = optimize(experts_of("mixtral"), routed(5), strict=True)
    with pytest.raises(MissError, match="more rows than max_rows"):
        fast(*routed(33))
    with torch.enable_grad(), pytest.raises(MissError, match="a gradient is wanted"):
        fast(*routed(5))
    with pytest.raises(MissError, match="training mode"):
        fast.train()(*routed(5))


def compiled(block, **options):
    torch.compiler.reset()
    return torch.compile(block, backend="warptune", fullgraph=True, dynamic=True, options=OPTIONS | options)


def served():
    return warptune.torch.compiled_report().coverage()["served"]


@pytest.mark.parametrize(("kind", "implementation"), [("gpt_oss", "grouped_mm"), ("qwen3_moe", "batched_mm")])
@pytest.mark.filterwarnings("ignore:.*max_rows:warptune.torch.MissWarning")
def test_the_backend_serves_experts_at_any_size(kind, implementation):
    block = Block(kind)
    block.experts.config._experts_implementation = implementation
    fast, before = compiled(block), served()
    for given in (routed(5, gain=8), routed(19, gain=8)):
        assert difference(fast(*given), exactly(block.experts, *given)) < 2e-3
    given = routed(40, gain=8)
    assert difference(fast(*given), exactly(block.experts, *given)) < 4e-3
    assert served() == before + 2


def test_the_backend_notices_a_changed_gate():
    block, given = Block("gpt_oss"), routed(5, gain=8)
    fast = compiled(block, strict=True)
    fast(*given)
    block.experts.limit = 3.0
    with pytest.raises(Exception, match="the gate of its experts is none of"):
        fast(*given)


def test_optimised_experts_are_compiled_and_packed(tmp_path):
    block, given = Block("gpt_oss"), routed(5, gain=8)
    fast = optimize(block, given, strict=True)
    packed = load_pack(twin_of(block), warptune.torch.save_pack(fast, tmp_path / "pack"), strict=True)
    torch.compiler.reset()
    for twin in (packed, torch.compile(fast, fullgraph=True, backend="aot_eager")):
        assert torch.equal(twin(*given), fast(*given))
    assert coverage(packed)["served"] == 1 and coverage(fast)["served"] == 3


def test_a_plain_checkpoint_of_experts_is_loaded(tmp_path):
    moe_model("mixtral").save_pretrained(tmp_path)
    fast = warptune.torch.from_pretrained(tmp_path, device="cpu", strict=True, **OPTIONS)
    out, left = profiled(fast, IDS)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert left == 0 and difference(out.logits, plain(IDS).logits) < 1e-2


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_running_model_lists_its_experts(device):
    listing = warptune.workloads(Block("gpt_oss").to(device), tuple(each.to(device) for each in routed(5)))
    assert [(str(each.workload), each.names) for each in listing] == [
        (GPT_OSS.replace("[1..32]", "5"), ("experts",))
    ]


def test_other_experts_are_listed_as_grouped_products():
    assert [
        str(each.workload) for each in warptune.workloads(Block("mixtral", hidden_act="relu"), routed(5))
    ] == [
        "grouped_matmul 10x32x32 float16 groups=4",
        "grouped_matmul 10x32x16 float16 groups=4",
    ]
