"""The launch that quantises rows, on the emulator and on a card, and the vendor's time beside it."""

import numpy as np
import pytest
from tests.cuda.cases import BY_ROWS, DIRECTED, E4M3, FIXED, case, matmul
from tests.cuda.harness import run, run_and_compare, upload
from tests.tuner.test_experts import assert_rows_of_no_group_are_kept, hostile_offsets
from tests.tuner.test_row_quantisation import (
    FORMS,
    assert_hard_rows_are_quantised_exactly,
    copying,
    dequantised,
    hard_rows,
)

from warptune_runtime.dtypes import numpy_dtype
from warptune_runtime.reference.inputs import make_case
from warptune_runtime.reference.results import TENSOR_CORES, expected
from warptune_schemas.errors import WrongResultError
from warptune_tuner.measure.cuda import vendor
from warptune_tuner.measure.cuda.bench import CudaBench
from warptune_tuner.measure.cuda.oracle import Oracle


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_hard_rows_are_rounded_by_the_definition(gpu, built_for, form):
    workload = copying(*form)
    built = built_for(case(workload, "mma", "sm_89" if workload.dtype == E4M3 else "sm_75"))
    assert_hard_rows_are_quantised_exactly(workload, lambda inputs: run(gpu, workload, built, 40, inputs))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_reference_on_the_device_allows_no_other_rounding_of_a_tie(gpu, form):
    workload, scale = copying(*form), 1 / 12 if form[2] else None
    rows = hard_rows(workload.quantise_from)
    rows[-4:] = rows[:4]
    inputs = [rows, np.eye(64).astype(numpy_dtype(workload.dtype)), *[np.float32([scale])] * form[2]]
    memory, out = [upload(each) for each in inputs], dequantised(rows, workload.dtype, scale)
    oracle, right = Oracle(gpu, workload, 40, [each.address for each in memory]), upload(out)
    assert oracle.check(right.address) <= 1
    out[7, 1] *= 1 + 1 / 128
    wrong = upload(out)
    with pytest.raises(WrongResultError, match=r"1 of .* out\[7, 1\]"):
        oracle.check(wrong.address)


@pytest.mark.parametrize("fields", [BY_ROWS, FIXED], ids=["own", "fixed"])
def test_a_row_too_long_for_registers_is_read_twice(gpu, built_for, fields):
    chosen = case(matmul(2, 8, 32808, "int8", "float32", **fields), "mma_direct", "sm_80", tile_q=8)
    built = built_for(chosen)
    assert run_and_compare(gpu, chosen.workload, built, 2) <= 1
    inputs, _ = make_case(chosen.workload, 2, np.random.default_rng(0))
    inputs[0][1, -1] = np.inf
    assert np.isnan(run(gpu, chosen.workload, built, 2, inputs)).all(1).tolist() == [False, True]


def test_any_offsets_give_each_row_the_fixed_scale_of_its_group(gpu, built_for):
    chosen = DIRECTED["w8a8-grouped"]
    workload, built, m = chosen.workload, built_for(chosen, "w8a8-grouped"), chosen.workload.max_size
    inputs, _ = make_case(workload, m, np.random.default_rng(0))
    for inputs[3] in hostile_offsets(m, workload.groups):
        out = run(gpu, workload, built, m, inputs)
        assert_rows_of_no_group_are_kept(out, *expected(workload, inputs, TENSOR_CORES))


@pytest.mark.parametrize("name", ["w8a8-moe-wgmma", "w8a8-moe-mma"])
def test_a_nan_spoils_only_its_own_token_and_a_zero_token_gives_zeros(gpu, built_for, name):
    layer = DIRECTED[name].workload
    inputs, _ = make_case(layer, layer.max_size, np.random.default_rng(0))
    inputs[0][3, 5], inputs[0][4] = np.nan, 0
    out = run(gpu, layer, built_for(DIRECTED[name], name), layer.max_size, inputs).astype(np.float32)
    assert np.isnan(out[3]).all() and np.isfinite(np.delete(out, 3, 0)).all() and not out[4].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "workload",
    [
        matmul(64, 256, 512, E4M3, steps="scale bias", **BY_ROWS),
        matmul(64, 256, 512, "int8", "float16", "scale swiglu", **FIXED),
    ],
    ids=str,
)
def test_the_vendor_quantises_in_a_compiled_kernel(real_gpu, workload):
    if not vendor.import_torch() or real_gpu.device.capability < 89:
        pytest.skip("needs PyTorch with CUDA, and fp8")
    rivals = CudaBench(0)._rivals(workload)
    assert rivals and all(each.library.startswith("compiled quantising + ") for each in rivals)
