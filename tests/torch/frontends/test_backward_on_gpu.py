"""Training on a GPU, with every fusion. Gradients are compared with those of the same model in float64."""

import copy

import pytest
import torch
from tests.torch.frontends.test_backward import compiled
from torch import nn
from torch.nn import functional

from warptune.torch import compiled_report
from warptune_runtime.torch.dispatch.report import difference

pytestmark = pytest.mark.gpu


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(40, 72, 3, 2, 1, bias=False), nn.BatchNorm2d(72), nn.SiLU())
        self.up, self.gate, self.down = nn.Linear(72, 176), nn.Linear(72, 176), nn.Linear(176, 72)
        self.first, self.second = nn.Linear(72, 176), nn.Linear(176, 72)

    def forward(self, x):
        x = self.stem(x).flatten(2).mT
        x = self.second(functional.gelu(self.first(x)))
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def test_every_fusion_gives_the_gradients_of_float64_and_repeats_its_bits():
    model, x = Mixer().cuda(), torch.randn(3, 40, 29, 23, device="cuda", requires_grad=True)
    exact, dy = copy.deepcopy(model).double(), torch.randn(3, 180, 72, device="cuda").bfloat16()
    function = torch.autocast("cuda", torch.bfloat16)(compiled(model, max_rows=1024, strict=True))

    @torch.enable_grad()
    def step(function, model, x):
        out = function(x)
        return [out.detach(), *torch.autograd.grad(out, [x, *model.parameters()], dy.to(out.dtype))]

    found, expected = step(function, model, x), step(exact, exact, x.detach().double().requires_grad_())
    assert difference(list(model.buffers()), list(exact.buffers())) < 5e-3
    assert max(map(difference, found, expected)) < 2e-2
    assert all(all(map(torch.equal, found, step(function, model, x))) for _ in range(20))
    steps = {step for each in compiled_report().swapped for step in each.workload.steps}
    assert steps >= {"column_stats", "also_gelu", "gelu_grad", "swiglu_grad"}
