"""An optimised model computes what the plain one would compute now, and counts what PyTorch runs."""

import copy
import pickle
import types
import warnings

import peft
import pytest
import torch
import transformers
from tests.torch.frontends.test_transformers import ids, llama
from tests.torch.helpers import OPTIONS, Mlp, assert_served, coverage, moe_model, profiled, tokens
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import warptune.torch
from warptune.torch import MissError, MissWarning
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.frontends import patches
from warptune_runtime.torch.frontends.eager import tables_of
from warptune_runtime.torch.weights.linear import QuantisedLinear
from warptune_runtime.torch.weights.matrix import QuantisedWeights

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


def pair(model, x, **options):
    """The model, optimised in place, and a plain copy."""
    plain = copy.deepcopy(model).eval()
    assert warptune.torch.optimize(model, x, **OPTIONS | options) is model
    return model, plain


def switched(self, x):
    y = self.up(x).relu()
    return y if self.config.off else y + self.down(x) * self.config.gains[0]


def patch_method(model, monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: functional.linear(x, self.weight) * 3)


def patch_function(model, monkeypatch):
    monkeypatch.setattr(functional, "linear", lambda x, weight, bias: x @ weight)


def hook_every_module(model, monkeypatch):
    monkeypatch.setitem(nn.modules.module._global_forward_hooks, -1, lambda layer, inputs, out: out + 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: setattr(model.config, "off", True),
        lambda model, _: model.config.gains.insert(0, 4.0),
        lambda model, _: setattr(model.up.weight, "data", model.up.weight.data.t()),
        lambda model, _: setattr(model.up, "bias", None),
        lambda model, _: setattr(model, "body", lambda self, x: self.up(x)),
        lambda model, _: model.up.register_forward_hook(lambda layer, inputs, out: print(end="") or -out),
        patch_method,
        patch_function,
        hook_every_module,
    ],
)
def test_a_fused_block_follows_any_change(change, monkeypatch):
    model, x = Mlp(switched), tokens()
    model.config = types.SimpleNamespace(off=False, gains=[1.0])
    model, plain = pair(model, x)
    before = model(x)
    for each in (model, plain):
        change(each, monkeypatch)
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        assert difference(model(x), plain(x)) < 5e-3 < difference(before, plain(x))


def test_code_that_asks_whether_it_is_compiled_is_told_no():
    model, plain = pair(Mlp(lambda self, x: self.up(x).relu() + torch.compiler.is_compiling()), tokens())
    assert_served(model, plain, tokens())


def test_a_function_mode_still_sees_the_layers():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (
                func(*args, **kwargs or {}) * 2 if func is functional.linear else func(*args, **kwargs or {})
            )

    model, plain = pair(Mlp(), x := tokens())
    with Doubling():
        assert difference(model(x), plain(x)) < 5e-3


def test_a_shallow_copy_has_its_own_attributes():
    model, plain = pair(Mlp(), x := tokens())
    copies = copy.copy(model), copy.copy(plain)
    for each in copies:
        each.gain = 3.0
    assert_served(*copies, x)
    assert_served(model, plain, x)


def test_an_adapter_is_counted_and_can_be_merged_and_unloaded():
    model, plain = pair(llama(), x := ids(1, 5))
    adapted = []
    for each in (model, plain):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=3, target_modules=["q_proj", "gate_proj"], init_lora_weights=False)
        adapted.append(peft.get_peft_model(each, config).eval())
    with pytest.warns(MissWarning):
        out, left = profiled(adapted[0], x)
    assert difference(out.logits, adapted[1](x).logits) < 1e-2
    assert left == 8 == sum(coverage(model)["missed"].values()) and coverage(model)["served"] == 15
    for step in ("merge_adapter", "unload"):
        for each in adapted:
            getattr(each, step)()
        assert_served(model, plain, x)


def test_weights_that_are_assigned_are_used():
    model, plain = pair(llama(), x := ids(1, 5), strict=True)
    weights = llama().state_dict()
    for each in (model, plain):
        each.load_state_dict(weights, assign=True)
    assert_served(model, plain, x)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("kind", "change"),
    [("qwen3_moe", {"act_fn": nn.Tanh()}), ("gpt_oss", {"limit": 0.5}), ("gpt_oss", {"alpha": 0.1})],
)
def test_a_changed_gate_of_experts_takes_effect(kind, change, is_compiled):
    model, plain = pair(
        moe_model(kind, torch.bfloat16).model.layers[0].mlp, x := 4 * torch.randn(1, 5, 32).bfloat16()
    )
    run = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True) if is_compiled else model
    run(x)
    assert coverage(model) == {"served": 2, "missed": {}}
    for each in (model, plain):
        for name, value in change.items():
            setattr(each.experts, name, value)
    with pytest.warns(MissWarning, match="the gate of its experts"):
        assert difference(run(x), plain(x)) < 2e-2


