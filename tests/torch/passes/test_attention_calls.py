"""What the backend makes of calls of PyTorch's attention."""

import pytest
import torch
from tests.torch import architectures
from tests.torch.helpers import OPTIONS
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import repeat_kv

from warptune_runtime.torch.passes.attention_calls import simplify_attention


def simplified(function, run, dynamic=False):
    """The arguments of the graph's first attention. The results must stay as they were."""
    calls = []

    def backend(graph, _):
        simplify_attention(graph.graph)
        calls.extend(node for node in graph.graph.nodes if "query" in node.kwargs)
        graph.recompile()
        return graph

    out = run(torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic))
    torch.testing.assert_close(
        out, run(function), **({} if out.dtype == torch.float32 else {"atol": 0.02, "rtol": 0.02})
    )
    return calls[0].kwargs if calls else None


def key_heads(call):
    return call["key"].meta["example_value"].shape[1]


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize(("tokens", "mask_heads"), [(1, 1), (1, 4), (3, 1)])
def test_keys_are_not_repeated_unless_only_that_is_fast(tokens, mask_heads, backend):
    def attend(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(v, 2), mask, scale=0.3)

    q, k, v = torch.randn(2, 4, tokens, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    mask = torch.randn(2, mask_heads, tokens, 5)
    with sdpa_kernel(backend):
        call = simplified(attend, lambda function: function(q, k, v, mask))
    assert key_heads(call) == (4 if backend == SDPBackend.MATH and tokens * mask_heads > 1 else 2)


def test_the_keys_of_a_growing_cache_are_not_repeated():
    """Dynamo works out the length of the values between the two repetitions."""

    def attend(q, k, v, new):
        k, v = torch.cat([k, new], 2), torch.cat([v, new], 2)
        return functional.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(v, 2))

    q, k, v, new = (
        torch.randn(2, 4, 1, 8),
        torch.randn(2, 2, 5, 8),
        torch.randn(2, 2, 5, 8),
        torch.randn(2, 2, 1, 8),
    )
    for cache in (k, v):
        torch._dynamo.maybe_mark_dynamic(cache, 2)
    assert key_heads(simplified(attend, lambda function: function(q, k, v, new))) == 2


def everything(n):
    return (torch.arange(n) >= 0)[:, None].expand(n, n)


def causal(n):
    return torch.arange(n)[:, None] >= torch.arange(n)


def window(n):
    return causal(n) & (torch.arange(n)[:, None] < torch.arange(n) + 2)


def written_through_a_view(n):
    mask = torch.ones(n, n, dtype=torch.bool)
    mask.narrow(1, 1, 1).fill_(False)
    return mask


def written_through_data(n):
    mask = torch.ones(n, n, dtype=torch.bool)
    mask.data[:, 1] = False
    return mask


def written_with_others(n):
    mask = torch.ones(n, n)
    torch._foreach_mul_([mask], [window(n).float()])
    return mask > 0


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "make", [everything, causal, window, written_through_a_view, written_through_data, written_with_others]
)
def test_a_mask_that_is_known_to_say_nothing_or_to_be_causal_is_dropped(make, dynamic):
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, make(x.shape[2]))

    x = torch.randn(2, 3, 5, 8)
    call = simplified(attend, lambda function: function(x), dynamic)
    is_known = make in (everything, causal) and not dynamic
    assert (call["attn_mask"] is None) == is_known
    assert call.get("is_causal", False) == (is_known and make is causal)
    assert is_known or call["attn_mask"].meta["example_value"].stride(-1) == 1


@pytest.mark.parametrize("name", ["bert", "vit", "llama-prefill"])
def test_transformers_models_attend_with_no_mask_where_they_would_in_eager(name):
    case = architectures.CASES[name](architectures.Scale(1, toy=True))
    call = simplified(case.model, case.run)
    assert call.get("attn_mask") is None and key_heads(call) == (2 if name == "llama-prefill" else 4)


@pytest.mark.parametrize("autocasts", [False, True])
@torch.enable_grad()
def test_a_trained_call_is_simplified_and_keeps_its_gradients(autocasts):
    """Under autocast, a rotary embedding leaves the queries and keys in float32."""

    def attend(q, k, v):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            v, mask = v.bfloat16() if autocasts else v, causal(5)
            return functional.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(v, 2), mask)

    tensors = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2, 2)]

    def gradients(function):
        out = function(*tensors)
        return torch.cat(torch.autograd.grad(out.square().sum() / 4, tensors), 1).to(out.dtype)

    call = simplified(attend, gradients)
    assert call["is_causal"] and call["attn_mask"] is None and key_heads(call) == 2


@torch.enable_grad()
def test_trained_keys_may_be_overwritten_once_they_have_been_repeated():
    def attend(q, k):
        k = k * 1
        out = functional.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(k, 2))
        return out + k.mul_(2).sum()

    tensors = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2)]
    call = simplified(attend, lambda f: torch.cat(torch.autograd.grad(f(*tensors).sum(), tensors), 1))
    assert key_heads(call) == 2


@torch.enable_grad()
def test_a_call_that_is_differentiated_twice_keeps_its_form():
    def backend(graph, _):
        simplify_attention(graph.graph, differentiates_twice=True)
        calls.extend(
            graph.graph.find_nodes(op="call_function", target=functional.scaled_dot_product_attention)
        )
        return graph

    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, attn_mask=causal(5))

    calls = []
    torch.compile(attend, backend=backend)(torch.randn(2, 3, 5, 8, requires_grad=True))
    assert calls[0].kwargs["attn_mask"] is not None


def test_a_model_that_picks_the_backend_keeps_its_call():
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(x, x, x, causal(5))

    x = torch.randn(2, 3, 5, 8)
    assert simplified(attend, lambda function: function(x)) is None


def test_a_view_of_the_result_survives_a_dropped_mask():
    def attend(x):
        q = x.view(2, 8, 4, 16).transpose(1, 2)
        return functional.scaled_dot_product_attention(q, q, q, causal(8)[None]).view(8, 8, 16)

    x = torch.randn(2, 8, 64)
    assert simplified(attend, lambda function: function(x))["is_causal"]


@pytest.mark.parametrize("axes", [2, 3, 5])
def test_a_call_with_other_axes_stays_with_pytorch(axes):
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x)

    x = torch.randn(*[2] * (axes - 1), 8).half()
    torch.testing.assert_close(
        torch.compile(attend, backend="warptune", options=OPTIONS)(x), attend(x), atol=0.01, rtol=0.01
    )
