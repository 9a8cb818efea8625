import subprocess
import sys

import pytest
import torch
from tests.torch import networks
from tests.torch.helpers import Mlp, coverage, optimize, tokens, twin_of
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import repeat_kv

import warptune
from warptune_runtime.torch.dispatch.report import difference

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def kernel(client):
    # An odd k and a long sum invite the schedules that use a workspace.
    return client.tune(
        {"op": "matmul", "m": {"min": 1, "max": 200}, "n": 136, "k": 8191, "dtype": "int8"}, trials=0
    )


def operands(m=200):
    return [torch.randint(-128, 128, (rows, 8191), dtype=torch.int8, device="cuda") for rows in (m, 136)]


def is_product(out, a, b):
    return torch.equal(out.double(), a.double() @ b.double().T)


def test_a_call_runs_on_the_current_stream_and_two_streams_do_not_meet(kernel):
    streams, cases = [torch.cuda.Stream() for _ in range(2)], []
    kernel(*operands())
    for stream in streams:
        with torch.cuda.stream(stream):
            # A kernel on any other stream would run before its inputs are written.
            torch.cuda._sleep(50_000_000)
    for stream in streams * 20:
        with torch.cuda.stream(stream):
            a, b = operands()
            cases.append((kernel(a, b), a, b))
    torch.cuda.synchronize()
    assert all(is_product(*case) for case in cases)


@pytest.mark.parametrize("m", [1, 77])
def test_a_captured_call_replays_on_new_values(kernel, m):
    (a, b), graph = operands(m), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(a, b)
    a.copy_(operands(m)[0])
    graph.replay()
    assert is_product(out, a, b)


def test_a_wrong_tensor_is_named(kernel):
    a, b = operands()
    for given, message in [
        ((a.cpu(), b), "a is on device cpu"),
        ((a, b.cpu().numpy()), "b is on device cpu"),
        ((a[1:], b), "a must be aligned to 16 bytes"),
        ((a, b.T.contiguous().T), "b must be contiguous"),
        ((a, b.half()), "b must have dtype int8, not float16"),
    ]:
        with pytest.raises(warptune.ArgumentError, match=message):
            kernel(*given)


OPTIONS = {"trials": 0, "min_speedup": 0, "max_rows": 64, "max_batch": 4, "strict": True, "quiet": True}


def bottleneck():
    model = networks.Bottleneck(64, 16, 1).eval().to("cuda", torch.float16, memory_format=torch.channels_last)
    return model, torch.randn(4, 64, 14, 14).to("cuda", torch.float16, memory_format=torch.channels_last)


def encoder():
    model = torch.nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    return model.eval().to("cuda", torch.bfloat16), torch.randn(4, 9, 128).to("cuda", torch.bfloat16)


@torch.no_grad()
def test_the_fused_encoder_is_left_to_pytorch_only_where_the_host_is_the_limit(remote):
    model, x = encoder()
    fast = warptune.torch.optimize(twin_of(model), x, **OPTIONS | {"strict": False})
    with pytest.warns(warptune.torch.MissWarning, match="fused encoder layer"):
        assert torch.equal(fast(x), model(x))
    assert coverage(fast)["served"] == 0
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fast(x)
    graph.replay()
    assert difference(out, model(x)) < 2e-2 and coverage(fast)["served"] == 4


@pytest.mark.parametrize("make", [bottleneck, encoder])
@torch.no_grad()
def test_an_optimised_model_runs_compiled_and_in_cuda_graphs(remote, make):
    model, x = make()
    fast = warptune.torch.optimize(twin_of(model), x, **OPTIONS)
    compiled = torch.compile(fast, mode="reduce-overhead", fullgraph=True)
    backend = torch.compile(model, backend="warptune", options=OPTIONS | {"triton.cudagraphs": True})
    skips = counters["inductor"]["cudagraph_skips"]
    for function in (fast, compiled, backend):
        for batch in (4, 4, 4, 3, 3, 3, 2):
            given = torch.randn_like(x[:batch])
            assert difference(function(given), model(given)) < 2e-2
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert warptune.torch.compiled_report().coverage()["served"]


