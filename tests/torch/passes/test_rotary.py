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

    def heads(self, x):
        return [each(x).view(*x.shape[:2], -1, HEAD).transpose(1, 2) for each in (self.q, self.k, self.v)]

    def forward(self, x, cos, sin, keys, values, start):
        return self.finish(*self.heads(x), cos, sin, keys, values, start)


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


def transposed_in_place(*tensors):
    q, k, v = without_a_cache(*tensors)
    return q.transpose_(0, 1), k, v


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
        (transposed_in_place, 3, []),
    ],
)
def test_only_what_a_kernel_can_do_earlier_is_fused(finish, tokens, cache_lengths):
    assert_fused(Attention(finish), attention_inputs(tokens), cache_lengths)


def attention_inputs(tokens):
    shapes = [(BATCH, tokens, 32), *[(1, tokens, HEAD)] * 2, *[(BATCH, 1, LENGTH, HEAD)] * 2]
    return [*(torch.randn(each).half() for each in shapes), torch.tensor(2)]


def assert_fused(model, inputs, cache_lengths):
    """The results and the changes to the inputs are eager PyTorch's."""
    own = copy.deepcopy(inputs)
    for ours, theirs in zip([*compiled(model)(*own), *own], [*model(*inputs), *inputs], strict=True):
        torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0.01)
        assert ours.squeeze().stride() == theirs.squeeze().stride()
    assert [each.cache_length for each in rotary_workloads(model)] == cache_lengths


class Single(Attention):
    """One layer makes q, k and v, and `cut` parts them."""

    def __init__(self, finish, cut):
        super().__init__(finish)
        self.qkv, self.cut = nn.Linear(32, 4 * HEAD).half(), cut

    def heads(self, x):
        return [each.view(*x.shape[:2], -1, HEAD).transpose(1, 2) for each in self.cut(self.qkv(x))]


def sliced(qkv):
    return qkv[..., :64], qkv[..., 64:96], qkv[..., 96:]


def split(qkv):
    return qkv.split([64, 32, 32], -1)


def values_first(qkv):
    return qkv[..., 64:], qkv[..., 32:64], qkv[..., :32]


def values_before_keys(qkv):
    return qkv[..., :64], qkv[..., 96:], qkv[..., 64:96]


def overlapping(qkv):
    return qkv[..., :64], qkv[..., 32:64], qkv[..., 96:]


def interleaved(qkv):
    return qkv[..., ::2], qkv[..., 64:96], qkv[..., 96:]


def changed_whole(qkv):
    parts = sliced(qkv)
    qkv.neg_()
    return parts


def changed_values(qkv):
    q, k, v = sliced(qkv)
    return q, k, v.neg_()


def with_a_rest(q, k, v, cos, sin, *_, reads_rotated=False):
    """As Phi-3 writes it."""
    rotated = apply_rotary_pos_emb(q[..., :HEAD], k[..., :HEAD], cos, sin)
    whole = [torch.cat([first, each[..., HEAD:]], -1) for first, each in zip(rotated, (q, k), strict=True)]
    return *whole, v, *rotated[:reads_rotated]


def reads_before_the_rest(*tensors):
    return with_a_rest(*tensors, reads_rotated=True)


@pytest.mark.parametrize(
    ("finish", "cut", "tokens", "cache_lengths"),
    [
        (without_a_cache, sliced, 3, [None]),
        (with_a_rest, split, 3, [None]),
        (cached, split, 1, [LENGTH]),
        (reads_the_cache_first, sliced, 1, [None]),
        (reads_before_the_rest, sliced, 3, []),
        (transposed_in_place, sliced, 3, []),
        (without_a_cache, values_first, 3, []),
        (without_a_cache, values_before_keys, 3, []),
        (without_a_cache, overlapping, 3, []),
        (without_a_cache, interleaved, 3, []),
        (without_a_cache, changed_whole, 3, []),
        (cached, changed_values, 1, []),
    ],
)
def test_a_single_layer_is_fused_only_if_it_holds_q_k_and_v_in_order(
    finish, cut, tokens, cache_lengths, without_inductor
):
    assert_fused(Single(finish, cut), attention_inputs(tokens), cache_lengths)


def test_a_single_layer_that_needs_gradients_leaves_rotary_apart(without_inductor):
    with torch.enable_grad():
        assert_fused(Single(with_a_rest, sliced), attention_inputs(3), [])


def written(q, k, v, cos, sin, keys, values, position):
    q, k = apply_rotary_pos_emb(q, k, cos, sin)
    keys.index_copy_(2, position, k), values.index_copy_(2, position, v)
    return (q,)


@pytest.mark.parametrize("changed", ["counter", "position"])
def test_the_position_is_the_one_that_the_write_would_see(changed):
    class Counting(Attention):
        def forward(self, *tensors):
            position = torch.arange(1) + tensors[-1]
            (position if changed == "position" else tensors[-1]).add_(1)
            return super().forward(*tensors[:-1], position)

    shapes = [(BATCH, 1, 32), *[(1, 1, HEAD)] * 2, *[(BATCH, 1, LENGTH, HEAD)] * 2]
    assert_fused(
        Counting(written), [*(torch.randn(each).half() for each in shapes), torch.tensor(2)], [LENGTH]
    )


def test_a_layer_that_waits_for_its_residual_still_reads_the_old_cache():
    class Reading(Attention):
        def forward(self, x, cos, sin, keys, values, position, residual):
            early = self.reader(keys)
            heads = self.heads(x)
            return early + residual, *written(*heads, cos, sin, keys, values, position)

    model = Reading(None)
    model.reader = nn.Linear(HEAD, HEAD).half()
    *tensors, residual = (
        torch.randn(each).half()
        for each in [(BATCH, 1, 32), *[(1, 1, HEAD)] * 2, *[(BATCH, 1, LENGTH, HEAD)] * 3]
    )
    assert_fused(model, [*tensors, torch.tensor([2]), residual], [None])


def test_a_cache_that_the_graph_makes_is_written_by_inductor():
    class Making(Attention):
        def forward(self, x, cos, sin, keys, values, position):
            keys, values = ((2 * each.permute(3, 2, 1, 0)).contiguous() for each in (keys, values))
            return *super().forward(x, cos, sin, keys, values, position), keys.sum(2), values.sum(2)

    shapes = [(BATCH, 1, 32), *[(1, 1, HEAD)] * 2, *[(HEAD, LENGTH, 1, BATCH)] * 2]
    assert_fused(Making(written), [*(torch.randn(each).half() for each in shapes), torch.tensor([2])], [None])


def test_a_table_that_changes_with_its_base_is_read_again_for_each_layer():
    class Twice(Attention):
        def forward(self, x, tables):
            cos, sin = tables[:1], tables[1:]
            first = without_a_cache(*self.heads(x), cos, sin)
            tables.neg_()
            return *first, *without_a_cache(*self.heads(-x), cos, sin)

    assert_fused(Twice(None), [torch.randn(BATCH, 3, 32).half(), torch.randn(2, 3, HEAD).half()], [None])


@pytest.mark.parametrize("start", [-1, LENGTH, 2**32])
def test_a_position_outside_the_cache_writes_nothing_and_spoils_the_queries(start):
    model, caches = Attention(cached), torch.zeros(2, BATCH, 1, LENGTH, HEAD).half()
    keys, values = (each.clone() for each in caches)
    inputs = torch.randn(BATCH, 1, 32).half(), *(torch.randn(1, 1, HEAD).half() for _ in range(2))
    queries, _ = compiled(model)(*inputs, keys, values, torch.tensor(start))
    assert queries.isnan().all() and not keys.any() and not values.any()
