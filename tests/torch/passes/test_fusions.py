"""Norms that the backend moves into the products around them."""

import contextlib
import copy
import re
from types import SimpleNamespace

import pytest
import torch
from tests.torch.helpers import OPTIONS, profiled
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from warptune.torch import as_op, save_pack
from warptune_runtime.torch.dispatch.source import Choice
from warptune_runtime.torch.frontends.backend import compiled_choices
from warptune_runtime.torch.passes import variants
from warptune_runtime.torch.passes.norms import find_norms
from warptune_runtime.torch.weights.linear import QuantisedLinear
from warptune_schemas.record import KernelRecord
from warptune_schemas.steps import NORM_STEPS
from warptune_schemas.trial import Vendor
from warptune_schemas.workload import Matmul

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")
WIDTH = 64


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with torch.device(request.param) if request.param == "cuda" else contextlib.nullcontext():
        yield request.param


class Block(nn.Module):
    """A product with a residual, a norm, and a gated layer."""

    def __init__(self, norm, dtype, returns_norm=False):
        super().__init__()
        self.out, self.norm, self.returns_norm = nn.Linear(32, WIDTH), norm, returns_norm
        self.gate, self.up = nn.Linear(WIDTH, 16), nn.Linear(WIDTH, 16)
        for parameter in norm.parameters():
            parameter.data.uniform_(0.1, 8)
        self.to(dtype).eval()

    def forward(self, x, residual):
        hidden = residual + self.out(x)
        normed = self.norm(hidden)
        return hidden, functional.silu(self.gate(normed)) * self.up(normed), *[normed] * self.returns_norm


def compiled(model, **options):
    return torch.compile(model, backend="warptune", options=OPTIONS | options, fullgraph=True, dynamic=False)


def fused_workloads(model):
    workloads = {choice.kernel.workload for choice in compiled_choices(model)}
    return [each for each in workloads if each != each.without_norms()]


def fused_steps(model):
    return {step for each in fused_workloads(model) for step in each.steps} & NORM_STEPS


def hard_residuals(shape, dtype):
    """Ordinary ones; outliers that overflow float16 once they are weighted; a large mean; tiny ones."""
    plain = torch.randn(shape)
    spiked = plain.clone()
    spiked[:, 3::17] = 6e4
    return [
        (gain, each.to(dtype)) for gain, each in [(1, plain), (1, spiked), (1, plain + 300), (0, plain / 1e3)]
    ]


def assert_as_accurate(fast, model, x, residual):
    exact = copy.deepcopy(model).double()(x.double(), residual.double())
    for ours, theirs, wanted in zip(fast(x, residual), model(x, residual), exact, strict=True):
        assert ours.dtype == theirs.dtype and ours.stride() == theirs.stride()
        assert (ours - wanted).norm() <= 1.25 * (theirs - wanted).norm()


@pytest.mark.parametrize(
    ("norm", "dtype", "returns_norm", "steps"),
    [
        (nn.LayerNorm(WIDTH), torch.float16, True, {"layer_norm"}),
        (nn.LayerNorm(WIDTH, bias=False), torch.bfloat16, True, {"layer_norm"}),
        (T5LayerNorm(WIDTH), torch.float16, False, {"rms_norm"}),
        (LlamaRMSNorm(WIDTH), torch.bfloat16, False, {"rms_weight", "rms_scale"}),
        (LlamaRMSNorm(WIDTH), torch.float16, False, {"rms_norm"}),
        (nn.RMSNorm(WIDTH, 1e-5), torch.bfloat16, True, {"rms_norm"}),
        (nn.RMSNorm(WIDTH), torch.float16, False, {"rms_norm"}),
    ],
    ids=["layer", "no-bias", "t5", "split", "float16", "also-returned", "default-epsilon"],
)
def test_a_fused_norm_is_as_accurate_as_pytorchs_and_reads_live_weights(
    norm, dtype, returns_norm, steps, device
):
    model, x = Block(copy.deepcopy(norm).to(device), dtype, returns_norm), torch.randn(24, 32).to(dtype)
    fast = compiled(model)
    _, [code] = run_and_get_code(fast, x, torch.randn(24, WIDTH).to(dtype))
    assert fused_steps(model) == steps and not re.search("(cpp|triton_...)_fused", code)
    for gain, residual in hard_residuals((24, WIDTH), dtype):
        model.norm.weight.data.copy_(model.norm.weight.roll(1))
        model.out.bias.data.mul_(gain)
        assert_as_accurate(fast, model, x * gain, residual)


