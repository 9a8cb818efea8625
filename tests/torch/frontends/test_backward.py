"""Training under the backend. Gradients are compared with those of the same model in float64."""

import copy
import functools
import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from tests.torch.helpers import OPTIONS, moe_model, profiled, routed
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint

from warptune.torch import MissError, MissWarning, compiled_report, save_pack
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.frontends import backend
from warptune_runtime.torch.passes import variants

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


@pytest.fixture(autouse=True)
def _gradients(_inference, monkeypatch):
    monkeypatch.setattr(backend, "_decisions", {})
    with torch.enable_grad():
        yield


def compiled(model, dynamic=False, **options):
    return torch.compile(
        model, backend="warptune", options=OPTIONS | options, fullgraph=True, dynamic=dynamic
    )


def gradients(function, model, x):
    """The result, and the gradients of x and of each parameter that needs one."""
    out = function(x)
    dy = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out.dtype)
    leaves = [each for each in (x, *model.parameters()) if each.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, leaves, dy)]


def assert_trains(function, model, x, left=0, tolerance=3e-2):
    """PyTorch runs `left` of the products, the gradients are right, and their bits repeat."""
    first = gradients(function, model, x)
    again, count = profiled(gradients, function, model, x)
    assert count == left and all(map(torch.equal, first, again))
    exact = copy.deepcopy(model).double()
    expected = gradients(exact, exact, x.detach().double().requires_grad_(x.requires_grad))
    assert difference(first, expected) < tolerance
    leaves = [each for each in (x, *model.parameters()) if each.requires_grad]
    assert [each.dtype for each in first[1:]] == [each.dtype for each in leaves]


def rows(*leading, dtype=torch.bfloat16):
    return torch.randn(*leading, 8, dtype=dtype, requires_grad=True)


def steps_of(name):
    return {each.workload.steps for each in compiled_report().swapped if each.name == name}


