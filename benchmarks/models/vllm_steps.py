"""Times vLLM with and without a pack: python -m benchmarks.models.vllm_steps MODEL ... --pack FILE --out FILE

Run it in vLLM's environment. `--configs DIR` only writes each model's config, for `warptune tune`.
Every engine has its own process. They start together, and are then timed in turn.
"""

import argparse
import collections
import gc
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import zlib
from pathlib import Path

QWEN_7B = {
    "model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "hidden_size": 3584,
    "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4,
    "vocab_size": 152064,
}  # fmt: skip
GPTQ = {
    "quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True,
    # With no checkpoint to look at, vLLM quantises only the layers that are named.
    "modules_in_block_to_quantize": [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
}  # fmt: skip
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
MODELS = {
    "qwen2.5-7b": QWEN_7B,
    "qwen2.5-7b-gptq": QWEN_7B | {"quantization_config": GPTQ},
    "qwen2.5-7b-fp8": QWEN_7B | {"quantization_config": FP8},
    "qwen3-0.6b": {
        "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "hidden_size": 1024,
        "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16,
        "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936,
    },
    "qwen3-30b-a3b-16-layers": {
        "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "hidden_size": 2048,
        "moe_intermediate_size": 768, "num_hidden_layers": 16, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": True, "vocab_size": 151936,
    },
}  # fmt: skip
PROMPT, BATCHES, PREFILL_BATCH = 448, (1, 32), 16
SHORT_PROMPT, OTHER_BATCHES = 16, (2, 4, 8, 16, 48, 64, 96, 128, 192, 256)


def write_config(name, folder):
    import transformers

    transformers.AutoConfig.for_model(**MODELS[name], dtype="bfloat16").save_pretrained(folder)


def fill_randomly(_, model, __):
    """vLLM's dummy weights are so small that no layer would show in the logits."""
    import torch

    for name, parameter in model.named_parameters():
        torch.manual_seed(zlib.crc32(name.encode()))
        if not parameter.is_floating_point():
            parameter.data.view(torch.uint8).random_(256)
        elif "norm" in name:
            parameter.data.fill_(1)
        elif "scale" in name:
            parameter.data.fill_(2**-10 if name.endswith("scales") else 2**-12)
        else:
            deviation = 1 if "embed" in name else 32 if parameter.itemsize == 1 else 2**-7
            parameter.data.copy_(torch.randn_like(parameter, dtype=torch.bfloat16).mul_(deviation))


class Engine:
    def __init__(self, name, pack):
        began = time.perf_counter()
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHINDUCTOR_COMPILE_THREADS": "3"}
        os.environ |= {"VLLM_CACHE_ROOT": tempfile.mkdtemp(), "WARPTUNE_PACK": pack}
        import vllm
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        def timed_load(*args, load=DummyModelLoader.load_model, **kwargs):
            began = time.perf_counter()
            model = load(*args, **kwargs)
            loading.append(time.perf_counter() - began)
            return model

        loading = []
        DummyModelLoader.load_weights, DummyModelLoader.load_model = fill_randomly, timed_load
        write_config(name, folder := tempfile.mkdtemp())
        self.llm = vllm.LLM(
            folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=1024,
            enable_prefix_caching=False, max_num_seqs=max(OTHER_BATCHES),
            kv_cache_memory_bytes=5 << 29, gpu_memory_utilization=0.02,
            compilation_config={"cudagraph_capture_sizes": sorted([*BATCHES, *OTHER_BATCHES])},
        )  # fmt: skip
        self.seconds = {"start": time.perf_counter() - began, "loading": loading[0]}
        for batch in BATCHES:
            self.generate_us(batch, 4)
        # As `vllm serve` does, so that no collection of the whole heap falls into a timing.
        gc.collect()
        gc.freeze()

    def start_seconds(self):
        """Loading includes reading the pack and converting the weights."""
        return {stage: round(seconds, 1) for stage, seconds in self.seconds.items()}

    def generate_us(self, batch, tokens, prompt=PROMPT):
        import vllm

        prompts = [
            {"prompt_token_ids": [(7919 * row + 31 * at) % 50000 for at in range(prompt)]}
            for row in range(batch)
        ]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        began = time.perf_counter()
        self.llm.generate(prompts, sampling, use_tqdm=False)
        return (time.perf_counter() - began) * 1e6

    def step_us(self, batch, steps, prompt=PROMPT):
        """The time of one more token for every sequence."""
        few = steps // 8
        return (self.generate_us(batch, few + steps, prompt) - self.generate_us(batch, few, prompt)) / steps

    def kernels_us(self, batch):
        """Where a step's time on the GPU goes. Kernels that overlap count from the end of the one before."""
        few, more = (self._profile(batch, tokens) for tokens in (4, 14))
        return {kernel: round(us / 10) for kernel, us in (more - few).most_common(24)}

    def prefill_kernels_us(self):
        return {kernel: round(us) for kernel, us in self._profile(PREFILL_BATCH, 1).most_common(12)}

    def _profile(self, batch, tokens):
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
            self.generate_us(batch, tokens)
            torch.cuda.synchronize()
        times, before = collections.Counter(), 0
        kernels = [event for event in recorded.events() if event.device_type.name == "CUDA"]
        for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
            times[kernel.name[:80]] += kernel.time_range.end - max(before, kernel.time_range.start)
            before = kernel.time_range.end
        return times

    def logits(self, batch, prompt):
        """Prompts of one token run in the same CUDA graphs as steps do."""
        (model,), kept = self.llm.apply_model(lambda model: model), []
        compute = model.compute_logits
        model.compute_logits = lambda *args: kept.append(compute(*args)) or kept[-1].clone()
        self.generate_us(batch, 1, prompt)
        del model.compute_logits
        return kept[0].float().cpu().numpy()


def serve(pipe, name, pack):
    engine = Engine(name, pack)
    for method, args in iter(pipe.recv, None):
        pipe.send(getattr(engine, method)(*args))


class Remote:
    """An engine in another process."""

    def __init__(self, name, pack):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, name, pack))
        self.process.start()

    def __call__(self, method, *args):
        self.pipe.send((method, args))
        return self.pipe.recv()


