"""A predicted kernel that fails its check serves no layer, however the model gets it."""

from dataclasses import replace

import pytest
import torch
from tests.client.unchecked import count_checks, near_miss, with_library
from tests.torch.helpers import OPTIONS, coverage, optimize, tokens, twin_of
from torch import nn

import warptune
from warptune.torch import MissError, MissWarning, PackError, save_pack, tuner
from warptune_runtime.kernel import Kernel
from warptune_runtime.torch import compiled_report, load_pack
from warptune_runtime.torch.pack.file import Pack, read_pack, write_pack
from warptune_runtime.torch.weights.linear import QuantisedLinear
from warptune_runtime.torch.weights.matrix import QuantisedWeights

FAILED = "its kernel failed its check"


def spoilt(kernel):
    """Only the first layer's kernel, which has 16 columns."""
    if kernel.workload.n != 16:
        return kernel
    return Kernel(with_library(kernel.bundle, warptune.tune(near_miss(kernel.workload), trials=0).bundle))


def spoil_pack(path):
    return write_pack(
        Pack([replace(each, kernel=spoilt(each.kernel)) for each in read_pack(path).choices]), path
    )


def assert_one_layer_missed(fast, model, counts):
    x = tokens()
    with pytest.warns(MissWarning, match=FAILED):
        torch.testing.assert_close(fast(x), model(x), atol=2e-3, rtol=2e-3)
    assert [count for reason, count in counts()["missed"].items() if FAILED in reason] == [1]


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 24)).half().eval()


@pytest.fixture
def spoilt_tuner(monkeypatch):
    fetch = tuner.fetch_kernel
    monkeypatch.setattr(tuner, "fetch_kernel", lambda *arguments: spoilt(fetch(*arguments)))


def test_optimize_checks_a_model_in_one_process(model, monkeypatch):
    checks = count_checks(monkeypatch)
    fast = optimize(model, tokens())
    fast(tokens())
    assert checks == [2] and coverage(fast) == {"served": 2, "missed": {}}


def test_optimize_leaves_the_layer_to_pytorch(model, spoilt_tuner):
    fast = optimize(model, tokens())
    assert [each.name for each in fast.warptune_report.swapped] == ["1"]
    assert_one_layer_missed(fast, model, fast.warptune_report.coverage)
    with pytest.raises(MissError, match=FAILED):
        optimize(model, tokens(), strict=True)(tokens())


def test_a_pack_leaves_the_layer_to_pytorch(model, tmp_path, monkeypatch):
    optimised = optimize(model, tokens())
    program = torch.export.export(optimised, (tokens(),))
    pack = spoil_pack(save_pack(optimised, tmp_path / "model.pack"))
    fast = load_pack(twin_of(model), pack)
    assert [FAILED in each.reason for each in fast.warptune_report.decisions] == [True, False]
    assert_one_layer_missed(fast, model, fast.warptune_report.coverage)

    compiled = torch.compile(model, backend="warptune", options={"pack": pack, "quiet": True})
    assert_one_layer_missed(compiled, model, compiled_report().coverage)

    # As in another process, which knows none of the routes that the program names.
    monkeypatch.setattr("warptune_runtime.torch.dispatch.custom_op._callees", {})
    monkeypatch.setattr("warptune_runtime.torch.dispatch.custom_op._finders", [])
    fast = load_pack(program, pack)
    assert_one_layer_missed(fast, model, fast.warptune_report.coverage)


def test_a_quantised_layer_is_an_error(tmp_path, request):
    def quantised():
        weights = QuantisedWeights("int8", None, torch.randint(-9, 9, (16, 8)).char(), torch.ones(16, 1))
        return nn.Sequential(QuantisedLinear(weights, None, torch.float16))

    pack = spoil_pack(
        save_pack(warptune.torch.optimize(quantised(), tokens(), **OPTIONS), tmp_path / "q.pack")
    )
    with pytest.raises(PackError, match=FAILED):
        load_pack(quantised(), pack)
    request.getfixturevalue("spoilt_tuner")
    with pytest.raises(warptune.TuningError, match=FAILED):
        warptune.torch.optimize(quantised(), tokens(), **OPTIONS)