def test_a_forward_that_was_set_on_a_module_runs_on_that_module():
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))
    block.forward = lambda x, inner=block.forward: inner(x)
    model = warptune.torch.optimize(nn.Sequential(block).half(), x := tokens(), **OPTIONS)
    assert torch.equal(model(x), block[0](x)) and coverage(model) == {"served": 2, "missed": {}}


def test_a_model_is_optimised_again_after_its_forward_was_wrapped():
    model, plain = pair(Mlp(), x := tokens())
    for each in (model, plain):
        each.up.forward = lambda x, inner=each.up.forward: 2 * inner(x)
    warptune.torch.optimize(model, x, **OPTIONS, strict=True)
    assert_served(model, plain, x)
    assert coverage(model) == {"served": 4, "missed": {}}


def test_a_failure_leaves_the_model_as_it_was():
    model, plain = pair(Mlp(), x := tokens())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        warptune.torch.optimize(model, torch.randn(2, 5).half(), **OPTIONS)
    assert_served(model, plain, x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        warptune.torch.optimize(plain.train(), torch.randn(2, 5).half(), **OPTIONS)
    assert plain.training and "forward" not in vars(plain) and coverage(model)["served"] == 4


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="aot_eager")
    return model


def compile_in_place(model):
    model.compile(backend="aot_eager")
    return model


@pytest.mark.parametrize(
    "compile_", [compile_forward, compile_in_place, lambda model: torch.compile(model, backend="aot_eager")]
)
def test_a_model_that_is_compiled_already_gets_the_kernels(compile_):
    plain, x = Mlp(), tokens()
    model = compile_(copy.deepcopy(plain))
    model(x)
    warptune.torch.optimize(model, x, **OPTIONS, strict=True)(x)
    assert_served(model, plain, x)
    assert coverage(model) == {"served": 6, "missed": {}}


def test_decoding_that_was_compiled_beforehand_gets_the_kernels():
    settings = transformers.CompileConfig(backend="eager", mode=None)
    settings._compile_all_devices = True  # As transformers does by itself on a GPU.
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "cache_implementation": "static",
        "compile_config": settings,
    }
    expected = (model := llama()).generate(x := ids(1, 5), **options)
    warptune.torch.optimize(model, x, **OPTIONS, strict=True)
    assert torch.equal(model.generate(x, **options), expected) and coverage(model) == {
        "served": 60,
        "missed": {},
    }


def test_a_model_with_graph_breaks_is_served_when_compiled():
    def body(self, x):
        y = x @ self.up.weight.T
        torch._dynamo.graph_break()
        return self.down(y)

    model, plain = pair(nn.Sequential(Mlp(body), Mlp()), x := tokens(), strict=True)
    compiled = torch.compile(model, backend="aot_eager")
    compiled(x)
    assert_served(compiled, plain, x)
    assert coverage(model) == {"served": 12, "missed": {}}


@pytest.mark.parametrize(
    ("layer", "shapes", "name"),
    [
        (nn.ConvTranspose3d(2, 2, 1), [(1, 2, 2, 2, 2)], "conv_transpose3d"),
        (nn.LSTM(8, 8), [(3, 1, 8)], "lstm"),
        (nn.GRUCell(8, 8), [(3, 8)], "gru_cell"),
        (nn.Bilinear(8, 8, 8), [(3, 8), (3, 8)], "bilinear"),
    ],
)
@pytest.mark.parametrize("door", ["eager", "backend"])
def test_a_kind_of_layer_that_has_no_kernel_is_a_miss(layer, shapes, name, door):
    inputs, reason = tuple(map(torch.randn, shapes)), f"no kernel computes {name} as it is called here"
    if door == "eager":
        model, _ = pair(copy.deepcopy(layer), inputs)
        report = model.warptune_report
    else:
        model, report = (
            torch.compile(layer, backend="warptune", options=OPTIONS),
            warptune.torch.compiled_report(),
        )
    before = report.coverage()["missed"].get(reason, 0)
    with torch._dynamo.config.patch(allow_rnn=True), warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            assert difference(model(*inputs), layer(*inputs)) < 1e-5
    assert report.coverage()["missed"][reason] == before + 3


