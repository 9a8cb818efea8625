import itertools
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
from tests.torch import networks
from tests.torch.helpers import OPTIONS, assert_served, coverage, optimize, twin_of
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import warptune
from warptune.torch import MissWarning, tuner
from warptune_runtime.reference.results import expected
from warptune_runtime.torch import load_pack, save_pack
from warptune_runtime.torch.dispatch.custom_op import OpRunner
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.ops.base import NoPlanError
from warptune_runtime.torch.ops.conv_transpose import ConvTranspose

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


def by_backend(model, example, **settings):
    compiled = torch.compile(model, backend="warptune", options=OPTIONS, fullgraph=True, **settings)
    compiled(example)
    return compiled


def launches(model, x, freezing=True):
    """In order, a K for each of our kernels and an i for each of Inductor's; and the compiled model."""
    compiled = torch.compile(model, backend="warptune", options=OPTIONS, fullgraph=True)
    with torch._inductor.config.patch(freezing=freezing):
        _, [code] = run_and_get_code(compiled, x)
    calls = re.findall(r"^ +(extern_kernels.warptune|cpp_fused)", code, re.MULTILINE)
    return "".join("i" if call == "cpp_fused" else "K" for call in calls), compiled


def assert_same(fast, model, x):
    assert_served(fast, model, x)
    for got, want in zip(tree_leaves(fast(x)), tree_leaves(model(x)), strict=True):
        assert strides(got) == strides(want)


def strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def settled(model, *shape, memory_format=torch.contiguous_format):
    """In float16, with statistics that are not the identity, and an input."""
    model(torch.randn(shape) * 3 + 1)
    x = torch.randn(shape).to(torch.float16, memory_format=memory_format)
    return model.eval().to(torch.float16, memory_format=memory_format), x


@pytest.mark.parametrize(
    ("memory_format", "freezing", "expected"),
    [
        (torch.contiguous_format, True, "iKiKKKKKKKiK"),
        (torch.contiguous_format, False, "iKiKiKKKKiKKiK"),
        (torch.channels_last, False, "KiKKKKKKKiK"),
    ],
    ids=str,
)
def test_no_activation_is_copied_inside_a_resnet(memory_format, freezing, expected):
    """Inductor has the input, the two pools and, unless they are frozen, the 3x3 filters."""
    model, x = settled(networks.resnet((2,), 16), 2, 3, 16, 16, memory_format=memory_format)
    found, compiled = launches(model, x, freezing)
    assert found == expected
    if not freezing:
        model[3].mix[0].weight.data.neg_()
    assert_same(compiled, model, x)


