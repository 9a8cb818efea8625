"""PyTorch stand-ins for the native ops that vLLM's ordinary wheel has only for GPUs. Sampling is greedy."""

import importlib.util
import os

import torch
from torch.nn import functional


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def register():
    from vllm import _custom_ops as ops
    from vllm.platforms import CpuArchEnum, Platform
    from vllm.v1.attention.backends import cpu_attn

    # On x86, vLLM wants its own shared-memory collectives, and from 0.36 a Triton for CPUs.
    Platform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    torch.ops._C.silu_and_mul = None  # It is looked up, but with no custom ops it is never called.
    torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
    ops.topk_softmax = topk_softmax
    modules = [ops]
    if importlib.util.find_spec("vllm._cpu_ops"):
        modules += [runner := importlib.import_module("vllm._cpu_ops"), cpu_attn]
        vars(runner).update({name: each for name, each in globals().items() if name.endswith("_cpu")})
        # It would try every way of sampling.
        importlib.import_module("vllm.v1.worker.cpu.warmup").warmup_kernels = lambda *_, **__: None
    for module in modules:
        module.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
        module.cpu_attn_reshape_and_cache, module.cpu_attention_with_kv_cache = write_cache, attend
    replace_experts()
    accept_every_format()
    compile_as_on_a_gpu()


def compile_as_on_a_gpu():
    """On a CPU vLLM compiles one graph, without its own passes. A job may ask for a GPU's way."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def check_and_update_config(config):
        mode = config.compilation_config.mode
        update(config)
        if os.environ.get("COMPILE_AS_ON_A_GPU"):
            config.compilation_config.mode, config.compilation_config.ir_enable_torch_wrap = mode, True
            config.compilation_config.compile_sizes = []
            # This pass only rewrites native ops, and looks them up first.
            passes = importlib.import_module("vllm.compilation.passes.pass_manager")
            passes.FixFunctionalizationPass.__call__ = lambda *_: None

    CpuPlatform.check_and_update_config = staticmethod(check_and_update_config)


def accept_every_format():
    """vLLM builds a quantised layer only if it has a kernel for it, although warptune's then runs."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    accepts = staticmethod(lambda *_, **__: (True, None))
    for name, kernel in vars(linear).items():
        if name.startswith("CPU"):
            kernel.is_supported = kernel.can_implement = accepts
    for name in ("CPUExpertsInt4", "CPUExpertsInt8"):
        if hasattr(cpu_moe, name):
            getattr(cpu_moe, name).is_supported_config = accepts


def replace_experts():
    """Keeps the class's name and its weights, which is all that warptune sees of it."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    def apply(self, layer, x, topk_weights, topk_ids, **_):
        ids = topk_ids.long() if layer.expert_map is None else layer.expert_map[topk_ids].long()
        gate, up = torch.einsum("th,tkih->tki", x.float(), layer.w13_weight[ids].float()).chunk(2, -1)
        out = torch.einsum("tki,tkhi->tkh", functional.silu(gate) * up, layer.w2_weight[ids].float())
        return (out * (topk_weights * (ids >= 0))[..., None]).sum(1).to(x.dtype)

    UnquantizedFusedMoEMethod.is_monolithic = False
    UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
    UnquantizedFusedMoEMethod.maybe_make_prepare_finalize = lambda *_, **__: None
    UnquantizedFusedMoEMethod.apply = apply


def topk_softmax(weights, ids, _, logits, renormalize=False, *__, **___):
    shares, chosen = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(shares / shares.sum(-1, keepdim=True) if renormalize else shares)
    ids.copy_(chosen)


def map_slots(starts, positions, table, out, block):
    for request in range(len(starts) - 1):
        own = slice(starts[request], starts[request + 1])
        out[own] = table[request, positions[own] // block].long() * block + positions[own] % block


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    block = key_cache.shape[2]
    key_cache[slots // block, :, slots % block] = keys[: len(slots)]
    value_cache[slots // block, :, slots % block] = values[: len(slots)]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for request, length in enumerate(seq_lens.tolist()):
        first, end = query_start_loc[request : request + 2].tolist()
        blocks = block_table[request, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            each[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for each in (key_cache, value_cache)
        )
        mask = torch.ones(end - first, length, dtype=torch.bool).tril(length - (end - first))
        output[first:end] = functional.scaled_dot_product_attention(
            query[first:end].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


# The rest is for the model runner of 0.36.


def _requests(indices, starts):
    """Each request's row in the batch, its row in the runner's state, and its tokens in the batch."""
    return [(row, own, int(starts[row]), int(starts[row + 1])) for row, own in enumerate(indices.tolist())]


def prepare_prefill_inputs_cpu(ids, _, indices, starts, all_ids, prompt_lengths, computed):
    for _, own, first, end in _requests(indices, starts):
        if computed[own] < prompt_lengths[own]:
            ids[first:end] = all_ids[own, computed[own] : computed[own] + end - first]


def prepare_pos_seq_lens_cpu(indices, starts, computed, positions, lengths):
    lengths[len(indices) :] = 0
    for row, own, first, end in _requests(indices, starts):
        positions[first:end] = computed[own] + torch.arange(end - first)
        lengths[row] = computed[own] + end - first


def combine_sampled_and_draft_tokens_cpu(ids, indices, last, starts, lengths, prompt_lengths, *_):
    for row, own, _, end in _requests(indices, starts):
        if lengths[row] > prompt_lengths[own]:
            ids[end - 1] = last[own].item()
    return starts[1 : len(indices) + 1].long() - 1


def post_update_cpu(indices, computed, last, _, sampled, counts, __, starts, all_ids, totals):
    for row, own, first, end in _requests(indices, starts):
        if own < 0:
            continue
        if counts[row]:
            last[own] = all_ids[own, totals[own]] = sampled[row, 0].item()
            totals[own] += 1
        computed[own] += end - first


def gather_block_table_cpu(table, out, indices, *_):
    out[: len(indices)] = table[indices.long()]


def compute_slot_mapping_cpu(table, out, indices, starts, positions, block, _, padding):
    out.fill_(padding)
    map_slots(starts[: len(indices) + 1], positions, table[indices.long()], out, block)


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)