def test_a_layer_that_is_added_later_is_served_or_is_a_miss():
    model, plain = pair(Mlp(), x := tokens(), strict=True)
    model.down = plain.down = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).half().eval()
    assert_served(model, plain, x)
    model.down = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8)).half().eval()
    with pytest.raises(MissError, match="6x24x8"):
        model(x)


class Tagged(nn.Parameter):
    pass


class Watching(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})


@pytest.mark.parametrize("kind", [Tagged, Watching])
def test_a_subclass_of_parameter_is_served(kind):
    plain, model = Mlp(), Mlp()
    for name in ("up", "down"):
        layer = model.get_submodule(name)
        layer.weight, layer.bias = (kind(each.data) for each in plain.get_submodule(name).parameters())
    assert_served(warptune.torch.optimize(model, x := tokens(), **OPTIONS, strict=True), plain, x)
    if kind is Tagged:
        compiled = torch.compile(model, backend="warptune", options=OPTIONS | {"strict": True})
        compiled(x)
        assert_served(compiled, plain, x)


@pytest.mark.parametrize("width", [8, 5])
def test_batch_invariance_holds_beyond_max_rows(width):
    model = nn.Sequential(nn.Linear(200, width), nn.ReLU()).half()
    x = torch.randn(101, 200).half()
    warptune.torch.optimize(model, x[:4], **OPTIONS | {"max_rows": 9}, batch_invariant=True, strict=True)
    assert torch.equal(model(x), torch.cat([model(row[None]) for row in x]))


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "a copy"])
def test_a_layer_that_is_added_later_is_counted_outside_every_forward(duplicate):
    x, model = tokens(), nn.Sequential(nn.Sequential(nn.Linear(8, 8))).half()
    model = duplicate(pair(model, x, strict=True)[0])
    head = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).half().eval()
    expected, model[0].head = head[0](x), head
    assert difference(head[0](x), expected) < 5e-3
    assert coverage(model) == {"served": 1, "missed": {}}
    with pytest.raises(MissError, match=r"0\.head\.1 \(matmul 6x3x8"):
        head[1](x)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_with_joined_weights_is_a_layer(axis):
    def joined(self, x):
        weight = torch.cat([self.up.weight, self.down.weight], dim=axis)
        return x @ (weight if axis else weight.T)

    model, plain = pair(Mlp(), tokens(), strict=True)
    model.body = plain.body = joined
    with pytest.raises(MissError, match="matmul 6x16x8"):
        model(tokens())
    assert_served(warptune.torch.optimize(model, tokens(), **OPTIONS), plain, tokens())


def test_a_compiled_model_runs_a_forward_that_its_class_gained_after_optimize(monkeypatch):
    model, plain = pair(Mlp(), x := tokens())
    monkeypatch.setattr(
        nn.Linear, "forward", lambda self, x: 3 * functional.linear(x, self.weight, self.bias)
    )
    assert difference(torch.compile(model, backend="aot_eager", fullgraph=True)(x), plain(x)) < 5e-3


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.qint8, "linear_dynamic"), (torch.float16, "linear_dynamic_fp16")]
)
def test_a_layer_from_quantize_dynamic_is_a_miss(dtype, name, is_compiled):
    x, reason = torch.randn(3, 8), f"no kernel computes {name} as it is called here"
    with warnings.catch_warnings(action="ignore"):
        layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
        model, plain = pair(torch.ao.quantization.quantize_dynamic(layers, dtype=dtype), x)
    assert [each.reason for each in model.warptune_report.decisions] == [reason] * 2
    run = torch.compile(model, backend="warptune", options=OPTIONS) if is_compiled else model
    with pytest.warns(MissWarning, match=reason):
        for _ in range(3):
            assert torch.equal(run(x), plain(x))
    assert coverage(model) == {"served": 0, "missed": {reason: 6}}


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("body", [None, lambda self, x: self.up(x)], ids=["fused", "alone"])
def test_an_attribute_that_hides_a_parameter_is_used(body, name):
    model, plain = pair(Mlp(body), x := tokens())
    assert_served(model, plain, x)
    for each in (model, plain):
        object.__setattr__(each.up, name, getattr(each.up, name) + 1)
    assert_served(model, plain, x)


