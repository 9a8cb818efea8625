"""Nearest upsampling that the convolution after it reads in place."""

import pytest
import torch
from tests.torch.helpers import OPTIONS, assert_served, twin_of
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from warptune.torch import compiled_report, save_pack, tuner
from warptune_runtime.torch.passes import upsample_fusions

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


class Up(nn.Module):
    def __init__(self, upsample):
        super().__init__()
        self.conv, self.upsample = nn.Conv2d(8, 8, 3, padding=1), upsample
        self.to(torch.float16, memory_format=torch.channels_last).eval()

    def forward(self, x):
        return self.conv(self.upsample(x)).relu()


def images():
    return torch.randn(2, 8, 5, 4).to(torch.float16, memory_format=torch.channels_last)


def in_float32(x):
    return functional.interpolate(x.float(), scale_factor=(2.0, 3.0), mode="nearest-exact").type_as(x)


def overwritten(x):
    larger = functional.interpolate(x := x + 1, scale_factor=2)
    x.zero_()
    return larger


@pytest.mark.parametrize(
    ("upsample", "factors"),
    [
        (nn.Upsample(scale_factor=2), (2, 2)),
        (in_float32, (2, 3)),
        (lambda x: functional.interpolate(x, size=(15, 4)).contiguous(), (3, 1)),
        (lambda x: functional.interpolate(x, size=(9, 8)), None),
        (lambda x: functional.interpolate(x, scale_factor=2.1), None),
        (lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"), None),
        (lambda x: functional.interpolate(x.bfloat16(), scale_factor=2).half(), None),
        (lambda x: functional.interpolate(x, scale_factor=2).relu_(), None),
        (overwritten, None),
    ],
)
def test_only_exact_repeats_of_an_unchanged_tensor_are_found(upsample, factors):
    found = []

    def backend(module, _):
        [conv] = module.graph.find_nodes(op="call_function", target=torch.conv2d)
        found.append(upsample_fusions._upsampled(conv.args[0], conv))
        return module

    torch.compile(Up(upsample), backend=backend, fullgraph=True)(images())
    assert [each and each[1] for each in found] == [factors]


def test_the_larger_image_is_never_made_and_a_pack_does_the_same(tmp_path):
    model, x, options = Up(in_float32), images(), OPTIONS
    for _ in range(2):
        torch.compiler.reset()
        compiled = torch.compile(twin_of(model), backend="warptune", options=options)
        _, [code] = run_and_get_code(compiled, x)
        assert "cpp_fused" not in code
        assert_served(compiled, model, x)
        save_pack(compiled, pack := tmp_path / "model.pack")
        options = {"pack": pack, "quiet": True}


@pytest.mark.parametrize(("write_us", "factor", "pays"), [(3.0, 2, True), (1.0, 3, False)])
def test_the_times_decide(monkeypatch, write_us, factor, pays):
    monkeypatch.setattr(tuner, "speedup_at", lambda *_: 2.0)
    monkeypatch.setattr(tuner.TunerSource, "write_us", lambda *_: write_us)
    monkeypatch.setattr(
        upsample_fusions, "_time_us", lambda choice: 10.0 + 2 * choice.kernel.workload.upsamples
    )
    model, x = Up(nn.Upsample(scale_factor=factor)), images()
    compiled = torch.compile(model, backend="warptune", options=OPTIONS | {"min_speedup": 1.0})
    compiled(x)
    assert_served(compiled, model, x)
    remark = f"12.0 us with its upsampling fused, and {10 + write_us} us without"
    [decision] = [each for each in compiled_report().decisions if remark in each.reason]
    assert decision.workload.upsamples == pays
