"""How attention is cut into tiles, and where they lie in shared memory and the workspace."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from warptune_schemas.device import Device
from warptune_schemas.formula import Length, maximum, minimum
from warptune_schemas.workload import Attention
from warptune_tuner.kernels.call_sizes import call_sizes
from warptune_tuner.kernels.cuda.program import Geometry, Grid
from warptune_tuner.kernels.views import Address, ceil_div, round_up

Q, K, V, MASK = range(4)
"""The inputs' places in a call."""
LINE_BYTES = 128
PANEL_COLUMNS = 64
"""In shared memory, a tile is a row of swizzled panels, each with this many of a head's columns."""


@lru_cache(maxsize=256)
def usual_call(attention: Attention) -> Attention:
    """The call of fixed sizes on which the workload is timed."""
    return attention.at(attention.max_size)


@dataclass(frozen=True)
class Tiling:
    """A tile's rows are `tile_queries` queries of `pack` heads, with the heads running fastest."""

    workload: Attention
    tile_m: int
    tile_n: int
    """Keys in one step."""
    pack: int
    """How many heads of a group share a tile, and so read their keys once."""
    splits: int
    """Among how many blocks a tile's keys are shared out."""
    in_cluster: bool
    """Whether the splits meet in shared memory. Otherwise a second kernel merges them."""
    longest_first: bool
    """Whether all heads' longest tiles come first. Otherwise each head's tiles run together."""

    def _most(self, value: Length) -> int:
        return call_sizes(self.workload).most(value)

    @cached_property
    def usual(self) -> "Tiling":
        """Of the call on which the workload is timed. Every other count here is the most of any call."""
        return replace(self, workload=usual_call(self.workload)) if self.workload.has_formulas else self

    @cached_property
    def tile_queries(self) -> int:
        return min(self.tile_m // self.pack, self._most(self.workload.lengths[1]))

    @property
    def rows(self) -> int:
        """Those of the `tile_m` that are in use."""
        return self.tile_queries * self.pack

    @property
    def head_tiles(self) -> int:
        return self.workload.heads // self.pack

    @cached_property
    def call_row_tiles(self) -> Length:
        batch, queries, _ = self.workload.lengths
        return batch * self.head_tiles * ceil_div(queries, self.tile_queries)

    @cached_property
    def row_tiles(self) -> int:
        return self._most(self.call_row_tiles)

    @cached_property
    def call_key_tiles(self) -> Length:
        return ceil_div(self.workload.visible_keys, self.tile_n)

    @cached_property
    def key_tiles(self) -> int:
        return self._most(self.call_key_tiles)

    @cached_property
    def splits_vary(self) -> bool:
        """Whether a call may have more row tiles than the usual one, and so less need to split their keys."""
        return self.splits > 1 and self.row_tiles > self.usual.row_tiles

    @property
    def split_work(self) -> int:
        """The most splits of row tiles in a call that splits its keys."""
        return self.usual.row_tiles * self.splits

    @cached_property
    def call_splits(self) -> Length:
        if not self.splits_vary:
            return self.splits
        return maximum(1, minimum(self.splits, self.split_work // self.call_row_tiles))

    @property
    def work(self) -> int:
        """Row tiles, each counted once for every split."""
        return max(self.row_tiles, self.split_work)

    @property
    def most_steps(self) -> int:
        return self.key_tiles if self.splits_vary else ceil_div(self.key_tiles, self.splits)

    @property
    def may_be_empty(self) -> bool:
        """Whether some block may find that it has no keys to visit."""
        workload = self.workload
        return bool(workload.mask) or (self.splits > 1 and (workload.causal or "keys" in workload.ranges))

    def grid(self, blocks: int, per_row_tile: Length) -> Grid:
        """No more than `blocks`, nor than a call needs."""
        if not self.workload.has_formulas:
            return Grid(min(blocks, self.row_tiles * per_row_tile))
        return Grid(blocks, needed=self.call_row_tiles * per_row_tile)

    @property
    def panels(self) -> int:
        return ceil_div(self.workload.head_dim, PANEL_COLUMNS)

    @property
    def k_steps(self) -> int:
        """Multiplies along a head, whose last may be half zeros."""
        return ceil_div(self.workload.head_dim, 16)

    @property
    def query_bytes(self) -> int:
        return self.panels * self.tile_m * LINE_BYTES

    @property
    def key_bytes(self) -> int:
        """Of one tile of keys, or of values."""
        return self.panels * self.tile_n * LINE_BYTES

    @property
    def partial_bytes(self) -> int:
        """What a split leaves for one row: its sums, then its maximum and the total of its weights."""
        return 4 * self.workload.head_dim + 16

    @property
    def cluster_bytes(self) -> int:
        """Each block of a cluster receives every split's results for its share of the rows."""
        return self.in_cluster * round_up(self.rows, self.splits) * self.partial_bytes

    @property
    def key_words(self) -> int:
        """Words that hold a bit for each key of a tile."""
        return ceil_div(self.tile_n, 32)

    @property
    def summary_bytes(self) -> Length:
        """Of one row tile's summary of the mask."""
        return 4 + self.call_key_tiles * (4 + 4 * self.key_words) if self.workload.mask else 0

    @property
    def summary_shared_bytes(self) -> int:
        return 8 * self.key_tiles * self.key_words if self.workload.mask else 0

    @property
    def merges_later(self) -> bool:
        return self.splits > 1 and not self.in_cluster

    @property
    def out(self) -> int:
        """The output's place in a call."""
        return len(self.workload.inputs)

    @property
    def summaries(self) -> Address:
        return Address(self.out + 1)

    @cached_property
    def partials(self) -> Address:
        return Address(self.out + 1, round_up(self._most(self.call_row_tiles * self.summary_bytes), 256))

    @property
    def workspace_bytes(self) -> int:
        partials = self.merges_later * self.split_work * self.rows * self.partial_bytes
        return int(self.partials.offset + partials)


@dataclass(frozen=True)
class Layout:
    """What both templates' kernels are written from. Shared memory holds queries, keys, then values."""

    device: Device
    tiling: Tiling
    geometry: Geometry
    trigger: str
    stages: int
    query_stages: int
    queries_in_registers: bool
    lazy: bool
    """Whether sums are rescaled only when a maximum has risen far."""

    @property
    def keys_at(self) -> int:
        return self.query_stages * self.tiling.query_bytes

    @property
    def values_at(self) -> int:
        return self.keys_at + self.stages * self.tiling.key_bytes

    @property
    def partials_at(self) -> int:
        return self.values_at + self.stages * self.tiling.key_bytes


@dataclass(frozen=True)
class WgmmaLayout(Layout):
    """The barriers follow the partial results."""

    overlaps: bool
    """Whether a warpgroup takes one tile's softmax while it multiplies the tile before by its values."""
    pingpong: bool
    """Whether warpgroups start their multiplies in turn, so that one's softmax meets another's multiply."""
    prefetch_steps: int
    register_split: tuple[int, int] | None
    """The producer's registers and the consumers', if they differ."""

    @property
    def consumers(self) -> int:
        return self.tiling.tile_m // 64

    @property
    def barriers_at(self) -> int:
        return self.partials_at + self.tiling.cluster_bytes


@dataclass(frozen=True)
class MmaLayout(Layout):
    blocks: int
    """Of 16 rows, in each warp."""
