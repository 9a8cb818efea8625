"""Packs of quantised models, and packs made from a config alone."""

import json
import warnings

import pytest
import torch
import transformers
from tests.torch.frontends.test_transformers import SIZES, gpt2, ids, llama
from tests.torch.helpers import OPTIONS, assert_served, coverage, optimize, profiled, twin_of
from tests.torch.pack.test_packs import workloads
from tests.torch.weights.test_checkpoints import CASES, WITH_ACTIVATIONS, error_of, load, written  # noqa: F401

from warptune_runtime.torch import (
    MissWarning,
    PackError,
    compiled_report,
    load_checkpoint,
    load_pack,
    save_pack,
)
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.dispatch.table import TF32
from warptune_runtime.torch.frontends import backend
from warptune_runtime.torch.pack.file import read_pack

pytestmark = pytest.mark.filterwarnings(
    "error::warptune.torch.MissWarning", "ignore:input_activations in float4"
)

QUICKLY = "--arch cpu --trials 0 --sizes 1"


def test_a_quantised_models_pack_serves_its_checkpoint_and_its_program(written, tmp_path):  # noqa: F811
    folder, x = written("gptq-zeros-desc-act"), torch.ones(2, 3, dtype=torch.long)
    tuned = load(folder)
    path = save_pack(tuned, tmp_path / "model.pack")
    expected = tuned(x).logits
    for given in (folder, load_checkpoint(folder, device="cpu"), tuned):
        fast = load_pack(given, path, strict=True)
        assert torch.equal(fast(x).logits, expected) and coverage(fast) == {"served": 8, "missed": {}}
    program = load_pack(torch.export.export(fast, (x,), {"use_cache": False}), path)
    # In eager the gate is fused, which rounds differently.
    assert difference(program(x, use_cache=False).logits, expected) < 4e-3
    with pytest.raises(PackError, match=r"no kernel for .*proj, which is the quantised .*weights=int4"):
        load_pack(written("gptq"), path)


def test_a_pack_takes_over_torchaos_layers(tmp_path):
    from tests.torch.weights.test_torchao import ao, quantised

    model, x = quantised(ao.Int8WeightOnlyConfig())
    path = save_pack(optimize(model, x, max_rows=8), tmp_path / "model.pack")
    model, x = quantised(ao.Int8WeightOnlyConfig())
    assert_served(load_pack(twin_of(model), path, strict=True), model, x)


@pytest.mark.parametrize("case", ["gptq-zeros-desc-act", "gptq-mixed", "ct-w8a8", "ct-nvfp4"])
def test_the_command_packs_a_quantised_model_from_its_config(written, command, case, tmp_path):  # noqa: F811
    folder, rows = written(case), 16 if case == "gptq-mixed" else 8
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    ran = command(f"tune . --pack model.pack --max-rows {rows} {QUICKLY}")
    # Those are eight linear layers, and the attention, which has several kernels.
    assert ran.status == 0 and "swapped 9 of 9" in ran.out and "cannot be traced" not in ran.err
    model = load_checkpoint(folder, device="cpu")
    error, left = profiled(error_of, load_pack(twin_of(model), tmp_path / "model.pack", strict=True), folder)
    assert left == 0 and error < (5e-2 if case in WITH_ACTIVATIONS else 1e-2)


def bert():
    return transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=8)).half().eval()


@pytest.mark.parametrize("make", [llama, gpt2, bert])
def test_the_command_makes_the_pack_that_optimize_and_the_backend_would(make, command, tmp_path, monkeypatch):
    # A dynamic graph also runs, and so saves, the kernels that earlier static graphs tuned for its layers.
    monkeypatch.setattr(backend, "_tables", {})
    model = make()
    # Without a cache, a decoder reads its positions to look for packed sequences.
    model.config.use_cache = False
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    ran = command(f"tune model --pack model.pack --max-rows 32 --json {QUICKLY}")
    assert ran.status == 0 and all(layer["swapped"] for layer in json.loads(ran.out)["layers"])
    assert_served(load_pack(twin_of(model), tmp_path / "model.pack", strict=True), model, ids(3, 7))
    tuned = save_pack(optimize(model, ids(1, 1)), tmp_path / "other.pack")
    compiled = torch.compile(model, backend="warptune", options=OPTIONS, dynamic=True)
    compiled(ids(2, 3))
    assert workloads(tmp_path / "model.pack") == workloads(save_pack(compiled, tuned))


