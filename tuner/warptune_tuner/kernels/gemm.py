"""A batch of matrix products with an epilogue: all that the general templates see of an op."""

import math
from dataclasses import dataclass
from functools import cached_property

from warptune_schemas import dtypes
from warptune_schemas.experts import groups_in_use
from warptune_schemas.heads import Heads
from warptune_schemas.steps import Reach, steps_of_out
from warptune_schemas.weights import BLOCK_K, UNIT_ROWS
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.call_sizes import CallSizes, call_sizes
from warptune_tuner.kernels.phases import Phases
from warptune_tuner.kernels.steps import GroupStep, OutputStep
from warptune_tuner.kernels.views import Address, Linear, Matrix, Operand, Output, Quantised


@dataclass(frozen=True)
class StepOperand:
    """What an epilogue step reads, indexed like the output."""

    address: Address
    dtype: str
    reach: Reach
    batch_items: int = 0
    """How far a batch lies from the one before, in a row's or a column's operand."""
    view: Output | None = None
    """Of one that has a value for each element."""
    parts: tuple[int, ...] = ()
    """If set, the columns' values lie in consecutive tensors of the call, this many in each."""
    column_items: int = 1
    """How far a column's value lies from the one before."""
    terms: int = 0
    """If set, each row has this many float32 values, and the step takes their mean."""

    @property
    def item_bytes(self) -> int:
        return dtypes.item_bytes(self.dtype)


@dataclass(frozen=True)
class Further:
    """The output step: what it reads, and the further outputs that it writes."""

    step: OutputStep
    operands: tuple[StepOperand, ...]
    elements: Output
    run_means: Address | None
    """float32, as [row, run of columns]."""


@dataclass(frozen=True)
class ColumnGroups:
    """An output step that reduces along columns: over the rows of an image, and a group of neighbours."""

    step: GroupStep
    operands: tuple[StepOperand, ...]
    target: Address
    """float32, as [image, each of the step's two values, column]."""
    images: int
    count: int
    """Of groups."""


@dataclass(frozen=True)
class Rotary:
    """The output step of a joined q, k and v."""

    heads: Heads
    cos: Address
    sin: Address
    targets: tuple[Address, ...]
    """For the queries and the keys, and with a cache, the values."""
    weights: tuple[Address, ...] = ()
    """Of the queries' norm and the keys'."""
    epsilon: Address | None = None
    position: Address | None = None


