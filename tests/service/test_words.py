"""A search takes the spellings that a request takes."""

from tests.service.scripted import CPU, keep, matmul

from warptune_schemas.record import KernelFilter

IMAGE = {"op": "conv2d", "height": 9, "width": 9, "in_channels": 3, "out_channels": 5, "dtype": "bfloat16"}
WORKLOADS = {
    "a": matmul(64),
    "b": matmul(640, n=32, k=32, dtype="uint8"),
    "c": matmul(8, dtype="float16", out_dtype="float32", epilogue=["bias", "gelu"], b_layout="kn"),
    "d": matmul({"min": 1, "max": 512}, dtype="e4m3", epilogue=["gelu_tanh"], batch_invariant=True),
    "e": IMAGE | {"batch": 2, "kernel": [3, 1], "stride": 2},
    "f": IMAGE | {"batch": {"min": 1, "max": 4}, "kernel": 3, "layout": "nchw", "epilogue": ["batch_norm"]},
    "g": {"op": "matmul_chain", "m": 16, "k": 32, "widths": [32, 48], "dtype": "float16"},
}
FOUND = {
    "int8": "a", "uint8": "b", "U8": "b", "fp16": "cg", "torch.half": "cg", "bf16": "ef", "e4m3": "d",
    "fp8": "d", "fp16->fp32": "c", "dtype=FP16": "cg", "out_dtype=i32": "ab", "out_dtype=fp32": "c",
    "m=64": "ad", "M = 640, n=32": "b", "m=1..512": "d", "batch=1..4": "f", "batch=2": "ef",
    "batch=1": "abcdf", "batch=5": "", "m=32": "d", "m=512": "d", "m=513": "", "m=0": "", "n=5 m=3": "",
    "64": "acd", "16": "g", "64x64x64": "a", "8\u00d764": "c", "4x64x64": "",
    "matmul": "abcd", "conv": "ef", "op=Conv2D": "ef", "chain": "g", "widths=32,48": "g",
    "gelu": "c", "bias+gelu": "c", "epilogue=bias,gelu": "c", "batch_norm": "f", "batch_invariant=true": "d",
    "kernel=3": "f", "kernel=3x1": "e", "kernel=(3,1)": "e", "stride=2,2": "e", "stride=1": "f",
    "nhwc": "e", "layout=NCHW": "f", "kn": "c",
    "SM90 fp16": "c", "9.0 int8": "a", "arch=cpu": "g", "h100 bf16": "ef", "h10": "", "predicted": "",
    "m=x": "", "colour=red": "", "%": "", "(": "e", "\\": "", "m={": "", "=": "ef", "->": "cefg",
}  # fmt: skip


def test_each_search_finds_what_it_means(any_database, service):
    names = {}
    for name, workload in WORKLOADS.items():
        span = workload.get("m", workload.get("batch"))
        times = {span["max"]: (1.0, None)} if isinstance(span, dict) else (1.0, None)
        device = [CPU.model_copy(update={"name": "A processor", "isa": "x"})] * (name == "g")
        names[keep(service, workload, times, *device).id] = name

    def search(text):
        return "".join(sorted(names[record.id] for record in service.kernels(KernelFilter(q=text)).items))

    assert {text: search(text) for text in FOUND} == FOUND
    assert [search(kernel_id[:8]) for kernel_id in names] == list(WORKLOADS)


def test_a_search_finds_defaults_and_sizes_of_volumes_and_attention(any_database, service):
    sides = {"min": 3, "max": 9}
    heads = {"op": "attention", "heads": 2, "queries": 4, "keys": 4, "head_dim": 8, "dtype": "float16"}
    volume = IMAGE | {"op": "conv3d", "batch": 1, "depth": 4, "kernel": 3}
    limited = volume | {"layout": "ncdhw", "height": sides, "width": sides, "size": {"min": 9, "max": 50}}
    records = {
        "a": keep(service, heads, (1.0, None)),
        "b": keep(service, heads | {"kv_heads": 1}, (1.0, None)),
        "c": keep(service, volume, (1.0, None)),
        "d": keep(service, limited, {50: (1.0, None)}),
    }
    expected = {"kv_heads=2": "a", "kv_heads=1": "b", "ndhwc": "c", "ncdhw": "d", "size=20": "d"}
    for text, name in expected.items():
        assert service.kernels(KernelFilter(q=text)).items == [records[name]], text
    assert not service.kernels(KernelFilter(q="size=51")).items


def test_a_size_finds_exactly_the_ranges_that_hold_it(any_database, service):
    spans = [(1, 9), (2, 10), (10, 100), (19, 20), (99, 1010), (101, 1009)]
    ids = {
        keep(service, matmul({"min": low, "max": high}), {high: (1.0, None)}).id: (low, high)
        for low, high in spans
    }
    for size in {max(1, edge + step) for span in spans for edge in span for step in (-1, 0, 1)}:
        found = {ids[record.id] for record in service.kernels(KernelFilter(q=f"m={size}")).items}
        assert found == {(low, high) for low, high in spans if low <= size <= high}, size
