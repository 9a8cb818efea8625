"""Checkpoints whose activations have 8 bits, with a scale for each token or a fixed one."""

import json

import pytest
import torch
from tests.torch.helpers import OPTIONS, coverage, profiled, routed
from tests.torch.weights.test_checkpoints import (  # noqa: F401
    UP,
    WITH_ACTIVATIONS,
    changed,
    error_of,
    load,
    without,
    written,
)
from tests.torch.weights.test_experts import EXPERTS, assert_listed, rewrite
from tests.torch.weights.w8a8 import FP8, IDS, INT8, checkpoint, rounded
from torch import nn

import warptune
from warptune.torch import CheckpointError
from warptune.torch.meta_model import _build
from warptune_runtime.torch import PackError, load_checkpoint, load_pack, save_pack
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.frontends.backend import compiled_choices
from warptune_runtime.torch.weights.linear import quantised_layers

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")

KINDS = [(FP8, False), (FP8, True), (INT8, False), (INT8, True)]
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("case", WITH_ACTIVATIONS)
def test_a_makers_checkpoint_runs_in_8_bits_as_it_is_listed(written, case):  # noqa: F811
    """The makers' logits are those of 16-bit activations."""
    model = load(folder := written(case), max_rows=16)
    error, left = profiled(error_of, model, folder)
    assert left == 0 and error < (0.03 if case == "ct-w8a8" else 0.15)
    listed = {name: entry.workload for entry in warptune.workloads(folder) for name in entry.names}
    for name, layer in quantised_layers(model).items():
        assert listed[name] == layer.key().workload.with_span(1, 8192) and listed[name].quantises_rows
        assert listed[name].fixed_scale == case.endswith(("static", "modelopt-fp8"))


@pytest.mark.parametrize(("kind", "is_fixed"), KINDS)
def test_layers_and_experts_round_only_their_activations(tmp_path, kind, is_fixed):
    plain, scales = checkpoint(tmp_path, kind, is_fixed, attention_bias=True)
    model = load(tmp_path, dtype="float16")
    # The gain makes a fixed scale clip.
    x, ids, weights = routed(11, gain=3, top_k=4)
    ours, theirs = (each.get_submodule(QUERY) for each in (model, plain))
    assert difference(ours(x), theirs(rounded(x, kind, scales.get(QUERY)))) < 1e-3
    theirs, expected = plain.get_submodule(EXPERTS), 0
    for at in range(4):
        first, second = (scales.get(f"{EXPERTS}.{at}.{part}_proj") for part in ("gate", "down"))
        inner = theirs._apply_gate(rounded(x, kind, first) @ theirs.gate_up_proj[at].T)
        share = (weights * (ids == at)).sum(1, keepdim=True)
        expected += share * (rounded(inner.half(), kind, second) @ theirs.down_proj[at].T)
    assert difference(model.get_submodule(EXPERTS)(x, ids, weights), expected) < 3e-3
    assert difference(model(IDS).logits, plain(IDS).logits) < 0.15


def test_a_running_model_is_listed_as_its_config_is(tmp_path):
    checkpoint(tmp_path, INT8, is_fixed=True)
    assert_listed(load(tmp_path), tmp_path)


def test_an_experts_gate_and_up_take_the_larger_of_their_input_scales(tmp_path):
    checkpoint(tmp_path, FP8, is_fixed=True)
    rewrite(tmp_path, lambda tensors: tensors[f"{EXPERTS}.2.up_proj.input_scale"].fill_(0.5))
    assert load_checkpoint(tmp_path, device="cpu").get_submodule(EXPERTS).input_scale[2] == 0.5


