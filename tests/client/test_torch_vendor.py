import pytest
import torch

from warptune_schemas.workload import Conv2d
from warptune_tuner.measure.cuda.vendor import pytorch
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
