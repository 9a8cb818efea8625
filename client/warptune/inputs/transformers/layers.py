"""The workload of each layer of a model that has no weights."""

from functools import partial

from transformers import PreTrainedModel

from warptune.inputs.layers import float_dtype
from warptune.inputs.listing import Finding, Skipped
from warptune.inputs.nearest import Layer, findings
from warptune.inputs.serving import Serving
from warptune.inputs.transformers.experts import with_expert_layers
from warptune.inputs.transformers.images import convolutions
from warptune.inputs.transformers.matrices import Matrix, matrices_of
from warptune.inputs.transformers.quantisation import quantise
from warptune.inputs.transformers.sharding import shard
from warptune.inputs.transformers.vllm import as_in_vllm, pad_head
from warptune_runtime.torch.weights.checkpoints.names import Names, Part
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_schemas import dtypes

ROWS = {"min": 1, "max": 8192}


def layers(
    model: PreTrainedModel,
    own_dtype: str,
    dtype: str | None,
    scheme: Scheme | None,
    serving: Serving,
    widens: bool,
    notices: list[str],
) -> list[Finding]:
    found = list(matrices_of(model))
    matrices = [item for item in found if isinstance(item, Matrix)]
    if serving.engine:
        pad_head(matrices)
    if serving.ranks > 1:
        shard(model, matrices, serving, notices)
    if serving.engine:
        matrices = list(as_in_vllm(model, matrices))
    # A quantised layer keeps its format, and `dtype` replaces that of its activations.
    is_plain = not scheme or dtypes.BITS.get(dtypes.canonical_dtype(dtype or own_dtype), 16) < 16
    activations = dtypes.canonical_dtype(own_dtype if is_plain else dtype or own_dtype)
    names = Names(model) if scheme else None

    def describe(matrix: Matrix) -> Layer:
        rows = ROWS | {"max": matrix.max_rows or ROWS["max"]}
        fields = {"op": "matmul", "m": rows, "n": matrix.n, "k": matrix.k, "b_layout": matrix.layout}
        layer = Layer(fields, activations, experts=matrix.experts)
        if scheme and names and (matrix.is_linear or matrix.experts):
            _quantise(layer, matrix, scheme, names, widens)
        layer.steps += ["bias"] * matrix.has_bias + [*filter(None, [matrix.gate])]
        return layer

    listed = (findings(item.name, partial(describe, item), dtype if is_plain else None) for item in matrices)
    ran = [] if serving.engine else convolutions(model, dtype or float_dtype(own_dtype), notices)
    sized = {name for entry in ran for name in entry.names}
    skipped = (item for item in found if isinstance(item, Skipped) and item.name not in sized)
    products = with_expert_layers(
        model, [finding for some in listed for finding in some], ROWS, not serving.engine
    )
    return [*products, *ran, *skipped]


def _quantise(layer: Layer, matrix: Matrix, scheme: Scheme, names: Names, widens: bool) -> None:
    owner, _, tensor = matrix.name.rpartition(".")
    if matrix.experts and tensor in ("gate_up_proj", "up_proj", "down_proj"):
        aliases = names.aliases(owner, Part(tensor.removesuffix("_proj"), None))
    else:
        aliases = names.aliases(matrix.name)
    if scheme.leaves_out(aliases, matrix.is_head):
        return
    if form := scheme.format_of(aliases, is_expert=bool(matrix.experts)):
        quantise(layer, form, widens)
    elif scheme.unread_method:
        layer.differences.append(f"it may be quantised by {scheme.unread_method:.40}, which is not read")
