import copy
import inspect
import pickle
import types
import warnings

import pytest
import torch
from tests.torch.helpers import (
    SPELLINGS,
    Mlp,
    assert_served,
    bottleneck,
    coverage,
    epilogues,
    optimize,
    profiled,
    tokens,
)
from torch import nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import warptune
from warptune.torch import MissError, MissWarning, tuner
from warptune.torch.examples import Example
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.dispatch.route import SLOWER
from warptune_runtime.torch.frontends import patches
from warptune_schemas.trial import Vendor

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


def test_a_kernel_takes_and_returns_tensors(kernel_for):
    kernel = kernel_for(m={"min": 2, "max": 8}, n=6, k=7, dtype="bfloat16", epilogue=["bias"])
    layer, x = nn.Linear(7, 6).bfloat16(), torch.randn(3, 7).bfloat16()
    torch.testing.assert_close(kernel(x, layer.weight, layer.bias), layer(x))
    compiled = torch.compile(warptune.torch.as_op(kernel), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (x, x[1:]):
        torch.testing.assert_close(compiled(rows, layer.weight, layer.bias), layer(rows))
    with pytest.raises(warptune.ArgumentError, match="b must have dtype bfloat16, not float16"):
        kernel(x, layer.weight.half(), layer.bias)
    with pytest.raises(warptune.ArgumentError, match="a must be contiguous"):
        kernel(x.T.contiguous().T, layer.weight, layer.bias)
    with pytest.raises(warptune.ArgumentError, match="bias cannot be passed"):
        kernel(x, layer.weight, layer.bias.to("meta"))


def test_pack_keeps_the_framework():
    values = torch.randint(-8, 8, (3, 13))
    assert torch.equal(warptune.unpack(warptune.pack(values.bfloat16(), "int4"), "int4", 13), values.char())


def test_differentiating_a_kernel_raises(kernel_for):
    kernel = kernel_for(m={"min": 2, "max": 8}, n=6, k=7, dtype="bfloat16", epilogue=["bias"])
    op, layer, x = warptune.torch.as_op(kernel), nn.Linear(7, 6).bfloat16(), torch.randn(3, 7).bfloat16()
    with torch.enable_grad():
        for function in (op, torch.compile(op, backend="aot_eager", fullgraph=True)):
            out = function(x, layer.weight, layer.bias)
            torch.testing.assert_close(out, layer(x))
            with pytest.raises(RuntimeError, match="has no gradient"):
                out.sum().backward()
    with pytest.raises(RuntimeError, match="has no gradient"):
        torch.func.jvp(lambda x: op(x, layer.weight, layer.bias), (x,), (x,))


def test_every_number_of_rows_is_served_however_it_is_shaped():
    model = Mlp()
    fast = optimize(model, tokens())
    assert epilogues(fast) == {"up": "bias+gelu_tanh", "down": "bias+residual"}
    assert coverage(fast) == {"served": 0, "missed": {}}
    inputs = [tokens(rows) for rows in range(1, 33)]
    inputs += [
        tokens(1)[0],
        tokens(2, 2, 2),
        tokens(3, 2).transpose(0, 1),
        tokens(4, 3)[:, 1],
        tokens(1).expand(5, 8),
    ]
    for x in inputs:
        assert_served(fast, model, x)
    assert_served(fast, model, x=tokens())
    assert fast(tokens(0)).shape == (0, 8)
    assert coverage(fast) == {"served": 4 * (len(inputs) + 1), "missed": {}}
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), pytest.warns(MissWarning):
        fast(tokens().view(3, 16))


def test_a_layer_too_wide_for_one_launch_takes_its_rows_in_slices(monkeypatch):
    monkeypatch.setattr("warptune.torch.tuner._MAX_CPU_ELEMENTS", 8 * 8)
    fast = optimize(model := Mlp(), tokens(20), strict=True)
    assert [decision.workload.max_size for decision in fast.warptune_report.swapped] == [8, 8]
    for leading in ((8,), (9,), (3, 7), (32,)):
        assert_served(fast, model, tokens(*leading))
    with pytest.raises(warptune.torch.MissError, match="max_rows"):
        fast(tokens(33))


