"""An expert layer as two grouped products over its pairs of a token and an expert."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

from warptune_schemas.experts import Moe
from warptune_tuner.kernels.gemm import BlockScales, Gemm, Groups, RowQuantisation
from warptune_tuner.kernels.lowering import Layers, Lowering, dense_matrix, lower
from warptune_tuner.kernels.views import Address, Linear, Matrix, round_up
from warptune_tuner.ops.grouped_matmul.lowering import InnerProduct, group_features


class ExpertProduct(InnerProduct):
    """One of a layer's products. Its `m` counts tokens, as the call does."""

    layer: Moe
    number: int
    by_pair: bool
    """Whether the pairs are left unsorted, each a group of its own."""

    @property
    def rows_per_size(self) -> int:
        return self.layer.top_k

    def placed(self, gemm: Gemm) -> Gemm:
        return _placed_in_layer(as_stored(gemm, self.layer), self)


def as_stored(gemm: Gemm, layer: Moe) -> Gemm:
    """One of the layer's products, reading the weights and the steps' operands in the layer's arrangement."""
    b, n = gemm.b, gemm.workload.extents[2]
    if layer.b_layout == "kn":
        stored = dense_matrix(b.address.tensor, b.dtype, Linear(n), gemm.k, layer.experts, k_major=False)
        b = replace(stored, rows=b.rows, gate_rows=b.gate_rows)
    if not (layer.interleaved and gemm.workload.gated):
        return replace(gemm, b=b)
    # The gated half of each operand starts at its second item, rather than at its middle.
    operands = (
        replace(each, address=replace(each.address, offset=each.address.offset // (n // 2)), column_items=2)
        for each in gemm.step_operands
    )
    b = replace(b, rows=Linear(n), gate_rows=0)
    return replace(gemm, b=b, step_operands=tuple(operands), gates_neighbours=True)


@lru_cache(maxsize=256)
def expert_product(layer: Moe, number: int, by_pair: bool) -> ExpertProduct:
    fields = dict(layer.products()[number]) | {"m": layer.m}
    return ExpertProduct(**fields, layer=layer, number=number, by_pair=by_pair)


@dataclass(frozen=True)
class LayerMemory:
    ids: Address
    weights: Address
    out: Address
    offsets: Address
    order: Address
    """The pair in each sorted row."""
    rows: Address
    """The sorted row of each pair."""
    hidden: Address
    results: Address
    free: Address


@lru_cache(maxsize=256)
def layer_memory(layer: Moe) -> LayerMemory:
    """Three of the call's tensors, and then the workspace."""
    names, pairs = [each.name for each in layer.inputs], layer.extents[1]
    sizes = 4 * layer.experts, 4 * pairs, 4 * pairs, 2 * pairs * layer.intermediate, 2 * pairs * layer.hidden
    starts = accumulate((round_up(size, 256) for size in sizes), initial=0)
    given = names.index("expert_ids"), names.index("expert_weights"), len(names)
    return LayerMemory(*map(Address, given), *(Address(len(names) + 1, start) for start in starts))


def _placed_in_layer(gemm: Gemm, product: ExpertProduct) -> Gemm:
    """With the layer's tensors and workspace in place of the product's own arguments."""
    layer, first, memory = product.layer, product.number == 0, layer_memory(product.layer)
    places = {name: Address(tensor) for name, tensor in layer.places(product.number).items()}

    def moved(address: Address) -> Address:
        return replace(places[product.inputs[address.tensor].name], offset=address.offset)

    def gathered(rows: Matrix) -> Matrix:
        order = None if product.by_pair else memory.order
        return replace(rows, address=moved(rows.address), order=order, repeat=layer.top_k)

    assert isinstance(gemm.a, Matrix)
    scales = gemm.scales and BlockScales(
        gemm.scales.a and gathered(gemm.scales.a),
        replace(gemm.scales.b, address=moved(gemm.scales.b.address)),
    )
    if (by_rows := gemm.row_quantisation) and by_rows.fixed_scale:
        by_rows = RowQuantisation(moved(by_rows.fixed_scale))
    return replace(
        gemm,
        a=gathered(gemm.a) if first else replace(gemm.a, address=memory.hidden),
        b=replace(gemm.b, address=moved(gemm.b.address)),
        output=replace(gemm.output, address=memory.hidden if first else memory.results),
        step_operands=tuple(replace(each, address=moved(each.address)) for each in gemm.step_operands),
        groups=Groups(layer.experts, memory.ids if product.by_pair else memory.offsets, product.by_pair),
        scales=scales,
        row_quantisation=by_rows,
        batch_invariant=layer.batch_invariant,
        workspace=memory.free,
    )


def _first_product(layer: Moe) -> Gemm:
    return lower(expert_product(layer, 0, by_pair=False))


def _features(layer: Moe) -> dict[str, float]:
    return group_features(lower(layer)) | {"moe": 8.0}


def _shapes(layer: Moe) -> tuple[tuple[int, int], ...]:
    return tuple((gemm.n, gemm.k) for gemm in map(lower, layer.products()))


def _scratch_words(layer: Moe) -> dict[str, int]:
    return {"order": 2 * layer.top_k, "hidden": layer.intermediate, "totals": layer.hidden}


LOWERING = Lowering(_first_product, _features, layers=Layers(_shapes, _scratch_words))