class Layers(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.up, self.down, self.body = nn.Linear(8, 16), nn.Linear(16, 8, bias=False), body

    def forward(self, x):
        return self.body(self, x)


def mlp(self, x):
    return x + self.down(functional.gelu(self.up(x)))


def every_spelling(self, x):
    hidden = self.up(x)
    hidden *= 2
    x = (hidden @ self.down.weight.T + x[:1]).relu_()
    flat = torch.addmm(self.up.bias, x.flatten(0, 1), self.down.weight)
    return flat @ self.up.weight + self.up.bias[:8]


def test_linear_layers_train_however_they_are_written():
    model = Layers(every_spelling).bfloat16()
    assert_trains(compiled(model), model, rows(2, 3))
    steps = {each.workload.steps for each in compiled_report().swapped}
    assert steps == {(), ("bias",), ("residual", "relu")}


def test_an_activations_gradient_joins_the_product_after_it():
    def body(self, x):
        shared = functional.gelu(self.up(x))
        x = self.down(shared) + shared[..., :8]
        x = self.second(functional.dropout(functional.silu(self.first(x)), 0.0))
        return self.down(functional.silu(self.up(x), inplace=True))

    model = Layers(body)
    model.first, model.second = nn.Linear(8, 16), nn.Linear(16, 8)
    assert_trains(compiled(model.bfloat16()), model, 4 * rows(2, 3))
    assert steps_of("up") == {("bias",)} and steps_of("first") == {("bias", "also_silu")}
    assert steps_of("down (input gradient)") == {()}
    assert steps_of("second (input gradient)") == {("silu_grad", "column_stats")}


def test_a_gates_gradients_join_the_product_after_it():
    def body(self, x):
        x = x + self.down(functional.silu(self.up(x)) * self.other(x))
        hidden = self.up(x)
        x = x + self.second(hidden.mul(functional.gelu(hidden, approximate="tanh")))
        return self.third(functional.silu(self.up(x)) * self.other.bias)

    model = Layers(body)
    model.other, model.second, model.third = nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(16, 8)
    assert_trains(compiled(model.bfloat16()), model, rows(2, 3))
    found = [steps_of(f"{name} (input gradient)") for name in ("down", "second", "third")]
    assert found == [{("swiglu_grad",)}, {("geglu_grad",)}, {()}]


@pytest.mark.parametrize(
    ("slower", "forward", "dgrad"),
    [
        ("also_gelu", ("bias",), ("gelu_grad", "column_stats")),
        ("column_stats", ("bias", "also_gelu"), ("gelu_grad",)),
    ],
)
def test_a_fusion_is_used_only_where_its_time_is_shorter(slower, forward, dgrad, monkeypatch):
    def times(choice, size=None):
        """Each step is a pass of 10 us for the vendor."""
        steps = choice.kernel.workload.steps
        return variants.Times(50 + 20 * (slower in steps), 50 + 10 * len(steps))

    def speedup(kernel, request, size):
        # With no kernel of its own, the first layer must still give up its bias's gradient.
        return 0.5 if slower == "also_gelu" and min(request.callers).startswith("up") else 2.0

    monkeypatch.setattr("warptune.torch.tuner.speedup_at", speedup)
    monkeypatch.setattr(variants, "times_of", times)
    monkeypatch.setattr(backend, "_tables", {})
    model = Layers(mlp).bfloat16()
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        assert_trains(compiled(model, min_speedup=1), model, rows(2, 3), left=3 * (slower == "also_gelu"))
    found = {each.name: each.workload.steps for each in compiled_report().decisions}
    assert (found["up"], found["down (input gradient)"]) == (forward, dgrad)


def test_autocast_gives_float32_parameters_unrounded_gradients():
    model, x = Layers(mlp), rows(2, 3, dtype=torch.float32)
    assert_trains(function := torch.autocast("cpu", torch.bfloat16)(compiled(model)), model, x)
    wgrad = gradients(function, model, x)[2]
    assert not torch.equal(wgrad, wgrad.bfloat16().float())


def test_frozen_weights_get_no_kernel_and_their_input_may_be_overwritten():
    def body(self, x):
        x = self.up(x)
        x[..., :8] += self.down(x)
        return x

    model = Layers(body).bfloat16()
    model.down.requires_grad_(False)
    assert_trains(compiled(model), model, rows(2, 3).detach())
    names = {each.name for each in compiled_report().decisions}
    assert names == {"up", "up (weight gradient)", "down", "down (input gradient)"}


def test_a_step_without_gradients_is_not_fused_into_a_layer_with_them():
    def body(self, x):
        hidden = self.up(x)
        with torch.no_grad():
            hidden = hidden.relu()
        return self.down(hidden)

    model, x = Layers(body).bfloat16(), rows(2, 3)
    compiled(model)(x).sum().backward()
    assert model.down.weight.grad is not None and model.up.weight.grad is None and x.grad is None


def test_rows_may_vary_and_pytorch_takes_too_many():
    model = Layers(mlp).bfloat16()
    assert_trains(function := compiled(model, dynamic=True), model, rows(2, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains(function, model, rows(3, 7))
        with pytest.warns(MissWarning, match="more rows than max_rows"):
            assert_trains(function, model, rows(3, 11), left=6)


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(3, 4, (3, 2), 2, 1, bias=False), nn.BatchNorm2d(4)
        self.depthwise = nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=4)
        self.up, self.line = nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.Conv1d(2, 3, 5, 3)

    def forward(self, x):
        x = functional.silu(self.norm(self.down(x)))
        return self.line(self.up(self.depthwise(x) + x).flatten(2))


def test_convolutions_train_at_any_batch_and_keep_each_gradients_strides():
    model, x = Convolutions().bfloat16(), torch.randn(5, 3, 7, 6).bfloat16().requires_grad_()
    model.depthwise.to(memory_format=torch.channels_last)
    function, first = compiled(model), x[:2].detach().requires_grad_()
    torch._dynamo.mark_dynamic(first, 0)
    assert_trains(function, model, first)
    strides = [each.stride() for each in gradients(function, model, first)[1:]]
    assert strides == [each.stride() for each in (first, *model.parameters())]
    with torch.compiler.set_stance("fail_on_recompile"), pytest.warns(MissWarning, match="max_batch"):
        assert_trains(function, model, x, left=12)


@torch._dynamo.config.patch(recompile_limit=2)
def test_many_sizes_of_image_do_not_use_up_dynamos_graphs():
    model = nn.Conv2d(3, 4, 3, 2, 1, bias=False).bfloat16()
    first, *others = (
        torch.randn(2, 3, *sides).bfloat16().requires_grad_() for sides in [(7, 6), (5, 8), (8, 9)]
    )
    assert_trains(function := compiled(model, dynamic=True), model, first)
    with pytest.warns(MissWarning, match="gradients need one size of image"):
        for x in others:
            assert_trains(function, model, x, left=2)


class Normalised(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, 0.01, 0.3), nn.SiLU(inplace=True))
        self.second = nn.Sequential(
            nn.Conv1d(8, 5, 1), nn.BatchNorm1d(5, affine=False, track_running_stats=False)
        )
        self.depthwise, self.checkpoints = nn.Conv2d(8, 8, 2, groups=8), checkpoints
        for each in (self.first[0].bias, *self.first[1].parameters()):
            nn.init.uniform_(each, 1, 2)
        # Their gradients are zero but for rounding.
        self.first[0].bias.requires_grad_(False), self.second[0].bias.requires_grad_(False)

    def forward(self, x):
        x = checkpoint.checkpoint(self.first, x, use_reentrant=False) if self.checkpoints else self.first(x)
        return self.second(functional.silu(self.depthwise(x)).flatten(2))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_convolutions_give_batch_statistics_and_a_bias_gradient(checkpoints):
    model, x = Normalised(checkpoints), torch.randn(2, 3, 5, 6, requires_grad=True)
    exact, function = copy.deepcopy(model).double(), torch.autocast("cpu", torch.bfloat16)(compiled(model))
    assert_trains(function, model, x)
    assert steps_of("first.0") == steps_of("second.0") == {("bias", "column_stats")}
    assert steps_of("depthwise (weight gradient)") == {("bias_grad",)}
    exact(x.double()), exact(x.double())
    assert difference(list(model.buffers()), list(exact.buffers())) < 5e-3


SEQUELS = {
    "in place": lambda y: functional.relu(y, inplace=True),
    "as a method": lambda y: y.relu(),
    "also read as it was": lambda y: y.relu() + y,
    "summed first": lambda y: (y + 0.5).relu(),
    "summed, with a slice as its gradient": lambda y: torch.cat([torch.ones_like(y), y + 1], 1)[..., 1:],
    "summed, with one number as its gradient": lambda y: (y + 1)[:1].mean((2, 3)),
    "changed before": lambda y: y.sub_(0.5).relu(),
}


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("after", SEQUELS.values(), ids=SEQUELS)
def test_a_fused_normalisation_has_the_gradient_of_what_follows(after, affine):
    model = Layers(lambda self, x: after(self.first(x)))
    model.up = model.down = None
    model.first = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8, affine=affine))
    for each in model.first[1].parameters():
        each.data = torch.linspace(-1, 1, 8).roll(len(each) // 2 * (each is model.first[1].bias))
    # The product is exact, so rounding moves no sum across the ReLU's kink.
    model.first[0].weight.data.mul_(9).round_()
    x = torch.randint(-3, 4, (2, 3, 5, 6)).bfloat16().requires_grad_()
    assert_trains(compiled(model.bfloat16()), model, x)
    assert steps_of("first.0") == {("column_stats",)}


def test_a_constant_channel_has_a_gradient_just_where_its_relu_is_positive():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    conv, norm, _ = model
    conv.weight.data.zero_(), conv.bias.data.uniform_(-9, 9)
    norm.weight.data = torch.tensor([1.3, -0.7, 0, 2.1]).repeat(4)
    norm.bias.data = torch.tensor([0, 1e-9, -1e-9, 1]).repeat_interleave(4)
    # As on a GPU, the compiler fuses multiplies and adds.
    function = compiled(model, **{"cpp.enable_floating_point_contract_flag": "fast"})
    with torch.autocast("cpu", torch.bfloat16):
        out = function(torch.randn(2, 3, 6, 6))
    out.sum().backward()
    assert steps_of("0") == {("bias", "column_stats")}
    assert torch.equal(out[0, :, 0, 0] > 0, norm.bias > 0)
    assert torch.equal(norm.bias.grad, 32.0 * (norm.bias > 0))


def test_a_fused_normalisation_may_follow_its_own_use_in_eval_mode():
    def body(self, x):
        conv, norm, _ = self.first
        return functional.batch_norm(conv(x), norm.running_mean, norm.running_var) + norm(conv(x))

    model, x = Layers(body), torch.randn(2, 3, 5, 6).bfloat16()
    model.first = Normalised(False).first
    exact = copy.deepcopy(model.bfloat16()).double()
    (out := compiled(model)(x)).sum().backward()
    assert ("bias", "column_stats") in steps_of("first.0")
    assert difference([out.detach(), *model.buffers()], [exact(x.double()).detach(), *exact.buffers()]) < 2e-2


def test_a_bias_may_be_overwritten_though_the_next_layer_gives_its_gradient():
    def body(self, x):
        out = mlp(self, x)
        with torch.no_grad():
            self.up.bias.clamp_(-9, 9)
        return out

    model = Layers(body).bfloat16()
    assert_trains(compiled(model), model, rows(2, 3))
    assert steps_of("down (input gradient)") == {("gelu_grad", "column_stats")}


def test_a_stock_encoder_layer_trains():
    model = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True).bfloat16()
    assert_trains(compiled(model), model, rows(2, 3))