def test_a_miss_is_counted_and_warns_once_or_raises():
    model, x = Mlp(), tokens(33)
    fast = optimize(model, tokens())
    with pytest.warns(MissWarning, match=r"up \(matmul 33x8x8 .*\).*max_rows") as warned:
        for _ in range(3):
            assert torch.equal(fast(x), model(x))
    assert len(warned) == 1
    assert coverage(fast) == {"served": 0, "missed": {"the call has more rows than max_rows": 6}}
    strict = optimize(fast, tokens(), strict=True)
    assert_served(strict, model, tokens(32))
    for _ in range(2):
        with pytest.raises(MissError, match="max_rows"):
            strict(x)


@pytest.mark.parametrize("options", [{"max_rows": 0}, {"trials": -1}, {"min_speedup": "fast"}], ids=str)
def test_a_bad_option_is_named(options):
    with pytest.raises(warptune.WarptuneError, match=next(iter(options))):
        optimize(Mlp(), tokens(), **options)


def test_only_the_bucket_where_the_vendor_is_faster_goes_to_pytorch(monkeypatch):
    def fetch(*arguments, fetch=tuner.fetch_kernel):
        kernel = fetch(*arguments)
        vendors = [Vendor(library="BLAS", latency_us=1, speedup=speedup) for speedup in (0.9, 1.1)]
        buckets = zip(kernel.record.buckets, vendors, strict=True)
        timed = [bucket.model_copy(update={"vendor": vendor}) for bucket, vendor in buckets]
        kernel.record = kernel.record.model_copy(update={"buckets": timed})
        return kernel

    monkeypatch.setattr(tuner, "fetch_kernel", fetch)
    model = Mlp()
    fast = optimize(model, tokens(), min_speedup=1)
    assert "1.10x the speed of BLAS at size 6; PyTorch keeps sizes 1..4" in str(fast.warptune_report)
    assert_served(fast, model, tokens(5))
    with pytest.warns(MissWarning, match="not faster"):
        out, left = profiled(fast, x := tokens(4))
    assert left == 2 and torch.equal(out, model(x))
    layer = optimize(model.up, tokens(), min_speedup=1)
    with pytest.warns(MissWarning, match="not faster"):
        for rows in (4, 4, 4, 5, 4, 4, 5, 5):
            x = tokens(rows)
            assert difference(layer(x), model.up(x)) < 2e-3
    assert coverage(layer) == {"served": 3, "missed": {SLOWER: 5}}


@pytest.mark.parametrize(
    ("vendors_us", "served"),
    [((9, 11), 2), ((7, 11), 1), ((9, 10.5), 0)],
    ids=["tie", "loss", "too little gain"],
)
def test_a_kernel_that_barely_loses_runs_in_eager(monkeypatch, vendors_us, served):
    def fetch(*arguments, fetch=tuner.fetch_kernel):
        kernel = fetch(*arguments)
        vendors = [Vendor(library="BLAS", latency_us=us, speedup=us / 10) for us in vendors_us]
        buckets = zip(kernel.record.buckets, vendors, strict=True)
        timed = [each.model_copy(update={"vendor": vendor, "latency_us": 10}) for each, vendor in buckets]
        kernel.record = kernel.record.model_copy(update={"buckets": timed})
        return kernel

    monkeypatch.setattr(tuner, "fetch_kernel", fetch)
    layer = optimize(nn.Linear(8, 8).half(), tokens(), min_speedup=1.06)
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        layer(tokens(4)), layer(tokens(5))
    assert coverage(layer)["served"] == served


def test_the_examples_sizes_get_the_full_search(client):
    optimize(nn.Linear(8, 3).half(), [tokens(2, 5), tokens(3)])
    [job] = client.jobs(limit=1).items
    assert (job.workload.n, job.sizes) == (3, [3, 10])


