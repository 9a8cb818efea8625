"""Eager mode keeps Python's semantics where Dynamo's differ, and where a shortcut of ours could."""

import functools
import types

import numpy as np
import pytest
import torch
from tests.torch.frontends.test_state import pair
from tests.torch.helpers import OPTIONS, Mlp, assert_served, tokens
from torch import Tensor, nn
from torch.nn import functional

from warptune.torch import MissWarning
from warptune_runtime.torch.dispatch.report import difference

pytestmark = pytest.mark.filterwarnings("ignore::warptune.torch.MissWarning")

GOOD, BAD = torch.tensor([0]), torch.tensor([99])


def fusable(self, x):
    return self.down(self.act(self.up(x)).relu())


def model_of(body):
    model = Mlp(body)
    model.act, model.index, model.calls = nn.ReLU(), GOOD, 0
    return model


def is_fused(model):
    return any("relu" in each.workload.epilogue for each in model.warptune_report.decisions if each.workload)


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.ReLU, "forward"), (nn.ReLU, "__call__"), (torch, "relu"), (Tensor, "relu")]
)
def test_a_function_that_is_replaced_later_runs(monkeypatch, owner, name):
    fast, plain = pair(model_of(fusable), x := tokens())
    assert is_fused(fast)
    before = fast(x)
    monkeypatch.setattr(owner, name, lambda *args: -args[-1].abs() * 3)
    assert difference(fast(x), plain(x)) < 5e-3 < difference(before, plain(x))


def test_a_forward_that_is_replaced_after_compiling_runs(monkeypatch):
    fast, plain = pair(model_of(fusable), x := tokens())
    compiled = torch.compile(fast, backend="aot_eager")
    before = compiled(x)
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: 3 * functional.linear(x, layer.weight))
    assert difference(compiled(x), plain(x)) < 5e-3 < difference(before, plain(x))


def test_a_tensor_method_that_was_replaced_earlier_runs(monkeypatch):
    monkeypatch.setattr(Tensor, "relu", lambda x: x * 3)
    fast, plain = pair(Mlp(lambda self, x: self.up(x).relu()), x := tokens())
    assert difference(fast(x), plain(x)) < 5e-3


@pytest.mark.parametrize("on_class", [False, True])
def test_a_replaced_convolution_runs(monkeypatch, on_class):
    def tiled(self, x, weight, bias):
        return functional.conv2d(functional.pad(x, (1, 1, 1, 1), mode="circular"), weight, bias)

    fast, plain = pair(nn.Conv2d(8, 8, 3, padding=1).half(), x := torch.randn(1, 8, 4, 4).half())
    fast(x)
    for owner in [nn.Conv2d] if on_class else [fast, plain]:
        monkeypatch.setattr(owner, "_conv_forward", tiled if on_class else types.MethodType(tiled, owner))
    assert difference(fast(x), plain(x)) < 5e-3


def under_autocast(self, x):
    with torch.autocast("cpu", torch.float16):
        return fusable(self, x)[self.index]


def with_gradients(self, x):
    return fusable(self, x) + torch.enable_grad()(Tensor.__getitem__)(x, self.index)


def counting(self, x):
    self.calls += 1
    return fusable(self, x)[self.index]


def catching(self, x):
    y = fusable(self, x)
    try:
        return y[self.index]
    except IndexError:
        raise KeyError from None


@pytest.mark.parametrize("body", [under_autocast, with_gradients, counting, catching])
def test_an_error_leaves_what_python_leaves(body):
    def state_after_error(model):
        model(x)
        model.index, model.calls = BAD, 0
        with pytest.raises(LookupError) as error:
            model(x)
        return error.type, model.calls, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    fast, plain = pair(model_of(body), x := tokens())
    assert state_after_error(plain) == state_after_error(fast)


@functools.cache
def cached_noise():
    return torch.randn(8).half()


def numpy_noise():
    return torch.from_numpy(np.random.randn(8)).half()


@pytest.mark.parametrize("noise", [cached_noise, numpy_noise])
def test_caches_and_numpys_seed_are_kept_to(noise):
    def seeded(model):
        np.random.seed(0)
        return model(x)

    fast, plain = pair(model_of(lambda self, x: fusable(self, x) + noise()), x := tokens())
    assert difference(seeded(fast), seeded(plain)) < 5e-3


def test_a_traced_block_takes_a_nested_tensor():
    fast, plain = pair(model_of(fusable), x := tokens())
    fast(x)
    nested = torch.nested.nested_tensor([tokens(2), tokens(3)])
    assert difference(fast(nested).unbind(), plain(nested).unbind()) < 5e-3


def test_a_negated_view_keeps_its_sign():
    fast, plain = pair(nn.Linear(8, 8).half(), x := tokens())
    fast(x)
    assert difference(fast(torch._neg_view(x)), plain(-x)) < 5e-3


def test_the_backend_keeps_the_sign_of_a_negated_view():
    model, x = Mlp(), tokens()
    fast = torch.compile(model, backend="warptune", options=OPTIONS)
    fast(x)
    with pytest.warns(MissWarning, match="an input of its graph is a negated view"):
        assert torch.equal(fast(torch._neg_view(x)), model(-x))
    assert_served(fast, model, x)


def test_a_convolutions_result_is_no_view():
    fast, plain = pair(nn.Conv1d(8, 8, 3).half(), x := tokens(2, 8))
    for y in fast(x), fast(x):
        with torch.enable_grad():
            y += torch.ones((), requires_grad=True)
        assert difference(y.detach_(), plain(x) + 1) < 5e-3
