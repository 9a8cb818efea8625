"""Runs in vLLM's environment: engine.py JOBS.json RESULTS.json. Each job starts an engine and generates."""

import gc
import json
import logging
import os
import sys
import traceback
from pathlib import Path

PROMPTS = [[1, 7, 19, 4, 30, 11, 2, 25, 16], [3, 9], [88, 51, 6, 42]]
SMALL = {
    "skip_tokenizer_init": True, "enforce_eager": True, "kv_cache_memory_bytes": 1 << 22, "max_model_len": 32,
    "max_num_seqs": 4, "max_num_batched_tokens": 32, "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.01, "distributed_executor_backend": "uni",
}  # fmt: skip


def inspect(worker):
    """Runs in each rank."""
    from vllm.ray.ray_env import get_env_vars_to_copy

    plugin = sys.modules.get("warptune_runtime.torch.frontends.vllm")
    model = worker.get_model()
    storages = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()
    }
    return {
        "coverage": plugin and plugin.coverage(),
        "weight_bytes": sum(storages.values()),
        "imported": sorted(name for name in sys.modules if name.startswith("warptune")),
        "copied_by_ray": sorted(get_env_vars_to_copy()),
        "logits": vars(worker).pop("logits", None),
    }


def keep_logits(worker):
    model = worker.get_model()
    compute = type(model).compute_logits

    def compute_logits(*args, **kwargs):
        logits = compute(model, *args, **kwargs)
        vars(worker).setdefault("logits", []).extend([] if logits is None else logits.tolist())
        return logits

    model.compute_logits = compute_logits


def generate(engine, adapter=None):
    import vllm
    from vllm.lora.request import LoRARequest

    before = engine.collective_rpc(inspect)
    outputs = engine.generate(
        [{"prompt_token_ids": each} for each in PROMPTS],
        vllm.SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, detokenize=False),
        lora_request=adapter and LoRARequest("adapter", 1, adapter),
        use_tqdm=False,
    )
    ranks = engine.collective_rpc(inspect)
    served = [
        now["coverage"] and now["coverage"]["served"] - then["coverage"]["served"]
        for now, then in zip(ranks, before, strict=True)
    ]
    return ranks[0] | {"tokens": [list(each.outputs[0].token_ids) for each in outputs], "served": served}


def run(model, options=(), adapter=None, replacement=None, environment=()):
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    os.environ.update(environment)
    try:
        engine = vllm.LLM(model, **SMALL | dict(options))
        engine.collective_rpc(keep_logits)
        if replacement:
            generate(engine)
            engine.collective_rpc("reload_weights", kwargs={"weights_path": replacement})
        result = generate(engine, adapter)
        engine.llm_engine.engine_core.shutdown()
        return result
    finally:
        for name in environment:
            del os.environ[name]
        cleanup_dist_env_and_memory()


def main(jobs, destination):
    results, log = {}, []
    # vLLM resets the handlers, and leaves the filters.
    logging.getLogger("vllm.warptune").addFilter(lambda record: log.append(record.getMessage()) or True)
    for name, job in json.loads(Path(jobs).read_text()).items():
        try:
            results[name] = run(**job) | {"log": "\n".join(log)}
        except Exception:
            results[name] = {"error": traceback.format_exc()}
        log.clear()
        gc.freeze()  # vLLM collects garbage several times for each engine.
    Path(destination).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