@pytest.mark.parametrize(
    ("forward", "examples", "arities"),
    [
        (lambda self, x: 0, [tokens(), tokens()], [1, 1]),
        (lambda self, x, y: 0, [tokens(2), tokens(3)], [2]),
        (lambda self, x, y: 0, [(tokens(), tokens()), {"x": 0, "y": 0}], [2, 2]),
        (lambda self, x, y: 0, [(tokens(), tokens())] * 3, [2, 2, 2]),
        (lambda self, x, mask=None: 0, [torch.ones(1, 7), torch.ones(1, 7)], [2]),
        (lambda self, x, mask=None: 0, [tokens(), torch.ones(2, 3, 5).half()], [2]),
        (lambda self, x, mask=None: 0, [torch.ones(1, 7).long(), torch.ones(2, 9).long()], [1, 1]),
        (lambda self, x, mask=None: 0, (tokens(2), tokens(3)), [2]),
        (lambda self, x, scale=1: 0, [tokens(), 2], [2]),
    ],
)
def test_a_list_holds_examples_or_arguments(forward, examples, arities):
    calls = Example.all_of(type("Model", (nn.Module,), {"forward": forward})(), examples)
    assert [len(call.args) + len(call.kwargs) for call in calls] == arities


@pytest.mark.parametrize("body", SPELLINGS)
def test_a_linear_layer_is_found_however_it_is_written(body):
    model = Mlp(body)
    fast = optimize(model, tokens())
    for x in (tokens(5), tokens(5), tokens(2, 7)):
        assert_served(fast, model, x)


def test_a_product_of_activations_is_no_layer_and_one_without_a_kernel_is_reported():
    def body(self, x):
        y = torch.einsum("ik,nk->in", x @ self.up.weight, self.down.weight)
        return y @ y.T if len(y) else None

    model = Mlp(body)
    fast = optimize(model, tokens(4), strict=True)
    assert "no kernel computes einsum" in str(fast.warptune_report)
    assert difference(fast(x := tokens(5)), model(x)) < 5e-3
    assert coverage(fast) == {"served": 1, "missed": {"no kernel computes einsum as it is called here": 1}}


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_projects_on_our_kernels(batch_first, need_weights):
    model = nn.MultiheadAttention(8, 2, batch_first=batch_first).half().eval()
    nn.init.normal_(model.in_proj_bias)
    x, memory = (tokens(2, n) if batch_first else tokens(n, 2) for n in (3, 5))
    fast = optimize(model, [(x, x, x), (x, memory, memory)])
    padding, causal = torch.arange(5) > torch.tensor([[2], [4]]), torch.ones(3, 3).triu(1).bool()
    for args, masks in [
        ((x, x, x), {"attn_mask": causal, "is_causal": True}),
        ((x, x, x), {"attn_mask": causal, "key_padding_mask": padding[:, 1:4]}),
        ((x, memory, memory + 1), {"key_padding_mask": padding, "average_attn_weights": False}),
        ((x, memory, memory), {"attn_mask": torch.randn(4, 3, 5).half()}),
        ((tokens(4),) * 3, {}),
    ]:
        assert_served(fast, model, *args, need_weights=need_weights, **masks)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_pytorchs_fused_encoder_does_not_bypass_the_kernels():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).half().eval()
    fast = optimize(model, tokens())
    assert_served(fast, model, tokens(3, 4))
    assert_served(fast, model, tokens(2, 5), src_key_padding_mask=torch.arange(5) > torch.tensor([[2], [3]]))
    assert coverage(fast) == {"served": 32, "missed": {}}


def test_a_short_call_of_the_fused_encoder_is_a_miss_unless_strict(monkeypatch):
    monkeypatch.setattr(patches, "_is_short", lambda x: True)
    model, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).half().eval(), tokens()
    fast = optimize(model, x)
    with pytest.warns(MissWarning, match="fused encoder layer"):
        assert torch.equal(fast(x), model(x))
    assert coverage(fast)["served"] == 0 and list(coverage(fast)["missed"].values()) == [4]
    # A hook takes the layer off its fast path.
    fast.linear1.register_forward_hook(lambda *_: None)
    assert_served(fast, model, x)
    assert coverage(fast)["served"] == 8 and list(coverage(fast)["missed"].values()) == [4]
    assert_served(optimize(model, x, strict=True), model, x)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("activation", ["gelu", nn.Tanh()], ids=str)