def compare(name, pair):
    """Each figure is a pair: vLLM alone, then with the pack."""

    def both(rounds, *call):
        times = [[engine(*call) for engine in pair] for _ in range(rounds)]
        return [round(statistics.median(each)) for each in zip(*times, strict=True)]

    def difference(batch, prompt):
        theirs, ours = (engine("logits", batch, prompt) for engine in pair)
        repeats = bool((ours == pair[1]("logits", batch, prompt)).all())
        return {
            "error": round(float(((ours - theirs) ** 2).sum() / (theirs**2).sum()) ** 0.5, 4),
            "repeats": repeats,
        }

    return {
        "model": name,
        "start_seconds": [engine("start_seconds") for engine in pair],
        "logits": {
            f"{batch}x{prompt}": difference(batch, prompt) for batch, prompt in ((1, 1), (32, 1), (4, PROMPT))
        },
        "prefill_us": both(5, "generate_us", PREFILL_BATCH, 1),
        "step_us": {batch: both(5, "step_us", batch, 64) for batch in BATCHES},
        "short_step_us": {batch: both(5, "step_us", batch, 16, SHORT_PROMPT) for batch in OTHER_BATCHES},
        "kernels_us": {batch: [engine("kernels_us", batch) for engine in pair] for batch in BATCHES},
        "prefill_kernels_us": [engine("prefill_kernels_us") for engine in pair],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--configs", type=Path)
    parser.add_argument("--pack")
    parser.add_argument("--out", type=Path, help="A row for each model is added to this file.")
    args = parser.parse_args()
    if args.configs:
        for name in args.models:
            write_config(name, args.configs / name)
        return
    if not (args.pack and args.out):
        parser.error("give --pack and --out, or --configs")
    pairs = {name: (Remote(name, ""), Remote(name, args.pack)) for name in args.models}
    try:
        for name, pair in list(pairs.items()):
            try:
                print(name, "started in", [engine("start_seconds") for engine in pair])
            except (EOFError, OSError):
                print(name, "did not start")
                del pairs[name]
        for name, pair in pairs.items():
            with args.out.open("a") as file:
                print(json.dumps(row := compare(name, pair)), file=file)
            times = {"prefill": row["prefill_us"], **row["step_us"], **row["short_step_us"]}
            print(
                name,
                *(f"{size}: {theirs / ours:.2f}" for size, (theirs, ours) in times.items()),
                row["logits"],
            )
    finally:
        for child in multiprocessing.active_children():
            child.kill()


if __name__ == "__main__":
    main()