def test_the_backend_says_that_a_dynamic_graph_fuses_no_norm(capsys):
    model = Block(nn.LayerNorm(WIDTH), torch.bfloat16, False)
    fast = torch.compile(model, backend="warptune", dynamic=True, options=OPTIONS | {"quiet": False})
    fast(torch.randn(24, 32).bfloat16(), torch.randn(24, WIDTH).bfloat16())
    assert not fused_workloads(model) and "dynamic=False" in capsys.readouterr().err


class Resnet(nn.Module):
    """As diffusers writes one."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16, 1e-6)
        self.next = nn.Conv2d(16, 8, 1)
        self.norm.weight.data.normal_(), self.norm.bias.data.normal_()
        self.half().eval()

    def forward(self, x, residual):
        normed = self.norm((residual + self.conv(x)) / 1.0)
        return normed, self.next(functional.silu(normed))


def test_a_group_norm_takes_its_statistics_from_the_convolution(device):
    model, x = Resnet(), torch.randn(2, 8, 9, 7).half()
    fast = compiled(model)
    for gain, residual in hard_residuals((2, 16, 9, 7), torch.float16):
        model.conv.bias.data.mul_(gain)
        assert_as_accurate(fast, model, x * gain, residual)
    assert fused_steps(model) == {"group_stats"}


def test_a_pack_keeps_the_fusion(tmp_path):
    model = Block(LlamaRMSNorm(WIDTH), torch.bfloat16)
    inputs = torch.randn(24, 32).bfloat16(), torch.randn(24, WIDTH).bfloat16()
    wanted = compiled(model)(*inputs)
    save_pack(model, tmp_path / "model.pack")
    torch.compiler.reset()
    served = torch.compile(model, backend="warptune", options={"pack": tmp_path / "model.pack"})
    served(*inputs)
    outs, left = profiled(served, *inputs)
    assert left == 0 and all(map(torch.equal, outs, wanted))


def test_layer_norms_with_and_without_a_bias_share_a_kernel(without_inductor):
    class Both(Block):
        def forward(self, x, residual):
            other = functional.layer_norm(residual + self.out(-x), [WIDTH], self.norm.weight)
            return self.norm(residual + self.out(x)), other

    model = Both(nn.LayerNorm(WIDTH), torch.float16)
    assert_as_accurate(compiled(model), model, torch.randn(24, 32).half(), torch.randn(24, WIDTH).half())
    assert [each.steps[-1] for each in fused_workloads(model)] == ["layer_norm"]


def test_a_norm_whose_input_is_changed_first_stays_apart():
    class Changed(Block):
        def forward(self, x, residual):
            hidden = residual + self.out(x)
            hidden[0].mul_(3).add_(residual[1])
            return (self.norm(hidden),)

    model = Changed(nn.LayerNorm(WIDTH), torch.float16)
    assert_as_accurate(compiled(model), model, torch.randn(24, 32).half(), torch.randn(24, WIDTH).half())
    assert not fused_steps(model)


def test_a_compiler_knows_that_a_single_kernel_writes_its_further_outputs(kernel_for):
    op = as_op(kernel_for(m=3, n=WIDTH, k=32, dtype="float16", epilogue=["rms_norm"]))
    weight, gains = torch.randn(WIDTH, 32).half(), torch.randn(WIDTH).half()

    def run(x):
        normed = x.new_zeros(3, WIDTH)
        return op(x, weight, gains, torch.tensor([1e-5]), normed), 2 * normed

    out, doubled = torch.compile(run, fullgraph=True)(x := torch.randn(3, 32).half())
    torch.testing.assert_close(doubled, 2 * functional.rms_norm(out, [WIDTH], gains, 1e-5))
    with torch.enable_grad(), pytest.raises(RuntimeError, match="has no gradient"):
        run(x.requires_grad_())[0].sum().backward()


def fp8_layer(n, k, input_scale=None):
    fields = {"op": "matmul", "n": n, "k": k, "dtype": "float8_e4m3fn", "quantise_from": "bfloat16"}
    operands = {"b": torch.randn(n, k).to(torch.float8_e4m3fn)}
    if input_scale:
        fields["fixed_scale"], operands["input_scale"] = True, torch.tensor([input_scale])
    operands["scale"] = torch.rand(n) / 4
    return QuantisedLinear.of_operands(fields | {"epilogue": ["scale"]}, operands, torch.bfloat16)


def test_a_layer_writes_the_very_codes_that_the_next_would_make(device):
    model = nn.Sequential(fp8_layer(WIDTH, 32, 0.01), nn.GELU(), fp8_layer(32, WIDTH, 0.003)).eval()
    x = torch.randn(24, 32).bfloat16()
    apart = compiled(model, fusions=[])(x)
    assert not fused_steps(model)
    assert torch.equal(compiled(model)(x), apart) and fused_steps(model) == {"to_fp8"}


@pytest.mark.parametrize(
    ("input_scale", "steps"), [(None, {"rms_weight", "rms_scale"}), (0.02, {"rms_norm"})]
)
def test_only_rows_that_bring_their_own_scale_are_quantised_before_they_are_normalised(input_scale, steps):
    model = nn.Sequential(nn.Linear(32, WIDTH), nn.RMSNorm(WIDTH, 1e-5)).bfloat16().eval()
    model, x = model.append(fp8_layer(32, WIDTH, input_scale)), 1000 * torch.randn(24, 32).bfloat16()
    apart = compiled(model, fusions=[])(x).float()
    assert (compiled(model)(x) - apart).norm() < 0.05 * apart.norm() and fused_steps(model) == steps


def rms(x, weight, power=2, axis=-1):
    wide = x.float()
    normed = wide * torch.rsqrt(wide.pow(power).mean(axis, keepdim=True) + 1e-6)
    return normed.type_as(x) * weight


def weighted_in_float32(x, weight):
    wide = x.to(torch.float32)
    return (weight.float() * (torch.rsqrt(1e-6 + (wide * wide).mean(dim=-1, keepdim=True)) * wide)).to(
        x.dtype
    )


def scaling(scaled, x, weight):
    return weight * (scaled * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def with_its_variance(x, weight):
    wide = x.float()
    variance = wide.pow(2).mean(-1, keepdim=True)
    return weight * (wide * torch.rsqrt(variance + 1e-6)).to(x.dtype), variance


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (rms, 1),
        (weighted_in_float32, 1),
        (lambda x, weight: scaling(x, x, weight), 1),
        (lambda x, weight: scaling(x.t(), x, weight), 0),
        (lambda x, weight: functional.layer_norm(x, [8], weight), 1),
        (lambda x, weight: functional.layer_norm(x, [8], None, weight), 0),
        (lambda x, weight: functional.group_norm(x, 2, weight), 0),
        (with_its_variance, 0),
        (lambda x, weight: torch.rsqrt(input=x + weight), 0),
        (lambda x, weight: rms(x, weight).t_(), 0),
        (lambda x, weight: rms(x, weight, power=4), 0),
        (lambda x, weight: rms(x, weight, axis=0), 0),
        (lambda x, weight: rms(x, weight[:, None]), 0),
        (lambda x, weight: rms(x, weight.float()), 0),
        (lambda x, weight: functional.layer_norm(x, (8, 8), weight.expand(8, 8), weight.expand(8, 8)), 0),
    ],
)
def test_only_a_norm_is_taken_for_one(function, count):
    found = []

    def backend(module, _):
        found.extend(find_norms(module.graph))
        return module

    torch.compile(function, backend=backend)(torch.randn(8, 8).half(), torch.randn(8).half())
    assert len(found) == count


def timed(latency_us, vendor_us):
    record = KernelRecord.model_construct(
        workload=Matmul(m=1, n=16, k=16, dtype="float16"), latency_us=latency_us,
        vendor=Vendor(library="", latency_us=vendor_us, speedup=vendor_us / latency_us),
    )  # fmt: skip
    spans = ((1, 1),) * (latency_us < vendor_us)
    return Choice(SimpleNamespace(record=record, workload=record.workload), spans, 1)


def test_fused_layers_are_compared_with_the_faster_plain_ones_and_the_norm():
    producer, consumer = (timed(12, 11), timed(13, 15)), (timed(20, 24), timed(20.5, 24))
    assert variants.compared([producer, consumer]) == (11 + 20 + (15 - 11) - variants.OVERLAP_US, 33.5)
    assert variants.compared([(timed(12, 11), None)]) is None
