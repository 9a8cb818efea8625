"""What routing adds to the contract, on the emulator and on a card."""

import numpy as np
import pytest
from tests.cuda.cases import DIRECTED
from tests.cuda.harness import run
from tests.tuner.test_experts import assert_rows_of_no_group_are_kept, hostile_offsets

from warptune_runtime.reference.inputs import make_case
from warptune_runtime.reference.results import TENSOR_CORES, compare, expected


@pytest.mark.parametrize("name", ["grouped-wgmma", "grouped-wgmma-swap", "grouped-mma-repacked"])
def test_any_offsets_are_safe_and_leave_other_rows_alone(gpu, built_for, name):
    workload, built = DIRECTED[name].workload, built_for(DIRECTED[name], name)
    m = workload.max_size
    inputs, _ = make_case(workload, m, np.random.default_rng(0))
    for inputs[2] in hostile_offsets(m, workload.groups):
        out = run(gpu, workload, built, m, inputs)
        assert_rows_of_no_group_are_kept(out, *expected(workload, inputs, TENSOR_CORES))


@pytest.mark.parametrize("name", ["moe-wgmma-by-pair", "moe-mma"])
def test_an_id_of_no_expert_adds_nothing_whatever_its_weight(gpu, built_for, name):
    layer, built = DIRECTED[name].workload, built_for(DIRECTED[name], name)
    inputs, _ = make_case(layer, layer.m, np.random.default_rng(0))
    ids, weights = inputs[3:5]
    ids[0], ids[1, 0] = -1, layer.experts
    weights[0], weights[1, 0] = np.nan, np.inf
    out = run(gpu, layer, built, layer.m, inputs)
    assert compare(out, *expected(layer, inputs, TENSOR_CORES)) <= 1
    assert not out[0].any()