@torch.no_grad()
def test_float32_follows_autocast_and_pytorchs_setting_from_call_to_call(remote, monkeypatch):
    model, x = torch.nn.Linear(128, 256).cuda(), torch.randn(9, 128, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        fast = warptune.torch.optimize(twin_of(model), x, **OPTIONS)
        assert all(difference(fast(x), model(x)) < 1e-2 for _ in range(2))
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    fast = warptune.torch.optimize(twin_of(model), x, **OPTIONS)
    assert all(difference(fast(x), model(x)) < 1e-2 for _ in range(2))
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    with pytest.raises(warptune.torch.MissError, match="tfloat32"):
        fast(x)


def test_loading_a_kernel_leaves_cuda_to_forked_workers(kernel, tmp_path):
    code = (
        "import os, sys, torch, warptune; warptune.load(sys.argv[1])\n"
        "if not os.fork(): os._exit(int(torch.ones(1, device='cuda').item() != 1))\n"
        "sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    subprocess.run([sys.executable, "-c", code, kernel.save(tmp_path / "kernel.zip")], check=True)


@torch.no_grad()
def test_inductors_kernels_start_early_only_if_they_wait_and_give_the_same_bits(remote):
    with torch.device("cuda"):
        model, x = networks.LlamaBlock(4, 256, 512, 32).bfloat16(), torch.randn(2, 4, 256).bfloat16()
    results = []
    for overlaps in (False, True):
        torch.compiler.reset()
        options = {"trials": 0, "min_speedup": 0, "dependent_launch": overlaps, "deterministic": True}
        compiled = torch.compile(model, backend="warptune", options=options)
        _, [code] = run_and_get_code(compiled, x)
        early = code.count("'launch_pdl': True")
        assert early == code.count("gdc_wait()")
        assert bool(early) == (overlaps and torch.cuda.get_device_capability() >= (9, 0))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = compiled(compiled(x))
        for _ in range(100):
            graph.replay()
            results.append(out.clone())
    assert all(torch.equal(each, results[0]) for each in results)
    assert difference(results[0], model(model(x))) < 3e-2


@pytest.mark.parametrize("door", ["optimize", "backend"])
def test_inductors_own_dependent_launch_waits_before_it_reads(door):
    def body(self, x):
        first = self.up(x)
        return self.down(x).sum(-1), first.float().cumsum(0), (first * 2).softmax(-1)

    model, x = Mlp(body).cuda(), tokens(4).cuda()
    settings = {"triton.enable_pdl": True}
    if door == "optimize":
        compiled = torch.compile(optimize(model, x), options=settings)
    else:
        compiled = torch.compile(
            model, backend="warptune", options=OPTIONS | settings | {"dependent_launch": False}
        )
    out, [code] = run_and_get_code(compiled, x)
    kernels = [each for each in code.split("async_compile.triton(")[1:] if "'launch_pdl': True" in each]
    assert all(0 <= each.find("gdc_wait()") < each.find("tl.load(") for each in kernels)
    assert (
        bool(kernels) == (torch.cuda.get_device_capability() >= (9, 0)) and difference(out, model(x)) < 1e-2
    )


def test_grouped_queries_compile_under_a_backend_that_cannot_share_heads():
    def attend(q, k):
        return functional.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(k, 2))

    q, k = (torch.randn(2, heads, 16, 64, device="cuda", dtype=torch.float16) for heads in (4, 2))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert difference(torch.compile(attend, backend="warptune")(q, k), attend(q, k)) < 1e-2


def test_torchaos_weights_are_prepared_once_and_followed():
    ao = pytest.importorskip("torchao.quantization")
    model, x = torch.nn.Linear(128, 128).cuda().half(), torch.randn(4, 128).cuda().half()
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    fast = optimize(model, x, strict=True)
    prepared = fast._warptune_patch._prepared._latest
    fast(x)
    assert fast._warptune_patch._prepared._latest is prepared
    model.weight.qdata.data.neg_()
    assert difference(fast(x), model(x)) < 1e-2