def test_an_encoder_layer_fuses_its_steps_until_it_gains_a_hook(norm_first, activation):
    model = nn.TransformerEncoderLayer(8, 2, 8, activation=activation, norm_first=norm_first).half().eval()
    fast, causal = optimize(model, tokens()), torch.ones(3, 3).triu(1).bool()
    assert epilogues(fast)["linear2"] == "bias+residual"
    assert_served(fast, model, tokens(3, 2), causal, is_causal=True)
    assert_served(fast, model, tokens(3), causal, torch.tensor([False, False, True]))
    for each in (model, fast):
        each.dropout2.register_forward_hook(lambda layer, inputs, out: out * 3)
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        x = tokens()
        assert difference(fast(x), model(x)) < 5e-3


def test_autocast_is_served():
    model = Mlp().float()
    with torch.autocast("cpu", torch.bfloat16):
        fast = optimize(model, tokens().float())
        assert_served(fast, model, x := tokens(7).float())
        assert (fast(x).dtype, fast.down(x).dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_norms_residuals_and_activations_join_the_convolution(memory_format):
    model, x = bottleneck(memory_format)
    fast = optimize(model, x)
    assert epilogues(fast) == {
        "reduce.0": "batch_norm+relu", "mix.0": "batch_norm+relu",
        "expand.0": "batch_norm+residual+relu", "shortcut.0": "batch_norm",
    }  # fmt: skip
    for batch in (1, 2, 3, 4):
        x = torch.randn(batch, 4, 6, 6).to(torch.float16, memory_format=memory_format)
        assert_served(fast, model, x)
        assert fast(x).stride() == model(x).stride()
    x = torch.cat([x, x])
    with pytest.warns(MissWarning, match="max_batch"):
        assert torch.equal(fast(x), model(x))
    assert type(fast) is type(model) and fast.state_dict().keys() == model.state_dict().keys()


def test_a_norm_that_a_kernel_cannot_read_runs_after_it():
    model, x = bottleneck()
    model.reduce[1].float()
    model.mix[1] = nn.BatchNorm2d(2, affine=False).half().eval()
    fast = optimize(model, x)
    assert (epilogues(fast)["reduce.0"], epilogues(fast)["mix.0"]) == ("", "")
    assert_served(fast, model, x)


def test_layers_that_differ_in_epsilon_alone_each_get_their_own():
    blocks = [(nn.Linear(8, 8), nn.BatchNorm1d(8, eps)) for eps in (1e-5, 3.0)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).half().eval()
    fast = optimize(model, tokens(4))
    assert epilogues(fast) == {"0": "bias+batch_norm", "2": "bias+batch_norm"}
    assert_served(pickle.loads(pickle.dumps(fast)), model, tokens(5))


def step_a_fused_optimiser(model, x):
    with torch.enable_grad():
        model(x).float().sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.3, eps=1e-3, fused=True).step()


def write_through_data(model, x):
    for tensor in (*model.parameters(), model.mix[1].running_mean):
        tensor.data.add_(0.25)


def load_in_place(model, x):
    model.load_state_dict(bottleneck()[0].state_dict())


