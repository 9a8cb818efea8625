"""torchao's layers that quantise their input at each call."""

import warnings

import pytest
import torch
from tests.torch.helpers import OPTIONS, coverage, optimize, twin_of
from tests.torch.weights.w8a8 import DYNAMIC, Block, ao, dynamic_block, rounded
from torch import nn
from torch.nn import functional

import warptune
from warptune_runtime.torch import load_pack, save_pack
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.frontends.backend import compiled_choices, compiled_report

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


class Exact(nn.Module):
    """A layer of torchao's in float32, with each row of its input rounded."""

    def __init__(self, layer):
        super().__init__()
        self.codes, self.scale, self.bias = layer.weight.qdata, layer.weight.scale, layer.bias

    def forward(self, x):
        weight = self.codes.float() * self.scale
        return functional.linear(rounded(x, self.codes.dtype), weight, self.bias.float()).to(x.dtype)


def exact(model):
    twin = Block(32)
    twin.norm = model.norm
    for name, part in model.named_children():
        if isinstance(part, nn.Linear):
            setattr(twin, name, Exact(part))
    return twin


def tolerance(name):
    """A fused step rounds differently, which moves some codes of the next layer's input."""
    return 0.03 if name == "int8" else 0.1


@pytest.mark.parametrize("name", DYNAMIC)
def test_optimize_and_a_pack_take_them_over(name, tmp_path):
    if name == "fp8" and torch.__version__ < "2.14":
        pytest.skip("this PyTorch cannot scale fp8 by rows on a CPU, so torchao cannot run the example")
    model, x = dynamic_block(DYNAMIC[name])
    fast = optimize(model, x, max_rows=8, strict=True)
    assert difference(fast.q(x), Exact(model.q)(x)) < 4e-3
    assert difference(fast(x), exact(model)(x)) < tolerance(name)
    assert coverage(fast) == {"served": 7, "missed": {}}
    assert difference(fast(x), model(x)) < 2 * tolerance(name)
    packed = load_pack(twin_of(model), save_pack(fast, tmp_path / "model.pack"), strict=True)
    assert torch.equal(packed(x), fast(x))
    listed = {each: entry.workload for entry in warptune.workloads(model, x) for each in entry.names}
    assert listed["q"] == next(each for each in fast.warptune_report.swapped if each.name == "q").workload.at(
        6
    )


def negate_codes(model):
    codes = model.down.weight.qdata
    codes.copy_((-codes.float().clamp(min=-127)).to(codes.dtype))


def load_others(model):
    model.load_state_dict(dynamic_block(DYNAMIC["int8"])[0].state_dict())


def assign_others(model):
    model.load_state_dict(dynamic_block(DYNAMIC["fp8"])[0].state_dict(), assign=True)


@pytest.mark.parametrize("backend", [None, "aot_eager", "warptune"])
def test_any_change_to_the_weights_takes_effect(backend):
    model, x = dynamic_block(DYNAMIC["int8"])
    if backend != "warptune":
        warptune.torch.optimize(model, x, **OPTIONS, strict=True)
    options = {"options": OPTIONS | {"strict": True}} if backend == "warptune" else {}
    fast = torch.compile(model, backend=backend, fullgraph=True, **options) if backend else model
    # Only the backend can tune for weights of another type.
    changes = [negate_codes, lambda model: model.up.weight.scale.mul_(3), load_others]
    for change in changes + [assign_others] * (backend == "warptune"):
        before = fast(x)
        change(model)
        plain = exact(model)
        assert difference(before, plain(x)) > 0.3 and difference(fast(x), plain(x)) < 0.1


@pytest.mark.parametrize("name", DYNAMIC)
def test_the_backend_joins_them_and_pytorch_runs_the_sizes_beyond_max_rows(name):
    model, x = dynamic_block(DYNAMIC[name])
    compiled = torch.compile(model, backend="warptune", options=OPTIONS | {"max_rows": 8}, dynamic=True)
    assert difference(compiled(x), exact(model)(x)) < tolerance(name)
    kernels = [choice.kernel.workload for choice in compiled_choices(model)]
    assert {each.steps[-1] for each in kernels} >= {"gelu", "residual"}
    assert {each.steps[-1] for each in kernels if each.parts} == (
        {"bias", "swiglu"} if "-" not in name else set()
    )
    more = torch.cat([x, -x, 2 * x])
    too_large = "the call has more rows than max_rows"
    before = compiled_report().coverage()["missed"].get(too_large, 0)
    with warnings.catch_warnings(action="ignore", category=warptune.torch.MissWarning):
        assert difference(compiled(more), exact(model)(more)) < tolerance(name)
    assert compiled_report().coverage()["missed"][too_large] == before + 6


def test_a_compiled_models_pack_and_an_exported_program_serve_them(tmp_path):
    model, x = dynamic_block(DYNAMIC["fp8-tensor"])
    compiled = torch.compile(model, backend="warptune", options=OPTIONS)
    expected, path = compiled(x), tmp_path / "model.pack"
    options = {"pack": save_pack(compiled, path), "strict": True, "quiet": True}
    assert torch.equal(torch.compile(model, backend="warptune", options=options)(x), expected)
    fast = optimize(model, x)
    program = load_pack(torch.export.export(fast, (x,)), save_pack(fast, path), strict=True)
    assert difference(program(x), exact(model)(x)) < tolerance("fp8") and coverage(fast)["served"] >= 6


@pytest.mark.parametrize("setting", ["autocast", "freezing"])
def test_the_backend_serves_them_under_autocast_and_freezing(setting):
    model, x = dynamic_block(DYNAMIC["int8"])
    options = OPTIONS | {"strict": True, "freezing": setting == "freezing"}
    with torch.autocast("cpu", enabled=setting == "autocast"):
        assert difference(torch.compile(model, backend="warptune", options=options)(x), model(x)) < 0.06


def test_a_fused_layer_is_timed_beside_torchao():
    model, x = dynamic_block(DYNAMIC["int8"])
    fast = optimize(model, x, max_rows=8, min_speedup=1e6)
    assert all("speed of torchao" in each.reason for each in fast.warptune_report.decisions)
    with pytest.warns(warptune.torch.MissWarning, match="not faster"):
        assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType.ASYMMETRIC), "ASYMMETRIC"),
        (ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()), "scaled by PerTensor"),
        (ao.Float8DynamicActivationFloat8WeightConfig(activation_value_ub=2.0), "bounds the scales"),
        (ao.Float8DynamicActivationFloat8WeightConfig(activation_dtype=torch.float8_e5m2), "float8_e5m2"),
    ],
)
def test_other_arithmetic_stays_with_torchao_and_says_why(config, reason):
    model, x = dynamic_block(config)
    fast = optimize(model, x)
    assert [reason in each.reason for each in fast.warptune_report.decisions] == [True] * 6
    with pytest.warns(warptune.torch.MissWarning, match=reason):
        assert torch.equal(fast(x), model(x))