def test_a_checkpoint_runs_the_kernels_again():
    model = Layers(lambda self, x: checkpoint.checkpoint(mlp, self, x, use_reentrant=False)).bfloat16()
    assert_trains(function := compiled(model), model, x := rows(2, 3))
    before = compiled_report().coverage()["served"]
    gradients(function, model, x)
    assert compiled_report().coverage()["served"] - before == 2 + 1 + 4


def test_a_checkpoint_that_dynamo_cannot_trace_warns_and_names_the_remedy():
    calls = []

    def block(self, x):
        calls.append(1)
        return mlp(self, x)

    model = Layers(lambda self, x: checkpoint.checkpoint(block, self, x, use_reentrant=False) * 2).bfloat16()
    with pytest.warns(MissWarning, match=r"could not trace a checkpoint.*skip_fwd_side_effects"):
        torch.compile(model, backend="warptune", options=OPTIONS)(x := rows(2, 3))
    torch.compiler.reset()
    before = compiled_report().coverage()["served"]
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        gradients(compiled(model), model, x)
    assert compiled_report().coverage()["served"] - before == 2 + 1 + 4


def test_a_selective_checkpoint_still_saves_what_its_policy_names():
    saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    model = Layers(
        lambda self, x: checkpoint.checkpoint(mlp, self, x, use_reentrant=False, context_fn=contexts)
    ).bfloat16()
    with pytest.warns(MissWarning, match="a selective checkpoint"):
        assert_trains(compiled(model), model, rows(2, 3), left=2)


