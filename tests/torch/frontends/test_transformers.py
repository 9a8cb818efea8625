"""Public architectures at toy sizes."""

import pytest
import tokenizers
import torch
import transformers
from tests.torch.helpers import OPTIONS, assert_served, coverage, optimize, profiled

from warptune_runtime.torch.dispatch.report import difference

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")

SIZES = {"vocab_size": 24, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def build(kind, config):
    return kind.from_config(config, dtype=torch.float16).eval()


def llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=8, initializer_range=0.3)
    return build(transformers.AutoModelForCausalLM, config)


def save_tiny_model(folder):
    model = llama()
    model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"?": 0, "Tensor": 3, "cores": 4, "are": 5}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def gpt2():
    config = transformers.GPT2Config(
        **SIZES, n_inner=8, bos_token_id=0, eos_token_id=0, initializer_range=0.3
    )
    return build(transformers.AutoModelForCausalLM, config)


def ids(*shape):
    return torch.randint(3, 24, shape)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_generation_runs_on_our_kernels_for_any_prompt(make):
    model = make()
    fast = optimize(model, ids(1, 7), strict=True)
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    for prompt in (ids(1, 4), ids(3, 9)):
        (ours, left), theirs = profiled(fast.generate, prompt, **settings), model.generate(prompt, **settings)
        assert left == 0 and torch.equal(ours.sequences, theirs.sequences)
        assert difference(ours.logits, theirs.logits) < 1e-2
    assert coverage(fast)["served"] == 2 * 3 * len(fast.warptune_report.decisions)


def test_an_examples_cache_is_left_as_it_was():
    model = llama()
    cache = model(ids(1, 5)).cache
    fast = optimize(model, [{"input_ids": ids(1, 5)}, {"input_ids": ids(1, 1), "cache": cache}])
    assert cache.get_seq_length() == 5 and fast.warptune_report.difference < 1e-2


def test_an_encoder_serves_other_batches_and_still_gives_its_hidden_states():
    model = build(transformers.AutoModel, transformers.BertConfig(**SIZES, intermediate_size=8))
    fast = optimize(model, {"input_ids": ids(2, 8), "attention_mask": torch.ones(2, 8)})
    for shape in ((2, 7), (4, 4)):
        assert_served(fast, model, ids(*shape), output_hidden_states=True)


def test_the_report_names_the_layers_inside_a_fused_blocks_child():
    config = transformers.T5Config(vocab_size=24, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5EncoderModel(config).half().eval()
    decisions = optimize(model, ids(1, 2)).warptune_report.decisions
    layers = {name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)}
    assert {(each.name, each.swapped) for each in decisions} == {(name, True) for name in layers}


@pytest.mark.parametrize("door", ["backend", "optimize"])
def test_a_language_model_compiles_whole(door):
    torch.compiler.reset()
    model = gpt2() if door == "backend" else llama()
    if door == "backend":
        compiled = torch.compile(model, backend="warptune", options=OPTIONS, fullgraph=True, dynamic=True)
    else:
        compiled = torch.compile(
            optimize(model, ids(1, 7)), backend="aot_eager", fullgraph=True, dynamic=True
        )
    compiled(ids(2, 5), use_cache=False)
    assert_served(compiled, model, ids(3, 7), use_cache=False)
