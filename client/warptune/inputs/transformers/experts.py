"""Joins the two grouped products of an expert layer into one `moe`, where one computes the layer."""

import math
from collections.abc import Iterator, Sequence

from torch import nn

from warptune.inputs.listing import Difference, Entry, Finding
from warptune.inputs.nearest import PERMUTED, TRANSPOSED
from warptune_runtime.torch.private import is_experts
from warptune_runtime.torch.weights.checkpoints.modules import expert_layer, is_llama4_experts
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.experts import GroupedMatmul
from warptune_schemas.quantisable import SCALE_BLOCK, scale_blocks
from warptune_schemas.workload import Workload, parse_workload

_FORMAT = {"dtype", "out_dtype", "weight_dtype", "block_scale", "quantise_from", "fixed_scale"}


def with_expert_layers(
    model: nn.Module, found: Sequence[Finding], rows: dict[str, int], as_stored: bool
) -> Iterator[Finding]:
    """With `as_stored`, 16-bit weights lie as the model holds them. An engine rearranges them as it loads."""
    products = {each.names[0]: each.workload for each in found if isinstance(each, Entry)}
    joined: set[str] = set()
    settled: set[Difference] = set()
    differences = {each for each in found if isinstance(each, Difference)}
    for name, module in model.named_modules():
        parts = f"{name}.{'gate_' * hasattr(module, 'gate_up_proj')}up_proj", f"{name}.down_proj"
        first, second = map(products.get, parts)
        if not (isinstance(first, GroupedMatmul) and isinstance(second, GroupedMatmul)):
            continue
        # Only the loader of checkpoints gives a `moe` to Llama 4's experts, and to those with no gate.
        is_quantised = bool(first.weight_dtype or first.block_scale or first.quantise_from)
        has_gate = parts[0].endswith("gate_up_proj")
        if (is_experts(type(module)) and (has_gate or is_quantised)) or (
            is_llama4_experts(module) and is_quantised
        ):
            if isinstance(
                layer := _layer(module, name, first, second, rows, as_stored and not is_quantised), str
            ):
                yield Difference(name, f"it is listed as two grouped products: {layer}")
            else:
                joined.update(parts)
                settled.update(Difference(part, TRANSPOSED) for part in parts if as_stored)
                # Experts that permute their input get a row for each token that visits them.
                is_permuted = Difference(parts[0], PERMUTED) in differences
                yield name, layer.model_copy(update={"top_k": 1}) if is_permuted else layer
    for each in found:
        if not (each.names[0] in joined if isinstance(each, Entry) else each in settled):
            yield each


def _layer(
    module: nn.Module,
    name: str,
    first: GroupedMatmul,
    second: GroupedMatmul,
    rows: dict[str, int],
    as_stored: bool,
) -> Workload | str:
    if isinstance(how := expert_layer(module, name), str):
        return how
    if (shared := first.model_dump(include=_FORMAT)) != second.model_dump(include=_FORMAT):
        return "they differ in format"
    steps, is_padded = [*first.epilogue, how.gate or "relu2"], first.block_scale and how.gate
    fields = {
        "op": "moe", "m": rows, "experts": first.groups, "top_k": how.top_k, "hidden": first.k,
        # The loader pads it, so that the gated rows start a block.
        "intermediate": scale_blocks(second.k) * SCALE_BLOCK if is_padded else second.k,
        "group_size": math.gcd(first.group_size or 0, second.group_size or 0) or None,
        "gate_up_epilogue": steps, "down_epilogue": second.epilogue,
    }  # fmt: skip
    if as_stored:
        fields |= {"b_layout": "kn" if how.is_transposed else "nk", "interleaved": how.is_interleaved}
    try:
        return parse_workload(fields | shared)
    except InvalidWorkloadError as error:
        return str(error)