class WithProperty(nn.Linear):
    weight = property(lambda self: 2 * nn.Module.__getattr__(self, "weight"))


class WithGetattr(nn.Linear):
    def __getattr__(self, name):
        return 2 * super().__getattr__(name) if name == "bias" else super().__getattr__(name)


@pytest.mark.parametrize("kind", [WithProperty, WithGetattr])
def test_a_class_that_computes_its_parameters_is_obeyed(kind):
    layer = nn.Linear(8, 8).half()
    layer.__class__ = kind
    model, plain = pair(layer, x := tokens())
    assert_served(model, plain, x)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


def quantised():
    weights = QuantisedWeights("int8", None, torch.randint(-9, 9, (8, 8)).char(), torch.ones(8, 1))
    return QuantisedLinear(weights, None, torch.float16)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize(("make", "layers"), [(Mlp, 2), (quantised, 1)])
def test_a_copy_of_a_part_counts_in_the_model_that_it_joins(make, layers, duplicate):
    """peft's `modules_to_save` puts such a copy in place of a classifier."""
    model, _ = pair(nn.Sequential(make()), x := tokens(), strict=True)
    model.append(duplicate(model[0]))
    assert torch.equal(model[1](x), model[0](x))
    assert coverage(model) == {"served": 2 * layers, "missed": {}}
    assert len(tables_of(model)) == 1


def test_a_model_that_was_optimised_by_itself_keeps_its_kernels_and_counts():
    x = tokens()
    (model, _), (other, _) = pair(Mlp(), x), pair(nn.Sequential(nn.Linear(8, 3)).half(), x, strict=True)
    model.head, model.average = other[0], copy.deepcopy(model)
    model.head(x), model.average(x)
    assert [coverage(each)["served"] for each in (model, other, model.average)] == [0, 1, 2]


def test_a_product_with_a_buffer_that_is_added_later_is_a_miss():
    model, _ = pair(Mlp(), x := tokens(), strict=True)
    projection = Mlp(lambda self, x: x @ self.basis)
    projection.basis = nn.Buffer(torch.ones(8, 40).half())
    model.down = projection
    with pytest.raises(MissError, match="6x40x8"):
        model(x)


def test_a_lazy_layer_that_is_added_later_is_counted_outside_every_forward():
    model, _ = pair(Mlp(), x := tokens(), strict=True)
    model.head = nn.LazyLinear(3, dtype=torch.float16).eval()
    with pytest.raises(MissError, match="6x3x8"):
        model.head(x)


def test_experts_that_are_added_later_are_served():
    model, plain = pair(moe_model("qwen3_moe").model.layers[0].mlp, x := torch.randn(1, 5, 32).half())
    model.experts = copy.deepcopy(plain.experts)
    assert_served(model, plain, x)


def test_a_layer_that_is_added_to_a_short_encoder_layer_is_served(monkeypatch):
    monkeypatch.setattr(patches, "_is_short", lambda x: True)  # As on a GPU.
    layer = nn.TransformerEncoderLayer(8, 2, 8, activation=nn.SiLU(), batch_first=True)
    model, plain = pair(nn.Sequential(layer).half(), x := tokens())
    # A hook with a side effect keeps the outer module from being traced.
    model[0].register_forward_hook(lambda *_: print(end=""))
    model[0].linear1 = copy.deepcopy(plain[0].linear1)
    assert_served(model, plain, x)


@pytest.mark.parametrize("is_added_later", [False, True])
def test_a_block_may_have_a_lazy_layer(is_added_later):
    model, x = Mlp(), tokens()
    if is_added_later:
        warptune.torch.optimize(model, x, **OPTIONS)
    model.down = nn.LazyLinear(8, dtype=torch.float16).eval()
    if not is_added_later:
        warptune.torch.optimize(model, x, **OPTIONS)
    out, plain = model(x), Mlp()
    plain.load_state_dict(model.state_dict())
    assert difference(out, plain(x)) < 5e-3
    assert_served(model, plain, x)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, pickled])
def test_a_graph_module_is_served(duplicate):
    plain, x = Mlp(lambda self, x: self.down(functional.linear(x, self.up.weight).relu())), tokens()
    model = warptune.torch.optimize(torch.fx.symbolic_trace(copy.deepcopy(plain)), x, **OPTIONS)
    assert_served(model := duplicate(model), plain, x)
    assert coverage(model) == {"served": 4, "missed": {}}