@pytest.mark.parametrize("kind", ["T5EncoderModel", "ResNetModel"])
def test_tensors_have_the_dtypes_that_transformers_loads_them_in(kind, command, tmp_path):
    """T5 keeps one layer in float32, and a normalisation is fused only if its statistics are not."""
    if kind == "T5EncoderModel":
        config, x = (
            transformers.T5Config(vocab_size=24, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2),
            ids(2, 3),
        )
    else:
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", image_size=8
        )
        x = torch.randn(2, 3, 8, 8).half()
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    assert command(f"tune . --pack model.pack --max-rows 32 --architecture {kind} {QUICKLY}").status == 0
    model = getattr(transformers, kind).from_pretrained(tmp_path, dtype=torch.float16)
    fast = load_pack(twin_of(model), tmp_path / "model.pack")
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        assert difference(fast(x), model(x)) < 1e-2
    assert coverage(fast)["missed"] == ({TF32: 1} if kind == "T5EncoderModel" else {})


def test_a_host_with_no_gpu_adds_a_gpus_kernels(command, tmp_path):
    (model := gpt2()).config.update({"architectures": ["GPT2LMHeadModel"]})
    model.config.save_pretrained(tmp_path)
    assert command("tune . --pack model.pack --max-rows 1 --arch sm_90 --trials 0").status == 0
    with pytest.raises(PackError, match=r"no kernels for cpu.* only for sm_90"):
        load_pack(twin_of(model), tmp_path / "model.pack")
    assert command(f"tune . --pack model.pack --max-rows 32 {QUICKLY}").status == 0
    assert {each.kernel.record.arch for each in read_pack(tmp_path / "model.pack").choices} == {
        "sm_90",
        "cpu",
    }
    assert_served(load_pack(twin_of(model), tmp_path / "model.pack"), model, ids(1, 4))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("list.json --pack a.pack", "list.json: holds no workload"),
        ("absent.json --pack a.pack", "absent.json: No such file"),
        (". --pack .", "is a folder"),
        (". --pack a.pack --m 4", "--m does not go with --pack"),
        (". --pack a.pack --out bundles", "--out does not go with --pack"),
        (". --pack a.pack --dtype int8", "float16 or bfloat16, not int8"),
        (". --pack a.pack --max-rows 0", "max_rows"),
        (". --pack a.pack --max-rows 8 --sizes 1,9", "must not exceed --max-rows 8, and 9 does"),
        (". --pack a.pack --device banana --trials 0", "no known device matches 'banana'"),
        (". --pack a.pack --architecture Nothing", "transformers has no Nothing"),
        (". --pack a.pack --cache-length 8", "--cache-length goes with --fuse"),
        (". --pack a.pack --fuse --batch-invariant", "does not go with --batch-invariant"),
        (". --pack a.pack --fuse --cache-length 8 --architecture LlamaModel", "and not a LlamaModel"),
        ("list.json --pack a.pack --fuse", "not with a list of workloads"),
        (". --cache-length 8", "or with a model and --pack --fuse"),
        (". --max-rows 8", "go with --pack"),
    ],
)
def test_what_cannot_be_packed_is_named(command, tmp_path, words, message):
    llama().config.save_pretrained(tmp_path)
    (tmp_path / "list.json").write_text("[]")
    ran = command(f"tune {words}")
    assert ran.status == 2 and message in ran.err and not (tmp_path / "a.pack").exists()


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "LlamaModel", "BertModel", "ViTModel"])
def test_the_pack_of_a_config_serves_attention(kind, command, tmp_path):
    sizes = SIZES | {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "pad_token_id": 0}
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**sizes, image_size=8, patch_size=4)).half().eval()
    model.save_pretrained(tmp_path)
    # Its only example has one token, which shows nothing of a prompt's attention.
    ran = command(f"tune . --pack model.pack --max-rows 16 {QUICKLY}")
    assert ran.status == 0 and "(attention " in ran.out
    options, before = {"pack": tmp_path / "model.pack"}, compiled_report().coverage()["missed"]
    served = torch.compile(twin_of(model), backend="warptune", options=options, dynamic=False)
    padded = {"input_ids": ids(2, 3), "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}
    calls = {
        "LlamaForCausalLM": [
            padded | {"use_cache": False},
            {"input_ids": ids(1, 5)},
            {"input_ids": ids(2, 1)},
        ],
        "LlamaModel": [{"input_ids": ids(1, 5)}],
        "BertModel": [padded, {"input_ids": ids(1, 5)}],
        "ViTModel": [{"pixel_values": torch.randn(2, 3, 8, 8).half()}],
    }
    for call in calls[kind]:
        assert difference(served(**call)[0], model(**call)[0]) < 1e-2
    ops = [each.kernel.workload.op for each in backend.compiled_choices(model)]
    assert ops.count("attention") == len(calls[kind]) and compiled_report().coverage()["missed"] == before


def test_a_model_that_looks_for_its_padding_token_is_packed(command, tmp_path):
    (config := gpt2().config).pad_token_id = 0
    config.save_pretrained(tmp_path)
    assert command(f"tune . --pack model.pack --max-rows 1 {QUICKLY}").status == 0
