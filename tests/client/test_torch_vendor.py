import numpy as np
import pytest
import torch

from warptune_runtime.reference.inputs import make_inputs
from warptune_runtime.reference.results import expected
from warptune_schemas.workload import Conv2d, Matmul
from warptune_tuner.measure.cuda.vendor import norms, pytorch
from warptune_tuner.measure.cuda.vendor.ways import Way
from warptune_tuner.ops.conv2d.vendor import cudnn_ways


@pytest.mark.parametrize(("dtype", "count"), [("float16", 4), ("tfloat32", 2)])
def test_cudnn_is_raced_with_its_heuristic_and_with_separate_autotunings(monkeypatch, dtype, count):
    cudnn, seen = torch.backends.cudnn, []

    def note_flags(*_):
        seen.append((cudnn.benchmark, cudnn.allow_tf32, cudnn.deterministic))

    monkeypatch.setattr(torch.nn.functional, "conv2d", note_flags)
    monkeypatch.setattr(pytorch, "tensor_at", lambda address, dtype, shape: torch.empty(shape))
    workload = Conv2d(batch=1, height=8, width=8, in_channels=8, out_channels=8, kernel=3, dtype=dtype)
    for way in cudnn_ways(workload):
        way.call([0, 0, 0])
    assert [tuned for tuned, _, _ in seen] == [True] * (count - 1) + [False]
    assert len({flags[1:] for flags in seen}) == count
    assert dtype != "tfloat32" or all(tf32 for _, tf32, _ in seen)


IMAGE = {"batch": 2, "height": 4, "width": 4, "in_channels": 8, "out_channels": 8, "kernel": 1}
MATMUL_STEPS = (
    "rms_norm",
    "layer_norm",
    "column_stats",
    "also_gelu",
    "also_silu",
    "swiglu_grad",
    "geglu_grad",
)


@pytest.mark.parametrize(
    "workload",
    [
        Conv2d(**IMAGE, dtype="float16", epilogue=["column_stats"]),
        Conv2d(**IMAGE, dtype="float16", epilogue=["group_stats"], norm_groups=2),
        *(Matmul(m=4, n=64, k=8, dtype="float16", epilogue=[step]) for step in MATMUL_STEPS),
    ],
    ids=str,
)
def test_the_vendors_form_of_an_output_step_gives_our_output(monkeypatch, workload):
    """If it does not, the record has no vendor time, and no model gets that fusion."""
    inputs = make_inputs(workload, workload.max_size, np.random.default_rng(0))
    tensors = [*map(torch.from_numpy, inputs), None]
    monkeypatch.setattr(norms, "tensor_at", lambda address, dtype, shape: tensors[address])
    monkeypatch.setattr(norms, "compiled_for", lambda function, *_: function)

    def plain_ways(plain, _):
        assert not plain.further_outputs
        tensors[-1] = torch.from_numpy(expected(plain, inputs[: len(plain.inputs)])[0]).half()
        return [Way("the library", lambda _: None)]

    addresses, settings = range(len(tensors)), [2] * ("group_stats" in workload.steps)
    [way] = norms.before_a_norm(workload, addresses, plain_ways, *settings)
    written = way.call(addresses)
    out = tensors[-1] if written is None else written
    np.testing.assert_allclose(out, expected(workload, inputs)[0], atol=0.01, rtol=0.01)
