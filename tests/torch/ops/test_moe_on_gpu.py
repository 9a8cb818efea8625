"""Expert layers and block-scaled layers on a GPU: eager, replayed on another routing, and compiled."""

import pytest
import torch
from tests.torch.helpers import OPTIONS, optimize, routed
from tests.torch.ops.test_moe import Block, exactly
from tests.torch.weights.test_experts import EXPERTS, IDS, block_fp8, load, mxfp4

from warptune_runtime.torch.dispatch.report import difference

pytestmark = pytest.mark.gpu


def on_gpu(tensors):
    return tuple(each.to("cuda") for each in tensors)


def replayed(layer, first, second):
    """Captured on the first arguments, and replayed on the second."""
    layer(*first)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*first)
    for held, new in zip(first, second, strict=True):
        held.copy_(new)
    graph.replay()
    return out


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_plain_experts(kind):
    block = Block(kind).to("cuda")
    first, second = on_gpu(routed(5, gain=8)), on_gpu(routed(5, gain=8))
    expected, fast = exactly(block.experts, *second), optimize(block, first, strict=True)
    assert difference(fast(*second), expected) < 2e-3
    assert torch.equal(replayed(fast, first, second), fast(*second))
    torch.compiler.reset()
    options = OPTIONS | {"strict": True, "triton.cudagraphs": True}
    compiled = torch.compile(block, backend="warptune", fullgraph=True, options=options)
    for _ in range(3):
        assert difference(compiled(*second), expected) < 2e-3


@pytest.mark.parametrize(("write", "sizes"), [(block_fp8, {"hidden": 160, "top_k": 4}), (mxfp4, {})])
def test_a_checkpoint_of_experts_agrees_with_the_cpu(tmp_path, write, sizes):
    write(tmp_path)
    model, reference = load(tmp_path, device="cuda"), load(tmp_path)
    assert difference(model(IDS.to("cuda")).logits.cpu(), reference(IDS).logits) < 0.1
    first, second = (routed(19, **sizes, dtype=torch.bfloat16) for _ in range(2))
    out = replayed(model.get_submodule(EXPERTS), on_gpu(first), on_gpu(second))
    assert difference(out.cpu(), reference.get_submodule(EXPERTS)(*second)) < 4e-2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("ignore::warptune.torch.MissWarning")
def test_the_fallback_of_a_compiled_layer_can_be_captured(dtype):
    block = Block("qwen3_moe").to("cuda", dtype)
    block.experts.config._experts_implementation = "batched_mm"
    compiled = torch.compile(block, backend="warptune", fullgraph=True, dynamic=True, options=OPTIONS)
    first, second = (on_gpu(routed(40, dtype=dtype)) for _ in range(2))
    assert difference(replayed(compiled, first, second), exactly(block.experts, *second)) < 2e-2


def test_batch_invariant_experts_give_a_token_the_same_bits_in_any_batch():
    block, given = Block("gpt_oss").to("cuda"), on_gpu(routed(70, gain=8))
    fast = optimize(block, tuple(each[:5] for each in given), strict=True, batch_invariant=True)
    whole = fast(*given)
    assert difference(whole, exactly(block.experts, *given)) < 2e-3
    for rows in (slice(1), slice(3, 12), slice(37, 69)):
        assert torch.equal(fast(*(each[rows] for each in given)), whole[rows])