@torch.library.custom_op("tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


class Onlookers(nn.Module):
    """Each result goes on to another convolution, and to something that its strides matter to."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        returned = self.conv(x)
        viewed = self.conv(returned)
        addressed = self.conv(viewed)
        handed = self.conv(addressed)
        written = self.conv(handed)
        written.permute(1, 0, 2, 3)[1].mul_(3)
        mixed = x.contiguous(memory_format=torch.channels_last) + self.conv(written)
        return (
            returned, viewed.view(x.size(0), 4, -1),
            (addressed * 2).flatten(1).as_strided((5, 3), (7, 2)) + 1,
            in_memory_order(handed), mixed, mixed.permute(0, 2, 3, 1).view(-1, 4),
            functional.max_pool2d(written, 2),
        )  # fmt: skip


@pytest.mark.parametrize(("freezing", "dynamic"), [(True, False), (False, True)])
def test_whatever_can_see_strides_gets_those_of_pytorch(freezing, dynamic):
    model, x = settled(Onlookers(), 2, 4, 6, 5)
    with torch._inductor.config.patch(freezing=freezing):
        compiled = by_backend(model, x, dynamic=dynamic)
    assert_same(compiled, model, x)
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(compiled, model, torch.cat([x, x[:1]]))


class WhisperStem(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(10, 16, 3, padding=1), nn.Conv1d(16, 16, 3, 2, 1)
        self.positions, self.out = nn.Parameter(torch.randn(12, 16)), nn.Linear(16, 16)

    def forward(self, x):
        x = functional.gelu(self.second(functional.gelu(self.first(x))))
        return self.out(x.permute(0, 2, 1) + self.positions)


def test_lines_stay_channels_last_between_convolutions():
    model, x = settled(WhisperStem(), 2, 10, 24)
    found, compiled = launches(model, x)
    assert found == "iKKiK"
    assert_same(compiled, model, x)


class OnPyTorch(OpRunner):
    def __init__(self, key):
        super().__init__(key, None)

    def __call__(self, inputs, shape):
        return self._key.fallback(inputs)


def test_the_workload_is_the_transposed_convolution_for_every_small_geometry():
    count = 0
    for size, kernel, stride, padding, extra, dilation in itertools.product(
        (1, 4), range(1, 5), *[range(4)] * 3, (1, 2)
    ):
        x, weight, bias = [
            torch.randint(-4, 5, each).half() for each in ((2, 4, size, 3), (4, 3, kernel, 3), (6,))
        ]
        geometry = (stride, 2), (padding, 1), (extra, 1), 2, (dilation, 1)
        try:
            plans = (call := ConvTranspose(x, weight, bias, *geometry)).plans()
        except NoPlanError:
            continue
        key, wanted = (
            plans[0].key,
            functional.conv_transpose2d(x.double(), weight.double(), bias.double(), *geometry),
        )
        values, _ = expected(key.workload.with_span(1, 2), [each.numpy() for each in (x, weight, bias)])
        assert torch.equal(torch.from_numpy(values), wanted)
        assert torch.equal(key.fallback([x.double(), weight.double(), bias.double()]), wanted)
        if dilation == 1:
            assert torch.equal(plans[-1].run(call, OnPyTorch(plans[-1].key)), wanted.half())
        count += 1
    assert count > 200


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.odd = (
            nn.ConvTranspose2d(4, 6, 4, 2, 1, bias=False),
            nn.ConvTranspose2d(6, 4, 3, 2, 1, groups=2),
        )
        self.norm, self.line = nn.BatchNorm2d(6), nn.ConvTranspose1d(4, 2, 8, 4, 2, dilation=3)

    def forward(self, x):
        images = self.odd(self.norm(self.even(x)).relu(), output_size=(12, 7))
        return images, self.line(images.flatten(2))


@pytest.mark.parametrize("door", [optimize, by_backend])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_transposed_convolutions_are_served(door, memory_format):
    model, x = settled(Decoder(), 2, 4, 3, 2, memory_format=memory_format)
    fast = door(model, x)
    model.even.weight.data.neg_()
    assert_same(fast, model, x)


def test_a_transposed_convolution_takes_the_steps_after_it():
    model, x = settled(Decoder(), 2, 4, 3, 2)
    assert ("batch_norm", "relu") in {
        each.workload.steps for each in optimize(model, x).warptune_report.swapped
    }


def test_an_infinity_reaches_only_the_pixels_under_a_transposed_filter():
    model, x = settled(nn.ConvTranspose2d(2, 3, 3, 2, 1, 1), 1, 2, 5, 5)
    fast = optimize(twin_of(model), x)
    x[0, 0, 2, 2] = torch.inf
    out = fast(x)
    assert coverage(fast)["served"] and not out.isnan().any()
    assert torch.equal(out.isinf(), model(x).isinf()) and out.isinf().sum() == 3 * 9


def test_a_unet_runs_no_other_kernel_for_its_transposed_layers():
    model, x = settled(networks.UNet(16, 1), 2, 3, 8, 8)
    found, compiled = launches(model, x)
    # The input, the pool, the concatenation and the output.
    assert found == "iKKiKKKiKKKi"
    assert_same(compiled, model, x)


@pytest.mark.parametrize(
    ("layer", "shape", "reason"),
    [
        (nn.ConvTranspose2d(2, 2, 3, output_padding=1, dilation=2), (1, 2, 3, 3), "output padding"),
        (nn.ConvTranspose1d(2, 2, 3), (2, 5), "no batch axis"),
    ],
)
def test_a_transposed_convolution_is_declined_by_name(layer, shape, reason):
    model, x = layer.half().eval(), torch.randn(shape).half()
    fast = optimize(model, x)
    assert reason in str(fast.warptune_report)
    with pytest.warns(MissWarning, match=reason):
        assert torch.equal(fast(x), model(x))


def test_a_transposed_convolution_is_listed_as_the_workload_that_serves_it():
    model, x = settled(Decoder(), 2, 4, 3, 2)
    listing = warptune.workloads(model, x)
    assert {each.names[0]: str(each.workload) for each in listing}["even"] == (
        "conv2d_dgrad 2x6x4 6->4 float16 kernel=4 stride=2 padding=1 layout=nchw"
    )
    assert not listing.skipped and not listing.differences


def layouts(fast):
    return {getattr(each.workload, "layout", None) for each in fast.warptune_report.swapped}


def copied_shapes(function, x):
    with torch.profiler.profile(record_shapes=True) as profile:
        function(x)
    return [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]


def test_optimize_keeps_a_default_layout_resnet_channels_last():
    model, x = settled(networks.resnet((2,), 4), 5, 3, 16, 16)
    fast = optimize(model, x, max_batch=5)
    assert layouts(fast) == {"nhwc", None}
    model[3].mix[0].weight.data.neg_()
    assert_same(pickle.loads(pickle.dumps(fast)), model, x[:2])
    images = [shape for shape in copied_shapes(fast, x) if shape[:1] == [5] and shape[2:] > [1, 1]]
    # The input, with the kernel's order of axes, and on a CPU the last pool's own conversion to float32.
    assert images == [[5, 16, 16, 3], [5, 16, 4, 4]]
    assert_same(fast, model, x.to(memory_format=torch.channels_last))
    assert_same(fast[3], model[3], model[:3](x))
    assert coverage(fast)["missed"] == {}


@pytest.mark.parametrize(
    ("build", "shape"),
    [(Onlookers, (2, 4, 6, 5)), (WhisperStem, (2, 10, 24)), (lambda: networks.UNet(4, 1), (2, 3, 8, 8))],
    ids=["onlookers", "whisper", "unet"],
)
def test_optimize_gives_the_strides_of_pytorch_to_whatever_can_see_them(build, shape):
    model, x = settled(build(), *shape)
    fast = optimize(model, x)
    assert "nhwc" in layouts(fast)
    assert_same(fast, model, x)
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    compiled(x)
    assert_same(compiled, model, x)


class Aliases(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        first = self.conv(x)
        other = functional.max_pool2d(self.conv(first), 1)
        same = functional.relu(first, inplace=True)
        flat = same.view(same.size(0), -1)
        first += other
        flat[:, :7].zero_()
        pooled = functional.adaptive_avg_pool2d(other, 1)
        return (
            self.conv(first),
            flat,
            functional.interpolate(pooled.detach(), other.shape[2:]),
            other.stride(),
        )


def test_a_write_reaches_every_alias_of_a_convolutions_result():
    model, x = settled(Aliases(), 2, 4, 6, 5)
    fast = optimize(model, x)
    assert_same(lambda x: fast(x)[:3], lambda x: model(x)[:3], x)
    assert fast(x)[3] == model(x)[3]


def test_a_hook_and_a_module_that_stores_its_input_still_see_the_default_layout():
    seen = []

    class Recorder(nn.Module):
        def forward(self, x):
            seen.append(x)
            return x

    pairs = [nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 1)) for _ in range(2)]
    model, x = settled(nn.Sequential(pairs[0], Recorder(), pairs[1]), 2, 4, 3, 3)
    fast = optimize(model, x)
    seen.clear()
    fast(x)
    fast[0].register_forward_hook(lambda module, args, out: seen.append(out))
    assert difference(fast(x), model(x)) < 5e-3
    assert [each.stride() for each in seen] == [(36, 9, 3, 1)] * 4
    assert coverage(fast) == {"served": 8, "missed": {}}


def test_a_lone_default_layout_layer_is_judged_in_that_layout(monkeypatch):
    """A record's vendor time is of cuDNN on channels-last tensors."""
    fetch = tuner.fetch_kernel

    def with_vendor_time(*args):
        kernel = fetch(*args)
        for bucket in kernel.record.buckets:
            vars(bucket)["vendor"] = SimpleNamespace(speedup=2.0, library="cuDNN")
        return kernel

    monkeypatch.setattr(tuner, "fetch_kernel", with_vendor_time)
    for memory_format, rival in ((torch.contiguous_format, "PyTorch"), (torch.channels_last, "cuDNN")):
        model, x = settled(nn.Conv2d(4, 4, 3), 2, 4, 6, 5, memory_format=memory_format)
        [decision] = optimize(model, x).warptune_report.swapped
        assert f"the speed of {rival}" in decision.reason


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 16, (4, 2), (4, 2))

    def forward(self, x):
        return self.embed(x).flatten(2).mT + 1


