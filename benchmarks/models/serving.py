"""Wall time of models with no CUDA graph, beside plain PyTorch in the same mode, with random weights.

    python -m benchmarks.models.serving [NAME ...] [--parts PART ...] [--packs FOLDER [--serve]]

`compiled` is `torch.compile` of the optimised model, and `backend` that of the plain one with our backend.
The models are prepared side by side, so set WARPTUNE_SERVER, and are then timed one at a time.
A figure is the median of interleaved rounds.
"""

import argparse
import copy
import multiprocessing
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from benchmarks.models.timing import DEVICE, race, synchronize
from tests.torch import networks
from torch import nn

import warptune.torch
from warptune_runtime.torch.dispatch.report import difference

TOY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
NEW_TOKENS = 16
_PATIENCE_S = 1800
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


def gpt2(toy: bool) -> tuple[nn.Module, Inputs]:
    config = transformers.GPT2Config(**TOY if toy else {}, use_cache=False)
    return transformers.GPT2Model(config), ids((8, 128), (1, 19))


def resnet(toy: bool) -> tuple[nn.Module, Inputs]:
    """ResNet-50 in the default layout."""
    model, side = (networks.resnet((1,), 8), 16) if toy else (networks.resnet(), 224)
    model(torch.randn(4, 3, side, side))
    return model, {f"batch {batch}": torch.randn(batch, 3, side, side).bfloat16() for batch in (8, 1)}


MAKERS = {make.__name__: make for make in (llama, bert, vit, gpt2, encoder, resnet)}
PARTS = ("eager", "generate", "compiled", "backend")


def compare(title: str, models: dict[str, Callable], x: torch.Tensor) -> None:
    first, *others = [model(x)[0] for model in models.values()]
    race(title, {name: partial(model, x) for name, model in models.items()}, rounds=41, repeats=1)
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


def optimised(name: str, model: nn.Module, inputs: Inputs, options: argparse.Namespace) -> nn.Module:
    """A copy that shares the model's weights, so that the model itself stays the baseline."""
    fast = copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})
    synchronize()
    start = time.monotonic()
    if options.serve:
        warptune.torch.load_pack(fast, options.packs / f"{name}.pack")
    else:
        settings = {
            "trials": options.trials,
            "min_speedup": options.min_speedup,
            "quiet": not options.verbose,
        }
        warptune.torch.optimize(fast, list(inputs.values()), **settings)
    print(
        f"{name}: {'load_pack' if options.serve else 'optimize'} took {time.monotonic() - start:.2f} s",
        flush=True,
    )
    return fast


def run(name: str, options: argparse.Namespace, ready: Any, turn: Any) -> None:
    warnings.simplefilter("ignore", warptune.torch.MissWarning)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    try:
        with torch.device(DEVICE):
            model, inputs = MAKERS[name](options.toy)
        model, (title, example) = model.bfloat16().eval(), next(iter(inputs.items()))
        fast, pack = optimised(name, model, inputs, options), options.packs and options.packs / f"{name}.pack"
        ours = (
            {"pack": pack}
            if options.serve
            else {"trials": options.trials, "min_speedup": options.min_speedup}
        )
        contenders = {
            "compiled": partial(torch.compile, fast),
            "backend": partial(torch.compile, model, backend="warptune", options=ours | {"quiet": True}),
        }
        compiled = {part: make() for part, make in contenders.items() if part in options.parts}
        compiled = {"Inductor": torch.compile(model), **compiled} if compiled else {}
        for each in compiled.values():
            each(example)
        for each in (fast, model) if pack and not options.serve else ():
            if each is fast or "backend" in compiled:
                warptune.torch.save_pack(each, pack)
    finally:
        ready.wait(_PATIENCE_S)
    with turn:
        for size, x in inputs.items() if "eager" in options.parts else ():
            compare(f"{name}, eager, {size}", {"PyTorch": model, "warptune": fast}, x)
        if compiled:
            compare(f"{name}, compiled, {title}", compiled, example)
        if "generate" in options.parts and name == "llama":
            generate(model, fast)
        print(f"{name}: coverage {fast.warptune_report.coverage()}", flush=True)
        if "backend" in compiled:
            print(f"{name}: the backend's coverage {warptune.torch.compiled_report().coverage()}", flush=True)


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(MAKERS)}")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="what to time")
    parser.add_argument("--trials", type=int, help="for each workload")
    parser.add_argument("--min-speedup", type=float, default=1.0, help="0 swaps every layer")
    parser.add_argument("--packs", type=Path, metavar="FOLDER", help="save each model's pack here")
    parser.add_argument(
        "--serve", action="store_true", help="take the kernels from --packs, and tune nothing"
    )
    parser.add_argument("--verbose", action="store_true", help="print what became of each layer")
    parser.add_argument("--toy", action="store_true", help="tiny models, to try this script on a CPU")
    options = parser.parse_args(words)
    if options.serve and not options.packs:
        parser.error("--serve needs --packs")
    if unknown := [name for name in options.names if name not in MAKERS]:
        parser.error(f"there is no model {', '.join(unknown)}; there are {', '.join(MAKERS)}")
    print(
        f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, PyTorch {torch.__version__}",
        flush=True,
    )
    names, context = options.names or list(MAKERS), multiprocessing.get_context("spawn")
    turns = context.Barrier(len(names)), context.Lock()
    processes = [context.Process(target=run, name=name, args=(name, options, *turns)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if failed := [process.name for process in processes if process.exitcode]:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
