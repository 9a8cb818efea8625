"""Kernels in which ptxas reads a `wgmma`'s sums too early, unless the template prevents it."""

import pytest
from tests.client.unchecked import predicted_bundle
from tests.cuda.cases import case, quantised
from tests.cuda.harness import plan_of

from warptune_schemas.bundle import Bundle
from warptune_schemas.trial import Check
from warptune_tuner.kernels.cuda.arch import reference_device
from warptune_tuner.kernels.cuda.build import build
from warptune_tuner.kernels.cuda.epilogue.stores import WarpTile
from warptune_tuner.kernels.cuda.pipeline import warp_specialized

H100 = reference_device("sm_90")


def one_row_past_a_fragment(m, dtype, **more):
    """The second of each pair of sums in the last fragment is never stored."""
    workload = quantised(m, 28672, 4096, dtype, "uint4", 128)
    knobs = {"tile_p": 128, "tile_q": m + 7, "consumers": 2, "stages": 5, "k_steps": 2} | more
    chosen = case(workload, "wgmma", swap=True, store="direct", promotion_bytes=128, **knobs)
    return chosen, plan_of(workload, chosen.candidates[0].schedule, H100)


def earlier_bundle(folder, chosen, plan, *, races):
    """A bundle of version 3 of the template, whose binary has passed the tuner's check."""
    with pytest.MonkeyPatch.context() as patch:
        if races:
            # This is how version 3 stored its sums.
            patch.setattr(warp_specialized, "WarpTile", lambda *given, is_async: WarpTile(*given))
        built = build(chosen.workload, [plan], H100, folder)
    bundle = predicted_bundle(chosen.workload, chosen.candidates, H100, built)
    check = Check(passed=("reference",), error_to_bound=0)
    measured = {"origin": "measured", "template_version": 3, "latency_us": 20.0, "check": check}
    record = bundle.manifest.record.model_copy(update=measured)
    return Bundle(bundle.manifest.model_copy(update={"record": record}), bundle.files)