def test_patches_are_copied_once_and_their_filter_not_at_all():
    model, x = settled(Patches(), 2, 3, 9, 7)
    found, compiled = launches(model, x, freezing=False)
    assert found == "iKi"
    assert "2x2x3 24->16 float16 kernel=1" in str(warptune.torch.compiled_report())
    assert_same(compiled, model, x)


@pytest.mark.parametrize("channels", [5, 24, 96])
def test_a_filter_is_copied_rightly_whatever_its_channels(channels):
    model, x = settled(nn.Conv2d(channels, 3, (3, 2)), 2, channels, 5, 4)
    assert_same(by_backend(model, x), model, x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.first(x)
        return x + self.second(x + self.second(x))


def test_a_sum_in_a_held_value_stays_held():
    model, x = settled(Residual(), 3, 4, 6, 5)
    fast = optimize(model, x)
    assert_same(fast, model, x)
    assert copied_shapes(fast, x) == [[3, 6, 5, 4], [3, 4, 6, 5]]


def test_a_pack_keeps_a_unet_channels_last(tmp_path):
    model, x = settled(networks.UNet(4, 1), 2, 3, 8, 8)
    save_pack(optimize(model, x), tmp_path / "unet.pack")
    assert_same(load_pack(twin_of(model), tmp_path / "unet.pack"), model, x)


def test_a_later_hook_sees_the_default_layout_and_costs_no_kernel():
    model, x = settled(networks.resnet((2,), 4), 2, 3, 16, 16)
    fast, seen = optimize(model, x), []
    fast[3].register_forward_hook(lambda module, args, out: seen.append(out.is_contiguous()))
    assert difference(fast(x), model(x)) < 2e-2
    assert seen == [True] and coverage(fast) == {"served": 9, "missed": {}}
