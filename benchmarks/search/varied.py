"""Seeded workloads of every op and dtype, in the proportions in which models use them."""

import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from warptune_schemas.device import Device
from warptune_schemas.errors import InvalidWorkloadError, UnsupportedWorkloadError
from warptune_schemas.workload import Workload, parse_workload
from warptune_tuner.kernels.registry import check_supported

Fields = dict[str, Any]
Kind = Callable[[random.Random], Fields]

HALVES = ("float16", "bfloat16")
COMMON = (*HALVES, *HALVES, "int8", "int8", "float8_e4m3fn")
BYTE_OR_MORE = (*HALVES, "tfloat32", "int8", "uint8", "float8_e4m3fn", "float8_e5m2")
WIDTHS = (1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 7168, 8192, 11008, 12288, 13824, 18944, 24576)
DECODERS = (
    (896, 4864, 896, 128), (2048, 8192, 2048, 512), (2560, 9728, 4096, 1024), (3072, 8192, 3072, 1024),
    (3584, 18944, 3584, 512), (5120, 13824, 5120, 1024), (5120, 25600, 8192, 1024), (8192, 28672, 8192, 1024),
)  # fmt: skip
"""The widths of the model, its MLP, its queries and its keys, as in the Qwen and Llama families."""
EPILOGUES = (
    ["bias"], ["bias", "relu"], ["bias", "gelu"], ["bias", "gelu_tanh"], ["bias", "silu"],
    ["bias", "residual"], ["residual", "relu"], ["scaled_residual", "sigmoid"],
)  # fmt: skip


def size(rng: random.Random, low: int, high: int, step: int = 0) -> int:
    """Log-uniform, and a multiple of `step`; by default a power of two or half-way between two."""
    value = low * (high / low) ** rng.random()
    step = step or 2 ** (int(value).bit_length() - rng.choice((1, 2)))
    return max(step, round(value / step) * step)


def matmul(m: int, n: int, k: int, dtype: str, **more: Any) -> Fields:
    return {"op": "matmul", "m": m, "n": n, "k": k, "dtype": dtype, **more}


def small(rng: random.Random) -> Fields:
    return matmul(size(rng, 64, 8192), size(rng, 16, 1024), size(rng, 64, 1024), rng.choice(COMMON))


def medium(rng: random.Random) -> Fields:
    m = size(rng, 128, 1024, rng.choice((0, 0, 4)))
    return matmul(m, size(rng, 512, 8192), size(rng, 512, 16384), rng.choice(COMMON))


def deep(rng: random.Random) -> Fields:
    return matmul(size(rng, 32, 768), size(rng, 64, 768), size(rng, 2048, 32768), rng.choice(COMMON))


def decode(rng: random.Random) -> Fields:
    m = rng.choice((1, 1, 2, 4, 8, 16, 16, 32, 64, 96, 128, 128))
    return matmul(m, rng.choice(WIDTHS[2:]), rng.choice(WIDTHS[2:13]), rng.choice(COMMON))


def large(rng: random.Random) -> Fields:
    return matmul(size(rng, 1536, 8192), rng.choice(WIDTHS[1:12]), size(rng, 1024, 8192), rng.choice(COMMON))


def ragged(rng: random.Random) -> Fields:
    k = size(rng, 32, 2048, rng.choice((1, 1, 2, 8, 64)))
    return matmul(size(rng, 64, 2048, 1), size(rng, 128, 32768, 1), k, rng.choice((*HALVES, *COMMON)))


def odd_rows(rng: random.Random) -> Fields:
    """Rows of 4, 8 or 16 bytes times an odd number, which have a loader of their own."""
    dtype = rng.choice((*HALVES, *HALVES, "int8"))
    k_bytes = rng.choice((4, 8, 16, 16, 16)) * (size(rng, 48, 384, 2) + 1)
    k = k_bytes // (1 if dtype == "int8" else 2)
    return matmul(size(rng, 256, 3072, 4), size(rng, 512, 3072, 8), k, dtype)


def unusual(rng: random.Random) -> Fields:
    more = {"a_layout": rng.choice(("mk", "mk", "km")), "b_layout": rng.choice(("nk", "kn"))}
    batch = rng.choice((1, 1, 8, 48))
    m, n, k = (size(rng, 64, 4096 if batch == 1 else 512) for _ in range(3))
    return matmul(m, n, k, rng.choice(BYTE_OR_MORE), batch=batch, **more)


