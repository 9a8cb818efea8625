"""`scaled_dot_product_attention` on our kernels, under the backend and from packs."""

import json

import pytest
import torch
import transformers
from tests.torch.helpers import OPTIONS
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.models.whisper.modeling_whisper import WhisperAttention

import warptune
from warptune.torch import compiled_report, save_pack
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.ops.attention import Attention
from warptune_schemas import attention as schema

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def compiled(function, dynamic=False, **options):
    return torch.compile(
        function, backend="warptune", options=OPTIONS | options, fullgraph=True, dynamic=dynamic
    )


def normal(*shape, device="cpu"):
    return torch.randn(*shape, dtype=torch.float16, device=device)


def pytorch_attends(function, *args):
    """The result, and whether PyTorch's own attention ran for it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = function(*args)
    return out, any("scaled_dot_product" in event.name for event in profile.events())


def assert_ours(fast, plain, *args):
    fast(*args)
    (out, left), wanted = pytorch_attends(fast, *args), plain(*args)
    assert not left, compiled_report().coverage()
    assert difference(out, wanted) < 5e-3
    return out, wanted


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32, dtype=torch.float16) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(2, (2, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


@pytest.mark.parametrize("device", DEVICES)
def test_attention_runs_between_its_projections_with_no_copy(device, tmp_path):
    model, x = SelfAttention().to(device).eval(), normal(2, 9, 32, device=device)
    _, [code] = run_and_get_code(fast := compiled(model), x)
    assert code.count("extern_kernels.warptune_") == 3 and "async_compile.cpp" not in code
    assert "async_compile.triton" not in code
    assert_ours(fast, model, x)
    pack = save_pack(fast, tmp_path / "model.pack")
    torch.compiler.reset()
    packed = compiled(model, pack=pack, strict=True)
    assert_ours(packed, model, x)


def test_whispers_copies_and_scaled_queries_cost_no_kernel():
    config = transformers.WhisperConfig(attn_implementation="sdpa")
    model, x = WhisperAttention(32, 2, config=config).half().eval(), 3 * normal(2, 9, 32)
    _, [code] = run_and_get_code(fast := compiled(model), x)
    assert code.count("extern_kernels.warptune_") == 3 and "async_compile.cpp" not in code
    assert_ours(fast, model, x)


def scaled(q, k, v):
    return functional.scaled_dot_product_attention((3 * q).view(2, 2, 5, 8), (k * 0.3).contiguous(), v * 2)


def negated(q, k, v):
    return functional.scaled_dot_product_attention(q * -2.0, k, v, scale=0.5)


def overwritten(q, k, v):
    q, k = q + 0, k + 0
    first, second = q * 2.0, k.mT.contiguous().mT.contiguous()
    q.zero_()
    second.mul_(2)
    return functional.scaled_dot_product_attention(first, second, v)


def shuffled(q, k, v):
    q = (q.transpose(1, 2).contiguous() * 2.0).view(2, 2, 5, 8)
    return functional.scaled_dot_product_attention(q, k.view(k.dtype).contiguous(), v)


@pytest.mark.parametrize("function", [scaled, negated, overwritten, shuffled])
def test_skipping_copies_and_factors_keeps_the_result(function):
    assert_ours(compiled(function), function, *(normal(2, 2, 5, 8) for _ in range(3)))


def decode(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(v, 2), mask, scale=0.3)


def decoding(keys, device="cpu"):
    q, k, v = (normal(3, *shape, 8, device=device) for shape in ((4, 1), (2, keys), (2, keys)))
    return q, k, v, (torch.arange(keys) < torch.tensor([keys, 1, keys // 2])[:, None, None, None]).to(device)


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_decodes_from_caches_of_any_length_and_longer_ones_go_to_pytorch(device, monkeypatch):
    first = decoding(7, device)
    for tensor, axis in zip(first[1:], (2, 2, 3), strict=True):
        torch._dynamo.mark_dynamic(tensor, axis)
    assert_ours(fast := compiled(decode, dynamic=None), decode, *first)
    with torch.compiler.set_stance("fail_on_recompile"):
        q, k, v, mask = arguments = decoding(30, device)
        out, _ = assert_ours(fast, decode, *arguments)
        k[1, :, 1:] = v[1, :, 1:] = torch.nan
        assert torch.equal(fast(q, k, v, mask), out)
        monkeypatch.setitem(schema.LONGEST, "keys", 20)
        for arguments in (decoding(21, device), decoding(40, device)):
            out, left = pytorch_attends(fast, *arguments)
            assert left and difference(out, decode(*arguments)) < 5e-3


@pytest.mark.parametrize("mask_shape", [(5, 6), (2, 1, 1, 6), (4, 5, 1)])
def test_the_result_has_pytorchs_strides_whatever_the_operands_have(mask_shape):
    def attend(q, k, mask):
        return functional.scaled_dot_product_attention(q, k.mT, k.mT + 1, mask)

    out, wanted = assert_ours(
        compiled(attend), attend, normal(2, 4, 5, 8), normal(2, 4, 8, 6), normal(*mask_shape)
    )
    assert out.stride() == wanted.stride()


@pytest.mark.parametrize(
    ("width", "mask", "reason"),
    [(12, None, "head_dim must be a multiple of 8"), (8, torch.full((5, 5), -1e5), "mask has another dtype")],
)
def test_a_call_that_no_kernel_takes_is_reported_and_does_not_raise(width, mask, reason):
    def attend(q):
        return torch.ops.aten.scaled_dot_product_attention(q, q, q, mask)

    out, left = pytorch_attends(compiled(attend, strict=True), q := normal(1, 2, 5, width))
    assert left and difference(out, attend(q)) < 5e-3
    assert any(reason in each.reason for each in compiled_report().decisions)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("mask_shape", [(1, 1, 1, 1), (2, 4, 1, 5), (2, 1, 1, 5)])
def test_the_fallback_computes_what_the_call_does(queries, mask_shape):
    q, k, v, mask = torch.randn(2, 4, queries, 8), *torch.randn(2, 2, 2, 5, 8), torch.randn(mask_shape)
    torch.testing.assert_close(Attention(q, k, v, mask, scale=0.3).on_pytorch(), decode(q, k, v, mask))


def test_a_pack_of_recorded_misses_serves_other_lengths(tmp_path, monkeypatch, command):
    model, pack = SelfAttention().eval(), tmp_path / "model.pack"
    (fast := compiled(model))(normal(2, 9, 32))
    save_pack(fast, pack)
    monkeypatch.setenv("WARPTUNE_RECORD", str(missed := tmp_path / "missed.json"))
    torch.compiler.reset()
    with pytest.warns(warptune.torch.MissWarning):
        compiled(model, dynamic=True, pack=pack)(normal(2, 5, 32))
    items = [item for item in json.loads(missed.read_text()) if item["workload"]["op"] == "attention"]
    missed.write_text(json.dumps(items))
    assert (
        command(f"tune {missed} --pack {pack} --arch cpu --trials 0 --min-speedup 0 --max-rows 32").status
        == 0
    )
    torch.compiler.reset()
    with pytest.warns(warptune.torch.MissWarning):
        assert_ours(compiled(model, pack=pack), model, normal(3, 4, 32))


@pytest.mark.parametrize("batch_first", [True, False])
def test_an_encoder_layer_on_the_meta_device_is_listed_as_on_a_cpu(batch_first):
    layer, x = nn.TransformerEncoderLayer(32, 2, 16, batch_first=batch_first).half(), normal(2, 7, 32)
    on_cpu = [each.workload for each in warptune.workloads(layer, x)]
    assert [each.workload for each in warptune.workloads(layer.to("meta"), x.to("meta"))] == on_cpu


def test_a_listing_has_each_call_with_its_mask():
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=32, intermediate_size=16, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2,
    )  # fmt: skip
    ids = torch.ones(3, 5, dtype=torch.long)
    encoder = nn.TransformerEncoderLayer(32, 2, 16, batch_first=True).half()
    for model, example, wanted in [
        (transformers.LlamaModel(config), {"input_ids": ids}, ("3x5x5 bfloat16 heads 4/2x8 causal", 2)),
        (
            transformers.LlamaModel(config),
            {"input_ids": ids, "attention_mask": ids.tril()},
            ("3x5x5 bfloat16 heads 4x8 bool mask", 2),
        ),
        (encoder, normal(2, 7, 32), ("2x7x7 bfloat16 heads 2x16", 1)),
    ]:
        listing = warptune.workloads(model, example, dtype="bfloat16")
        found = [(str(each.workload), each.count) for each in listing if each.workload.op == "attention"]
        assert found == [(f"attention {wanted[0]}", wanted[1])] and not listing.skipped
