"""The `quant_method`s that replace vLLM's on the layers that we serve.

vLLM calls `process_weights_after_loading` again when it replaces weights, and copies the parameters that
result into the old ones. So all that a kernel reads is a parameter of its layer, and keeps its address.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from warptune_runtime.errors import CheckpointError
from warptune_runtime.torch.frontends.vllm.formats import Format, Plain
from warptune_runtime.torch.frontends.vllm.kernels import run
from warptune_schemas.experts import Moe
from warptune_schemas.workload import Matmul

GATE_UP, DOWN = "w13_", "w2_"
_OURS = "warptune_"


class Matrix(NamedTuple):
    """One of a layer's weight matrices, or one stack of its experts' matrices."""

    format: Format
    parts: Sequence[int]
    k: int
    prefix: str = ""
    """How the names of a stack's tensors start."""

    def name_of(self, operand: str) -> str:
        """The weights keep their name, by which vLLM finds a layer's device."""
        return self.prefix + (self.format.codes if operand == "b" else _OURS + operand)

    def convert(self, layer: nn.Module, name: str) -> None:
        """Replace the tensors that vLLM loaded with the kernel's operands."""
        if isinstance(self.format, Plain):
            return
        loaded = tensors_of(layer, self.prefix)
        stacks = {own: each.data if self.prefix else each.data[None] for own, each in loaded.items()}
        try:
            operands = self.format.operands(stacks, self.parts, self.k)
        except ValueError as error:
            raise CheckpointError(f"{name}: {error}") from None
        for own in loaded:
            delattr(layer, self.prefix + own)
        for own, stack in operands.items():
            operand = stack if self.prefix or own == "input_scale" else stack[0]
            layer.register_parameter(
                self.name_of(own), nn.Parameter(operand.contiguous(), requires_grad=False)
            )


def tensors_of(layer: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The parameters that make up one matrix, by their names without the prefix."""
    named = layer.named_parameters(recurse=False, remove_duplicate=False)
    return {
        name.removeprefix(prefix): each for name, each in named if name.startswith(prefix) and name != "bias"
    }


def has_converted_weights(layer: nn.Module) -> bool:
    method = getattr(layer, "quant_method", None)
    if isinstance(method, WarptuneExpertsMethod):
        return not isinstance(method.matrices[0].format, Plain)
    return isinstance(method, WarptuneQuantisedMethod)


def _count_input_scales_twice(layer: Any) -> None:
    """On a reload, vLLM converts a layer once as many values have arrived as its parameters hold.

    The gate's and the other projection's input scales go to one place, so it would start before the last.
    """
    scales = layer.w13_input_scale
    layer.register_parameter(f"{GATE_UP}spare", nn.Parameter(torch.empty_like(scales), requires_grad=False))
    with scales.device:
        record_metadata_for_reloading(layer)


class _Linear:
    def __init__(self, name: str, matrix: Matrix, workload: Matmul, op_name: str) -> None:
        self.name, self.matrix, self.op_name = name, matrix, op_name
        self.operands = [matrix.name_of(each.name) for each in workload.inputs[1:] if each.name != "bias"]
        self.order = matrix.name_of("order") if getattr(matrix.format, "groups", None) else None
        self.adds_bias = "bias" in workload.steps
        self.has_float32_bias = self.adds_bias and bool(workload.quantise_from)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.matrix.convert(layer, self.name)
        if self.has_float32_bias:
            layer.bias.data = layer.bias.data.float()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        if self.order:
            rows = rows.index_select(1, getattr(layer, self.order))
        inputs = [rows, *[getattr(layer, name) for name in self.operands]]
        if self.adds_bias:
            # A model may pass another bias than the layer's own, or none.
            inputs.append(torch.zeros_like(layer.bias) if bias is None else bias.to(layer.bias.dtype))
        out = run(self.op_name, inputs)
        if bias is not None and not self.adds_bias:
            out += bias
        return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


class WarptuneLinearMethod(_Linear, UnquantizedLinearMethod):
    """Its base class tells the rest of vLLM that `weight` is a plain matrix."""


class WarptuneHeadMethod(_Linear, UnquantizedEmbeddingMethod):
    """It still looks up tokens, for a head that is also the model's embedding."""


class WarptuneQuantisedMethod(_Linear, LinearMethodBase):
    def create_weights(self, *_: object, **__: object) -> None:
        raise NotImplementedError("vLLM's own method has created the weights")


class WarptuneExpertsMethod(FusedMoEMethodBase):
    """vLLM chooses the experts, runs any shared ones, and adds up the ranks' results."""

    def __init__(
        self, name: str, layer: Any, matrices: tuple[Matrix, Matrix], workload: Moe, op_name: str
    ) -> None:
        super().__init__(layer.moe_config)
        self.name, self.matrices, self.op_name = name, matrices, op_name
        inputs = [argument.name for argument in workload.inputs]
        places = {
            at: matrix.name_of(own)
            for product, matrix in enumerate(matrices)
            for own, at in workload.places(product).items()
            if own != "a"
        }
        routing = inputs.index("expert_ids")
        self.before_routing = [places[at] for at in sorted(places) if at < routing]
        self.after_routing = [places[at] for at in sorted(places) if at > routing]
        if workload.fixed_scale:
            _count_input_scales_twice(layer)

    @classmethod
    def named_as(cls, replaced: object) -> type["WarptuneExpertsMethod"]:
        """vLLM's loader of experts goes by the name of the method's class."""
        return type(type(replaced).__name__, (cls,), {})

    def create_weights(self, *_: object, **__: object) -> None:
        raise NotImplementedError("vLLM's own method has created the weights")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *_: object, **__: object) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        for matrix in self.matrices:
            matrix.convert(layer, self.name)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, shared_experts: object,
        shared_experts_input: object,
    ) -> Tensor:  # fmt: skip
        if layer.expert_map is not None:
            # Another rank's expert becomes -1, which adds nothing.
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        before, after = (
            [getattr(layer, name) for name in names] for names in (self.before_routing, self.after_routing)
        )
        return run(self.op_name, [x, *before, topk_ids.int(), topk_weights.float(), *after])
