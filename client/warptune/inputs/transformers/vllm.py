"""The matrices of a model as vLLM holds them, and the batch sizes at which it runs them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from transformers import PreTrainedModel

from warptune.inputs.listing import Listing, Skipped
from warptune.inputs.transformers.matrices import Matrix
from warptune_schemas.workload import Workload

CAPTURED_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
"""The numbers of tokens for which vLLM captures CUDA graphs by default."""
DEFAULT_DTYPE = "bfloat16"
"""In which vLLM runs a model whose config names no dtype of 16 bits."""
MAX_SEQUENCES = 1024
"""The head takes one token of each sequence."""

_VOCABULARY_MULTIPLE = 64
_JOINED = (
    ("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("gate_proj", "up_proj"), ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"), ("gate_up_proj",),
)  # fmt: skip
_GATED = ("gate_proj", "w1", "gate_up_proj")
_GATES = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}


def pad_head(matrices: Sequence[Matrix]) -> None:
    """vLLM pads the vocabulary before it shards it."""
    for matrix in matrices:
        if matrix.is_head:
            matrix.n = -(-matrix.n // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE


def as_in_vllm(model: PreTrainedModel, matrices: Sequence[Matrix]) -> Iterator[Matrix]:
    """Takes one rank's shards. A joined matrix keeps the name of its first part, which decides its format."""
    config = model.config.get_text_config()
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    left = {matrix.name: matrix for matrix in matrices}
    for matrix in matrices:
        if matrix.name not in left:
            continue
        owner, _, own = matrix.name.rpartition(".")
        groups = [[f"{owner}.{part}" for part in group] for group in _JOINED if own in group]
        names = next((group for group in groups if all(name in left for name in group)), [])
        parts = [left.pop(name) for name in names or [matrix.name]]
        joined = replace(
            parts[0], n=sum(part.n for part in parts), has_bias=any(part.has_bias for part in parts)
        )
        joined.layout, joined.max_rows = "nk", MAX_SEQUENCES if joined.is_head else None
        if names and own in _GATED and not joined.experts and activation in _GATES:
            # The same layer is also listed without its gate, which is how it runs beside LoRA adapters.
            yield replace(joined, gate=_GATES[activation])
        if joined.is_summed and joined.has_bias and not joined.experts:
            # Only the first rank adds the bias.
            yield replace(joined, has_bias=False)
        yield joined


def served_by_plugin(listing: Listing) -> Listing:
    """Keeps the workloads that the plug-in can take, each with the sizes that get the full search."""
    gated = {
        name
        for entry in listing
        if entry.workload.op == "matmul" and entry.workload.gated
        for name in entry.names
    }
    entries, skipped = [], list(listing.skipped)
    for entry in listing:
        if not _is_servable(entry.workload):
            skipped += [Skipped(name, "the vLLM plug-in does not serve such layers") for name in entry.names]
        elif entry.workload.gated or not gated.issuperset(entry.names):
            # A long prompt runs in chunks of the largest size.
            entries.append(replace(entry, sizes=(*CAPTURED_SIZES, entry.workload.max_size)))
        else:
            entries.append(replace(entry, sizes=(1,)))
    return replace(listing, entries=tuple(entries), skipped=tuple(skipped))


def with_sizes(listing: Listing, sizes: Sequence[int]) -> Listing:
    """Replace the sizes that vLLM captures by default. They may widen any range but the head's."""
    of_head = tuple(min(size, MAX_SEQUENCES) for size in sizes)
    entries = (
        replace(entry, sizes=of_head if entry.workload.max_size == MAX_SEQUENCES else tuple(sizes))
        for entry in listing
    )
    return replace(listing, entries=tuple(entries))


def _is_servable(workload: Workload) -> bool:
    if workload.op == "moe" and "bias" in getattr(workload, "down_epilogue", ()):
        return False
    has_integers = workload.weights is None or "int" in workload.weights.weight_dtype
    return workload.op in ("matmul", "moe") and has_integers
