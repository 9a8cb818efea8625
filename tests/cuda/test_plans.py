"""Plans and index arithmetic, with no compiler."""

import json
import random
from itertools import product
from pathlib import Path

import pytest
from tests.cuda.cases import case, chain, conv, matmul
from tests.cuda.harness import first_legal, plan_of
from tests.random_cases import CONV_KINDS, KINDS, LLM_KINDS, random_schedule, random_workload

from warptune_schemas import dtypes
from warptune_schemas.errors import UnsupportedWorkloadError
from warptune_schemas.workload import parse_workload
from warptune_tuner.kernels.buckets import buckets
from warptune_tuner.kernels.cuda.arch import reference_device
from warptune_tuner.kernels.cuda.load.layout import tma_problem
from warptune_tuner.kernels.cuda.problem import problem_of
from warptune_tuner.kernels.cuda.scheduler.dense import TileScheduler
from warptune_tuner.kernels.cuda.scheduler.patches import vectors
from warptune_tuner.kernels.cuda.scheduler.tiling import Tiling
from warptune_tuner.kernels.cuda.templates import TEMPLATES
from warptune_tuner.kernels.registry import check_supported
from warptune_tuner.kernels.space import Space
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.ops.matmul_chain.kernel import weight_row

DEVICES = [reference_device(f"sm_{capability}") for capability in (75, 80, 86, 89, 90, 120)]
H100 = reference_device("sm_90")
LISTED = [
    parse_workload(fields)
    for name in ("benchmarks/suite", "tests/hard-cases", "benchmarks/other-shapes", "benchmarks/suite-llm")
    for group in json.loads((Path(__file__).parents[2] / f"{name}.json").read_text()).values()
    for fields in group
]


