"""8-bit activations on a GPU, against the CPU's kernels and torchao."""

import pytest
import torch
from tests.torch.helpers import OPTIONS, coverage, optimize
from tests.torch.weights.w8a8 import DYNAMIC, FP8, IDS, INT8, checkpoint, dynamic_block

import warptune
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.frontends.backend import compiled_choices
from warptune_runtime.torch.weights.linear import quantised_layers

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::warptune.torch.MissWarning")]

DEVICE = "cuda"
TOLERANCE = {"fp8": 0.2, "int8": 0.06}
"""torchao's scales differ slightly from the kernels', so the two round six layers' inputs independently."""


@pytest.fixture(autouse=True)
def _has_fp8():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the card cannot multiply in fp8")


@pytest.mark.parametrize(
    ("family", "kind", "is_fixed"),
    [("llama", FP8, False), ("llama", INT8, True), ("qwen3_moe", FP8, True), ("qwen3_moe", INT8, False)],
)
def test_a_checkpoint_gives_the_cpus_logits(tmp_path, family, kind, is_fixed):
    checkpoint(tmp_path, kind, is_fixed, family, hidden=128)
    options = OPTIONS | {"max_rows": 8, "sizes": [1], "strict": True, "dtype": "float16"}
    ours, theirs = (
        warptune.torch.from_pretrained(tmp_path, device=each, **options) for each in (DEVICE, "cpu")
    )
    assert all(layer.key().workload.quantises_rows for layer in quantised_layers(ours).values())
    x = torch.randn(7, 128).half()
    first, second = (each.model.layers[0].self_attn.q_proj for each in (ours, theirs))
    assert difference(first(x.to(DEVICE)).cpu(), second(x)) < 3e-3
    # A last bit that differs between the devices moves some codes of the next layer's input.
    assert difference(ours(IDS.to(DEVICE)).logits.cpu(), theirs(IDS).logits) < (0.08 if kind == FP8 else 0.03)


@pytest.mark.parametrize("name", TOLERANCE)
def test_torchaos_layers_run_in_eager_and_in_a_cuda_graph(name):
    model, x = dynamic_block(DYNAMIC[name], 128, DEVICE)
    x = x.repeat(4, 1, 1)  # PyTorch multiplies int8 only for more than 16 rows.
    fast = optimize(model, x, strict=True)
    assert difference(before := fast(x), model(x)) < TOLERANCE[name]
    assert coverage(fast) == {"served": 6, "missed": {}}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fast(x)
    model.down.weight.scale.mul_(3)
    graph.replay()
    assert difference(out, model(x)) < TOLERANCE[name] and difference(before, out) > 0.4


@pytest.mark.parametrize("name", TOLERANCE)
def test_the_backend_serves_torchaos_layers(name):
    model, x = dynamic_block(DYNAMIC[name], 128, DEVICE)
    x = x.repeat(4, 1, 1)
    compiled = torch.compile(model, backend="warptune", options=OPTIONS | {"strict": True}, fullgraph=True)
    assert difference(before := compiled(x), model(x)) < TOLERANCE[name]
    assert any(choice.kernel.workload.gated for choice in compiled_choices(model))
    model.down.weight.scale.mul_(3)
    assert difference(compiled(x), model(x)) < TOLERANCE[name] and difference(before, compiled(x)) > 0.4
