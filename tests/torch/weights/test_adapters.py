"""peft's LoRA adapters on quantised models."""

import copy

import peft
import pytest
from tests.torch.weights.test_checkpoints import load, quantised_whole
from tests.torch.weights.w8a8 import IDS, INT8, checkpoint

import warptune
from warptune_runtime.torch.dispatch.report import difference

# The adapters' own layers came after tuning, so PyTorch runs them.
pytestmark = pytest.mark.filterwarnings("ignore::warptune.torch.MissWarning")


def lora(targets="all-linear", **settings):
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)


def save(adapted, folder):
    """peft would else ask the hub for the model's config."""
    adapted.save_pretrained(folder, save_embedding_layers=False)


def by_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def by_transformers(model, folder):
    model.load_adapter(folder)
    return model


def by_hand(model, folder):
    adapted = peft.get_peft_model(model, lora()).eval()
    peft.set_peft_model_state_dict(adapted, peft.load_peft_weights(str(folder)))
    return adapted


@pytest.fixture
def models(tmp_path):
    """A quantised model, the same in float32, and that with an adapter, which is saved in `adapter`."""
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    plain = quantised_whole("llama", tmp_path, **sizes, num_hidden_layers=1)
    adapted = peft.get_peft_model(copy.deepcopy(plain), lora()).eval()
    save(adapted, tmp_path / "adapter")
    return load(tmp_path, strict=False), plain, adapted


@pytest.mark.parametrize("adapt", [by_peft, by_transformers, by_hand])
def test_an_adapter_gives_the_logits_that_it_gives_on_plain_weights(models, tmp_path, adapt):
    model, plain, adapted = models
    expected = adapted(IDS).logits
    assert difference(plain(IDS).logits, expected) > 0.1
    assert difference(adapt(model, tmp_path / "adapter")(IDS).logits, expected) < 1e-2


def test_an_adapter_is_disabled_tuned_and_unloaded_but_never_merged(models, tmp_path):
    model, plain, adapted = models
    ours = by_peft(model, tmp_path / "adapter")
    for merge in (ours.merge_adapter, ours.merge_and_unload, lambda: ours.merge_and_unload(safe_merge=True)):
        with pytest.raises(warptune.ArgumentError, match="An adapter cannot be merged"):
            merge()
        assert difference(ours(IDS).logits, adapted(IDS).logits) < 1e-2
    with ours.disable_adapter():
        assert difference(ours(IDS).logits, plain(IDS).logits) < 1e-2
    warptune.torch.optimize(ours, IDS, trials=0, max_rows=8, quiet=True)
    assert difference(ours(IDS).logits, adapted(IDS).logits) < 1e-2
    assert difference(ours.unload()(IDS).logits, plain(IDS).logits) < 1e-2


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_an_adapter_that_reads_the_weights_is_refused(models, settings):
    with pytest.raises((warptune.ArgumentError, TypeError), match=r"no weight matrix|of type nn\.Parameter"):
        peft.get_peft_model(models[0], peft.LoraConfig(target_modules=["q_proj"], **settings))


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*unexpected adapter keys")
@pytest.mark.parametrize("adapt", [by_peft, by_transformers])
def test_a_model_of_experts_takes_an_adapter_only_for_its_linear_layers(tmp_path, adapt):
    plain, _ = checkpoint(tmp_path, INT8)
    adapted = peft.get_peft_model(copy.deepcopy(plain), lora(["v_proj", "o_proj"], lora_alpha=32)).eval()
    save(adapted, tmp_path / "linear")
    expected = adapted(IDS).logits
    assert difference(plain(IDS).logits, expected) > 0.2
    assert difference(adapt(load(tmp_path, strict=False), tmp_path / "linear")(IDS).logits, expected) < 5e-2
    save(peft.get_peft_model(plain, lora(["q_proj", "gate_proj", "up_proj"])), tmp_path / "experts")
    with pytest.raises(warptune.ArgumentError, match="of the experts, which are quantised"):
        adapt(load(tmp_path, strict=False), tmp_path / "experts")(IDS)