def test_experts_with_no_gate_multiply_in_8_bits(tmp_path):
    own = {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2, "n_routed_experts": 4}
    plain, _ = checkpoint(tmp_path, FP8, family="nemotron_h", moe_shared_expert_intermediate_size=32, **own)
    name, (x, ids, weights) = "model.layers.1.mixer.experts", routed(7, top_k=4)
    ours = load_checkpoint(tmp_path, device="cpu", dtype="float16").get_submodule(name)
    warptune.torch.optimize(ours, (x, ids, weights), **OPTIONS)
    theirs = plain.get_submodule(name)
    assert ours.prepared.nbytes == theirs.up_proj.numel()
    inner = theirs.act_fn(torch.einsum("tk,tenk->ten", rounded(x, FP8), theirs.up_proj[ids]))
    terms = torch.einsum("tek,tenk->ten", rounded(inner.half(), FP8), theirs.down_proj[ids])
    assert difference(ours(x, ids, weights), (terms * weights[..., None]).sum(1)) < 3e-3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without(f"{UP}.input_scale"), "up_proj: it has no input_scale"),
        (changed(f"{UP}.input_scale", torch.zeros_like), "its input_scale is 0; widen_activations"),
        (changed(f"{UP}.input_scale", lambda each: each * torch.nan), "its input_scale is nan"),
        (changed(f"{UP}.input_scale", lambda _: torch.ones(32)), r"its input_scale has shape \[32\]"),
        (changed(f"{UP}.input_zero_point", lambda _: torch.ones(1)), "it has an input_zero_point"),
        (changed(f"{UP}.weight_scale", lambda each: each * torch.inf), "up_proj: .*not finite"),
    ],
)
def test_a_faulty_scale_is_refused_by_name(written, change, words):  # noqa: F811
    with pytest.raises(CheckpointError, match=words):
        load_checkpoint(written("ct-fp8-static", change), device="cpu")


@pytest.mark.parametrize(("case", "is_widened"), [("ct-fp8", True), ("ct-w8a8", False)])
def test_a_card_without_fp8_widens_only_fp8(written, monkeypatch, case, is_widened):  # noqa: F811
    monkeypatch.setattr("warptune_runtime.torch.weights.checkpoints.loader._lacks_fp8", lambda _: True)
    workload = load_checkpoint(written(case), device="cpu").get_submodule(UP).key().workload
    assert bool(workload.weights) == is_widened != workload.quantises_rows


def test_a_pack_of_widened_layers_says_how_to_load_its_model(written, tmp_path):  # noqa: F811
    folder = written("ct-fp8")
    path = save_pack(load(folder, widen_activations=True, dtype="float16"), tmp_path / "model.pack")
    with pytest.raises(PackError, match="widen_activations=True, pass that to load_checkpoint"):
        load_pack(folder, path)
    model = load_checkpoint(folder, device="cpu", widen_activations=True, dtype="float16")
    assert error_of(load_pack(model, path, strict=True), folder) < 4e-3


def test_a_pack_is_tuned_from_a_config_with_fixed_scales(tmp_path, command):
    checkpoint(tmp_path, INT8, is_fixed=True)
    ran = command("tune . --pack pack --arch cpu --trials 0 --max-rows 8 --min-speedup 0 --sizes 1 --json")
    assert ran.status == 0 and all(layer["swapped"] for layer in json.loads(ran.out)["layers"])
    model = load_pack(tmp_path, tmp_path / "pack", strict=True)
    assert torch.equal(model(IDS).logits, load(tmp_path)(IDS).logits)


@pytest.mark.parametrize(("arch", "is_widened"), [("sm_80", True), ("sm_89", False), ("sm_90a", False)])
def test_a_pack_for_a_card_without_fp8_has_widened_layers(written, arch, is_widened):  # noqa: F811
    fields, notices = json.loads((written("ct-fp8") / "config.json").read_text()), []
    workload = _build(fields, torch.float16, arch, notices).get_submodule(UP).key().workload
    assert bool(workload.weights) == is_widened == any("cannot multiply in fp8" in each for each in notices)


class Fusable(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.attention, self.mlp, self.norm = layer.self_attn, layer.mlp, nn.BatchNorm1d(32).half()

    def forward(self, x):
        y = self.norm(self.attention.o_proj(self.attention.q_proj(x) * self.attention.k_proj(x).tanh()))
        return x + self.mlp(y)


@pytest.mark.parametrize(("kind", "is_fixed"), [(INT8, False), (FP8, True)])
def test_the_backend_joins_layers_unless_each_has_its_own_input_scale(tmp_path, kind, is_fixed):
    checkpoint(tmp_path, kind, is_fixed, family="llama", attention_bias=True)
    block = Fusable(load_checkpoint(tmp_path, device="cpu", dtype="float16").model.layers[0]).eval()
    x = torch.randn(5, 32).half()
    expected = warptune.torch.optimize(block, x, **OPTIONS)(x)
    compiled = torch.compile(block, backend="warptune", options=OPTIONS, fullgraph=True)
    assert difference(compiled(x), expected) < 2e-2 and not coverage(block)["missed"]
    kernels = [choice.kernel.workload for choice in compiled_choices(block)]
    assert "scale+residual" in {"+".join(each.steps) for each in kernels}
    joined = {"+".join(each.steps) for each in kernels if each.parts}
    assert joined == (set() if is_fixed else {"scale+bias", "scale+swiglu"})