@dataclass(frozen=True)
class Groups:
    """Runs of rows that each take their own batch of `b`, and of the columns' operands."""

    count: int
    routing: Address
    """int32: each group's end row, or if `by_row`, each row's group."""
    by_row: bool = False

    def most_tiles(self, rows: int, tile_rows: int) -> int:
        return rows if self.by_row else min(rows, (rows + self.count * (tile_rows - 1)) // tile_rows)

    def usual_tiles(self, rows: int, tile_rows: int) -> int:
        """Under uniform routing, which spreads a group's rows about normally."""
        if self.by_row:
            return rows
        mean = rows / self.count
        spread = math.sqrt(2 * mean * (1 - 1 / self.count)) + 1e-9
        full = int(max(0, mean - 3 * spread) // tile_rows)
        edges = range((full + 1) * tile_rows, int(mean + 3 * spread) + 1, tile_rows)
        further = full + sum(math.erfc((edge + 0.5 - mean) / spread) / 2 for edge in edges)
        return max(1, round(groups_in_use(self.count, rows) + self.count * further))


@dataclass(frozen=True)
class BlockScales:
    """float32, as [row of the operand, block of k]."""

    a: Matrix | None
    """None if `a` has 16 bits, and is yet to be quantised."""
    b: Matrix


@dataclass(frozen=True)
class RowQuantisation:
    """`a` has 16 bits. Each row is divided by a scale and rounded, and its sums are multiplied back."""

    fixed_scale: Address | None
    """A float32 for each group. Without it, a row's scale follows from its largest magnitude."""


@dataclass(frozen=True)
class Gemm:
    workload: Workload
    batch: int
    a: Operand
    b: Matrix
    output: Output
    step_operands: tuple[StepOperand, ...] = ()
    """In the order of use. Before a gate, each step has them for the gating sum and then for the other."""
    further: Further | None = None
    column_groups: ColumnGroups | None = None
    fork: Output | None = None
    """Where the second value of a `ForkStep` goes."""
    rotary: Rotary | None = None
    bit_op: str | None = None
    gates_neighbours: bool = False
    """Whether each even column gates the next. Otherwise, with a gate, `b.gate_rows` pairs the columns."""
    batch_invariant: bool = False
    may_prefetch: bool = False
    """Whether schedules may ask L2 for `b` while the kernel before still runs."""
    by_plane: "Gemm | None" = None
    """The same products with a batch for each of the output's planes, if `a` is then a plain matrix."""
    in_phases: "Gemm | None" = None
    """The form in which a GPU reads an upsampled image."""
    groups: Groups | None = None
    scales: BlockScales | None = None
    row_quantisation: RowQuantisation | None = None
    workspace: Address | None = None
    """Where its own part starts, if it is one product of several."""
    phases: Phases | None = None
    """If set, the product is done once for each phase, with its own taps and its own pixels of the output."""

    @property
    def dtype(self) -> str:
        """Of the multiply."""
        return self.b.dtype

    @property
    def taps(self) -> int:
        """The most that one tile multiplies."""
        return self.phases.most_taps if self.phases else self.b.taps

    @property
    def products(self) -> int:
        """Those that have tiles of their own."""
        return self.batch * self.phase_count

    @property
    def phase_count(self) -> int:
        return self.phases.count if self.phases else 1

    def batches(self, operand: Operand) -> int:
        return self.groups.count if self.groups and operand.batch_stride != Linear(0) else self.batch

    @property
    def usual_batch(self) -> int:
        """With `usual_m`: the dense products that this is most like."""
        return self.groups.usual_tiles(self.max_m, self.max_m) if self.groups else self.products

    @property
    def usual_m(self) -> int:
        if not self.groups or self.groups.by_row:
            return 1 if self.groups else self.max_m
        # Few groups are larger than this, and a skewed routing is spared the narrowest tiles.
        mean = self.max_m / self.groups.count
        return min(self.max_m, max(16, round(mean + 2 * math.sqrt(mean))))

    @property
    def dynamic(self) -> bool:
        return self.a.rows.varies

    @property
    def fixed_order(self) -> bool:
        """Whether every schedule must add a row's products in one order. Integer sums are exact in any."""
        return self.batch_invariant and not dtypes.is_integer(self.dtype)

    @cached_property
    def max_size(self) -> int:
        return self.workload.max_size

    @cached_property
    def sizes(self) -> CallSizes:
        return call_sizes(self.workload)

    @cached_property
    def max_m(self) -> int:
        """With several sizes, of the call that is timed. Another may have a few more."""
        return int(self.sizes.usual(self.a.rows.at(self.max_size)))

    @property
    def n(self) -> int:
        """The columns that are multiplied."""
        return int(self.b.rows.base)

    @property
    def k(self) -> int:
        """In values, where an operand's depth is in items."""
        return self.workload.extents[3]

    @cached_property
    def b_share(self) -> float:
        """The bytes of `b` over those of a plain matrix."""
        return self.b.layout.unit_bytes / (2 * UNIT_ROWS * BLOCK_K) if isinstance(self.b, Quantised) else 1

    @property
    def steps(self) -> tuple[str, ...]:
        """Those that make `out`."""
        return steps_of_out(self.workload.steps)

    @property
    def needs_whole_rows(self) -> bool:
        return bool(self.further and self.further.step.moments)

    @cached_property
    def sums_per_output(self) -> int:
        return 1 + self.workload.gated

    @cached_property
    def tensor_bytes(self) -> int:
        """Those that a call moves."""
        return self.workload.moved_bytes