def fused(rng: random.Random) -> Fields:
    m, n, k = size(rng, 256, 8192), size(rng, 768, 4096), size(rng, 512, 4096)
    return matmul(m, n, k, rng.choice(HALVES), epilogue=rng.choice(EPILOGUES))


def quantised(rng: random.Random) -> Fields:
    dtype = rng.choice(("int8", "float8_e4m3fn"))
    steps = rng.choice((["row_scale", "scale"], ["scale", "bias"], ["tensor_scale", "relu"]))
    out_dtype = dtype if "relu" in steps else rng.choice(HALVES)
    shape = rng.choice((decode, decode, medium, large))(rng)
    return shape | {"dtype": dtype, "out_dtype": out_dtype, "epilogue": steps}


def subbyte(rng: random.Random) -> Fields:
    dtype = rng.choice(("int4", "int4", "uint4", "int1", "int1"))
    bit_op = rng.choice(("xor", "xor", "and")) if dtype == "int1" else "xor"
    return rng.choice((small, small, large))(rng) | {"dtype": dtype, "bit_op": bit_op}


def conv(rng: random.Random) -> Fields:
    side = rng.choice((7, 8, 14, 16, 20, 28, 32, 40, 56, 64, 80))
    channels = size(rng, 2048 // side, 8192 // side, 32)
    kernel = rng.choice((1, 3, 3, 3))
    return {
        "op": "conv2d", "batch": rng.choice((1, 2, 8, 16, 24, 32, 64)), "height": side, "width": side,
        "in_channels": channels, "out_channels": int(channels * rng.choice((0.5, 1, 1, 2))),
        "kernel": kernel, "stride": rng.choice((1, 1, 1, 2)), "padding": kernel // 2,
        "dtype": rng.choice(HALVES), "epilogue": rng.choice(([], [], ["bias", "relu"], ["bias", "silu"])),
    }  # fmt: skip


def unusual_conv(rng: random.Random) -> Fields:
    side, kernel = rng.choice((96, 160, 224, 256)), rng.choice((3, 5, 7))
    stem = {"height": side, "width": side, "in_channels": 3, "out_channels": rng.choice((32, 64, 96))}
    stem |= {"kernel": kernel, "stride": 2, "padding": kernel // 2}
    retyped = {"dtype": rng.choice(BYTE_OR_MORE[2:]), "epilogue": []}
    changes: list[Fields] = [
        stem,
        stem,
        retyped,
        retyped,
        {"layout": "nchw"},
        {"groups": rng.choice((4, 16))},
    ]
    return conv(rng) | rng.choice(changes)


def planar_conv(rng: random.Random) -> Fields:
    """One in four has a 1x1 filter on planes that TMA cannot address, which have a loader of their own."""
    if rng.random() < 0.75:
        return rng.choice((conv, conv, conv, unusual_conv))(rng) | {"layout": "nchw"}
    side, widths = rng.choice((10, 14, 14, 18, 38)), (size(rng, 128, 1536, 64), size(rng, 96, 1024, 32))
    return conv(rng) | {
        "height": side, "width": side, "in_channels": widths[0], "out_channels": widths[1],
        "kernel": 1, "stride": 1, "padding": 0, "layout": "nchw", "batch": rng.choice((8, 24, 48, 64)),
    }  # fmt: skip


def narrow_groups(rng: random.Random) -> Fields:
    """Depthwise, and groups of up to 8 channels, which have a template of their own."""
    side = rng.choice((7, 10, 14, 19, 28, 32, 40, 56, 64, 112))
    depth = rng.choice((1, 1, 1, 1, 2, 4, 4, 8, 8))
    channels = size(rng, 3072 // side, 12288 // side, 8)
    kernel = rng.choice((3, 3, 5, 7)) if depth == 1 else 3
    return conv(rng) | {
        "height": side, "width": side, "in_channels": channels, "out_channels": channels,
        "groups": channels // depth, "kernel": kernel, "padding": kernel // 2,
        "layout": rng.choice(("nhwc", "nhwc", "nchw")), "batch": rng.choice((1, 8, 16, 24, 48, 64)),
    }  # fmt: skip


def video_conv(rng: random.Random) -> Fields:
    """Of a video's VAE, which pads the frames itself."""
    channels = rng.choice((64, 96, 128, 160, 192, 256, 288, 320, 384, 512))
    height, kernel = size(rng, 8192 // channels, 20480 // channels, 2), rng.choice((3, 3, 3, 3, (3, 1, 1)))
    return {
        "op": "conv3d", "batch": 1, "depth": rng.choice((3, 4, 5, 7)), "height": height,
        "width": height * rng.choice((2, 3, 4)) // 2, "in_channels": channels,
        "out_channels": channels // rng.choice((1, 1, 1, 2)), "kernel": kernel,
        "padding": rng.choice((0, (0, 1, 1))) if kernel == 3 else 0, "dtype": rng.choice(HALVES),
        "epilogue": rng.choice(([], ["bias"], ["bias", "residual"])),
    }  # fmt: skip


def volume_conv(rng: random.Random) -> Fields:
    """Of a 3-D U-Net, whose channels double as its sides halve."""
    side = rng.choice((8, 12, 14, 20, 24, 32, 40, 48, 56, 80))
    channels = size(rng, 1024 // side, 3072 // side, 16)
    return {
        "op": "conv3d", "batch": rng.choice((1, 2, 4)), "depth": side, "height": side, "width": side,
        "in_channels": channels, "out_channels": int(channels * rng.choice((0.5, 1, 1, 2))), "kernel": 3,
        "stride": rng.choice((1, 1, 1, 1, 2)), "padding": 1, "dtype": rng.choice(HALVES),
        "epilogue": rng.choice(([], ["bias"], ["bias", "relu"])),
    }  # fmt: skip


def large_depthwise(rng: random.Random) -> Fields:
    """In a batch that the `strips` templates can fill."""
    side, kernel = rng.choice((7, 8, 12, 14, 16, 24, 28, 32, 48, 64, 96)), rng.choice((5, 7, 7))
    channels = size(rng, 3072 // side, 9216 // side, 16)
    return conv(rng) | {
        "height": side, "width": side, "in_channels": channels, "out_channels": channels, "groups": channels,
        "kernel": kernel, "stride": 1, "padding": kernel // 2, "batch": rng.choice((8, 16, 32, 48, 96, 128)),
    }  # fmt: skip


def _trained_conv(rng: random.Random) -> Fields:
    """A layer of a network that is being trained, or of a decoder that upsamples."""
    dense = conv(rng)
    bottleneck = {
        "kernel": 1,
        "padding": 0,
        rng.choice(("in_channels", "out_channels")): 4 * dense["in_channels"],
    }
    resampling = {"stride": 2} | rng.choice(({"kernel": 2, "padding": 0}, {"kernel": 4, "padding": 1}))
    kinds = (
        dense,
        dense,
        dense,
        dense | bottleneck,
        dense | resampling,
        narrow_groups(rng),
        large_depthwise(rng),
    )
    sizes = {"batch": rng.choice((4, 16, 32, 48, 96, 128)), "layout": "nhwc", "epilogue": []}
    return rng.choice(kinds) | sizes


def conv_dgrad(rng: random.Random) -> Fields:
    steps = rng.choice(([], [], [], ["residual"], ["bias"]))
    return _trained_conv(rng) | {"op": "conv2d_dgrad", "epilogue": steps}


def conv_wgrad(rng: random.Random) -> Fields:
    layer = unusual_conv(rng) | {"dtype": "bfloat16"} if rng.random() < 0.15 else _trained_conv(rng)
    return layer | {"op": "conv2d_wgrad", "out_dtype": rng.choice((None, "float32")), "epilogue": []}


def chain(rng: random.Random) -> Fields:
    width = rng.choice((32, 64, 64, 96, 128, 128, 256))
    return {
        "op": "matmul_chain", "m": size(rng, 4096, 262144), "k": rng.choice((width, width, 64)),
        "widths": [width] * rng.randint(1, 3) + [rng.choice((width, width, 16))],
        "dtype": rng.choice((*HALVES, "int8", "int8", "int4")), "out_dtype": "float16",
        "activation": rng.choice(("relu", "relu", "silu")),
    }  # fmt: skip


def _weight_format(rng: random.Random) -> Fields:
    name = rng.choice(
        ("uint4", "uint4", "uint4", "int4", "int4", "int8", "uint8", "float8_e4m3fn", "mxfp4", "nvfp4")
    )
    group = (
        None
        if name.endswith("fp4")
        else rng.choice((128, 128, 128, 64, 32) if "4" in name[-1] else (None, 128))
    )
    return {"dtype": rng.choice(HALVES), "weight_dtype": name, "group_size": group}


def _block_scaled(rng: random.Random) -> Fields:
    return {"dtype": "float8_e4m3fn", "block_scale": 128, "quantise_from": rng.choice((None, "bfloat16"))}


def _tokens(rng: random.Random) -> Fields:
    return decode(rng) | rng.choice(({}, {}, {}, {"m": size(rng, 160, 4096)}))


def weights(rng: random.Random) -> Fields:
    return (
        _tokens(rng) | _weight_format(rng) | {"epilogue": rng.choice(([], [], [], ["swiglu"], ["residual"]))}
    )


def projection(rng: random.Random) -> Fields:
    """A 16-bit layer of a transformer or a 1x1 convolution, as the compiler's backend fuses it."""
    width, rows = rng.choice((512, 640, *WIDTHS[:8])), size(rng, 8, 16384, 8)
    if rng.random() < 0.25:
        parts = [width, *[width // rng.choice((1, 4))] * 2]
        return matmul(min(rows, 4096), sum(parts), width, rng.choice(HALVES), parts=parts)
    depth = rng.choice((width // 4, width, 3 * width))
    return matmul(
        rows, width, depth, rng.choice(HALVES), epilogue=rng.choice((["residual"], ["bias", "residual"]))
    )


def block_scaled(rng: random.Random) -> Fields:
    return _tokens(rng) | _block_scaled(rng)


def eight_bit_rows(rng: random.Random) -> Fields:
    types = {
        "dtype": rng.choice(("float8_e4m3fn", "int8")),
        "quantise_from": "bfloat16",
        "out_dtype": "bfloat16",
    }
    return _tokens(rng) | types | {"fixed_scale": rng.random() < 0.25, "epilogue": ["scale"]}


def decoder_layer(rng: random.Random) -> Fields:
    """One of a language model's four products, in any format, for decoding or prefill."""
    hidden, inner, queries, keys = rng.choice(DECODERS)
    n, k, steps = rng.choice((
        (queries + 2 * keys, hidden, []), (hidden, queries, ["residual"]),
        (2 * inner, hidden, ["swiglu"]), (hidden, inner, ["residual"]),
    ))  # fmt: skip
    half = {"dtype": "bfloat16"}
    form = rng.choice((half, half, _weight_format(rng), _block_scaled(rng), eight_bit_rows(rng)))
    shape = {"op": "matmul", "m": size(rng, 1, 8192), "n": n, "k": k}
    return form | shape | {"epilogue": [*form.get("epilogue", ()), *steps]}


def prefill_chunk(rng: random.Random) -> Fields:
    """A few hundred tokens take one or two waves, so that the best tile changes every few rows."""
    rows = rng.choice((size(rng, 72, 640, 8), size(rng, 128, 1280, 8), size(rng, 256, 4096, 8)))
    n, k = size(rng, 2048, 14336, 256), size(rng, 2048, 8192, 512)
    return matmul(rows, n, k, rng.choice(HALVES), epilogue=rng.choice(([], [], [], ["residual"])))


def encoder_layer(rng: random.Random) -> Fields:
    """Of BERT or ViT, for a batch of whole sequences."""
    width, rows = rng.choice((384, 768, 1024, 1280)), rng.choice((128, 197, 257, 512, 577)) * size(rng, 1, 64)
    n, k, steps = rng.choice(((3, 1, []), (1, 1, ["residual"]), (4, 1, ["gelu"]), (1, 4, ["residual"])))
    return matmul(rows, n * width, k * width, rng.choice(HALVES), epilogue=["bias", *steps])


def _experts(rng: random.Random) -> tuple[int, int, int, Fields]:
    """Their number, the model's width, their own, and their format."""
    count, half = rng.choice((8, 16, 32, 64, 64, 96, 160)), {"dtype": "bfloat16"}
    form = rng.choice((half, half, half, _weight_format(rng), _weight_format(rng), _block_scaled(rng)))
    return count, rng.choice(WIDTHS[:7]), size(rng, 512, max(1024, 32768 // count), 128), form


def grouped(rng: random.Random) -> Fields:
    count, hidden, inner, form = _experts(rng)
    n, k = rng.choice(((2 * inner, hidden), (hidden, inner)))
    return {"op": "grouped_matmul", "m": size(rng, 8, 32768), "groups": count, "n": n, "k": k} | form


def expert_layer(rng: random.Random) -> Fields:
    count, hidden, inner, form = _experts(rng)
    sizes = {"experts": count, "top_k": 2 if count <= 16 else rng.choice((4, 6, 8))}
    return {"op": "moe", "m": size(rng, 1, 4096, 1), "hidden": hidden, "intermediate": inner} | sizes | form


def _attention(rng: random.Random, batch: int, queries: int, keys: int, **more: Any) -> Fields:
    sizes = {"batch": batch, "queries": queries, "keys": keys}
    return {"op": "attention", **sizes, "dtype": rng.choice(HALVES), **more}


def encoder_attention(rng: random.Random) -> Fields:
    """Of text, image patches or audio, some of it padded. One in five attends to a prompt instead."""
    tokens = rng.choice((50, 77, 257, 577, 729, 1024, 1370, size(rng, 32, 512), size(rng, 256, 4096)))
    keys = tokens if rng.random() < 0.8 else rng.choice((77, 256, 512))
    heads = {"heads": rng.choice((6, 8, 12, 16, 20)), "head_dim": rng.choice((32, 40, 64, 64, 64, 80, 128))}
    mask = rng.choice((None, None, None, "bool", "bool", "additive"))
    return _attention(rng, size(rng, 1, max(2, 16384 // tokens)), tokens, keys, mask=mask, **heads)


def _decoder_heads(rng: random.Random) -> Fields:
    heads, kv_heads = rng.choice(((12, 12), (14, 2), (16, 8), (24, 8), (28, 4), (32, 8), (40, 8), (64, 8)))
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": rng.choice((64, 64, 96, 128, 128, 128, 256))}


def prefill_attention(rng: random.Random) -> Fields:
    tokens = size(rng, 48, 3072, rng.choice((0, 1)))
    masks = rng.choice(({"causal": True}, {"causal": True}, {"causal": True}, {"mask": "bool"}))
    return _attention(
        rng, size(rng, 1, max(1, 2048 // tokens)), tokens, tokens, **masks, **_decoder_heads(rng)
    )


def decode_attention(rng: random.Random) -> Fields:
    """One token, or a few that were guessed, against a cache. A static cache has a mask."""
    keys, queries = size(rng, 128, 16384), rng.choice((1, 1, 1, 1, 4))
    batch, mask = size(rng, 1, min(64, 65536 // keys)), rng.choice((None, "bool"))
    return _attention(rng, batch, queries, keys, mask=mask, **_decoder_heads(rng))


LANGUAGE_KINDS = (weights, expert_layer, projection, weights, block_scaled, weights, grouped, projection)
KINDS = (
    small, conv, decode, medium, subbyte, large, quantised, chain, ragged, fused,
    unusual_conv, small, deep, conv, unusual, decode, medium, subbyte, conv, quantised,
)  # fmt: skip
EVERY_KIND = (
    *dict.fromkeys((*LANGUAGE_KINDS, *KINDS)), eight_bit_rows, encoder_attention, video_conv, conv_dgrad,
    conv_wgrad,
)  # fmt: skip
PREDICTED_KINDS = (
    *EVERY_KIND, decoder_layer, encoder_layer, expert_layer, decoder_layer, decode_attention, volume_conv,
    decoder_layer, prefill_attention, large_depthwise, conv_dgrad, conv_wgrad, encoder_layer, grouped,
    prefill_chunk, prefill_chunk,
)  # fmt: skip
"""With more of the layers of real models, and of the kinds that have few shipped trials."""


def shrink(fields: Fields) -> Fields:
    """The same kind of workload at a size that a CPU runs in milliseconds."""
    by = {"m": 8, "n": 16, "k": 8, "batch": 8, "height": 2, "width": 2, "in_channels": 4, "out_channels": 4}
    if fields["op"] == "matmul_chain":
        by = {"m": 64}
    if fields["op"] == "attention":
        by = {"batch": 8, "queries": 16, "keys": 16}
    if fields["op"] == "moe":
        by = {"m": 32, "hidden": 16, "intermediate": 16}
    return fields | {name: -(-fields[name] // by[name]) for name in by.keys() & fields.keys()}


def varied(
    seed: int, device: Device, avoid: set[Workload], kinds: Sequence[Kind] = KINDS
) -> Iterator[Workload]:
    """Distinct workloads without end, none in `avoid` or the benchmarks. The kinds take turns."""
    files = Path(__file__).parents[1].glob("*.json")
    groups = (group for file in files for group in json.loads(file.read_text()).values())
    taken = avoid | {parse_workload(fields) for group in groups for fields in group}
    rng = random.Random(seed)
    for kind in itertools.cycle(kinds):
        for _ in range(20):
            try:
                workload = parse_workload(kind(rng) if device.is_gpu else shrink(kind(rng)))
                check_supported(workload, device)
            except (InvalidWorkloadError, UnsupportedWorkloadError):
                continue
            if workload not in taken:
                taken.add(workload)
                yield workload
                break
