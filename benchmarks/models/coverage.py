"""How much of real models' linear layers runs on our kernels, by PyTorch's profiler. Downloads the weights.

    python -m benchmarks.models.coverage [MODEL ...] [--trials N] [--backend]

Each model is optimised on one short text with `min_speedup=0`, then run in float16 at other sizes.
The profiler counts the FLOPs of the products that PyTorch itself runs, with and without our kernels.
An error is the largest difference from the float32 model's output, over that output's largest value.
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
import transformers

import warptune.torch
from warptune_runtime.torch.dispatch.report import difference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
]
EXAMPLE = ["The capital of France is the city"]
BATCHES = [
    ["Once upon a"],
    ["Tensor cores multiply small matrices, so a kernel that wants to keep them busy has to"],
    ["To bake bread, first", "The three primary colours are red, yellow and"],
    [
        "One, two, three,",
        "Dear Sir or Madam, I am writing to",
        "Water boils at",
        "def add(a, b):",
        "It was a",
    ],
]


def profiled(function: Callable[[], object]) -> tuple[object, int]:
    """The result, and the FLOPs of PyTorch's own linear layers. Attention's products are batched ones."""
    with torch.autograd.profiler.profile(with_flops=True) as profile:
        result = function()
    # The raw events, as building their tree takes minutes.
    events = profile.kineto_results.events()
    return result, sum(event.flops() for event in events if event.name() in ("aten::mm", "aten::addmm"))


def measure(name: str, options: argparse.Namespace) -> None:
    generates = (
        transformers.AutoConfig.from_pretrained(name).architectures[0].endswith(("CausalLM", "LMHeadModel"))
    )
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    exact = kind.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    model = copy.deepcopy(exact).half()
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left" if generates else "right"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    example, *batches = [
        tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE) for texts in (EXAMPLE, *BATCHES)
    ]
    settings = {"trials": options.trials, "min_speedup": 0, "max_rows": options.max_rows, "quiet": True}
    start = time.monotonic()
    if options.backend:
        fast = copy.deepcopy(model)
        fast.forward = torch.compile(fast.forward, backend="warptune", options=settings, dynamic=True)
    else:
        fast = warptune.torch.optimize(copy.deepcopy(model), example, **settings)
        print(f"{name}: optimised in {time.monotonic() - start:.0f} s")

    def run(each: torch.nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        outputs = [each(**batch)[0][batch.attention_mask.bool()] for batch in batches]
        more = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
        return outputs, [each.generate(**batch, **more)[:, -8:] for batch in batches if generates]

    if options.backend:
        run(fast)
    ((theirs, their_tokens), total), ((ours, our_tokens), left) = (
        profiled(lambda: run(model)),
        profiled(lambda: run(fast)),
    )
    truth = [exact(**batch)[0][batch.attention_mask.bool()] for batch in batches]
    print(f"{name}: {1 - left / total:.2%} of {total / 1e9:.1f} GFLOP ran on our kernels")
    print(f"  error: PyTorch {difference(theirs, truth):.2g}, warptune {difference(ours, truth):.2g}")
    if generates:
        same = torch.cat(our_tokens) == torch.cat(their_tokens)
        print(f"  {same.sum()} of {same.numel()} generated tokens are the same")
    report = warptune.torch.compiled_report() if options.backend else fast.warptune_report
    print("  coverage:", report.coverage())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="names or folders")
    parser.add_argument("--trials", type=int, help="for each workload")
    parser.add_argument("--max-rows", type=int)
    parser.add_argument("--backend", action="store_true", help="through torch.compile, not optimize")
    options = parser.parse_args()
    with torch.no_grad():
        for name in options.models:
            measure(name, options)


if __name__ == "__main__":
    main()