def test_gradients_accumulate():
    model, batches = Layers(mlp).bfloat16(), [rows(2, 3) for _ in range(3)]
    exact, function = copy.deepcopy(model).double(), compiled(model)
    for x in batches:
        function(x).square().sum().backward()
        exact(x.double()).square().sum().backward()
    assert difference(*([each.grad for each in whose.parameters()] for whose in (model, exact))) < 3e-2


def test_a_pack_trains_and_what_it_lacks_is_recorded(tmp_path, monkeypatch, command):
    model, pack = Layers(mlp).bfloat16(), tmp_path / "model.pack"
    gradients(function := compiled(model), model, rows(2, 3))
    save_pack(function, pack)
    torch.compiler.reset()
    assert_trains(compiled(model, pack=pack, strict=True), model, rows(2, 3))
    monkeypatch.setenv("WARPTUNE_RECORD", str(tmp_path / "missed.json"))
    with pytest.raises(MissError, match="other sizes"):
        compiled(model, pack=pack, strict=True)(rows(2, 5))
    assert len(json.loads((tmp_path / "missed.json").read_text())) == 6
    ran = command("tune missed.json --pack model.pack --trials 0 --arch cpu")
    assert ran.status == 0 and "swapped 6 of 6 layers" in ran.out
    torch.compiler.reset()
    assert_trains(compiled(model, pack=pack, strict=True), model, rows(2, 5))


def test_a_pack_for_any_number_of_rows_serves_static_shapes(tmp_path):
    model, pack = Layers(mlp).bfloat16(), tmp_path / "model.pack"
    gradients(function := compiled(model, dynamic=True), model, rows(2, 3))
    save_pack(function, pack)
    torch.compiler.reset()
    assert_trains(compiled(model, pack=pack, strict=True), model, rows(2, 5))


def test_experts_train_on_pytorch_as_a_counted_miss():
    model = moe_model("mixtral", torch.bfloat16).model.layers[0].mlp
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        ours = gradients(compiled(model), model, x := routed(5, dtype=torch.bfloat16)[0][None])
    assert difference(ours, gradients(model, model, x)) < 3e-2
    assert any("backward pass of this kind" in reason for reason in compiled_report().coverage()["missed"])


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_a_gradient_penalty_runs_on_pytorch_as_a_counted_miss():
    def penalty(self, x):
        [slope] = torch.autograd.grad(mlp(self, x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), self.up.weight)[0]

    model, x = Layers(penalty).bfloat16(), rows(2, 3)
    with pytest.warns(MissWarning, match="differentiated again"):
        assert difference(compiled(model)(x), model(x)) < 3e-2


def test_two_ranks_train_under_ddp_and_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    line = [sys.executable, "-m", "tests.torch.fixtures.ranks"]
    ranks = [subprocess.Popen([*line, rank, tmp_path], cwd=Path(__file__).parents[3]) for rank in "01"]
    try:
        assert [each.wait() for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
