"""A router's `topk` as a sort."""

import pytest
import torch
from tests.torch.helpers import OPTIONS, moe_model

from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.passes import routers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("experts", [8, 60, 128, 300])
@pytest.mark.parametrize(("dim", "largest"), [(-1, True), (0, False)])
def test_sorting_gives_what_topk_does(device, experts, dim, largest):
    order = torch.rand(5, experts, generator=torch.Generator().manual_seed(0)).argsort()
    scores = order.float().movedim(1, dim).to(device)
    scores[1, 1], scores[2, 2], scores[3, 3] = torch.nan, torch.inf, -torch.inf
    function = routers.top_by_sorting if device == "cpu" else torch.compile(routers.top_by_sorting)
    found, expected = function(scores, 4, dim, largest), scores.topk(4, dim, largest)
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=0, atol=0, equal_nan=True)
    assert all(each.is_contiguous() for each in found)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 128), (1, 8), (4096, 60)])
def test_ties_go_to_the_same_experts(shape):
    scores = torch.randint(9, shape, generator=torch.Generator().manual_seed(0)).float().cuda()
    found = torch.compile(routers.top_by_sorting, dynamic=False)(scores, 6)[1]
    assert torch.equal(found.sort().values, scores.topk(6).indices.sort().values)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_a_models_router_sorts(kind, monkeypatch, without_inductor):
    monkeypatch.setattr(routers, "_DEVICE", "cpu")
    model, ids = moe_model(kind), torch.arange(1, 7)[None]
    compiled = torch.compile(model, backend="warptune", options=OPTIONS)
    compiled(ids)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        logits = compiled(ids).logits
    calls = [each.name for each in profile.events() if getattr(each.cpu_parent, "name", "") != "aten::sort"]
    # DeepSeek-V3 first ranks groups of experts, twice.
    assert (calls.count("aten::sort"), calls.count("aten::topk")) == (1, 2 * (kind == "deepseek_v3"))
    assert difference(logits, model(ids).logits) < 2e-2
