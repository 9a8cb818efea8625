"""Decides which of a model's layers run on our kernels, and logs why the others do not."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor import utils as loading
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.platforms import current_platform

from warptune_runtime.torch.frontends.vllm import methods
from warptune_runtime.torch.frontends.vllm.formats import EightBit, Packed, Plain, format_of
from warptune_runtime.torch.frontends.vllm.gates import Gate, gates_of
from warptune_runtime.torch.frontends.vllm.kernels import Kernels
from warptune_runtime.torch.frontends.vllm.methods import DOWN, GATE_UP, Matrix, tensors_of
from warptune_runtime.torch.ops.base import NoPlanError, dtype_name, workload_of
from warptune_runtime.torch.ops.linear import LinearKey
from warptune_runtime.torch.ops.moe import MoeKey
from warptune_runtime.torch.passes.dependent_launch import enable_dependent_launches
from warptune_schemas.weights import UNIT_ROWS

logger = init_logger("vllm.warptune")

_FORWARDS = (ColumnParallelLinear.forward, ReplicatedLinear.forward, RowParallelLinear.forward)
_READ_BACK = re.compile(r"kv_b_proj$|\.indexer\.")
"""Attention recovers these layers' weights by passing them an identity, which a fixed scale would round."""
_EXPERT_FEATURES = ("_defer_moe_finalize", "require_partial_expert_execution", "qat_activation_key")
_EXPERT_GATES = {"silu": "swiglu", "gelu_tanh": "geglu"}


def take_over(model: nn.Module, has_adapters: bool, compilation: Any = None) -> None:
    """Call this once the weights are loaded, and before vLLM processes them. It may add to `compilation`."""
    kernels = Kernels(_device(), bool(envs.VLLM_BATCH_INVARIANT))
    # An adapter adds to a layer's output before the activation.
    gates = {} if has_adapters else dict(gates_of(model))
    layers, unserved = list(_layers_of(model)), defaultdict(list)
    for name, layer in layers:
        try:
            if isinstance(layer, RoutedExperts):
                method = _experts_method(name, layer, kernels)
            else:
                method = _linear_method(name, layer, gates.get(layer), kernels)
        except NoPlanError as error:
            unserved[str(error)].append(name)
        else:
            del layer.quant_method  # It may be a module, which only another module can replace.
            layer.quant_method = method
    served = len(layers) - sum(map(len, unserved.values()))
    if served:
        enable_dependent_launches()
    if compilation and kernels.has_fusions:
        # It relies on parts of vLLM's compiler, which no other pack should have to find unchanged.
        from warptune_runtime.torch.frontends.vllm.fusions import add_fusions

        op_names = {getattr(getattr(layer, "quant_method", None), "op_name", "") for _, layer in layers}
        add_fusions(model, op_names - {""}, kernels, compilation)
    fused = sum(gate.is_fused for gate in gates.values())
    logger.info("warptune serves %d of %d layers, %d of them with their gate", served, len(layers), fused)
    for reason, names in unserved.items():
        others = f" and {len(names) - 1} more" * (len(names) > 1)
        logger.warning("warptune leaves %s%s to vLLM: %s", names[0], others, reason)


def _device() -> torch.device:
    kind = current_platform.device_type
    return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)


