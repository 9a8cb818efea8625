"""Models of transformers that spell their layers, norms or rotary embeddings otherwise than Llama does."""

import copy

import pytest
import torch
import transformers
from tests.torch.helpers import profiled
from tests.torch.passes.test_fusions import compiled, device, fused_workloads  # noqa: F401

from warptune.torch import save_pack
from warptune_runtime.torch.passes import epilogues

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")
HEAD, BATCH, LENGTH = 32, 2, 5
SIZES = {
    "vocab_size": 32, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False,
    "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0,
}  # fmt: skip
MODELS = {
    "gpt2": (transformers.GPT2Model, {"n_inner": 64}),
    "modernbert": (transformers.ModernBertModel, {"intermediate_size": 64}),
    "t5": (transformers.T5EncoderModel, {"d_kv": HEAD, "d_ff": 64}),
    "phi3": (transformers.Phi3Model, {"intermediate_size": 64, "num_key_value_heads": 1}),
}


def build(name, dtype, **settings):
    kind, own = MODELS[name]
    model = kind(kind.config_class(**SIZES | own | settings))
    for path, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and path.endswith("weight")
        parameter.uniform_(0.5, 2) if is_gain else parameter.normal_(0, 0.1)
    return model.to(dtype).eval()


def assert_as_accurate(fast, model, run):
    exact = run(copy.deepcopy(model).double(), torch.float64)
    for ours, theirs, wanted in zip(run(fast, model.dtype), run(model, model.dtype), exact, strict=True):
        assert ours.dtype == theirs.dtype and ours.stride() == theirs.stride()
        assert (ours - wanted).norm() <= 1.25 * (theirs - wanted).norm()


def encoding():
    ids = torch.randint(32, (BATCH, LENGTH))
    return lambda model, _: [model(ids).last_hidden_state]


def forms(model):
    return {"+".join(each.steps) for each in fused_workloads(model)}


@pytest.mark.parametrize(
    ("name", "dtype", "steps"),
    [
        ("gpt2", torch.float16, {"bias+residual+layer_norm"}),
        ("gpt2", torch.bfloat16, {"bias+residual+layer_norm"}),
        ("modernbert", torch.float16, {"residual+layer_norm"}),
        ("modernbert", torch.bfloat16, {"residual+layer_norm"}),
        # In float16, T5 clamps each sum before its norm, which then stays apart.
        ("t5", torch.bfloat16, {"residual+rms_weight", "rms_scale+relu", "residual+rms_norm"}),
        ("phi3", torch.float16, {"rotary", "residual+rms_norm"}),
    ],
)
def test_a_fused_model_is_as_accurate_as_pytorchs(name, dtype, steps, device, without_inductor):  # noqa: F811
    model = build(name, dtype)
    assert_as_accurate(compiled(model), model, encoding())
    assert forms(model) == steps


def test_a_single_layer_for_q_k_and_v_writes_the_cache(device):  # noqa: F811
    model, ids = build("phi3", torch.bfloat16, num_hidden_layers=2), torch.randint(32, (3, BATCH, 1))

    def decode(function, dtype):
        cache = transformers.StaticCache(model.config, LENGTH)
        cache.early_initialization(BATCH, 1, HEAD, dtype, device)
        states = [function(each, past_key_values=cache, use_cache=True).last_hidden_state for each in ids]
        return torch.stack(states), *(each for layer in cache.layers for each in (layer.keys, layer.values))

    assert_as_accurate(compiled(model), model, decode)
    rotary = {(each.steps, each.cache_length) for each in fused_workloads(model) if each.rotary_heads}
    assert rotary == {(("rotary",), LENGTH), (("rms_scale", "rotary"), LENGTH)}


def test_rotary_on_part_of_a_head_stays_apart(without_inductor):
    model = build("phi3", torch.float16, partial_rotary_factor=0.5)
    assert_as_accurate(compiled(model), model, encoding())
    assert forms(model) == {"residual+rms_norm"}


@pytest.mark.parametrize(("name", "is_fused"), [("gpt2", False), ("gpt2", True), ("phi3", False)])
def test_a_pack_serves_every_layer_with_or_without_the_fused_kernels(
    name, is_fused, tmp_path, monkeypatch, without_inductor
):
    model, run = build(name, torch.float16), encoding()
    with monkeypatch.context() as patch:
        if not is_fused:
            patch.setattr(epilogues, "_unflattened", lambda *_: None)
        run(compiled(model, fusions=["norms"] * is_fused), None)
    pack = save_pack(model, tmp_path / "model.pack")
    torch.compiler.reset()
    model = build(name, torch.float16)
    served = torch.compile(model, backend="warptune", options={"pack": pack, "strict": True, "quiet": True})
    assert_as_accurate(served, model, run)
    assert profiled(run, served, None)[1] == 0 and bool(forms(model)) == is_fused