@pytest.mark.parametrize("change", [step_a_fused_optimiser, write_through_data, load_in_place])
def test_new_weights_are_used_and_keep_the_kernels(change):
    with torch.inference_mode(change is load_in_place), torch.no_grad():
        model, x = bottleneck()
        fast = optimize(model, x)
        before = fast(x)
        change(model, x)
        assert difference(model(x), before) > 0.1
        assert_served(fast, model, x)
        other, _ = bottleneck()
        fast.load_state_dict(other.state_dict(), assign=True)
        assert_served(fast, other, x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("body", [None, SPELLINGS[-1]])
def test_a_copy_keeps_the_kernels_and_has_its_own_weights(duplicate, body):
    model = Mlp(body)
    fast = optimize(model, tokens())
    fast(tokens())
    twin, other = duplicate(fast), Mlp(body)
    twin.load_state_dict(other.state_dict())
    assert_served(twin, other, tokens(5))
    assert_served(fast, model, tokens(5))
    assert coverage(twin) == coverage(fast) == {"served": 6, "missed": {}}


def test_a_replica_runs_its_own_weights():
    model, other = nn.Linear(8, 8).half(), nn.Linear(8, 8).half()
    replica = optimize(model, tokens())._replicate_for_data_parallel()
    replica.weight, replica.bias = other.weight.detach(), other.bias.detach()
    assert_served(replica, other, tokens())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.up.register_forward_hook(lambda layer, inputs, out: out * 2),
        lambda model: model.down.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1),
        lambda model: model.drop.train(),
        lambda model: setattr(model, "gain", 3.0),
        lambda model: setattr(model, "down", nn.Identity()),
        lambda model: setattr(model.down, "forward", torch.neg),
        lambda model: nn.utils.parametrize.register_parametrization(model.up, "weight", nn.Sigmoid()),
    ],
)
def test_a_later_change_to_the_model_takes_effect(change):
    model, x = Mlp(), tokens()
    fast = optimize(model, x)
    before = fast(x)
    change(model), change(fast)
    assert difference(before, model(x)) > 5e-3
    assert_served(fast, model, x)


def differentiate(model, x):
    with torch.enable_grad():
        return torch.autograd.grad(model(x).sum(), model.weight)


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (differentiate, "a gradient is wanted"),
        (lambda model, x: torch.func.jvp(model, (x,), (x,)), "torch.func"),
        (lambda model, x: torch.vmap(model)(x), "torch.func"),
        (lambda model, x: model(x.to_sparse()), "sparse"),
        (lambda model, x: model(TwoTensor(x, -x)).b, "TwoTensor"),
        (lambda model, x: torch.jit.trace(model, x, check_trace=False)(-x), "torch.jit"),
        (lambda model, x: model.train()(x), "training mode"),
        (lambda model, x: model.double()(x.double()), "its dtype is float64"),
        (lambda model, x: model.bfloat16()(x.bfloat16()), "no example called"),
    ],
)
def test_what_a_kernel_cannot_do_goes_to_pytorch_and_says_so(use, reason):
    model, x = nn.Linear(8, 8).half().eval(), tokens(4)
    fast = optimize(model, x)
    assert_served(fast, model, x)
    with pytest.warns(MissWarning, match=reason):
        assert difference(use(fast, x), use(model, x)) == 0


def overwrites_its_input(self, x):
    x = x + 1
    y = self.up(x)
    return y + x.mul_(2)


def uses_it_twice(self, x):
    y = self.up(x)
    return y.relu() * y


def branches_on_data(self, x):
    return self.up(x).relu() if x.sum() > 0 else -self.up(x)


def counts_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.up(x).relu() * (self.calls > 0)


def adds_in_place_to_an_alias(self, x):
    y = alias = self.up(x)
    y += x
    return alias * 2


def asks_for_a_tensor(self, x):
    return self.up(x).relu() if isinstance(x, torch.Tensor) else self.up(x).sigmoid()


def draws_a_constant(self, x):
    return self.up(x).relu() + torch.rand(8).half() * 0


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        *[
            (body, "bias")
            for body in (overwrites_its_input, uses_it_twice, branches_on_data, adds_in_place_to_an_alias)
        ],
        (counts_calls, "bias"),
        *[(body, "bias+relu") for body in (asks_for_a_tensor, draws_a_constant)],
    ],
)
def test_only_what_keeps_the_result_is_fused(body, steps):
    model, x = Mlp(body), tokens()
    fast = optimize(model, x)
    assert epilogues(fast) == {"up": steps}
    for given in (x, -x):
        assert_served(fast, model, given)