def _layers_of(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The layers that multiply. A model with no head takes its logits from its largest embedding."""
    modules = list(model.modules())
    embeddings = [each for each in modules if isinstance(each, VocabParallelEmbedding)]
    heads = [each for each in embeddings if isinstance(each, ParallelLMHead)]
    if not heads and any(isinstance(each, LogitsProcessor) for each in modules):
        heads = sorted(embeddings, key=lambda each: each.num_embeddings)[-1:]
    for name, layer in model.named_modules():
        # Mamba keeps a convolution's filter in a linear layer.
        is_filter = isinstance(layer, LinearBase) and getattr(layer, "weight", torch.empty(0)).dim() > 2
        if (isinstance(layer, LinearBase | RoutedExperts | nn.Linear) and not is_filter) or layer in heads:
            yield name, layer


def _matrix(layer: Any, parts: list[int], k: int, kernels: Kernels, prefix: str = "") -> Matrix:
    tensors = tensors_of(layer, prefix)
    # Both stacks of experts take one size of group.
    longest_k = (
        max(layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition) if prefix else k
    )
    form = format_of(layer, tensors, longest_k)
    codes = tensors[form.codes]
    if layer.params_dtype not in (torch.float16, torch.bfloat16):
        raise NoPlanError(f"its dtype is {dtype_name(layer.params_dtype)}")
    if codes.device != kernels.device or getattr(codes, "_vllm_is_uva_offloaded", False):
        raise NoPlanError("its weights are offloaded")
    if getattr(loading, "is_weights_pre_processed", bool)() and (prefix or not isinstance(form, Plain)):
        raise NoPlanError("its weights were stored in the layout of vLLM's kernel")
    if codes.shape[-2:] != form.codes_shape(sum(parts), k) or getattr(layer, "is_bmm", False):
        raise NoPlanError("its weights are padded or rearranged")
    if isinstance(form, Plain) and codes.dtype != layer.params_dtype:
        raise NoPlanError(f"its weights are {dtype_name(codes.dtype)}")
    return Matrix(form, parts, k, prefix)


def _linear_method(name: str, layer: Any, gate: Gate | None, kernels: Kernels) -> object:
    if is_head := isinstance(layer, VocabParallelEmbedding):
        parts, k = [layer.num_embeddings_per_partition], layer.embedding_dim
    elif type(layer).forward in _FORWARDS:
        parts, k = layer.output_partition_sizes, getattr(layer, "input_size_per_partition", layer.input_size)
    elif not isinstance(layer, LinearBase):
        raise NoPlanError("the model builds it as a plain nn.Linear")
    else:
        raise NoPlanError(f"{type(layer).__name__} chooses its own kernel")
    matrix = _matrix(layer, parts, k, kernels)
    is_summed = isinstance(layer, RowParallelLinear) and layer.tp_size > 1
    if is_summed and isinstance(matrix.format, Packed) and matrix.format.groups:
        raise NoPlanError("with desc_act, its groups are scattered over the ranks")
    if isinstance(matrix.format, EightBit) and matrix.format.has_input_scale and _READ_BACK.search(name):
        raise NoPlanError("attention reads its weights, and its input has a fixed scale")
    is_plain = isinstance(matrix.format, Plain)
    # Of the ranks whose outputs are summed, only the first adds the bias.
    leaves_bias = getattr(layer, "skip_bias_add", False) or (is_summed and layer.tp_rank > 0)
    fields = matrix.format.fields(layer.params_dtype)
    fields["epilogue"] += ["bias"] * (getattr(layer, "bias", None) is not None and not leaves_bias)

    def method(*steps: str) -> object:
        workload = workload_of(
            **fields | {"epilogue": [*fields["epilogue"], *steps]}, op="matmul", m=1, n=sum(parts), k=k
        )
        # An all-reduce may read its residual early, so all before the kernel that feeds it must have ended.
        op_name = kernels.op_name(LinearKey(workload, not is_plain), overlaps=not is_summed)
        plain = methods.WarptuneHeadMethod if is_head else methods.WarptuneLinearMethod
        return (plain if is_plain else methods.WarptuneQuantisedMethod)(name, matrix, workload, op_name)

    chosen = None
    if gate and isinstance(layer, ColumnParallelLinear) and not (layer.gather_output or layer.skip_bias_add):
        try:
            chosen = method(gate.step)
            gate.remove_activation()
        except NoPlanError as error:
            logger.warning_once("warptune leaves a gate's activation to vLLM: %s", str(error))
    chosen = chosen or method()
    # These ask the layer before to quantise the input, which our kernel does itself.
    for request in ("input_quant_key", "_input_quant_key"):
        vars(layer).pop(request, None)
    return chosen


def _experts_method(name: str, layer: Any, kernels: Kernels) -> object:
    config = layer.moe_config
    if reason := _obstacle(layer, config):
        raise NoPlanError(reason)
    hidden, intermediate = config.hidden_dim, config.intermediate_size_per_partition
    gate_up = _matrix(layer, [intermediate] * 2, hidden, kernels, GATE_UP)
    down = _matrix(layer, [hidden], intermediate, kernels, DOWN)
    if isinstance(down.format, Packed) and (
        down.format.groups or hidden % UNIT_ROWS or intermediate % UNIT_ROWS
    ):
        raise NoPlanError("its experts have desc_act, or sizes that 8 does not divide")
    fields = down.format.fields(layer.params_dtype)
    steps = fields.pop("epilogue")
    workload = workload_of(
        **fields, op="moe", m=1, experts=layer.local_num_experts, top_k=layer.top_k, hidden=hidden,
        intermediate=intermediate, gate_up_epilogue=[*steps, _EXPERT_GATES[layer.activation.value]],
        down_epilogue=steps,
    )  # fmt: skip
    op_name = kernels.op_name(
        MoeKey(workload, is_required=True), overlaps=config.tp_size * config.ep_size == 1
    )
    return methods.WarptuneExpertsMethod.named_as(layer.quant_method)(
        name, layer, (gate_up, down), workload, op_name
    )


def _obstacle(layer: Any, config: Any) -> str | None:
    """Why a layer of experts stays with vLLM, whatever its weights are."""
    parallel = config.moe_parallel_config
    moves = parallel.use_all2all_kernels or parallel.dp_size > 1 or parallel.enable_eplb
    is_clamped = any(getattr(layer, f"swiglu_{name}") is not None for name in ("limit", "alpha", "beta"))
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    unpadded = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
    is_special = type(layer).forward_modular is not RoutedExperts.forward_modular or any(
        getattr(config, name, None) for name in _EXPERT_FEATURES
    )
    reasons = {
        "its experts take adapters": config.is_lora_enabled,
        "its tokens or experts move between ranks": moves,
        "its gate is neither SwiGLU nor GeGLU": is_clamped or layer.activation.value not in _EXPERT_GATES,
        "its experts have a bias": config.has_bias,
        "its router weighs the experts' inputs": layer.apply_router_weight_on_input,
        "vLLM has padded its experts": sizes != unpadded,
        "its model needs a feature of vLLM's own kernels": is_special,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
