import copy
import warnings

import pytest
import torch
from tests.torch.helpers import (
    OPTIONS,
    SPELLINGS,
    Mlp,
    assert_served,
    bottleneck,
    coverage,
    optimize,
    profiled,
    tokens,
)
from torch import nn
from torch._inductor.utils import run_and_get_code

from warptune.torch import MissWarning, compiled_report
from warptune_runtime.torch.dispatch.report import difference

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


def by_backend(model, example, **settings):
    return torch.compile(model, backend="warptune", options=OPTIONS, fullgraph=True, **settings)


def by_optimize(model, example, **settings):
    return torch.compile(optimize(model, example), fullgraph=True, **settings)


def traced_by_optimize(model, example):
    return torch.compile(optimize(model, example), backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("door", [by_backend, by_optimize])
def test_one_dynamic_graph_calls_fused_kernels_directly_at_any_size(door):
    model = Mlp()
    compiled = door(model, tokens(), dynamic=True)
    _, [code] = run_and_get_code(compiled, tokens())
    assert code.count("extern_kernels.warptune_") == 2 and "torch.ops.warptune.run.default(" not in code
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (tokens(2, 2), tokens(3, 7)):
            assert_served(compiled, model, x)
        model.up.weight.data.neg_()
        assert_served(compiled, model, x)
        with pytest.warns(MissWarning, match="max_rows"):
            out, left = profiled(compiled, x := tokens(3, 11))
    assert left == 2 and difference(out, model(x)) < 5e-3


@pytest.mark.parametrize("door", [by_backend, by_optimize])
def test_convolutions_are_fused_and_read_live_statistics(door):
    model, x = bottleneck()
    compiled = door(model, x, dynamic=None)
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x)
    model.mix[1].running_mean -= 1
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_served(compiled, model, torch.cat([x, x[:1]]))
        x = torch.cat([x] * 3)
        with pytest.warns(MissWarning, match="max_batch"):
            assert difference(compiled(x), model(x)) < 5e-3


@pytest.mark.parametrize("door", [by_backend, traced_by_optimize])
@pytest.mark.parametrize("body", SPELLINGS)
def test_a_linear_layer_is_found_however_it_is_written(door, body):
    model, x = Mlp(body), tokens()
    compiled = door(model, x)
    compiled(x)
    assert_served(compiled, model, x)


@pytest.mark.parametrize("door", [by_backend, traced_by_optimize])
@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_projects_on_our_kernels(door, batch_first):
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first).half().eval()
    x, padding = tokens(3, 3), torch.arange(3) > torch.tensor([[0], [1], [2]])
    compiled = door(model, x)
    compiled(x, src_key_padding_mask=padding)
    assert_served(compiled, model, x, src_key_padding_mask=padding)


def test_autocast_inside_a_graph_is_served():
    model, x = Mlp().float(), tokens().float()
    function = torch.autocast("cpu", torch.bfloat16)(lambda x: model(x))
    compiled = by_backend(function, x)
    compiled(x)
    assert_served(compiled, function, x)


def test_the_backend_reports():
    model, x, before = Mlp(), tokens(), compiled_report().coverage()["served"]
    compiled = by_backend(model, x)
    compiled(x)
    assert compiled_report().coverage()["served"] == before + 2
    swapped = {(each.name, each.workload.steps) for each in compiled_report().swapped}
    assert swapped >= {("up", ("bias", "gelu_tanh")), ("down", ("bias", "residual"))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trails": 1}, "trails: unknown field"),
        ({"dependent_launch": "never"}, "dependent_launch: must be true or false"),
        ({"strict": True, "max-autotune": False}, "max_rows"),
    ],
)
def test_the_backend_raises_for_a_wrong_option_and_for_a_strict_miss(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(Mlp(), backend="warptune", options=OPTIONS | options)(tokens(33))


class Lines(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv1d(1, 6, 5, stride=2, bias=False), nn.BatchNorm1d(6)
        self.inner = nn.Conv1d(6, 6, 3, padding="same", dilation=2, groups=3)
        self.head = nn.Conv1d(6, 4, 1)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        x = nn.functional.gelu(self.inner(x) + x)
        return self.head(x.mT.contiguous().mT).view(len(x), -1)


@pytest.mark.parametrize("door", [optimize, by_backend])
def test_a_conv1d_is_served_with_its_steps(door):
    model, x = Lines(), torch.randn(2, 1, 21)
    model(3 * x + 1)
    model, x = model.half().eval(), x.half()
    fast = door(model, x)
    for lines in (x, x[:1]):
        fast(lines)  # The backend tunes in a first call, and times PyTorch then.
        assert_served(fast, model, lines)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "gain", 3.0),
        lambda model: setattr(model, "up", Doubled(8, 8).half().eval()),
        lambda model: setattr(model.down, "bias", None),
        lambda model: model.drop.train(),
    ],
)
def test_a_compiled_copy_notices_a_change(change):
    model, x = Mlp(), tokens()
    fast = copy.deepcopy(optimize(model, x))
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    assert_served(compiled, model, x)
    for each in (model, fast):
        torch.manual_seed(1)
        change(each)
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        assert difference(compiled(x), model(x)) < 2e-2


def test_identical_blocks_compile_once():
    model = nn.Sequential(Mlp(), Mlp())
    fast = optimize(model, tokens())
    first, second = (torch.compile(block, backend="aot_eager", fullgraph=True) for block in fast)
    first(tokens())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_served(second, model[1], tokens())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_calls_the_kernels(strict):
    model = Mlp()
    fast = optimize(model, tokens())
    shapes = {"x": {0: torch.export.Dim("batch", max=10)}}
    program = torch.export.export(fast, (tokens(),), dynamic_shapes=shapes, strict=strict)
    assert_served(program.module(), model, tokens(5, 3))
    assert_served(fast, model, tokens())
    assert coverage(fast) == {"served": 8, "missed": {}}
