"""Where a search of the `wgmma` space starts: tiles that fill the card, with what usually suits them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from warptune_schemas import dtypes
from warptune_schemas.device import Device
from warptune_schemas.heads import Heads
from warptune_schemas.trial import Schedule
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.arch import shared_limit, usable_sms
from warptune_tuner.kernels.cuda.load.layout import in_halves, is_widened, splits_sectors, staged_row_bytes
from warptune_tuner.kernels.cuda.load.window_stage import PATCH_WIDTH, window_line_bytes
from warptune_tuner.kernels.cuda.problem import Problem, problem_of
from warptune_tuner.kernels.template import Knobs
from warptune_tuner.kernels.views import Image, ceil_div, round_up

_SHAPES = 16
_LARGEST_TILE = 192 * 208
_LARGEST_SCALED_TILE = 256 * 128
_WIDEST_SCALED_TILE = 192
"""A wider one has no room in the registers for its partial sums."""
_MOST_UNSHARED_SUMS = 128 * 112
"""Of one consumer, with block scales. More fit its registers only with `share_partial`."""


@dataclass(frozen=True)
class _Shape:
    swap: bool
    tile_m: int
    tile_n: int
    split_k: int
    tiles_m: int
    tiles_n: int
    waves: int
    cycles: float = 0
    quad: bool = False
    """Meant for clusters of two by two."""


def table_room(problem: Problem) -> int:
    return 8 * problem.groups.count + 512 if problem.groups else 0


def _splits_heads(heads: Heads, swap: bool, tile_m: int, tile_n: int) -> bool:
    return bool((heads.is_normed or heads.dim % 128 or tile_m % heads.dim) if swap else tile_n % heads.dim)


def _shapes(problem: Problem, device: Device, knobs: Any) -> list[_Shape]:
    """The tiles whose busiest SM has the least to multiply and load, a few of each kind."""
    lines = ceil_div(problem.k_bytes * (2 if is_widened(problem.dtype) else 1), 128)
    largest = _LARGEST_SCALED_TILE if problem.scales else _LARGEST_TILE
    best: dict[tuple[bool, int, bool], list[_Shape]] = {}
    for swap, tile_m in product((True,) if problem.column_groups else (False, True), knobs["tile_p"]):
        m, n = (problem.n, problem.usual_m) if swap else (problem.usual_m, problem.n)
        halved = swap and in_halves(problem.b)
        if tile_m >= m + 64 * (1 + halved) or (halved and tile_m % 128):
            continue
        seen = set()
        for tile_n in knobs["tile_q"]:
            if not swap and tile_n // 8 % problem.sums_per_output:
                continue
            # Such tiles neither straddle two images nor split a patch's lines.
            if problem.column_groups and tile_n & (tile_n - 1):
                continue
            if problem.scales and tile_n > _WIDEST_SCALED_TILE:
                break
            if problem.rotary and _splits_heads(problem.rotary.heads, swap, tile_m, tile_n):
                continue
            tiles_m, tiles_n = ceil_div(m, tile_m), ceil_div(n, tile_n)
            if tile_m * tile_n > largest or (tiles_n in seen and tile_n % 64) or tile_n >= n + 64:
                continue
            seen.add(tiles_n)
            tiles = problem.usual_batch * tiles_m * tiles_n
            if groups := problem.groups:
                rows, across = (tile_n, tiles_m) if swap else (tile_m, tiles_n)
                tiles = groups.usual_tiles(problem.max_m, rows) * across
            for split_k in knobs["split_k"]:
                if split_k > 1 and (tiles * split_k > 2 * device.cores or lines < 2 * split_k):
                    break
                waves = ceil_div(tiles * split_k, usable_sms(device, split_k))
                step = max(tile_m * tile_n / 32, (min(m, tile_m) + tile_n) * 2.4) + (tile_m + tile_n) / 2 + 20
                after = tile_m * tile_n / 16 * (1.5 if swap or tile_n % 32 else 1) + tile_m * tile_n * 0.3 * (
                    1 - 1 / split_k
                )
                cycles = waves * (ceil_div(lines, split_k) * step + after)
                shape = _Shape(swap, tile_m, tile_n, split_k, tiles_m, tiles_n, waves, cycles)
                best.setdefault((swap, tile_m, split_k > 1), []).append(shape)
    kept = [shape for kind in best.values() for shape in sorted(kind, key=lambda shape: shape.cycles)[:2]]
    return sorted(kept, key=lambda shape: shape.cycles)[:_SHAPES]


def _quad_shapes(problem: Problem, device: Device, knobs: Any) -> Iterator[_Shape]:
    """Where rows are slow to request, sharing both operands is worth the SMs that clusters of four leave."""
    if 2 not in knobs["cluster_p"] or not any(
        operand.alignment == 16 and splits_sectors(operand) for operand in (problem.a, problem.b)
    ):
        return
    for swap, tile_m in product((False, True), knobs["tile_p"]):
        m, n = (problem.n, problem.usual_m) if swap else (problem.usual_m, problem.n)
        tiles_m, by_waves = round_up(ceil_div(m, tile_m), 2), dict[int, _Shape]()
        for tile_n in knobs["tile_q"]:
            if tile_n % 16 == 0 and tile_m < m and tile_n < n and tile_m * tile_n <= _LARGEST_TILE:
                tiles_n = round_up(ceil_div(n, tile_n), 2)
                waves = ceil_div(problem.usual_batch * tiles_m * tiles_n, usable_sms(device, 4))
                by_waves.setdefault(
                    waves, _Shape(swap, tile_m, tile_n, 1, tiles_m, tiles_n, waves, quad=True)
                )
        if by_waves:
            yield by_waves[min(by_waves)]


def _teams(shape: _Shape, problem: Problem, knobs: Any) -> Iterator[tuple[int, bool]]:
    """Consumers, and whether they ping-pong."""
    consumers = {64: 1, 128: 2, 192: 3, 256: 2}[shape.tile_m]
    if shape.swap and in_halves(problem.b):
        consumers = shape.tile_m // 128
    if shape.swap and problem.rotary:
        consumers = shape.tile_m // problem.rotary.heads.dim
    if consumers in knobs["consumers"]:
        yield consumers, False
    registers = (shape.tile_m // 64 + dtypes.is_fp8(problem.dtype)) * shape.tile_n // 2
    if shape.waves > 1 and shape.split_k == 1 and registers <= 200:
        yield 2, True


def _clusters(shape: _Shape, knobs: Any) -> Iterator[tuple[int, int]]:
    if shape.quad:
        yield 2, 2
        return
    yield 1, 1
    if 2 in knobs["cluster_p"] and shape.split_k == 1:
        if shape.tiles_m % 2 == 0 or shape.tiles_m > 16:
            yield 2, 1
        if shape.tiles_n % 2 == 0 or shape.tiles_n > 16:
            yield 1, 2


def _routes(shape: _Shape, knobs: Any) -> Iterator[tuple[int, int, Schedule]]:
    """Each cluster, with the operands that may go by `cp.async`: those that it does not share."""
    unshared = {(1, 1): ("p", "q", "both"), (2, 1): ("p",), (1, 2): ("q",), (2, 2): ()}
    for cluster in _clusters(shape, knobs):
        if "cp_async" in knobs:
            for sides in ("none", *unshared[cluster]):
                yield *cluster, {"cp_async": sides}
        else:
            yield *cluster, {}


def _loads(problem: Problem, shape: _Shape, knobs: Any) -> Iterator[tuple[Schedule, int, int]]:
    """The knobs of the loaders, with the bytes of a stage and the steps along k."""
    rows, columns = (shape.tile_n, shape.tile_m) if shape.swap else (shape.tile_m, shape.tile_n)
    for fold in (each for each in knobs.get("fold", (False,)) if each != "shared"):
        view = (problem.folded() if fold else None) or problem
        depth = staged_row_bytes(view)
        # A filter is small enough to be repacked for a short line.
        transposed = view.a.transposable or (view.b.transposable and view.b.taps == 1)
        line = 128 if depth > 64 or transposed else 64 if depth > 32 else 32
        line = max(line, knobs["tile_k_bytes"][0])
        lines = view.taps * ceil_div(depth, line)
        conv: Schedule = {"patch_width": 0, "order": "channels", "fold": fold} if "fold" in knobs else {}
        if "widen" in knobs:
            yield {"tile_k_bytes": line, "widen": "shared"}, (rows + columns) * line, lines
            yield (
                {"tile_k_bytes": line, "widen": "registers"},
                (shape.tile_m // 2 + shape.tile_n) * line,
                lines,
            )
            return
        yield conv | {"tile_k_bytes": line}, (rows + columns) * line, lines
        if line == 128 and 256 in knobs["tile_k_bytes"] and rows + columns <= 192 and lines > 1:
            yield conv | {"tile_k_bytes": 256}, (rows + columns) * 256, ceil_div(lines, 2)
        if isinstance(view.a, Image) and view.a.y.stride == 1 and view.a.y.taps > 1 and not view.phases:
            y, across, down = view.a.y, view.sizes.usual(view.a.x.outputs), view.sizes.usual(view.a.y.outputs)
            widths = [width for width in knobs["patch_width"][1:] if rows % width == 0]
            width = min(widths, key=lambda w: ceil_div(across, w) * ceil_div(down, rows // w))
            stage_rows = rows + (y.span - 1) * width + y.taps * columns
            # With 96 channels, whole lines would be a quarter zeros.
            has_half_line = line == 128 and 0 < depth % 128 <= 64 and 64 in knobs["tile_k_bytes"]
            for own in (line, 64)[: 1 + has_half_line]:
                steps = view.taps * ceil_div(depth, own) // y.taps
                yield conv | {"tile_k_bytes": own, "patch_width": width}, stage_rows * own, steps


def _window_seeds(problem: Problem, knobs: Any) -> Iterator[Schedule]:
    """Tall patches, as a producer waits for memory once for each, and as many columns as fit."""
    assert isinstance(problem.a, Image)
    height = problem.sizes.usual(problem.a.y.outputs)
    even = {PATCH_WIDTH * ceil_div(height, ceil_div(height, most)) for most in (8, 16, 32)}
    columns = next(n for n in knobs["tile_q"] if n >= min(problem.n, 128))
    tiles = [(False, rows, columns) for rows in knobs["tile_p"]]
    tiles += [(True, round_up(columns, 64), round_up(rows, 16)) for rows in sorted(even)]
    teams = (2, True, 1), (3, True, 1), (2, False, 1), (2, False, 2), (1, False, 2), (1, False, 3)
    for (swap, tile_m, tile_n), team, stages, store in product(
        tiles, teams, (1, 2, 3), ("staged", "direct16")
    ):
        yield {
            "template": "wgmma",
            "swap": swap,
            "tile_p": tile_m,
            "tile_q": tile_n,
            "tile_k_bytes": window_line_bytes(problem),
            "stages": stages,
            **dict(zip(("consumers", "pingpong", "blocks_per_sm"), team, strict=True)),
            **dict.fromkeys(("split_k", "cluster_p", "cluster_q", "group"), 1),
            "promotion_bytes": knobs["promotion_bytes"][-1],
            "store": store,
            "trigger": "ready",
            "patch_width": PATCH_WIDTH,
            "order": "channels",
            "fold": "shared",
        }


def wgmma_refits(workload: Workload, schedule: Schedule, device: Device) -> Iterator[Schedule]:
    """With the narrowest N that needs no more waves, for each number of waves that a similar N gives."""
    problem, knobs = problem_of(workload), dict[str, Any](schedule)
    m, n = (problem.n, problem.usual_m) if knobs["swap"] else (problem.usual_m, problem.n)
    if problem.needs_whole_rows:
        return
    own, across = knobs["tile_q"], knobs["cluster_q"]
    cluster = knobs["cluster_p"] * across * knobs["split_k"]
    abreast = problem.usual_batch * ceil_div(m, knobs["tile_p"] * knobs["cluster_p"])
    at_once, narrowest = usable_sms(device, cluster) // cluster * knobs["blocks_per_sm"], dict[int, int]()
    for tile_n in range(round_up(own * 3 // 4, 8), min(256, own * 11 // 8) + 1, 8):
        narrowest.setdefault(ceil_div(abreast * ceil_div(n, tile_n * across), at_once), tile_n)
    for tile_n in sorted(set(narrowest.values()) - {own}):
        stage_bytes = int(knobs["tile_p"] * problem.b_share + tile_n) * knobs["tile_k_bytes"]
        room = shared_limit(device, knobs["blocks_per_sm"]) - 512 - 4096 * knobs["consumers"]
        yield schedule | {"tile_q": tile_n, "stages": min(knobs["stages"], room // stage_bytes)}


def wgmma_seeds(workload: Workload, device: Device, knobs: Knobs) -> Iterator[Schedule]:
    problem, values = problem_of(workload), dict[str, Any](knobs)
    megabytes = knobs.get("prefetch_mb", (0,))[0]
    prefetch: Schedule = {"prefetch_mb": megabytes} if megabytes else {}
    prefetch |= {"prefetch_rows": True} if "prefetch_rows" in knobs else {}
    # After a quantiser, an earlier start would have the next call's prefetch compete with this one's loads.
    trigger = "loaded" if "prefetch_rows" in knobs else "ready"
    if "shared" in knobs.get("fold", ()):
        yield from _window_seeds(problem, knobs)
    for shape in (*_shapes(problem, device, knobs), *_quad_shapes(problem, device, knobs)):
        variants = product(
            _teams(shape, problem, knobs), _routes(shape, knobs), _loads(problem, shape, knobs)
        )
        for (consumers, pingpong), (cluster_m, cluster_n, route), (loads, operand_bytes, steps) in variants:
            by_tma = problem.output.suits_tma and not loads.get("patch_width")
            wide = shape.waves > 1 and min(shape.tiles_m // cluster_m, shape.tiles_n // cluster_n) > 8
            reduction = (
                shape.tile_m * shape.tile_n * 4 * (shape.split_k - 1) // min(shape.split_k, 4 * consumers)
            )
            if problem.groups:
                down, across = (
                    (shape.tiles_n, shape.tiles_m) if shape.swap else (shape.tiles_m, shape.tiles_n)
                )
                wide = down > 1 and across > 16
            stage_bytes = operand_bytes + 1024 * bool(problem.scales) * (
                1 + (shape.tile_m + shape.tile_n > 256)
            )
            reduction += table_room(problem)
            sums = shape.tile_m * shape.tile_n // (1 if pingpong else consumers)
            is_tight = "share_partial" in knobs and sums > _MOST_UNSHARED_SUMS
            is_large = shape.tile_m * shape.tile_n >= _LARGEST_SCALED_TILE // 2
            may_widen = "wide_scales" in knobs and loads["tile_k_bytes"] == 128 and not problem.a.gathered
            seen = set()
            staged = "tma" if by_tma else "staged"
            stores: list[tuple[str, Schedule, int]] = [(staged, {}, 8192 * consumers), ("direct", {}, 0)]
            if "stage_residual" in knobs:
                tile_bytes = 2 * shape.tile_m * shape.tile_n * (consumers if pingpong else 1)
                stores.append((staged, {"stage_residual": True}, tile_bytes))
            for (store, residual, staging), share in product(stores, (1, 2)):
                room = shared_limit(device, share) - reduction - 512 - staging
                most = min(room // stage_bytes, shape.waves * ceil_div(steps, shape.split_k))
                stages = max((count for count in values["stages"] if count <= most), default=0)
                if not stages or (staging, stages) in seen:
                    continue
                seen.add((staging, stages))
                twice = share == 2 and shape.waves > 1 and 2 in values["blocks_per_sm"]
                yield {
                    **loads,
                    **route,
                    **prefetch,
                    **residual,
                    **({"share_partial": True} if is_tight else {}),
                    **({"wide_scales": True} if is_large and may_widen else {}),
                    "template": "wgmma",
                    "swap": shape.swap,
                    "tile_p": shape.tile_m,
                    "tile_q": shape.tile_n,
                    "stages": stages,
                    "consumers": consumers,
                    "pingpong": pingpong,
                    "split_k": shape.split_k,
                    "cluster_p": cluster_m,
                    "cluster_q": cluster_n,
                    "group": 8 if wide else 1,
                    "blocks_per_sm": 2 if twice else 1,
                    "promotion_bytes": values["promotion_bytes"][-1],
                    "store": store,
                    "trigger": trigger,
                }
