"""`tune MODEL --pack --fuse`, which tunes the backend's fusions from a config alone."""

import copy

import pytest
import torch
import transformers
from tests.torch.helpers import profiled
from tests.torch.passes.test_fusions import fused_steps, fused_workloads

from warptune_runtime.torch.pack.file import read_pack
from warptune_runtime.torch.passes import variants
from warptune_schemas.steps import NORM_STEPS

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 16}
TUNE = "tune . --pack model.pack --fuse --trials 0 --sizes 2 --max-rows 2"


def packed_steps(folder):
    workloads = (each.kernel.workload for each in read_pack(folder / "model.pack").choices)
    return {(each.extents[3], step) for each in workloads for step in each.steps if step in NORM_STEPS}


def save_bert(folder):
    transformers.BertConfig(**SIZES, num_hidden_layers=1, architectures=["BertModel"]).save_pretrained(folder)


def test_a_decoder_from_such_a_pack_fuses_its_norms_its_rotary_and_its_cache(command, tmp_path):
    config = transformers.Qwen3Config(**SIZES, head_dim=32, num_key_value_heads=1, num_hidden_layers=2)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        parameter.uniform_(0.5, 2) if "norm" in name else parameter.mul_(5)
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    ran = command(f"{TUNE} --arch cpu --min-speedup 0 --cache-length 5")
    assert ran.status == 0 and "fused with RMSNorm and rotary and KV cache" in ran.out
    ids = torch.randint(16, (3, 2, 1))

    def decode(function, dtype=torch.bfloat16):
        cache = transformers.StaticCache(config, 5)
        cache.early_initialization(2, 1, 32, dtype, "cpu")
        return torch.stack([function(input_ids=each, past_key_values=cache).logits for each in ids])

    served = torch.compile(model, backend="warptune", options={"pack": tmp_path / "model.pack"})
    ours, exact = decode(served), decode(copy.deepcopy(model).double(), torch.float64)
    assert (ours - exact).norm() <= 1.25 * (decode(model) - exact).norm()
    assert profiled(decode, served)[1] == 0
    assert fused_steps(model) == {"rms_weight", "rms_scale", "rms_norm", "rotary"}
    assert {each.cache_length for each in fused_workloads(model) if each.rotary_heads} == {5}


def test_a_predicted_fusion_for_vllm_is_reported_as_untimed(command, tmp_path):
    transformers.LlamaConfig(**SIZES, num_hidden_layers=1, dtype="bfloat16").save_pretrained(tmp_path)
    ran = command(f"{TUNE} --arch cpu --engine vllm")
    fused = [line for line in ran.out.splitlines() if "rms_" in line]
    assert ran.status == 0 and len(fused) == 4 and all("was not timed" in line for line in fused)


def test_the_pack_gets_only_the_fusions_that_pay(command, tmp_path, monkeypatch):
    def times(choice, size=None):
        """The norm costs the vendor 5 us, and costs us more after one of the two layers."""
        workload = choice.kernel.workload
        is_fused = "layer_norm" in workload.steps
        return variants.Times(10 + is_fused * (9 if workload.k == 32 else 1), 10 + 5 * is_fused)

    save_bert(tmp_path)
    ran = command(f"{TUNE} --arch cpu")
    assert ran.status == 0 and "nothing was fused" in ran.err and not packed_steps(tmp_path)
    monkeypatch.setattr(variants, "times_of", times)
    ran = command(f"{TUNE} --arch cpu")
    assert ran.status == 0 and "19.0 us with its LayerNorm fused, and 14.5 us without" in ran.out
    assert packed_steps(tmp_path) == {(64, "layer_norm")}


@pytest.mark.parametrize(("arch", "count"), [("sm_90", 2), ("sm_80", 0)])
def test_the_target_decides_what_can_be_fused(command, tmp_path, arch, count):
    save_bert(tmp_path)
    assert command(f"{TUNE} --arch {arch} --min-speedup 0").status == 0
    assert len(packed_steps(tmp_path)) == count
