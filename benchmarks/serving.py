"""Wall time of transformers' models with no CUDA graph, before and after, with random weights in bfloat16.

    python -m benchmarks.serving llama|bert|vit|encoder [--parts PART ...] [--pack FILE]

`compiled` is `torch.compile` of the optimised model, and `backend` that of the original with our backend.
A figure is the median of interleaved rounds. Run it twice for `optimize` on an empty database and a full one.
"""

import argparse
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import partial

import torch
import transformers
from benchmarks.timing import DEVICE, race, synchronize
from torch import nn

import warptune.torch
from warptune_runtime.torch.dispatch.report import difference

TOY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
NEW_TOKENS = 16
Inputs = dict[str, torch.Tensor]
"""By description. The first is the example."""


def ids(*shapes: tuple[int, int]) -> Inputs:
    return {f"{batch}x{length} tokens": torch.randint(3, 99, (batch, length)) for batch, length in shapes}


def llama(toy: bool) -> tuple[nn.Module, Inputs]:
    """Llama 3 8B."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(**(TOY | {"vocab_size": 99} if toy else sizes), use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, ids((1, 1), (1, 300))


def bert(toy: bool) -> tuple[nn.Module, Inputs]:
    return transformers.BertModel(transformers.BertConfig(**TOY if toy else {})), ids((8, 128), (1, 19))


def vit(toy: bool) -> tuple[nn.Module, Inputs]:
    config = transformers.ViTConfig(**TOY | {"image_size": 32} if toy else {})
    side = config.image_size
    images = {f"batch {batch}": torch.randn(batch, 3, side, side).bfloat16() for batch in (8, 1)}
    return transformers.ViTModel(config), images


def encoder(toy: bool) -> tuple[nn.Module, Inputs]:
    """`nn.TransformerEncoder` at BERT-base's sizes. PyTorch runs each layer as one call."""
    width, heads, depth = (16, 2, 2) if toy else (768, 12, 12)
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", batch_first=True)
    inputs = {name: torch.randn(*x.shape, width).bfloat16() for name, x in ids((8, 128), (1, 19)).items()}
    return nn.TransformerEncoder(layer, depth), inputs


MAKERS = {make.__name__: make for make in (llama, bert, vit, encoder)}
PARTS = ("eager", "generate", "compiled", "backend")


def compare(title: str, models: dict[str, Callable], x: torch.Tensor) -> None:
    first, *others = [model(x)[0] for model in models.values()]
    race(title, {name: partial(model, x) for name, model in models.items()}, repeats=1)
    print("  results differ by", ", ".join(f"{difference(other, first):.2g}" for other in others))


def generate(model: nn.Module, fast: nn.Module) -> None:
    settings = {
        "max_new_tokens": NEW_TOKENS,
        "min_new_tokens": NEW_TOKENS,
        "pad_token_id": 0,
        "use_cache": True,
    }
    for name, prompt in ids((1, 7), (16, 100)).items():
        before = fast.warptune_report.coverage()
        models = {"PyTorch": model, "warptune": fast}
        calls = {name: partial(each.generate, prompt.to(DEVICE), **settings) for name, each in models.items()}
        race(f"generate {NEW_TOKENS} after {name}", calls, rounds=3, repeats=1)
        after = fast.warptune_report.coverage()
        served, missed = after["served"] - before["served"], sum(after["missed"].values())
        print(f"  served {served} of {served + missed - sum(before['missed'].values())} layer calls")


def timed(title: str, function: Callable[[], nn.Module]) -> nn.Module:
    synchronize()
    start = time.monotonic()
    result = function()
    print(f"{title} took {time.monotonic() - start:.2f} s")
    return result


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MAKERS)
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=["eager", "generate"], help="what to time"
    )
    parser.add_argument("--trials", type=int, help="for each workload")
    parser.add_argument("--min-speedup", type=float, default=1.0, help="0 swaps every layer")
    parser.add_argument("--pack", help="take the kernels from this pack, and do not optimise")
    parser.add_argument("--save-pack", help="write the optimised model's pack")
    parser.add_argument("--save-config", help="only write the model's config, for `warptune tune --pack`")
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try this script on a CPU")
    return parser.parse_args(words)


def main(words: Sequence[str] | None = None) -> None:
    arguments = parse(words)
    options, parts = {"trials": arguments.trials, "min_speedup": arguments.min_speedup}, arguments.parts
    warnings.simplefilter("ignore", warptune.torch.MissWarning)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    with torch.device("meta" if arguments.save_config else DEVICE):
        model, inputs = MAKERS[arguments.model](arguments.toy)
    if arguments.save_config:
        model.config.update({"architectures": [type(model).__name__], "dtype": "bfloat16"})
        model.config.to_json_file(arguments.save_config)
        return
    model, (title, example) = model.bfloat16().eval(), next(iter(inputs.items()))
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, PyTorch {torch.__version__}")
    model(example)
    if arguments.pack:
        fast = timed("load_pack", partial(warptune.torch.load_pack, model, arguments.pack))
    else:
        fast = timed("optimize", partial(warptune.torch.optimize, model, example, **options))
    if arguments.save_pack:
        warptune.torch.save_pack(fast, arguments.save_pack)
    bits = fast(example)[0].float().cpu().numpy().tobytes()
    print(f"the result on {title} has checksum {zlib.crc32(bits):08x}")
    compiled = {"Inductor": torch.compile(model)} if {"compiled", "backend"} & set(parts) else {}
    if "compiled" in parts:
        compiled["warptune"] = torch.compile(fast)
    if "backend" in parts:
        compiled["backend"] = torch.compile(model, backend="warptune", options=options)
    for each in compiled.values():
        each(example)
    for name, x in inputs.items() if "eager" in parts else ():
        compare(f"eager, {name}", {"PyTorch": model, "warptune": fast}, x)
    if compiled:
        compare(f"compiled, {title}", compiled, example)
    if "generate" in parts and arguments.model == "llama":
        generate(model, fast)
    print("coverage:", fast.warptune_report.coverage())
    if "backend" in parts:
        print("the backend's coverage:", warptune.torch.compiled_report().coverage())


if __name__ == "__main__":
    main()
