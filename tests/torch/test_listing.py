import pytest
import torch
from tests.torch import networks
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode, flop_registry

import warptune
from warptune.torch.listing import may_multiply


def test_resnet_50_has_its_known_layers():
    with torch.device("meta"):
        model, x = networks.resnet().half(), torch.empty(1, 3, 224, 224).half()
    listing = warptune.workloads(model, x)
    assert (sum(entry.count for entry in listing), listing.skipped) == (54, ())
    assert sum(entry.weight for entry in listing) / 2e9 == pytest.approx(4.089, abs=0.001)
    assert (
        str(listing[0].workload) == "conv2d 1x14x14 256->256 float16 kernel=3 padding=1 layout=nchw bias+relu"
    )
    assert model.training


def test_listing_sees_inside_any_module_and_names_what_it_skips():
    model = nn.Sequential(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        nn.ConvTranspose1d(3, 3, 2, 1, 0, 1, dilation=2),
    )
    listing = warptune.workloads(model, torch.randn(2, 3, 8), dtype="bf16")
    found = {str(entry.workload): entry.names for entry in listing}
    assert found["matmul 6x16x8 bfloat16 bias+relu"] == ("0.linear1",)
    assert found["matmul 6x8x16 bfloat16 bias"] == ("0.linear2",)
    assert [layer.name for layer in listing.skipped] == ["0.self_attn", "1"]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def listed(function, *shapes, **options):
    return warptune.workloads(Calls(function), [torch.ones(shape) for shape in shapes], **options)


def test_every_op_that_pytorch_counts_flops_for_or_gives_matrices_is_noticed():
    counted = {op.__name__ for op in flop_registry if hasattr(op, "overloads")}
    operands = [{"mat2"}, {"batch2"}, {"w_ih"}, {"query", "key", "value"}, {"weight", "stride", "padding"}]
    by_arguments = {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and any(names <= {argument.name for argument in schema.arguments} for names in operands)
    }
    assert len(counted) > 15 and len(by_arguments) > 80
    missed = {name for name in counted | by_arguments if not may_multiply("aten", name)}
    assert missed == {"_fused_sdp_choice"}  # It only picks a kernel.


def test_no_pointwise_op_or_view_is_taken_for_a_product():
    aten = torch.ops.aten
    names = {name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    ops = [
        getattr(getattr(aten, name.partition(".")[0]), name.partition(".")[2] or "default") for name in names
    ]
    plain = {op.overloadpacket.__name__ for op in ops if op.is_view or torch.Tag.pointwise in op.tags}
    plain |= {"upsample_bilinear2d", "upsample_linear1d", "cummax", "_convert_weight_to_int4pack"}
    assert len(plain) > 200 and not {name for name in plain if may_multiply("aten", name)}


@torch.library.custom_op("elsewhere::fused", mutates_args=())
def fused(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (lambda x, y: nn.grad.conv2d_weight(x, (4, 4, 1, 1), y), [(1, 4, 5, 5)] * 2, "convolution_backward"),
        (lambda x, w, s: torch._weight_int8pack_mm(x, w.char(), s), [(2, 32), (8, 32), (8,)], "int8pack_mm"),
        (torch.addbmm, [(2, 4), (5, 2, 3), (5, 3, 4)], "addbmm"),
        (torch.conv_tbc, [(5, 2, 3), (1, 3, 4), (4,)], "conv_tbc"),
        (torch.matmul, [(3,), (3,)], "dot"),
        (torch.cdist, [(30, 3), (30, 3)], "dist"),
        (nn.functional.bilinear, [(2, 3), (2, 3), (4, 3, 3)], "trilinear"),
        (lambda a, b: torch.mm(a.to_sparse(), b), [(2, 3), (3, 4)], "sparse"),
        (lambda a: a.double() @ a.double(), [(3, 3)], "float64"),
        (lambda x: fused(x), [(3, 3)], "elsewhere::fused is a custom op"),
        (lambda q: flex_attention(q, q, q), [(1, 1, 16, 16)], "flex_attention"),
    ],
)
@pytest.mark.filterwarnings("ignore:flex_attention")
def test_a_product_with_no_workload_is_named(function, shapes, reason):
    listing = listed(function, *shapes)
    assert not listing and [reason in layer.reason for layer in listing.skipped] == [True]


def test_the_listed_work_is_what_pytorch_counts():
    def function(x, w, image, taps):
        products = x @ w, w.T @ x.mT, torch.einsum("bik,bjk->bij", x, x), torch.tensordot(x, w, 1)
        return products, nn.functional.conv2d(image, taps, stride=2, groups=2)

    shapes = (3, 5, 8), (8, 6), (2, 4, 9, 9), (6, 2, 3, 3)
    with FlopCounterMode(display=False) as counter:
        function(*map(torch.ones, shapes))
    assert sum(entry.weight for entry in listed(function, *shapes)) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("added", "factors", "steps", "difference"),
    [
        ((4,), {}, "bias", ""),
        ((4,), {"alpha": 2}, "tensor_scale bias", ""),
        ((4, 4), {"beta": 0}, "", ""),
        ((4, 4), {"beta": 0.5}, "scaled_residual", ""),
        ((4, 1), {}, "residual", "a column"),
        ((), {}, "bias", "one number"),
    ],
)
def test_addmm_keeps_its_factors_and_the_shape_of_what_it_adds(added, factors, steps, difference):
    listing = listed(lambda *tensors: torch.addmm(*tensors, **factors), added, (4, 8), (8, 4))
    assert list(listing[0].workload.steps) == steps.split()
    assert [difference in item.reason for item in listing.differences] == [True] * bool(difference)


@pytest.mark.parametrize("dtype", ["int8", "s8"])
def test_an_integer_dtype_keeps_layers_with_an_epilogue(dtype):
    [entry] = warptune.workloads(nn.Sequential(nn.Linear(8, 4), nn.ReLU()), torch.ones(2, 8), dtype=dtype)
    assert str(entry.workload) == "matmul 2x4x8 int8->float16 bias+relu"


@pytest.mark.parametrize(
    ("scales", "bias", "rest"),
    [(((), ()), False, "tensor_scale"), (((8, 1), (1, 32)), True, "row_scale+scale+bias")],
)
def test_a_product_of_fp8_is_listed_with_its_scales(scales, bias, rest):
    class Scaled(torch.nn.Module):
        def forward(self, a, b):
            added = torch.ones(32, dtype=torch.half) if bias else None
            return torch._scaled_mm(a, b.T, *map(torch.ones, scales), bias=added, out_dtype=torch.half)

    operands = tuple(torch.ones(rows, 16).to(torch.float8_e4m3fn) for rows in (8, 32))
    (entry,) = warptune.workloads(Scaled(), operands)
    assert str(entry.workload) == f"matmul 8x32x16 float8_e4m3fn->float16 {rest}"
