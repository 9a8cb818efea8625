"""Layers that torchao has quantised."""

import copy

import pytest
import torch
from tests.torch.helpers import OPTIONS, assert_served, coverage, optimize, profiled
from torch import nn
from torchao import quantization as ao

import warptune
from warptune_runtime.torch.dispatch.report import difference

ASYMMETRIC = {"granularity": ao.PerGroup(16), "mapping_type": ao.MappingType.ASYMMETRIC}


def quantised(config, dtype=torch.float16):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)).to(dtype).eval()
    ao.quantize_(model, config)
    return model, torch.randn(2, 3, 32, dtype=dtype)


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        (ao.Int8WeightOnlyConfig(), "int8"),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(16)), "int8 group=16"),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()), "int8"),
        (ao.IntxWeightOnlyConfig(torch.int4, granularity=ao.PerGroup(16)), "int4 group=16"),
        (ao.IntxWeightOnlyConfig(torch.int4, **ASYMMETRIC), "uint4 group=16"),
        (ao.IntxWeightOnlyConfig(torch.int8, **ASYMMETRIC), "uint8 group=16"),
    ],
)
def test_weight_only_layers_are_taken_over(config, weights):
    model, x = quantised(config)
    fast = optimize(model, x, max_rows=8, strict=True)
    out, left = profiled(fast, x)
    assert left == 0 and difference(out, model(x)) < 4e-3 and coverage(fast) == {"served": 2, "missed": {}}
    assert [f"weights={weights} bias" in str(each.workload) for each in fast.warptune_report.swapped] == [
        True
    ] * 2
    assert type(model[0]) is nn.Linear
    assert str(warptune.workloads(model, x)[0].workload).startswith(
        f"matmul 6x32x32 float16 weights={weights}"
    )


@pytest.mark.parametrize(
    ("config", "dtype", "options", "reason"),
    [
        (ao.Int8DynamicActivationIntxWeightConfig(), torch.float16, {}, "its activations too"),
        (ao.Int8WeightOnlyConfig(), torch.float32, {}, "activations are torch.float32"),
        (ao.IntxWeightOnlyConfig(granularity=ao.PerGroup(8)), torch.float16, {}, "group_size 8"),
        (ao.Int8WeightOnlyConfig(), torch.float16, {"min_speedup": 1e6}, "the speed of torchao"),
    ],
)
@pytest.mark.filterwarnings("ignore::warptune.torch.MissWarning")
def test_a_layer_that_stays_says_why(config, dtype, options, reason):
    model, x = quantised(config, dtype)
    fast = optimize(model, x, max_rows=8, **options)
    assert [reason in each.reason and not each.swapped for each in fast.warptune_report.decisions] == [
        True
    ] * 2
    assert torch.equal(fast(x), model(x)) and sum(coverage(fast)["missed"].values()) == 2


def load(model, other):
    model.load_state_dict(other.state_dict())


def assign(model, other):
    model.load_state_dict(other.state_dict(), assign=True)


def write_codes(model, other):
    model[0].weight.qdata.data.copy_(other[0].weight.qdata)


def write_scales(model, other):
    model[2].weight.scale.numpy()[:] *= 3


@pytest.mark.parametrize("change", [load, assign, write_codes, write_scales])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_change_to_torchaos_weights_takes_effect(change, mode):
    (model, x), (other, _) = (quantised(ao.Int8WeightOnlyConfig()) for _ in range(2))
    plain = copy.deepcopy(model)
    with mode():
        before = warptune.torch.optimize(model, x, **OPTIONS, strict=True)(x)
    for each in (model, plain):
        change(each, other)
    with mode():
        assert difference(before, plain(x)) > 0.1
        assert_served(model, plain, x)
    assert type(model.state_dict()["0.weight"]) is type(plain[0].weight)


def test_unchanged_weights_are_prepared_once(monkeypatch):
    model, x = quantised(ao.Int8WeightOnlyConfig())
    fast = optimize(model, x, strict=True)
    monkeypatch.delattr("warptune_runtime.torch.weights.torchao.linear_operands")
    assert difference(fast(x), fast(x)) == 0


def test_a_compiled_model_leaves_torchaos_weights_to_torchao_and_says_so():
    model, x = quantised(ao.Int8WeightOnlyConfig())
    compiled = torch.compile(optimize(model, x), backend="aot_eager", fullgraph=True)
    with pytest.warns(warptune.torch.MissWarning, match="Int8Tensor"):
        compiled(x)
    model[0].weight.qdata.neg_()
    assert difference(compiled(x), model(x)) < 1e-3
