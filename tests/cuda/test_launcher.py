"""The launcher refuses a bad call before any launch, and names the argument."""

import ctypes
import json
import shutil

import numpy as np
import pytest
from tests.cuda import emulator
from tests.cuda.cases import case, matmul
from tests.cuda.harness import run_and_compare

from warptune_runtime import driver
from warptune_runtime.driver import call as driver_call
from warptune_runtime.reference.inputs import make_inputs
from warptune_runtime.reference.results import TENSOR_CORES, compare, expected
from warptune_tuner.kernels.cuda.build import build, link
from warptune_tuner.kernels.template import Built
from warptune_tuner.measure.cuda.gpu import Gpu, Graph, Memory
from warptune_tuner.measure.cuda.library import Library

CASE = case(matmul({"min": 4, "max": 32}, 16, 128, steps="residual"), "mma_direct", split_k=2)
A, B, RESIDUAL, OUT, WORKSPACE = range(5)
ROOM = 2**14
PADDED_ROWS, ODD_ROWS, CLOSE_ROWS, COLUMNS = (
    (ctypes.c_int64 * 2)(*strides) for strides in ((136, 1), (132, 1), (64, 1), (256, 2))
)


@pytest.fixture(scope="module")
def built(emulator_folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        emulator.install(patch, emulator_folder)
        yield build(CASE.workload, CASE.plans, CASE.device, tmp_path_factory.mktemp("kernel"))


@pytest.fixture
def call(built):
    """Runs with some tensors moved, or one field of a DLPack description changed."""
    gpu, memory = Gpu(0), Memory(5 * ROOM)

    def run(m=8, moved=None, described=None, count=5, null=None):
        gpu.fill(memory.address, memory.size, 0xFF)
        offsets = {index: index * ROOM for index in range(count)} | (moved or {})
        inputs = make_inputs(CASE.workload, m, np.random.default_rng(0))
        for index, array in enumerate(inputs):
            driver_call("cuMemcpyHtoD_v2", memory.address + offsets[index], array.tobytes(), array.nbytes)
        with Library(gpu, built, CASE.workload, m) as library:
            del library._tensors[count:]
            if described:
                index, field, value = described
                setattr(library._tensors[index], field, value)
            library.run([0 if at == null else memory.address + offset for at, offset in offsets.items()])
        out = np.frombuffer(gpu.read(memory.address + offsets[OUT], 2 * 16 * m), np.float16)
        return compare(out.reshape(m, 16), *expected(CASE.workload, inputs, TENSOR_CORES))

    return run


def shape(*extents):
    return (ctypes.c_int64 * len(extents))(*extents)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"described": (B, "code", 4)}, "b: dtype must be float16"),
        ({"described": (OUT, "bits", 32)}, "out: dtype must be float16"),
        ({"described": (A, "rank", 1)}, "a: shape must have 2 axes, not 1"),
        ({"described": (B, "shape", shape(16, 127))}, "b: shape must have 128 on axis 1, not 127"),
        ({"described": (OUT, "shape", shape(9, 16))}, "out: shape must have 8 on axis 0, not 9"),
        ({"m": 3}, "a: shape has m = 3, outside this kernel's range of 4 to 32"),
        ({"m": 33}, "a: shape has m = 33, outside"),
        ({"described": (B, "strides", ctypes.addressof(PADDED_ROWS))}, "b: must be contiguous"),
        ({"described": (A, "strides", ctypes.addressof(ODD_ROWS))}, "a: .* rows on 16-byte boundaries"),
        ({"described": (A, "strides", ctypes.addressof(CLOSE_ROWS))}, "a: .* keep its rows apart"),
        ({"described": (A, "strides", ctypes.addressof(COLUMNS))}, "a: must be contiguous along each row"),
        (
            {"described": (OUT, "strides", ctypes.addressof(PADDED_ROWS)), "moved": {OUT: RESIDUAL * ROOM}},
            "out: overlaps residual",
        ),
        ({"null": B}, "b: has no memory"),
        ({"null": WORKSPACE}, "workspace: has no memory"),
        ({"described": (B, "device", (1, 0))}, "b: must be on a CUDA device"),
        ({"described": (OUT, "device", (2, 1))}, "out: is on device cuda:1, but a is on cuda:0"),
        ({"moved": {B: B * ROOM + 8}}, "b: must have 16-byte alignment"),
        ({"described": (OUT, "byte_offset", 2)}, "out: must have 16-byte alignment"),
        ({"moved": {OUT: A * ROOM}}, "out: overlaps a"),
        ({"moved": {OUT: RESIDUAL * ROOM + 16}}, "out: overlaps residual"),
        ({"moved": {WORKSPACE: OUT * ROOM + 16}}, "workspace: overlaps out"),
        ({"described": (WORKSPACE, "shape", shape(16))}, "workspace: needs 4096 bytes, has 16"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(call, change, words):
    with pytest.raises(ValueError, match=words):
        call(**change)


def test_a_missing_argument_is_refused(call):
    with pytest.raises(TypeError, match="expected 3 inputs, out and workspace, but got 4"):
        call(count=4)


@pytest.mark.parametrize(
    "change",
    [
        {"m": 4},
        {"m": 32},
        {"moved": {RESIDUAL: 2 * ROOM + 16}},
        {"moved": {OUT: RESIDUAL * ROOM}},
        {"described": (WORKSPACE, "shape", shape(2**20))},
    ],
)
def test_a_good_call_runs(call, change):
    assert call(**change) <= 1


@pytest.mark.parametrize(
    ("entry", "overlaps"), [("run", [1, 1]), ("run_folded", [0, 1]), ("run_serial", [0, 0])]
)
def test_which_calls_overlap_outside_a_graph_and_inside_one(built, entry, overlaps):
    gpu, memory = Gpu(0), Memory(5 * ROOM)
    count, found = ctypes.c_int.in_dll(ctypes.CDLL(driver.LIBRARY), "overlapping_launches"), []
    with Library(gpu, built, CASE.workload, 8) as library:
        library._entries = [library._library[f"__tvm_ffi_{entry}"]]
        for make in (lambda run: run(), lambda run: Graph(gpu.stream, run)):
            count.value = 0
            make(lambda: library.run([memory.address + index * ROOM for index in range(5)]))
            found.append(count.value > 0)
    assert found == overlaps


def test_a_library_holds_any_number_of_kernels(emulated, tmp_path):
    workload = matmul({"min": 1, "max": 200}, 8, 64)
    parts = []
    for number, tile in enumerate((8, 16)):
        (tmp_path / str(number)).mkdir()
        chosen = case(workload, "mma_direct", tile_q=tile, swap=True)
        parts.append(build(workload, chosen.plans, chosen.device, tmp_path / str(number)))
    # Each differs in a comment, so that none is shared.
    for m in range(1, 201):
        folder = shutil.copytree(parts[m % 2].folder, tmp_path / f"copy{m}")
        module = json.loads((folder / "module.json").read_text())
        (folder / "module.json").write_text(json.dumps(module | {"source": f"// {m}"}))
        parts.append(Built(folder, 0))
    built = link(workload, list(enumerate(parts[2:], start=1)), emulated.device, tmp_path)
    assert all(run_and_compare(emulated, workload, built, m) <= 1 for m in (1, 129, 200))
