"""What the backend makes of layers that share an input."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from tests.torch import architectures
from tests.torch.helpers import OPTIONS, assert_served, profiled
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from warptune.torch import MissWarning, compiled_report, optimize
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.frontends import backend

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


def by_backend(model, dynamic=None, **options):
    return torch.compile(
        model, backend="warptune", options=OPTIONS | options, fullgraph=True, dynamic=dynamic
    )


def launches(function, *args, **kwargs):
    _, [code] = run_and_get_code(function, *args, **kwargs)
    return code.count("extern_kernels.warptune_")


class Three(nn.Module):
    def __init__(self, body, widths=(16, 16, 8), biases=(True, True, True)):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(16, n, bias) for n, bias in zip(widths, biases, strict=True))
        self.body = body
        self.half().eval()

    def forward(self, x):
        return self.body(self, x.clone())


def apart(self, x):
    return self.a(x), self.b(x).view(-1), self.c(x).relu_().t() if x.dim() == 2 else self.c(x)


def gated(self, x):
    return self.c(self.b(x) * functional.silu(self.a(x)))


def halves(self, x):
    gate, up = self.a(x).chunk(2, dim=-1)
    return up * functional.gelu(gate, approximate="tanh")


def halves_the_other_way(self, x):
    up, gate = self.a(x).chunk(2, dim=-1)
    return up * functional.silu(gate)


def gate_is_kept(self, x):
    gate = functional.silu(self.a(x))
    return gate * self.b(x), gate


def input_changes(self, x):
    first = self.a(x)
    x.mul_(2)
    return first, self.b(x), self.c(x)


def reshaped_later(self, x):
    first, *others = self.a(x), self.b(x), self.c(x)
    return first.transpose_(1, 2), *others


def weight_changes(self, x):
    return self.a(x), functional.embedding(torch.arange(16), self.b.weight, max_norm=0.1), self.b(x)


def sum_lies_as_its_first_term(self, x):
    x = x.transpose(0, 1)
    return (x + self.a(x)).transpose(0, 1).view(-1), x + self.b(x)


def attends(self, x):
    q, k, v = (layer(x).view(*x.shape[:2], -1, 8).transpose(1, 2) for layer in (self.a, self.b, self.b))
    return functional.scaled_dot_product_attention(q, k, v)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (Three(apart), 1),
        (Three(apart, biases=(True, False, True)), 1),
        (Three(apart, widths=(16, 8, 3)), 2),
        (Three(gated), 2),
        (Three(halves), 1),
        (Three(halves_the_other_way), 1),
        (Three(gate_is_kept), 2),
        (Three(input_changes), 2),
        (Three(attends), 2),
        (Three(weight_changes), 2),
        (Three(sum_lies_as_its_first_term), 2),
    ],
    ids=lambda each: getattr(getattr(each, "body", None), "__name__", None),
)
def test_layers_that_share_an_input_are_one_launch_where_that_is_right(model, expected):
    compiled, x = by_backend(model), torch.randn(2, 3, 16, dtype=torch.float16)
    assert launches(compiled, x) == expected
    model.b.weight.data.neg_()
    assert_served(compiled, model, x)
    strides = [
        [each.stride() for each in torch.utils._pytree.tree_leaves(run(x))] for run in (compiled, model)
    ]
    assert strides[0] == strides[1]


@pytest.mark.parametrize("model", [Three(apart, biases=(False, True, False)), Three(gated)])
def test_joined_layers_take_any_size_and_pytorch_takes_what_is_too_large(model):
    compiled = by_backend(model, dynamic=True)
    compiled(torch.randn(2, 3, 16, dtype=torch.float16))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_served(compiled, model, torch.randn(4, 7, 16, dtype=torch.float16))
        with warnings.catch_warnings(action="ignore", category=MissWarning):
            out, left = profiled(compiled, x := torch.randn(3, 11, 16, dtype=torch.float16))
    assert left == 3 and difference(out, model(x)) < 5e-3


@pytest.mark.parametrize(
    ("body", "rows", "trained", "expected"),
    [
        (apart, 3, "", {"a+b+c": ""}),
        (apart, 0, "", {}),
        (apart, 17, "", {"a+b+c": "more rows than max_rows"}),
        (apart, 3, "b", {"a+c": "", "b": "", "b (weight gradient)": ""}),
        (reshaped_later, 3, "", {"a": "reshaped in place", "b+c": ""}),
    ],
)
def test_the_report_names_each_joined_layer_once_and_says_what_runs(
    body, rows, trained, expected, monkeypatch
):
    monkeypatch.setattr(backend, "_decisions", {})
    model, x = Three(body).requires_grad_(False), torch.randn(2, rows, 16, dtype=torch.float16)
    if trained:
        model.get_submodule(trained).requires_grad_()
    for _ in range(2):
        torch.compiler.reset()
        with torch.enable_grad(), pytest.warns(MissWarning) if any(expected.values()) else nullcontext():
            torch.testing.assert_close(by_backend(model)(x), model(x), atol=5e-3, rtol=5e-3)
    decisions = compiled_report().decisions
    assert sorted(each.name for each in decisions) == sorted(expected)
    assert all(
        expected[each.name] in each.reason and each.swapped != bool(expected[each.name]) for each in decisions
    )


def test_too_many_rows_are_the_reason_even_if_a_smaller_graph_has_a_kernel():
    model = nn.Linear(16, 40).half()
    compiled = by_backend(model, dynamic=False, max_rows=7)
    compiled(torch.randn(3, 16, dtype=torch.float16))
    with pytest.warns(MissWarning, match="more rows than max_rows"):
        compiled(torch.randn(8, 16, dtype=torch.float16))


def test_a_product_with_rotary_frequencies_is_no_layer(monkeypatch):
    monkeypatch.setattr(backend, "_decisions", {})
    model = Three(lambda self, x: self.a.weight @ x.mT)
    model.register_buffer("frequencies", torch.rand(4).half())
    by_backend(model)(x := torch.randn(2, 3, 16, dtype=torch.float16))
    assert "no kernel computes matmul" in str(compiled_report())
    backend._decisions.clear()
    model.body = lambda self, x: self.frequencies[None, :, None] @ x[:, :1]
    by_backend(model)(x)
    assert not compiled_report().decisions


def test_a_static_graph_is_tuned_for_its_own_size_and_later_sizes_are_served_too():
    model = nn.Sequential(nn.Linear(24, 56)).half()
    compiled = by_backend(model)
    for rows in (5, 9, 12):
        compiled(x := torch.randn(rows, 24, dtype=torch.float16))
        assert_served(compiled, model, x)
    workloads = [each.workload for each in compiled_report().swapped if getattr(each.workload, "n", 0) == 56]
    assert [workload.model_dump()["m"] for workload in workloads] == [5, {"min": 1, "max": 32}]


@pytest.mark.parametrize("four_bit", [False, True])
def test_a_decoding_llama_has_five_launches_a_layer_and_repeats_no_keys(four_bit):
    case = architectures.decode(architectures.LLAMA_3_8B, 2, architectures.Scale(1, toy=True), four_bit)
    compiled = by_backend(case.quantised or case.model)
    out, [code] = run_and_get_code(case.run, compiled)
    assert code.count("extern_kernels.warptune_") == 5 + 1
    assert "(2, 2, 2, 16, 32)" not in code
    assert difference(out, case.run(case.model)) < 2e-2


def test_a_quantised_model_is_joined_at_any_length():
    case = architectures.decode(architectures.LLAMA_3_8B, 8, architectures.Scale(1, toy=True), four_bit=True)
    compiled = by_backend(case.quantised.model, dynamic=True)
    assert launches(compiled, torch.randint(64, (2, 3)), use_cache=False) == 5
    with torch.compiler.set_stance("fail_on_recompile"):
        ids = torch.randint(64, (3, 7))
        assert difference(compiled(ids, use_cache=False), case.model.model(ids, use_cache=False)) < 2e-2


def test_batch_invariance_reaches_quantised_layers_that_were_loaded_without_it(monkeypatch):
    monkeypatch.setattr(backend, "_decisions", {})
    case = architectures.decode(architectures.LLAMA_3_8B, 2, architectures.Scale(1, toy=True), four_bit=True)
    layer = case.quantised.model.layers[0].self_attn.o_proj
    x = torch.randn(3, layer.in_features, dtype=layer.dtype)
    [loaded] = optimize(nn.Sequential(layer), x, **OPTIONS).warptune_report.swapped
    assert not loaded.workload.batch_invariant

    def broadcast_sum(x):
        return layer(x) + x[:1, :1]

    assert difference(by_backend(broadcast_sum, batch_invariant=True)(x), broadcast_sum(x)) < 2e-2
    assert [each.workload.batch_invariant for each in compiled_report().swapped] == [True]