@pytest.mark.parametrize("seed", range(40))
def test_the_scheduler_visits_every_tile_and_step_once(seed):
    rng = random.Random(seed)
    m, n, batch = rng.randint(1, 900), rng.randint(1, 300), rng.randint(1, 3)
    problem = problem_of(matmul({"min": 1, "max": 900} if seed % 2 else m, n, 64, batch=batch))
    split_k, cluster_p, cluster_q, group = (rng.choice(x) for x in ((1, 3), (1, 2), (1, 2), (1, 2, 8)))
    swap = rng.random() < 0.5
    tiling = Tiling(problem, swap, 64, 24, 7, split_k, cluster_p, cluster_q, group)
    p, q = (n, m) if swap else (m, n)
    p_units, q_units = -(-p // (64 * cluster_p)), -(-q // (24 * cluster_q))
    blocks, visited = batch * p_units * q_units * tiling.cluster_size, []
    for block in range(blocks):
        scheduler = TileScheduler(tiling, blocks, block, m)
        tile = scheduler.tile(scheduler.first_index)
        visited += [(tile.batch, tile.m, tile.n, k) for k in range(scheduler.first_step, scheduler.end_step)]
    assert sorted(visited) == list(product(*map(range, (batch, p_units * cluster_p, q_units * cluster_q, 7))))


@pytest.mark.parametrize("lane_values", [8, 16])
def test_a_chains_weight_rows_give_each_lane_consecutive_values(lane_values):
    rows = [[weight_row(fragment, column, lane_values) for column in range(8)] for fragment in range(32)]
    assert sorted(row for fragment in rows for row in fragment) == list(range(256))
    for block, quad in product(range(64 // lane_values), range(4)):
        fragments = rows[block * lane_values // 2 : (block + 1) * lane_values // 2]
        first = (4 * block + quad) * lane_values
        held = [row for fragment in fragments for row in fragment[2 * quad : 2 * quad + 2]]
        assert held == list(range(first, first + lane_values))


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.arch)
def test_every_listed_workload_has_a_legal_seed(device):
    for workload in LISTED:
        if device.capability < 89 and any(map(dtypes.is_fp8, (workload.dtype, workload.result_dtype))):
            with pytest.raises(UnsupportedWorkloadError, match=r"needs sm_8[09]"):
                check_supported(workload, device)
        elif device.capability < 80 and {workload.dtype, workload.result_dtype} & {"bfloat16", "tfloat32"}:
            with pytest.raises(UnsupportedWorkloadError, match=r"(bfloat16|tfloat32) needs sm_80"):
                check_supported(workload, device)
        else:
            check_supported(workload, device)


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.arch)
def test_every_seed_holds_exactly_the_listed_knobs(device):
    for workload, template in product([part for each in LISTED for part in buckets(each, device)], TEMPLATES):
        knobs = template.knobs(workload, device)
        for seed in () if isinstance(knobs, Rejected) else template.seeds(workload, device):
            defaulted = getattr(template, "defaults", {}).keys() & knobs.keys()
            assert seed.keys() | defaulted == {"template", *knobs}
            assert all(seed[name] in values for name, values in knobs.items() if name in seed), (
                workload,
                seed,
            )


@pytest.mark.parametrize("kind", KINDS + CONV_KINDS + LLM_KINDS)
def test_every_accepted_plan_fits_its_device(kind):
    rng, accepted = random.Random(kind), 0
    while accepted < 60:
        device, template = rng.choice((H100, *DEVICES)), rng.choice(TEMPLATES)
        workload = random_workload(rng, kind, scale=rng.choice((1, 8)))
        if not (schedule := random_schedule(rng, template, workload, device)):
            continue
        accepted += 1
        plan = template.plan(workload, schedule, device)
        for part in getattr(plan, "products", [plan]):
            geometry = getattr(part, "cost", part).geometry
            assert (geometry.shared_bytes + 1024) * geometry.blocks_per_sm <= device.shared_bytes + 1024
            assert geometry.threads <= 1024 and geometry.cluster <= 8
            assert geometry.grid.blocks > 0 and geometry.grid.blocks % geometry.cluster == 0
        assert 0 < plan.estimate_us < 1e6


def legal_seeds(workload, device):
    """Of the templates that may copy an operand."""
    space = Space(workload, device)
    seeds = [seed for seed in space.seeds if seed["template"] != "stencil"]
    plans = [plan for plan in map(space.plan, seeds) if not isinstance(plan, Rejected)]
    assert plans
    return plans


@pytest.mark.parametrize(
    "workload",
    [
        conv((2**16, 224, 224), (3, 8), 3, "int8", "int8", stride=8),
        conv((2**20, 1, 1), (2**12, 2**12), 1, "int8", "int8", stride=2, groups=2**12),
        conv((1, 2**14, 2**14), (1, 1), 2**14),
    ],
    ids=["input-pixels", "groups-as-images", "padded-k"],
)
def test_no_copy_outgrows_32_bit_indices(workload):
    for plan in legal_seeds(workload, H100.model_copy(update={"memory_bytes": 2**42})):
        problem = plan.cost.tiling.problem
        assert problem.b.taps * problem.pitch < 2**31
        assert all(problem.batch * job.rows < 2**31 for job in problem.repacks)


def test_a_workspace_leaves_room_for_the_tensors():
    """Padding one channel to a 16-byte vector would make this input 16 times as large."""
    workload, device = conv((2**14, 256, 256), (1, 1), 3, "int8", "int8"), reference_device("sm_86")
    for plan in legal_seeds(workload, device):
        assert 2 * plan.cost.tiling.problem.workspace_bytes + workload.tensor_bytes <= device.memory_bytes


def test_a_stage_never_reads_into_the_next_group():
    """The filter is zero there, but zero times the other group's NaN or infinity is not."""
    workload = conv((1, 5, 5), (384, 16), 1, stride=2, groups=2)
    (candidate,) = case(workload, "wgmma", tile_k_bytes=256).candidates
    assert Space(workload, H100).plan(candidate.schedule) == Rejected(
        "the k blocks of a stage do not divide k"
    )


def test_cp_async_is_refused_a_pipeline_in_which_it_would_deadlock():
    (candidate,) = case(matmul(64, 32, 200), "wgmma", cp_async="both", stages=2).candidates
    assert Space(candidate.workload, H100).plan(candidate.schedule) == Rejected(
        "2 stages do not suit 4 steps"
    )


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.arch)
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_a_depthwise_convolution_is_predicted_to_leave_the_tensor_cores(device, layout):
    space = Space(conv((8, 38, 38), (120, 120), 3, padding=1, groups=120, layout=layout), device)
    legal = [seed for seed in space.seeds if not isinstance(space.plan(seed), Rejected)]
    assert min(legal, key=lambda seed: space.plan(seed).estimate_us)["template"] == "stencil"


@pytest.mark.parametrize(
    ("positions", "widest", "wanted"),
    [
        (range(-1, 9), 8, [(-1, 0), (0, 8), (8, 9)]),
        ([-3, -1, 2, 3], 4, [(-4, 0), (2, 4)]),
        ([5, 6], 1, [(5, 6), (6, 7)]),
    ],
)
def test_a_halo_takes_the_narrowest_aligned_vectors(positions, widest, wanted):
    assert vectors(positions, widest) == [range(*ends) for ends in wanted]


def test_a_chain_that_cannot_fit_is_refused_with_advice():
    with pytest.raises(UnsupportedWorkloadError, match=r"limited to 512.*split the chain"):
        check_supported(chain(64, 513, (64, 64), "int8", "relu"), H100)


@pytest.mark.parametrize(("k", "pitch"), [(3, 8), (13, 16), (25, 32), (133, 160), (705, 736)])
def test_a_copy_for_tma_is_padded_to_whole_sectors(k, pitch):
    problem = tma_problem(matmul(100, 100, k), 128, False)
    assert (problem.a.row_stride, problem.b.row_stride) == (2 * pitch, 2 * pitch)


@pytest.mark.parametrize(("k", "shared"), [(1400, True), (1408, False)])
def test_rows_that_split_sectors_are_seeded_with_clusters_that_share_both_operands(k, shared):
    space = Space(matmul(900, 1100, k), H100)
    legal = [seed for seed in space.seeds if not isinstance(space.plan(seed), Rejected)]
    assert any(seed.get("cluster_p") == seed.get("cluster_q") == 2 for seed in legal) == shared


def test_patches_that_fill_a_wave_on_only_one_shape_of_image_are_ranked_as_slower():
    sides = {"height": {"min": 16, "max": 256}, "width": {"min": 16, "max": 256}}
    layer = {"in_channels": 512, "out_channels": 512, "kernel": 3, "padding": 1, "dtype": "float16"}
    workload = parse_workload({"op": "conv2d", "batch": 1, **sides, **layer}).with_span(1, 63 * 64)
    tile = {"swap": False, "tile_p": 128, "tile_q": 128, "split_k": 1, "cluster_p": 1, "cluster_q": 1}

    def favour(workload, patch_width):
        schedule = first_legal("wgmma", workload, H100, patch_width=patch_width, **tile)
        return plan_of(workload, schedule, H100).favour

    assert favour(workload, 8) > 1.2
    assert favour(workload, 0) == favour(workload.at(63 * 64), 8) == 1