@pytest.mark.parametrize(
    ("addend", "steps"), [(lambda x: x[:1], "bias+residual+relu"), (lambda x: x[..., :1], "bias")]
)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_broadcast_addend_is_served_whatever_the_examples_batch(addend, steps, batch):
    model = Mlp(lambda self, x: functional.relu(self.up(x) + addend(x)))
    fast = optimize(model, tokens(batch, 3))
    assert epilogues(fast) == {"up": steps}
    for x in (tokens(1, 2), tokens(4, 2)):
        assert_served(fast, model, x)


def test_a_slice_of_columns_is_read_where_it_lies():
    model, wide = nn.Linear(8, 8).half(), torch.randn(2, 3, 24).half()
    fast = optimize(model, tokens())
    for x in (wide[..., 8:16], wide[..., 3:11], wide.flatten()[1:49].view(2, 3, 8)):
        assert_served(fast, model, x)
    with torch.profiler.profile() as profile:
        fast(wide[..., 8:16])
    assert "aten::copy_" not in {event.name for event in profile.events()}


def test_batch_invariance_keeps_every_size_on_the_kernel():
    model, x = nn.Linear(200, 8).half(), torch.randn(32, 200).half()
    fast = optimize(model, x, batch_invariant=True, min_speedup=1000, strict=True)
    assert fast.warptune_report.swapped[0].workload.batch_invariant
    assert all(torch.equal(fast(x[:rows]), fast(x)[:rows]) for rows in (1, 4, 5, 31))


def test_hooks_still_run_once():
    model, seen = Mlp(), []
    model.up.register_forward_hook(lambda layer, inputs, out: seen.append(1) or out * 2)
    fast = optimize(model, tokens())
    seen.clear()
    assert_served(fast, model, tokens())
    assert seen == [1, 1, 1]


def test_a_layer_is_kept_if_it_is_slower_or_would_lose_precision(request):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    layer, x = nn.Linear(8, 8), torch.randn(6, 8)
    exact = optimize(layer, x)
    assert "float32 would be rounded" in str(exact.warptune_report)
    assert epilogues(optimize(layer, x, allow_tf32=True)) == {"model": "bias"}
    slow = optimize(layer, x, allow_tf32=True, min_speedup=1000)
    assert not slow.warptune_report.swapped and "x the speed of PyTorch" in str(slow.warptune_report)
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        assert torch.equal(exact(x), layer(x)) and torch.equal(slow(x), layer(x))
    assert [coverage(each)["served"] for each in (exact, slow)] == [0, 0]


def test_an_untraceable_child_stops_no_fusion_beside_it():
    model = nn.Sequential(Mlp(), Mlp(branches_on_data))
    fast = optimize(model, tokens())
    assert epilogues(fast) == {"0.up": "bias+gelu_tanh", "0.down": "bias+residual", "1.up": "bias"}
    assert "kept    1.down: no example calls it" in str(fast.warptune_report)
    assert_served(fast, model, tokens())


class OwnEncoderLayer(nn.TransformerEncoderLayer):
    def forward(self, x, **masks):
        return super().forward(x * 2, **masks)

    def _ff_block(self, x):
        """PyTorch's fast path never calls this."""
        return -super()._ff_block(x)


@pytest.mark.parametrize("form", ["stock", "hooked", "subclass", "instance"])
@pytest.mark.parametrize("name", ["src_mask", "src_key_padding_mask"])
def test_a_compiled_encoder_layer_takes_the_path_that_the_plain_one_does(name, form):
    """PyTorch's fast path hides every key whose mask is not 0. A hook makes it add the mask instead."""
    kind = OwnEncoderLayer if form == "subclass" else nn.TransformerEncoderLayer
    model, x = kind(8, 2, 8, batch_first=True).half().eval(), tokens(3, 3)
    if form == "instance":
        model.forward = types.MethodType(lambda self, x, **masks: -kind.forward(self, x, **masks), model)
    fast, masks = optimize(model, x), {name: torch.tensor([[0, 3, 0], [2, 0, -1], [0, 4, 0]]).half()}
    for each in (model, fast) * (form == "hooked"):
        each.dropout1.register_forward_hook(lambda *_: None)
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    assert difference(compiled(x, **masks), model(x, **masks)) < 5e-3
    assert coverage(fast) == {"served": 4, "missed": {}}
