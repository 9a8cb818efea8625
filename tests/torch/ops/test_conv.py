"""Convolutions of any image size, and over three axes."""

import json

import pytest
import torch
from tests.torch.helpers import OPTIONS, assert_served, coverage, optimize, twin_of
from torch import nn
from torch._dynamo.utils import counters

import warptune
from warptune.inputs.files import read_workloads
from warptune.torch import MissWarning, tuner
from warptune.torch.workload_files import tune_listing
from warptune_runtime.torch import load_pack, save_pack
from warptune_runtime.torch.ops.conv import ConvKey
from warptune_runtime.torch.options import Options
from warptune_runtime.torch.pack.save import add_to_pack
from warptune_schemas.job import JobOptions
from warptune_schemas.operation import Range
from warptune_schemas.workload import Conv2d

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


class Residual(nn.Module):
    def __init__(self, kind, stride=1):
        super().__init__()
        self.conv = kind(4, 4, 3, stride=stride, padding=1, groups=2)
        self.half().eval()

    def forward(self, x):
        return (self.conv(x) + x if max(self.conv.stride) == 1 else self.conv(x)).relu()


def images(batch, *sides):
    return torch.randn(batch, 4, *sides, dtype=torch.float16)


def graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("kind", "stride", "shapes"),
    [
        (nn.Conv1d, 1, [(2, 21), (3, 64), (2, 7)]),
        (nn.Conv2d, 2, [(2, 9, 12), (3, 17, 6), (2, 20, 20)]),
        (nn.Conv3d, 1, [(2, 5, 6, 7), (3, 6, 9, 5)]),
        (nn.ConvTranspose2d, 2, [(2, 9, 12), (3, 17, 6), (2, 20, 20)]),
    ],
)
def test_one_graph_and_one_kernel_serve_every_size(kind, stride, shapes):
    model, before = Residual(kind, stride), graphs()
    # Each set of options has a table of its own, which warns once.
    options = OPTIONS | {"max_growth": 5 + len(shapes[0])}
    compiled = torch.compile(model, backend="warptune", options=options, dynamic=True)
    compiled(images(*shapes[0]))
    for shape in shapes:
        assert_served(compiled, model, x := images(*shape))
        assert compiled(x).stride() == model(x).stride()
    assert graphs() == before + 1
    with pytest.warns(MissWarning, match="more pixels than max_growth"):
        torch.testing.assert_close(compiled(x := images(40, *shapes[0][1:])), model(x), atol=5e-3, rtol=0)


def test_one_graph_embeds_the_patches_of_images_with_and_without_spare_pixels():
    model, before = nn.Conv2d(4, 8, 3, stride=3).half().eval(), graphs()
    compiled = torch.compile(model, backend="warptune", options=OPTIONS | {"max_growth": 4}, dynamic=True)
    compiled(images(2, 10, 14))
    for sides in [(9, 12), (13, 6), (6, 11)]:
        assert_served(compiled, model, images(2, *sides))
    assert graphs() == before + 1


def test_optimize_and_its_pack_serve_sizes_that_no_example_had(tmp_path):
    model = Residual(nn.Conv2d)
    fast = optimize(model, images(2, 9, 12), max_growth=None)
    save_pack(fast, pack := tmp_path / "model.pack")
    for each in (fast, load_pack(twin_of(model), pack)):
        for shape in [(2, 9, 12), (1, 30, 7), (3, 8, 8), (2, 1, 40)]:
            assert_served(each, model, images(*shape))
        assert coverage(each)["missed"] == {}
    with pytest.warns(MissWarning, match="more images than max_batch"):
        fast(images(5, 9, 12))


def test_a_pack_for_one_size_still_serves_symbolic_sizes(tmp_path):
    model, x = Residual(nn.Conv2d), images(2, 9, 12)
    save_pack(optimize(model, x), pack := tmp_path / "model.pack")
    compiled = torch.compile(model, backend="warptune", options={"pack": pack}, dynamic=True)
    compiled(x)
    assert_served(compiled, model, x)
    with pytest.warns(MissWarning, match="no kernel"):
        torch.testing.assert_close(compiled(x := images(2, 10, 14)), model(x), atol=5e-3, rtol=0)


def test_misses_at_several_sizes_ask_for_one_kernel(tmp_path, monkeypatch):
    model, pack = nn.Conv2d(4, 8, 3).half().eval(), tmp_path / "model.pack"
    save_pack(optimize(model, images(1, 5, 5)), pack)
    monkeypatch.setenv("WARPTUNE_RECORD", str(missed := tmp_path / "missed.json"))
    fast = load_pack(twin_of(model), pack)
    with pytest.warns(MissWarning):
        for side in (6, 7, 8):
            fast(images(1, side, side))
    assert [item["sizes"] for item in json.loads(missed.read_text())] == [[1], [49, 64]]

    target = tuner.Target(JobOptions(arch="cpu", trials=0), tuner.open_tuner)
    tune_listing(read_workloads(missed), (), source := tuner.TunerSource(Options(quiet=True), target))
    add_to_pack(pack, source.choices)
    assert_served(load_pack(twin_of(model), pack), model, images(2, 11, 3))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
def test_conv3d_runs_on_kernels_in_eager_and_is_listed(memory_format):
    stem = nn.Conv3d(3, 4, (1, 2, 2), (1, 2, 2))
    model = nn.Sequential(stem, nn.Conv3d(4, 8, 3, padding="same"), nn.BatchNorm3d(8), nn.SiLU())
    model = model.eval().to(torch.float16, memory_format=memory_format)
    x = torch.randn(2, 3, 3, 7, 8).to(torch.float16, memory_format=memory_format)
    assert_served(optimize(model, x), model, x)
    listed = [entry.workload for entry in warptune.workloads(model, x)]
    assert [(each.op, each.depth, each.kernel) for each in listed] == [
        ("conv3d", 3, (3, 3, 3)),
        ("conv3d", 3, (1, 2, 2)),
    ]


def test_a_kernel_for_any_size_reaches_max_batch_of_the_example():
    sides = dict.fromkeys(("batch", "height", "width"), Range(min=1, max=64))
    conv = Conv2d(**sides, in_channels=64, out_channels=64, kernel=1, dtype="float16")
    assert ConvKey(conv.for_any_size()).max_size(Options(max_batch=200), [56 * 56]) == 200 * 56 * 56
