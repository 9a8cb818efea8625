import pytest
import torch
from tests.torch.helpers import OPTIONS, assert_served, coverage, optimize
from torch import nn
from torch._dynamo.utils import counters

from warptune.torch import compiled_report
from warptune.torch.timers import write_us

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::warptune.torch.MissWarning")]


def on_gpu(*layers):
    return nn.Sequential(*layers).to("cuda", torch.bfloat16).eval()


def drawn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nn.Conv2d(32, 48, 3, padding=1), [(2, 32, 11, 14), (3, 32, 17, 9), (2, 32, 8, 20)]),
        (nn.Conv3d(16, 24, 3, (1, 2, 2), 1), [(2, 16, 5, 9, 7), (3, 16, 4, 6, 11)]),
        (nn.Conv2d(3, 32, 4, 4), [(2, 3, 17, 22), (4, 3, 24, 16)]),
    ],
)
def test_one_graph_serves_every_size(layer, shapes):
    model, before = on_gpu(layer, nn.SiLU()), counters["stats"]["unique_graphs"]
    compiled = torch.compile(model, backend="warptune", options=OPTIONS | {"max_growth": 3}, dynamic=True)
    compiled(drawn(*shapes[0]))
    for shape in shapes:
        assert_served(compiled, model, drawn(*shape))
    assert counters["stats"]["unique_graphs"] == before + 1


def test_a_convolution_upsamples_and_gives_a_group_norm_its_statistics():
    model = on_gpu(nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64))
    compiled = torch.compile(model, backend="warptune", options=OPTIONS)
    compiled(x := drawn(1, 64, 12, 20))
    assert_served(compiled, model, x)
    assert "norm_groups=8 upsample=2" in str(compiled_report())
    assert write_us(2**20, x.device) > 0


def test_optimize_serves_a_size_that_no_example_had():
    model = on_gpu(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())
    fast = optimize(model, drawn(1, 32, 12, 14), max_batch=1, max_growth=2)
    assert_served(fast, model, drawn(1, 32, 19, 13))
    assert coverage(fast)["missed"] == {}
