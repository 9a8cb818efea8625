"""Rotary embeddings and KV caches that the backend moves into the joined q, k and v."""

import copy

import pytest
import torch
import transformers
from tests.torch.passes.test_fusions import compiled, device, fused_workloads  # noqa: F401
from torch import nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, rotate_half

from warptune.torch import save_pack

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")
HEAD, BATCH, LENGTH = 32, 2, 5


def rotary_workloads(model):
    return [each for each in fused_workloads(model) if each.rotary_heads]


def test_decoding_writes_the_cache_from_the_kernel_and_so_does_a_pack(tmp_path, device):  # noqa: F811
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(**sizes, head_dim=HEAD, num_hidden_layers=2, vocab_size=64)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        parameter.uniform_(0.5, 2) if "norm" in name else parameter.mul_(5)
    ids = torch.randint(64, (LENGTH - 1, BATCH, 1))

    def decode(function, dtype=torch.bfloat16):
        cache = transformers.StaticCache(config, LENGTH)
        cache.early_initialization(BATCH, 2, HEAD, dtype, device)
        logits = [function(input_ids=each, past_key_values=cache, use_cache=True).logits for each in ids]
        return torch.stack(logits), *(each for layer in cache.layers for each in (layer.keys, layer.values))

    exact, ours = decode(copy.deepcopy(model).double(), torch.float64), decode(compiled(model))
    for own, theirs, wanted in zip(ours, decode(model), exact, strict=True):
        assert (own - wanted).norm() <= 1.25 * (theirs - wanted).norm()
    forms = {(each.steps, each.head_norm, each.cache_length) for each in rotary_workloads(model)}
    assert forms == {(("rotary",), True, LENGTH), (("rms_scale", "rotary"), True, LENGTH)}

    save_pack(model, tmp_path / "model.pack")
    torch.compiler.reset()
    served = torch.compile(model, backend="warptune", options={"pack": tmp_path / "model.pack"})
    assert all(map(torch.equal, decode(served), ours))


class Attention(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, heads * HEAD) for heads in (2, 1, 1))
        self.finish = finish
        self.half().eval()

    def forward(self, x, cos, sin, keys, values, start):
        q, k, v = (each(x).view(*x.shape[:2], -1, HEAD).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.finish(q, k, v, cos, sin, keys, values, start)


def without_a_cache(q, k, v, cos, sin, *_):
    return *apply_rotary_pos_emb(q, k, cos, sin), v


def cached(q, k, v, cos, sin, keys, values, start, reads_first=False, counts_first=False):
    q, k = apply_rotary_pos_emb(q, k, cos, sin)
    before = keys[:, :, 1:].clone() if reads_first else q
    if counts_first:
        start.add_(1)
    position = torch.arange(1) + start
    keys.index_copy_(2, position, k), values.index_copy_(2, position, v)
    return q, before


def reads_the_cache_first(*tensors):
    return cached(*tensors, reads_first=True)


def counts_first(*tensors):
    return cached(*tensors, counts_first=True)


def turned_back(q, k, v, cos, sin, *_):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return *(each * cos - rotate_half(each) * sin for each in (q, k)), v


@pytest.mark.parametrize(
    ("finish", "tokens", "cache_lengths"),
    [
        (without_a_cache, 3, [None]),
        (cached, 1, [LENGTH]),
        (reads_the_cache_first, 1, [None]),
        (counts_first, 1, [None]),
        (turned_back, 3, []),
    ],
)
def test_only_what_a_kernel_can_do_earlier_is_fused(finish, tokens, cache_lengths):
    shapes = [(BATCH, tokens, 32), *[(1, tokens, HEAD)] * 2, *[(BATCH, 1, LENGTH, HEAD)] * 2]
    model, inputs = Attention(finish), [*(torch.randn(each).half() for each in shapes), torch.tensor(2)]
    own = copy.deepcopy(inputs)
    for ours, theirs in zip([*compiled(model)(*own), *own], [*model(*inputs), *inputs], strict=True):
        torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0.01)
        assert ours.squeeze().stride() == theirs.squeeze().stride()
    assert [each.cache_length for each in rotary_workloads(model)] == cache_lengths


@pytest.mark.parametrize("start", [-1, LENGTH, 2**32])
def test_a_position_outside_the_cache_writes_nothing_and_spoils_the_queries(start):
    model, caches = Attention(cached), torch.zeros(2, BATCH, 1, LENGTH, HEAD).half()
    keys, values = (each.clone() for each in caches)
    inputs = torch.randn(BATCH, 1, 32).half(), *(torch.randn(1, 1, HEAD).half() for _ in range(2))
    queries, _ = compiled(model)(*inputs, keys, values, torch.tensor(start))
    assert queries.isnan().all() and not keys.any() and not values.any()
