"""Small kernels that between them take every path of the templates."""

import random
from dataclasses import dataclass
from functools import partial

from tests.cuda.harness import BY_NAME
from tests.random_cases import CONV_KINDS, KINDS, LLM_KINDS, random_schedule, random_workload

from warptune_schemas.conv2d_gradients import Conv2dDgrad, Conv2dWgrad
from warptune_schemas.experts import GroupedMatmul, Moe
from warptune_schemas.trial import Candidate
from warptune_schemas.workload import Attention, Conv2d, Conv3d, Matmul, MatmulChain
from warptune_tuner.kernels.cuda.arch import reference_device
from warptune_tuner.kernels.space import Space
from warptune_tuner.kernels.template import Rejected
from warptune_tuner.ops.moe.lowering import expert_product

USUAL = {
    "wgmma": {"tile_q": 32, "tile_k_bytes": 128, "stages": 2},
    "mma": {"tile_p": 32, "tile_q": 32, "tile_k_bytes": 64, "warps_p": 2},
    "mma_direct": {"tile_q": 16},
    "chain": {"warps": 2},
    "stencil": {"warps": 2},
    "stencil_dgrad": {"warps": 2},
    "stencil_wgrad": {"warps": 2},
    "strips": {},
    "strips_wgrad": {},
    "wgrad_wgmma": {"tile_q": 64, "stages": 2, "panel_rows": 64, "waves": 1},
    "wgrad_mma": {"tile_p": 32, "tile_q": 32, "tile_k_bytes": 64, "warps_p": 2},
    "attention_wgmma": {},
    "attention_mma": {"warps": 2},
}


def small_card(arch="sm_90"):
    """With so few SMs, blocks take several tiles even of a small product."""
    return reference_device(arch).model_copy(update={"cores": 4})


@dataclass(frozen=True)
class Case:
    workload: object
    candidates: tuple
    """One for each bucket."""
    arch: str = "sm_90"

    @property
    def device(self):
        return small_card(self.arch)

    @property
    def plans(self):
        plans = [Space(each.workload, self.device).plan(each.schedule) for each in self.candidates]
        assert not any(isinstance(plan, Rejected) for plan in plans), plans
        return plans

    @property
    def sizes(self):
        """Both ends of every bucket."""
        if not self.workload.span:
            return [self.workload.max_size]
        return sorted(
            {m for each in self.candidates for m in (each.workload.span.min, each.workload.span.max)}
        )


def case(workload, template, arch="sm_90", **knobs):
    """A knob that is not given takes its usual value, or else its first."""
    listed = BY_NAME[template].knobs(workload, small_card(arch))
    schedule = {name: values[0] for name, values in listed.items()} | USUAL[template]
    schedule |= {"prefetch_mb": 0} if "prefetch_mb" in listed else {}
    schedule |= {"prefetch_rows": False} if "prefetch_rows" in listed else {}
    schedule |= {"tile_k_bytes": 256} if workload.weights else {}
    schedule |= {"template": template, "trigger": "ready"} | knobs
    return Case(workload, (Candidate(workload=workload, schedule=schedule),), arch)


def layer_case(layer, template, arch="sm_90", by_pair=False, down=(), **knobs):
    """The second product takes the first one's knobs, but for those in `down`."""
    first, second = (
        case(expert_product(layer, number, by_pair), template, arch, **own).candidates[0].schedule
        for number, own in enumerate((knobs, knobs | dict(down)))
    )
    schedule = first | {f"down_{name}": value for name, value in second.items() if name != "template"}
    schedule |= {"template": f"moe_{template}", "by_pair": by_pair}
    return Case(layer, (Candidate(workload=layer, schedule=schedule),), arch)


def grouped(m, groups, n, k, dtype="float16", steps="", **fields):
    return GroupedMatmul(m=m, groups=groups, n=n, k=k, dtype=dtype, epilogue=steps.split(), **fields)


def moe(m, experts, top_k, hidden, intermediate, dtype="bfloat16", **fields):
    sizes = {"m": m, "experts": experts, "top_k": top_k, "hidden": hidden, "intermediate": intermediate}
    return Moe(**sizes, dtype=dtype, **fields)


def attention(batch, heads, queries, keys, head_dim, dtype="float16", **fields):
    sizes = {"batch": batch, "heads": heads, "queries": queries, "keys": keys, "head_dim": head_dim}
    return Attention(**sizes, dtype=dtype, **fields)


def bucketed(workload, *buckets):
    """Each bucket is its largest m, a template and knobs."""
    low, candidates = workload.span.min, ()
    for top, template, knobs in buckets:
        part = workload.with_span(low, top)
        low, candidates = top + 1, candidates + case(part, template, **knobs).candidates
    return Case(workload, candidates)


def matmul(m, n, k, dtype="float16", out=None, steps="", **fields):
    return Matmul(m=m, n=n, k=k, dtype=dtype, out_dtype=out, epilogue=steps.split(), **fields)


def quantised(m, n, k, dtype, weight_dtype, group_size, steps="", **fields):
    return matmul(m, n, k, dtype, steps=steps, weight_dtype=weight_dtype, group_size=group_size, **fields)


def stem(workload, line_bytes, **knobs):
    return case(workload, "wgmma", fold="shared", patch_width=8, tile_k_bytes=line_bytes, **knobs)


def conv(size, /, channels, kernel, dtype="float16", out=None, steps="", kind=Conv2d, **fields):
    """`size` has the batch and two or three sides. A pair among them is a range."""
    kind, names = (Conv3d, Conv3d.range_fields) if len(size) == 4 else (kind, Conv2d.range_fields)
    sizes = ({"min": each[0], "max": each[1]} if isinstance(each, tuple) else each for each in size)
    fields |= dict(zip(names, sizes, strict=True))
    fields |= {"in_channels": channels[0], "out_channels": channels[1]}
    return kind(kernel=kernel, dtype=dtype, out_dtype=out, epilogue=steps.split(), **fields)


dgrad, wgrad = partial(conv, kind=Conv2dDgrad), partial(conv, kind=Conv2dWgrad)


def chain(m, k, widths, dtype, activation, out=None):
    return MatmulChain(m=m, k=k, widths=widths, dtype=dtype, activation=activation, out_dtype=out)


E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"

FROM_16_BITS = {"block_scale": 128, "quantise_from": "bfloat16"}
BY_ROWS, FIXED = {"quantise_from": "bfloat16"}, {"quantise_from": "float16", "fixed_scale": True}
BY_CHANNEL = {"gate_up_epilogue": ("scale", "swiglu"), "down_epilogue": ("scale",)}
GPT_OSS = {"gate_up_epilogue": ("bias", "clamped_swiglu"), "down_epilogue": ("bias",)}
AS_STORED = GPT_OSS | {"b_layout": "kn", "interleaved": True}

# fmt: off
DIRECTED = {
    "wgmma-one-element": case(matmul(1, 1, 1), "wgmma", tile_q=8, tile_k_bytes=32, stages=1),
    "wgmma-persistent-grouped": case(
        matmul(150, 88, 136, steps="bias gelu"), "wgmma", group=2, store="tma", trigger="loaded"),
    "wgmma-pingpong": case(
        matmul(200, 96, 200, "bfloat16", steps="residual relu"), "wgmma",
        consumers=2, pingpong=True, stages=3, store="staged"),
    "wgmma-multicast": case(
        matmul(140, 70, 288, "int8"), "wgmma", cluster_p=2, cluster_q=2, trigger="start"),
    "wgmma-multicast-one-step": case(matmul(128, 32, 64), "wgmma", cluster_p=2, stages=1),
    "wgmma-split-swap": case(
        matmul(7, 100, 520, steps="row_scale bias silu"), "wgmma", swap=True, tile_q=8, split_k=3),
    "wgmma-split-multicast": case(
        matmul(60, 64, 512, "uint8"), "wgmma", split_k=2, cluster_q=2, store="direct16"),
    "wgmma-transposed": case(
        matmul(72, 136, 100, a_layout="km", b_layout="kn", batch=2), "wgmma",
        tile_q=64, cluster_q=2, store="direct8"),
    "wgmma-repacked": case(matmul(33, 19, 151, "int8", a_layout="km", batch=2), "wgmma", store="staged"),
    "wgmma-cp-async": case(
        matmul(150, 70, 200, batch=2), "wgmma", cp_async="both", stages=3, tile_q=40, tile_k_bytes=256),
    "wgmma-cp-async-multicast": case(
        matmul(250, 40, 328, "bfloat16"), "wgmma", cp_async="p", stages=3,
        cluster_p=2, consumers=2, pingpong=True),
    "wgmma-cp-async-narrow": case(matmul(70, 45, 300, "int8"), "wgmma", cp_async="both", split_k=2),
    "wgmma-cp-async-beside-a-copy": case(
        matmul(33, 70, 296, E4M3, b_layout="kn"), "wgmma", cp_async="q", swap=True, stages=3),
    "wgmma-tfloat32": case(
        matmul(40, 72, 100, "tfloat32", steps="scaled_residual sigmoid"), "wgmma",
        swap=True, tile_k_bytes=256, store="tma"),
    "wgmma-fp8-quantised": case(
        matmul(130, 32, 272, E4M3, E4M3, "tensor_scale scale residual gelu_tanh"), "wgmma",
        tile_p=128, store="tma"),
    "wgmma-fp8-one-step": case(matmul(128, 32, 32, E5M2), "wgmma", tile_p=128, tile_k_bytes=32, stages=1),
    "wgmma-widest": case(
        matmul(70, 250, 144, "int8", "int8", "scale bias relu"), "wgmma",
        tile_p=128, tile_q=256, consumers=2),
    "wgmma-int4": case(matmul(70, 40, 301, "int4"), "wgmma"),
    "wgmma-uint4": case(matmul(9, 70, 512, "uint4", "float16", "scale"), "wgmma", swap=True, split_k=2),
    "wgmma-int4-registers": case(
        matmul(270, 40, 416, "int4", batch=3), "wgmma", widen="registers", tile_p=256, consumers=2),
    "wgmma-uint4-registers-widest": case(
        matmul(250, 40, 544, "uint4"), "wgmma", widen="registers", swap=True, tile_q=256, split_k=2),
    "wgmma-xor": case(matmul(70, 40, 1100, "int1", batch=2), "wgmma"),
    "wgmma-and": case(matmul(20, 24, 2048, "int1", bit_op="and"), "wgmma"),
    "wgmma-im2col": case(
        conv((2, 9, 11), (80, 24), (2, 3), stride=(1, 2), padding=(1, 2), dilation=(2, 1)), "wgmma",
        order="taps", cluster_p=2),
    "wgmma-patch": case(
        conv((2, 9, 10), (32, 24), 3, steps="bias residual", padding=1), "wgmma",
        patch_width=8, tile_k_bytes=64, store="staged"),
    "wgmma-fold": case(
        conv((2, 12, 13), (3, 16), 5, stride=2, padding=2), "wgmma", fold=True, tile_k_bytes=64),
    "stem-7x7": stem(
        conv((3, 37, 41), (3, 64), 7, steps="batch_norm relu", stride=2, padding=3), 64,
        tile_p=128, tile_q=64, consumers=2, pingpong=True, stages=3, store="staged"),
    "stem-tall": stem(
        conv((2, 70, 35), (3, 24), 7, "bfloat16", steps="bias residual", stride=2, padding=3), 64,
        tile_p=256, consumers=2),
    "stem-swap-nchw": stem(
        conv((2, 21, 30), (3, 40), 3, steps="bias silu", stride=2, padding=1, layout="nchw"), 32,
        swap=True, tile_q=48, store="staged"),
    "stem-range": stem(
        conv(({"min": 1, "max": 5}, 11, 13), (3, 16), 3, steps="row_scale", padding=1), 32, blocks_per_sm=2),
    "stem-two-column-tiles": stem(conv((2, 13, 19), (8, 40), (2, 5), stride=(3, 1), dilation=(2, 1)), 128),
    "stem-grey": stem(conv((2, 20, 50), (1, 8), (1, 4), stride=3, padding=(0, 2)), 32),
    "stem-int8": stem(conv((2, 18, 23), (3, 32), 7, "int8", "int8", "scale", stride=2, padding=3), 32),
    "stem-fp8": stem(conv((3, 12, 37), (6, 16), 4, E4M3, "float16", stride=2, padding=1), 32),
    "wgmma-grouped": case(conv((1, 7, 7), (128, 32), 1, steps="bias", stride=2, groups=2), "wgmma", stages=1),
    "wgmma-grouped-nchw": case(
        conv((2, 5, 6), (18, 20), 3, "int8", "float32", "scale row_scale", groups=2, layout="nchw"), "wgmma",
        tile_k_bytes=32),
    "wgmma-nchw-staged": case(
        conv((3, 6, 10), (24, 40), 3, steps="residual", padding=1, layout="nchw"), "wgmma",
        swap=True, tile_q=40, tile_k_bytes=64, store="staged"),
    "wgmma-nchw-patch": case(
        conv((2, 8, 12), (20, 24), 3, "int8", "int8", "scale", padding=1, layout="nchw"), "wgmma",
        patch_width=8, tile_k_bytes=32, store="staged"),
    "wgmma-nchw-image-by-image": case(
        conv((3, 8, 17), (72, 24), 1, steps="row_scale bias", layout="nchw"), "wgmma", store="tma"),
    "wgmma-nchw-planes": case(
        conv((5, 6, 6), (200, 40), 1, "bfloat16", layout="nchw"), "wgmma",
        cp_async="q", swap=True, tile_q=72, stages=3, store="direct8"),
    "wgmma-nchw-narrow-planes": case(
        conv((3, 5, 6), (140, 32), 1, steps="bias", groups=2, layout="nchw"), "wgmma", cp_async="p"),
    "mma-odd": case(matmul(37, 45, 75, steps="bias residual"), "mma", stages=3, store="staged"),
    "mma-transposed": case(
        matmul(72, 40, 70, "bfloat16", a_layout="km", b_layout="kn", batch=2), "mma", store="tma"),
    "mma-split-repacked": case(
        matmul(20, 40, 301, "int8", "int8", "scale residual", b_layout="kn"), "mma", split_k=4, repack=True),
    "mma-conv-nchw": case(
        conv((2, 6, 7), (5, 12), 3, "tfloat32", padding=1, stride=(2, 1), layout="nchw"), "mma", swap=True),
    "mma-int4-widened": case(matmul(33, 24, 200, "int4"), "mma"),
    "mma-sm80-uint4": case(matmul(33, 24, 200, "uint4"), "mma", "sm_80", store="direct16"),
    "mma-sm80-conv": case(
        conv((1, 8, 8), (16, 32), 3, steps="bias relu", padding=1), "mma", "sm_80", store="staged"),
    "mma-sm89-fp8": case(matmul(40, 48, 160, E4M3, E4M3, "scale"), "mma", "sm_89", store="direct8"),
    "direct-warps-k": case(matmul(3, 50, 300), "mma_direct", swap=True, tile_q=8, warps_k=4, split_k=2),
    "direct-streaming": case(matmul(20, 36, 608, "int8"), "mma_direct", streaming=True, warps_k=2, split_k=2),
    "direct-streaming-wide": case(matmul(40, 70, 48, E5M2), "mma_direct", streaming=True, tile_q=32),
    "direct-depthwise": case(conv((1, 6, 6), (5, 5), 3, "uint8", padding=1, groups=5), "mma_direct"),
    "direct-xor-complemented": case(matmul(9, 40, 100, "int1"), "mma_direct"),
    "direct-sm80-xor": case(matmul(20, 24, 700, "int1"), "mma_direct", "sm_80"),
    "any-size-buckets": bucketed(
        conv(((1, 2), (2, 13), (3, 15)), (64, 24), 3, steps="bias residual", padding=1, stride=(1, 2)),
        (40, "mma", {"split_k": 2}), (150, "wgmma", {"split_k": 2}), (390, "wgmma", {"store": "tma"})),
    "any-size-patch": case(
        conv((2, (3, 21), (3, 19)), (32, 24), 3, steps="row_scale", size={"min": 9, "max": 250}), "wgmma",
        patch_width=8, tile_k_bytes=64),
    "any-size-nchw-groups": case(
        conv(((1, 3), (1, 7), (1, 9)), (20, 16), 3, steps="residual", padding=1, groups=2, layout="nchw"),
        "wgmma", tile_k_bytes=32),
    "any-size-stem": stem(conv((1, (7, 45), (7, 41)), (3, 16), 7, stride=2, padding=3, layout="nchw"), 64),
    "any-size-stencil": case(
        conv((2, (1, 11), (1, 12)), (8, 8), 3, steps="bias residual", padding=1, groups=8), "stencil",
        thread_channels=4, thread_height=2, thread_width=4, channel_threads=2),
    "any-length-folded": case(conv((2, 1, (5, 200)), (2, 16), (1, 5)), "wgmma", fold=True, tile_k_bytes=64),
    "upsampled": case(
        conv((2, 9, 11), (64, 40), 3, "bfloat16", steps="bias residual", padding=1, upsample=2), "wgmma"),
    "upsampled-any-size-nchw": case(
        conv(((1, 2), (2, 7), (1, 9)), (24, 16), (3, 2), steps="row_scale swiglu", padding=(0, 3),
             dilation=(1, 2), upsample=(2, 3), layout="nchw"), "wgmma", swap=True),
    "upsampled-sm80-groups": case(
        conv((2, (2, 6), 5), (16, 12), (4, 1), padding=(1, 0), groups=2, upsample=(3, 2)), "mma", "sm_80"),
    "conv3d-im2col": case(
        conv((2, 5, 4, 7), (64, 24), (3, 2, 2), steps="bias silu", stride=(2, 1, 1), padding=(1, 0, 2),
             dilation=(1, 2, 1)), "wgmma"),
    "conv3d-patch": case(
        conv((2, (1, 4), (2, 9), 10), (32, 24), (2, 3, 3), "bfloat16", steps="residual", padding=1), "wgmma",
        patch_width=8, tile_k_bytes=64),
    "conv3d-folded-planes": case(
        conv((1, 4, 6, 9), (3, 16), 3, padding=1, layout="ncdhw"), "wgmma", fold=True, tile_k_bytes=64),
    "conv3d-turing-groups": case(conv((2, 3, 4, 5), (16, 12), 3, padding=1, groups=2), "mma", "sm_75"),
    "stencil-depthwise": case(
        conv((2, 9, 10), (40, 40), 3, steps="bias residual relu", padding=1, groups=40), "stencil",
        thread_channels=4, thread_height=2, thread_width=4, channel_threads=4),
    "stencil-nchw": case(
        conv((3, 11, 16), (5, 10), (5, 3), "bfloat16", steps="row_scale silu", stride=2, padding=(2, 1),
             groups=5, layout="nchw"), "stencil", thread_channels=2, thread_width=4, channel_threads=2),
    "stencil-part-of-a-group": case(
        conv((1, 8, 9), (24, 12), 3, E4M3, E4M3, "scale scaled_residual", dilation=2, groups=3), "stencil",
        thread_channels=2, thread_height=3, channel_threads=8),
    "stencil-sm80-uint8": case(
        conv((1, 6, 7), (18, 6), 2, "uint8", padding=1, groups=6), "stencil", "sm_80",
        thread_channels=3, thread_width=2),
    "chain-float16": case(chain(300, 40, (50, 24), "float16", "gelu"), "chain", store="tma"),
    "chain-bfloat16": case(chain(33, 7, (16, 9, 5), "bfloat16", "sigmoid", "float32"), "chain"),
    "chain-int8": case(chain(70, 64, (70, 32), "int8", "relu", "float16"), "chain", warp_rows=32),
    "chain-int4": case(chain(40, 45, (33, 16), "int4", "none"), "chain", store="direct16"),
    "chain-rolled": case(chain(20, 384, (200, 100, 250), "int8", "relu", "float32"), "chain", warps=1),
    "chain-streamed": case(
        chain(20, 256, (256, 232, 16), "float16", "relu"), "chain", "sm_86", warps=1),
    "chain-sm80-int4": case(chain(40, 64, (64, 16), "int4", "relu"), "chain", "sm_80"),
    "dynamic-three-templates": bucketed(
        matmul({"min": 2, "max": 330}, 40, 160, steps="row_scale residual"),
        (16, "mma_direct", {"swap": True, "split_k": 2}),
        (70, "mma", {"store": "staged"}),
        (330, "wgmma", {"consumers": 2, "pingpong": True, "group": 4, "store": "tma"})),
    "dynamic-overhang": bucketed(
        matmul({"min": 1, "max": 300}, 136, 256, batch=2),
        (40, "wgmma", {"swap": True, "tile_q": 40, "tile_k_bytes": 256}),
        (300, "wgmma", {"swap": True, "tile_q": 96, "cluster_p": 2, "cluster_q": 2, "store": "tma"})),
    "dynamic-batched-km": bucketed(
        matmul({"min": 1, "max": 130}, 24, 150, "int8", a_layout="km", batch=2),
        (20, "mma", {}),
        (130, "wgmma", {"cluster_p": 2})),
    "gate-wgmma": case(
        matmul(150, 208, 136, "bfloat16", steps="bias swiglu residual"), "wgmma",
        tile_q=64, cluster_p=2, store="tma"),
    "gate-wgmma-swap": case(
        matmul(20, 272, 384, steps="row_scale residual geglu bias", batch=2), "wgmma",
        swap=True, tile_p=128, tile_q=24, split_k=2, store="tma"),
    "gate-wgmma-repacked": case(
        matmul(33, 74, 100, "int8", "float32", "scale swiglu", b_layout="kn"), "wgmma", stages=1),
    "gate-wgmma-int4": case(matmul(40, 44, 256, "int4", "float16", "scale geglu"), "wgmma", swap=True),
    "gate-wgmma-nchw": case(
        conv((2, 6, 8), (32, 48), 3, steps="residual swiglu residual", padding=1, layout="nchw"), "wgmma",
        tile_k_bytes=64, store="staged"),
    "gate-mma": case(matmul(37, 90, 75, steps="bias swiglu"), "mma", "sm_80", swap=True, store="staged"),
    "gate-direct": case(matmul(5, 48, 200, E4M3, steps="swiglu"), "mma_direct", warps_k=2, split_k=2),
    "parts-wgmma": case(
        matmul(70, 200, 136, "bfloat16", steps="bias residual", parts=(128, 32, 40)), "wgmma", store="tma"),
    "parts-wgmma-straddled": case(
        matmul(130, 208, 200, steps="scale bias", parts=(104, 8, 16, 80)), "wgmma",
        tile_q=96, cluster_p=2, cluster_q=2, tile_k_bytes=256, prefetch_mb=6),
    "parts-wgmma-swap": case(
        matmul(5, 216, 96, "int8", "float16", "bias", parts=(72, 144)), "wgmma",
        swap=True, tile_q=8, tile_k_bytes=32, split_k=2),
    "parts-wgmma-short": case(matmul(9, 24, 64, parts=(8, 16)), "wgmma", swap=True, stages=1),
    "parts-wgmma-repacked": case(matmul(20, 48, 75, steps="bias swiglu", parts=(24, 24)), "wgmma"),
    "parts-gate": case(
        matmul(70, 208, 136, steps="bias swiglu residual", parts=(104, 104)), "wgmma", tile_q=48),
    "parts-gate-multicast": case(
        matmul(250, 144, 128, steps="geglu bias", parts=(72, 72)), "wgmma",
        tile_q=64, cluster_p=4, store="tma", prefetch_mb=6),
    "parts-gate-swap": case(
        matmul(20, 272, 384, "bfloat16", steps="bias residual swiglu residual", parts=(136, 136)), "wgmma",
        swap=True, tile_p=128, tile_q=24, split_k=2, store="tma"),
    "parts-gate-swap-multicast": case(
        matmul(40, 400, 128, steps="scale swiglu", parts=(200, 200)), "wgmma",
        swap=True, tile_p=256, tile_q=24, consumers=2, cluster_q=2, store="staged"),
    "parts-weights": case(
        quantised(3, 232, 384, "bfloat16", "uint4", 128, "bias", parts=(72, 16, 144)), "wgmma",
        tile_q=8, split_k=2, cluster_p=1, prefetch=4),
    "parts-weights-gate": case(
        quantised(20, 208, 300, "float16", "int8", None, "bias swiglu", parts=(104, 104)), "wgmma",
        tile_q=32, cluster_p=2, prefetch=4),
    "parts-mma": case(matmul(37, 88, 75, steps="bias", parts=(40, 8, 40)), "mma", "sm_80"),
    "parts-mma-weights": case(
        quantised(5, 104, 300, "float16", "uint4", 64, "bias", parts=(40, 8, 56)), "mma", "sm_80"),
    "parts-mma-weights-gate": case(
        quantised(5, 80, 256, "float16", "int4", 64, "swiglu", parts=(40, 40)), "mma", "sm_75"),
    "parts-dynamic": bucketed(
        matmul({"min": 1, "max": 140}, 80, 192, steps="bias swiglu", parts=(40, 40)),
        (8, "mma_direct", {"swap": True, "split_k": 2, "streaming": True}),
        (24, "wgmma", {"swap": True, "tile_p": 128, "tile_q": 24, "prefetch_mb": 6}),
        (140, "wgmma", {"consumers": 2, "pingpong": True, "prefetch_mb": 6})),
    "prefetch-split": case(matmul(7, 100, 512), "wgmma", swap=True, tile_q=8, split_k=2, prefetch_mb=6),
    "prefetch-gate": case(matmul(150, 64, 256, steps="swiglu"), "wgmma", group=2, prefetch_mb=6),
    "prefetch-transposed": case(matmul(72, 136, 128, b_layout="kn"), "wgmma", tile_q=64, prefetch_mb=6),
    "residual-tma": case(
        matmul(300, 200, 72, steps="bias residual relu"), "wgmma",
        tile_p=128, tile_q=128, store="tma", stage_residual=True),
    "residual-pingpong": case(
        matmul(520, 136, 64, "bfloat16", steps="residual"), "wgmma",
        consumers=2, pingpong=True, tile_q=40, store="staged", stage_residual=True),
    "residual-swap": case(
        matmul(290, 136, 128, steps="scaled_residual"), "wgmma",
        swap=True, tile_q=72, store="tma", stage_residual=True),
    "residual-swap-wide": case(
        matmul(290, 102, 400, steps="relu scaled_residual", batch=2), "wgmma",
        swap=True, tile_p=128, tile_q=120, consumers=2, store="direct"),
    "residual-split": case(
        matmul(20, 72, 512, steps="residual"), "wgmma",
        swap=True, tile_q=24, split_k=2, store="staged", stage_residual=True),
    "residual-patch": case(
        conv((2, 9, 10), (32, 24), 3, steps="batch_norm residual", padding=1), "wgmma",
        tile_k_bytes=64, patch_width=8, store="staged", stage_residual=True),
    "residual-nchw": case(
        conv((3, 4, 6), (32, 24), 1, steps="residual", layout="nchw"), "wgmma",
        tile_k_bytes=64, stages=1, store="staged", stage_residual=True),
    "batch-norm": case(conv((2, 5, 6), (40, 24), 1, steps="batch_norm residual relu"), "mma"),
    "batch-norm-stencil": case(conv((1, 6, 6), (8, 8), 3, steps="batch_norm", groups=8), "stencil"),
    "dynamic-images": bucketed(
        conv(({"min": 1, "max": 7}, 6, 7), (32, 24), 3, steps="row_scale residual", padding=1),
        (1, "mma", {}),
        (3, "wgmma", {"tile_k_bytes": 64, "patch_width": 8}),
        (7, "wgmma", {"tile_k_bytes": 64, "cluster_p": 2, "store": "tma"})),
    "dynamic-images-nchw": bucketed(
        conv(({"min": 1, "max": 6}, 6, 6), (12, 12), 3, steps="bias", padding=1, groups=3, layout="nchw"),
        (2, "wgmma", {"tile_k_bytes": 32}),
        (6, "stencil", {"thread_channels": 2, "thread_width": 2})),
    "weights-uint4": case(
        quantised(3, 150, 600, "bfloat16", "uint4", 128, "bias"), "wgmma",
        tile_q=8, tile_k_bytes=512, split_k=2, prefetch=4),
    "weights-uint4-short-group": case(
        quantised(40, 200, 333, "float16", "uint4", 48, "residual"), "wgmma",
        tile_p=128, tile_q=48, consumers=2, cluster_p=2, tile_k_bytes=512, k_steps=8, store="staged"),
    "weights-int4-gate": case(
        quantised(20, 256, 256, "float16", "int4", 64, "swiglu"), "wgmma",
        tile_p=128, tile_q=24, k_steps=4, store="tma"),
    "weights-uint8-skewed-gate": case(
        quantised(9, 150, 200, "bfloat16", "uint8", 32, "bias geglu"), "wgmma", tile_q=16, prefetch=4),
    "weights-int8": case(
        quantised(150, 330, 256, "bfloat16", "int8", None), "wgmma", tile_q=72, consumers=2, pingpong=True),
    "weights-fp8": case(
        quantised(8, 256, 160, "bfloat16", E4M3, 256), "wgmma", tile_p=256, tile_q=8, consumers=4),
    "weights-mxfp4": case(quantised(16, 64, 288, "bfloat16", "mxfp4", None), "wgmma", tile_q=16),
    "weights-nvfp4": case(
        quantised(16, 64, 144, "float16", "nvfp4", None, "tensor_scale"), "wgmma", tile_q=16),
    "weights-mma-nvfp4": case(quantised(5, 70, 400, "bfloat16", "nvfp4", None), "mma", "sm_80", split_k=2),
    "weights-mma-mxfp4-gate": case(
        quantised(33, 100, 290, "float16", "mxfp4", None, "swiglu"), "mma", "sm_86",
        tile_p=64, tile_q=16, tile_k_bytes=512),
    "weights-mma-uint8": case(quantised(9, 32, 131, "float16", "uint8", 16), "mma", "sm_80", repack=True),
    "weights-mma-fp8": case(quantised(9, 32, 256, "float16", E4M3, None), "mma"),
    "weights-dynamic": bucketed(
        quantised({"min": 1, "max": 70}, 72, 256, "float16", "int8", 128),
        (8, "wgmma", {"tile_q": 8}),
        (20, "mma", {}),
        (70, "wgmma", {"cluster_p": 2})),
    "scaled-wgmma": case(matmul(150, 200, 400, E4M3, block_scale=128), "wgmma", tile_q=64, cluster_p=2),
    "scaled-wgmma-wide": case(
        matmul(270, 140, 400, E4M3, block_scale=128), "wgmma",
        swap=False, tile_p=256, tile_q=128, tile_k_bytes=128, consumers=2, split_k=1, share_partial=True),
    "scaled-wgmma-wide-scales": case(
        matmul(600, 270, 1024, E4M3, block_scale=128), "wgmma",
        swap=False, tile_p=256, tile_q=128, tile_k_bytes=128, consumers=2, split_k=1, share_partial=True,
        cluster_q=2, wide_scales=True),
    "scaled-wgmma-wide-scales-split": case(
        matmul({"min": 1, "max": 45}, 144, 1500, E4M3, steps="swiglu", **FROM_16_BITS), "wgmma",
        swap=True, tile_p=128, tile_q=24, tile_k_bytes=128, consumers=1, split_k=4, wide_scales=True),
    "scaled-wgmma-wide-scales-grouped": case(
        grouped(300, 5, 200, 512, E4M3, block_scale=128), "wgmma",
        tile_q=48, tile_k_bytes=128, consumers=2, pingpong=True, wide_scales=True),
    "scaled-wgmma-swap": case(
        matmul(13, 300, 700, E4M3, steps="bias", block_scale=128), "wgmma",
        swap=True, tile_p=128, tile_q=16, tile_k_bytes=256, split_k=2),
    "scaled-wgmma-gate": case(
        matmul(70, 272, 333, E4M3, steps="swiglu", **FROM_16_BITS), "wgmma", tile_q=112, consumers=2,
        pingpong=True),
    "scaled-mma": case(matmul(37, 150, 300, E4M3, **FROM_16_BITS), "mma", "sm_89", split_k=2),
    "grouped-wgmma": case(grouped(300, 5, 72, 136, steps="bias residual"), "wgmma", store="staged"),
    "grouped-wgmma-swap": case(
        grouped({"min": 1, "max": 90}, 37, 144, 200, "bfloat16", "scale clamped_swiglu row_scale"), "wgmma",
        swap=True, tile_q=16, consumers=2, pingpong=True),
    "grouped-wgmma-multicast": case(
        grouped(280, 3, 136, 256, "int8"), "wgmma", tile_q=64, cluster_p=2, cluster_q=2),
    "grouped-wgmma-split": case(grouped(20, 4, 64, 512), "wgmma", swap=True, tile_q=8, split_k=2),
    "grouped-wgmma-weights": case(
        grouped(40, 6, 100, 300, "bfloat16", weight_dtype="uint4", group_size=64), "wgmma", tile_q=16),
    "grouped-wgmma-scaled": case(grouped(100, 3, 136, 272, E4M3, block_scale=128), "wgmma"),
    "grouped-mma-repacked": case(grouped(70, 4, 37, 75, steps="bias"), "mma", "sm_80", repack=True),
    "grouped-mma-one-short-tile": case(grouped(20, 3, 4, 80, weight_dtype="int4"), "mma"),
    "gelu-grad": case(
        matmul(150, 136, 72, "bfloat16", steps="gelu_grad", b_layout="kn"), "wgmma",
        tile_q=64, stage_residual=True, store="tma"),
    "other-grads": case(matmul(40, 45, 72, out="float32", steps="gelu_tanh_grad silu_grad"), "mma", "sm_75"),
    "moe-wgmma": layer_case(
        moe({"min": 1, "max": 50}, 6, 3, 136, 72), "wgmma", down={"swap": True, "tile_q": 24}),
    "moe-wgmma-by-pair": layer_case(
        moe(3, 9, 2, 200, 64, "float16"), "wgmma", by_pair=True, swap=True, tile_q=8),
    "moe-wgmma-weights": layer_case(
        moe(12, 4, 2, 160, 96, weight_dtype="mxfp4", **GPT_OSS), "wgmma", tile_q=16),
    "moe-wgmma-scaled": layer_case(moe(20, 4, 2, 272, 144, E4M3, block_scale=128), "wgmma"),
    "moe-wgmma-as-stored": layer_case(
        moe({"min": 1, "max": 30}, 3, 2, 136, 84, **AS_STORED), "wgmma", tile_q=64, down={"swap": True}),
    "moe-wgmma-as-stored-swap": layer_case(
        moe(3, 9, 2, 72, 40, **AS_STORED), "wgmma", by_pair=True, swap=True, tile_q=8),
    "moe-mma-as-stored": layer_case(moe(21, 3, 2, 72, 40, "float16", **AS_STORED), "mma", "sm_80", swap=True),
    "moe-mma-interleaved": layer_case(moe(9, 3, 2, 44, 37, interleaved=True, **GPT_OSS), "mma", "sm_80"),
    "moe-invariant": layer_case(moe({"min": 1, "max": 40}, 4, 2, 136, 72, batch_invariant=True), "wgmma"),
    "moe-mma": layer_case(moe(21, 5, 2, 76, 44, "float16", out_dtype="float32"), "mma", "sm_80"),
    "moe-mma-scaled": layer_case(moe(2, 5, 2, 144, 48, E4M3, **FROM_16_BITS), "mma", "sm_89", by_pair=True),
    "w8a8-wgmma": case(
        matmul(150, 72, 400, E4M3, steps="scale bias residual", **BY_ROWS), "wgmma",
        prefetch_mb=6, stage_residual=True, store="tma"),
    "w8a8-wgmma-swap-split": case(
        matmul(5, 100, 2320, "int8", "float16", "tensor_scale", **FIXED), "wgmma",
        swap=True, tile_q=8, split_k=2, prefetch_mb=12, prefetch_rows=True),
    "w8a8-wgmma-parts-gate": case(
        matmul(21, 128, 272, E4M3, steps="scale bias swiglu", parts=(64, 64), **FIXED), "wgmma",
        swap=True, tile_p=128, tile_q=24, prefetch_mb=6),
    "w8a8-wgmma-repacked": case(
        matmul(33, 40, 151, "int8", "int32", b_layout="kn", **BY_ROWS), "wgmma", prefetch_mb=6),
    "w8a8-invariant": bucketed(
        matmul({"min": 1, "max": 70}, 48, 1040, E4M3, steps="scale", parts=(32, 16), batch_invariant=True,
               **BY_ROWS),
        (8, "wgmma", {"swap": True, "tile_q": 8, "prefetch_mb": 6, "prefetch_rows": True}),
        (70, "wgmma", {"tile_k_bytes": 256})),
    "w8a8-mma-split": case(
        matmul(37, 60, 300, E4M3, "float16", "geglu", quantise_from="float16"), "mma", "sm_89", split_k=2),
    "w8a8-direct": case(matmul(9, 40, 203, "int8", "float32", "relu2", **BY_ROWS), "mma_direct", "sm_80"),
    "w8a8-turing": case(matmul(20, 24, 1100, "int8", "float16", "scale", **FIXED), "mma", "sm_75"),
    "w8a8-grouped": case(grouped(50, 37, 40, 1056, E4M3, "scale", **FIXED), "wgmma"),
    "w8a8-moe-wgmma": layer_case(
        moe({"min": 1, "max": 20}, 4, 2, 272, 144, E4M3, **BY_ROWS, **BY_CHANNEL), "wgmma"),
    "w8a8-moe-wgmma-by-pair": layer_case(
        moe(3, 9, 2, 144, 64, E4M3, **FIXED, **BY_CHANNEL), "wgmma", by_pair=True, swap=True, tile_q=8),
    "w8a8-moe-mma": layer_case(
        moe(21, 5, 2, 76, 44, "int8", out_dtype="float16", **FIXED, **BY_CHANNEL), "mma", "sm_80"),
    "w8a8-moe-no-gate": layer_case(
        moe(6, 3, 2, 80, 48, E4M3, out_dtype="float16", gate_up_epilogue=("relu2",), quantise_from="float16"),
        "wgmma"),
    "moe-no-gate": layer_case(
        moe(12, 4, 2, 160, 96, weight_dtype="nvfp4", gate_up_epilogue=("scale", "bias", "relu2")), "mma"),
    "w8a8-moe-unscaled": layer_case(
        moe(6, 3, 2, 80, 48, "int8", out_dtype="float32", quantise_from="float16"), "mma"),
    "dgrad-patch": case(
        dgrad((2, 9, 8), (64, 64), 3, "bfloat16", steps="bias relu", padding=1), "wgmma",
        tile_q=64, patch_width=8, cluster_p=2, store="staged"),
    "dgrad-cropped": case(dgrad((2, 5, 7), (16, 3), 3, padding=(3, 1)), "wgmma", fold=True, tile_k_bytes=32),
    "dgrad-phases": case(
        dgrad((3, 17, 18), (24, 72), 3, steps="residual", stride=2, padding=1), "wgmma",
        consumers=2, pingpong=True, store="staged"),
    "dgrad-empty-phases": case(
        dgrad(((1, 3), 7, 8), (10, 20), (1, 3), "tfloat32", steps="bias", stride=(2, 4),
              dilation=(1, 2), groups=2, layout="nchw"), "wgmma", tile_k_bytes=64, tile_q=8),
    "dgrad-mma-phases": case(
        dgrad((2, 7, 9), (16, 40), (4, 5), steps="row_scale", stride=(2, 3), padding=1), "mma", "sm_80",
        split_k=2),
    "dgrad-stencil": case(
        dgrad((2, 9, 10), (8, 12), 3, steps="bias", stride=2, padding=1, groups=4), "stencil_dgrad",
        thread_channels=2, thread_width=4, channel_threads=4),
    "dgrad-any-size": case(
        dgrad(((1, 2), (5, 13), (6, 12)), (16, 24), (3, 4), steps="bias", stride=2, padding=1), "wgmma",
        tile_q=16, store="staged"),
    "dgrad-stencil-any-size": case(
        dgrad((2, (4, 13), (4, 12)), (4, 4), 3, stride=(3, 2), padding=1, groups=4, layout="nchw"),
        "stencil_dgrad", thread_channels=2, thread_height=3, thread_width=4),
    "dgrad-strips-any-size": case(
        dgrad(((1, 2), (1, 9), (3, 12)), (8, 8), (3, 5), padding=(1, 1), groups=8), "strips", bands=2),
    "wgrad-run": case(
        wgrad((2, 9, 9), (72, 40), 1, steps="residual"), "wgrad_wgmma", waves=0, split_k=2, store="tma"),
    "wgrad-im2col": case(
        wgrad(((1, 5), 15, 16), (32, 24), (2, 3), "bfloat16", "float32", "scaled_residual",
              stride=2, padding=1), "wgrad_wgmma",
        swap=True, tile_q=96, panel_rows=32, cluster_q=2),
    "wgrad-patch": case(
        wgrad((2, 8, 16), (64, 16), (3, 2), padding=(1, 1), dilation=(1, 2)), "wgrad_wgmma",
        tile_p=192, tile_q=16, consumers=3, patches=True, store="tma"),
    "wgrad-stem": case(
        wgrad((2, 16, 32), (3, 64), 7, "bfloat16", stride=2, padding=3), "wgrad_wgmma",
        swap=True, tile_q=224, panel_rows=32, fold=True, patches=True),
    "wgrad-mma-planes": case(
        wgrad((3, 11, 10), (16, 32), 2, padding=1, groups=2, layout="nchw"), "wgrad_mma", "sm_80", waves=2),
    "wgrad-mma-tfloat32": case(wgrad((2, 7, 6), (5, 9), 3, "tfloat32", dilation=2), "wgrad_mma", "sm_80"),
    "wgrad-stencil": case(
        wgrad(((1, 3), 9, 10), (6, 6), (4, 3), "bfloat16", padding=1, groups=6),
        "stencil_wgrad", thread_channels=2, thread_height=3, thread_width=4, channel_threads=2,
        filter_rows=2),
    "strips": case(
        conv((3, 5, 11), (24, 24), (3, 5), steps="row_scale bias residual gelu", padding=(1, 3), groups=24),
        "strips", "sm_80", bands=2),
    "dgrad-strips": case(
        dgrad(((1, 18), 6, 9), (8, 8), 7, "bfloat16", "float32", padding=(3, 2), groups=8), "strips",
        stages=4),
    "wgrad-strips": case(
        wgrad(((1, 18), 7, 11), (40, 40), (4, 7), "bfloat16", padding=(2, 3), groups=40), "strips_wgrad",
        warps=8, bands=2),
    "wgrad-strips-bias": case(
        wgrad((3, 5, 10), (8, 8), (3, 4), out="float32", steps="residual bias_grad", padding=1, groups=8),
        "strips_wgrad", "sm_80"),
    "wgrad-stencil-bias": case(
        wgrad((2, 9, 10), (6, 6), (2, 3), steps="bias_grad", stride=2, groups=6), "stencil_wgrad",
        thread_channels=2, thread_height=3, thread_width=2, channel_threads=2, filter_rows=1),
    "turing-wgrad": case(wgrad((2, 12, 12), (3, 16), 3, padding=1), "wgrad_mma", "sm_75", fold=True),
    "turing-float16": case(
        matmul(70, 45, 200, steps="bias relu residual", b_layout="kn"), "mma", "sm_75", split_k=2),
    "turing-transposed": case(
        matmul(72, 40, 96, steps="clamped_swiglu", a_layout="km"), "mma", "sm_75",
        tile_p=16, tile_q=64, warps_p=1, warps_q=4),
    "turing-conv-int8": case(
        conv((2, 6, 7), (24, 20), 3, "int8", "int8", "scale relu", padding=1), "mma", "sm_75",
        store="staged"),
    "turing-int4": case(matmul(33, 24, 420, "int4"), "mma", "sm_75"),
    "turing-direct-uint8": case(matmul(9, 40, 320, "uint8"), "mma_direct", "sm_75", streaming=True),
    "turing-direct-xor": case(matmul(20, 24, 700, "int1"), "mma_direct", "sm_75"),
    "turing-and": case(matmul(20, 24, 1100, "int1", bit_op="and"), "mma", "sm_75"),
    "turing-weights": case(quantised(5, 70, 400, "float16", "uint4", 64, "bias"), "mma", "sm_75"),
    "turing-chain": case(chain(70, 72, (70, 24), "float16", "relu"), "chain", "sm_75"),
    "turing-chain-int4": case(chain(40, 64, (64, 16), "int4", "relu"), "chain", "sm_75"),
    "turing-moe": layer_case(moe(21, 5, 2, 76, 44, "float16"), "mma", "sm_75"),
    "attention-overlapped": case(
        attention(1, 2, 70, 100, 64), "attention_wgmma",
        consumers=2, tile_n=48, stages=2, overlap="both", prefetch=2),
    "attention-equal-multiplies": case(
        attention(1, 1, 64, 192, 64), "attention_wgmma",
        tile_n=64, stages=2, overlap="own", queries="registers", rescale="always"),
    "attention-long-cache": case(
        attention(2, 2, 1, 1100, 8, kv_heads=1, mask="bool"), "attention_wgmma", pack=2, tile_n=48, splits=3),
    "attention-one-step": case(
        attention(2, 5, 40, 40, 72, "bfloat16"), "attention_wgmma",
        tile_n=48, query_stages=2, queries="registers"),
    "attention-causal-grouped": case(
        attention(1, 6, 50, 90, 24, kv_heads=2, causal=True), "attention_wgmma",
        pack=3, overlap="own", order="longest", rescale="always"),
    "attention-cluster": case(
        attention(1, 4, 1, 150, 16, kv_heads=1), "attention_wgmma", pack=4, splits=3, merge="cluster"),
    "attention-bool-split": case(
        attention(2, 2, 9, 200, 16, kv_heads=1, mask="bool"), "attention_wgmma",
        pack=2, tile_n=48, splits=2, overlap="own"),
    "attention-additive-causal": case(
        attention(2, 1, 70, 130, 8, mask="additive", causal=True, softmax_scale=0.2), "attention_wgmma",
        consumers=2, overlap="pingpong"),
    "attention-mma": case(
        attention(2, 3, 40, 50, 72, "bfloat16"), "attention_mma", "sm_80", stages=2, warp_rows=32),
    "attention-mma-causal-split": case(
        attention(1, 2, 70, 100, 16, causal=True), "attention_mma", splits=2, stages=3),
    "attention-ranges": case(
        attention({"min": 1, "max": 3}, 2, {"min": 1, "max": 99}, {"min": 1, "max": 300}, 8, causal=True,
                  size={"min": 1, "max": 6000}),
        "attention_wgmma", splits=2, prefetch=1),
    "attention-cluster-range": case(
        attention(1, 2, {"min": 1, "max": 99}, 99, 8, causal=True), "attention_wgmma",
        splits=2, merge="cluster"),
    "attention-decode-range": case(
        attention({"min": 1, "max": 9}, 2, 1, {"min": 1, "max": 200}, 8, kv_heads=1, mask="bool",
                  size={"min": 1, "max": 400}),
        "attention_wgmma", pack=2, splits=3),
    "attention-mma-ranges": case(
        attention(2, 1, {"min": 1, "max": 50}, {"min": 1, "max": 70}, 8, mask="additive"), "attention_mma",
        "sm_86", stages=2),
    "attention-turing": case(
        attention(2, 2, 9, 200, 24, kv_heads=1, mask="bool"), "attention_mma", "sm_75",
        pack=2, tile_n=48, splits=2, queries="registers"),
    "layer-norm": case(
        matmul(70, 144, 136, steps="bias residual layer_norm"), "wgmma",
        tile_q=24, store="tma", stage_residual=True),
    "layer-norm-multicast": case(
        matmul({"min": 1, "max": 260}, 128, 72, "bfloat16", steps="residual layer_norm"), "wgmma",
        tile_p=256, tile_q=16, consumers=2, multicast=True, store="staged"),
    "rms-norm-one-block": case(
        matmul(9, 80, 64, steps="rms_norm"), "wgmma", tile_q=80, stages=1, store="direct16"),
    "rms-halves-split": case(
        quantised(1, 80, 1024, "bfloat16", "int4", 128, "rms_scale residual rms_weight"), "wgmma",
        tile_q=8, split_k=2, store="staged"),
    "rms-halves-persistent": case(
        matmul(150, 112, 80, "bfloat16", steps="rms_scale rms_weight"), "wgmma", store="tma"),
    "rms-halves-mma": case(
        matmul({"min": 1, "max": 45}, 48, 528, "bfloat16", steps="rms_scale bias rms_weight"), "mma",
        swap=True, tile_q=48, split_k=2),
    "rms-scale-gated": case(
        matmul(3, 96, 2304, "bfloat16", steps="rms_scale bias swiglu", parts=(48, 48)), "mma_direct"),
    "rotary": case(
        matmul(70, 160, 72, steps="bias rotary", head_dim=32, kv_heads=1, head_norm=True), "wgmma",
        tile_q=64, store="tma"),
    "rotary-late-tables": case(
        matmul({"min": 1, "max": 140}, 384, 64, steps="rotary", head_dim=128, kv_heads=1), "wgmma",
        tile_p=128, tile_q=128),
    "rotary-cache": case(
        matmul(3, 384, 256, "bfloat16", steps="rms_scale rotary", parts=(128, 128, 128), head_dim=64,
               kv_heads=2, head_norm=True, cache_length=5), "wgmma", tile_q=64, split_k=2),
    "rotary-cache-weights": case(
        quantised(11, 512, 512, "bfloat16", "int4", 128, "rotary", head_dim=128, kv_heads=1, cache_length=3),
        "wgmma", tile_p=128, tile_q=16, split_k=2),
    "rotary-mma": case(
        matmul(21, 128, 72, steps="rotary", head_dim=32, kv_heads=1, head_norm=True, cache_length=4), "mma",
        "sm_75", swap=True, tile_p=64),
    "to-fp8-gated": case(
        matmul(70, 176, 72, steps="bias swiglu to_fp8"), "wgmma", tile_q=112, store="staged"),
    "to-fp8-swap": case(
        matmul(11, 144, 272, "bfloat16", steps="rms_scale geglu to_fp8"), "wgmma", swap=True, tile_p=128,
        tile_q=16, split_k=2),
    "group-stats-patches": case(
        conv((2, 9, 10), (64, 72), 3, steps="bias residual group_stats", padding=1, norm_groups=4), "wgmma",
        swap=True, patch_width=8, store="staged"),
    "group-stats-whole": case(
        conv((2, 8, 12), (16, 128), 1, "bfloat16", steps="group_stats", norm_groups=32), "wgmma",
        swap=True, tile_p=128, tile_q=96, tile_k_bytes=32, store="tma", cluster_q=4, stages=1),
    "group-stats-upsampled": case(
        conv((1, 9, 10), (64, 72), 3, steps="bias group_stats", padding=1, upsample=2, norm_groups=4),
        "wgmma", swap=True, tile_q=32),
    "group-stats-upsampled-images": case(
        conv((2, 4, 8), (16, 24), 3, steps="group_stats", padding=1, upsample=(2, 3), norm_groups=2), "mma",
        swap=True),
    "group-stats-mma": case(
        conv((1, 7, 9), (24, 40), 3, steps="bias group_stats", norm_groups=1), "mma", "sm_75",
        swap=True, warps_q=2, split_k=2),
    "also-gelu": case(
        matmul({"min": 1, "max": 150}, 144, 72, "bfloat16", steps="bias also_gelu"), "wgmma", store="tma"),
    "also-silu-mma": case(matmul(21, 48, 40, steps="also_silu"), "mma", "sm_75", swap=True),
    "also-gelu-tanh-direct": case(matmul(3, 32, 64, steps="also_gelu_tanh"), "mma_direct"),
    "column-stats-gradient": case(
        matmul(150, 72, 64, "bfloat16", steps="gelu_grad column_stats", b_layout="kn"), "wgmma",
        swap=True, tile_q=64, stage_residual=True, store="tma"),
    "column-stats-images": case(
        conv((3, 7, 7), (16, 40), 3, "bfloat16", steps="column_stats", padding=1), "mma", swap=True),
    "gate-gradient": case(
        matmul({"min": 1, "max": 150}, 144, 72, "bfloat16", steps="swiglu_grad", b_layout="kn"), "wgmma",
        tile_q=128, store="tma"),
    "gate-gradient-mma": case(
        matmul(37, 48, 136, steps="bias geglu_grad"), "mma", swap=True, split_k=2, store="staged"),
    "dynamic-invariant": bucketed(
        matmul({"min": 1, "max": 140}, 48, 200, "bfloat16", steps="scale bias", batch_invariant=True),
        (8, "wgmma", {"swap": True, "tile_q": 8}),
        (140, "wgmma", {"tile_k_bytes": 256})),
}
# fmt: on


def random_case(seed, kinds=KINDS):
    rng = random.Random(seed)
    kind = kinds[seed % len(kinds)]
    own = {"chain": "chain", "narrow": "stencil"}
    template = own.get(kind) or rng.choice(
        ("wgmma", "wgmma", "mma", "mma" if kind in LLM_KINDS else "mma_direct")
    )
    template = "moe_" * (kind == "moe") + template
    while True:
        workload = random_workload(rng, kind)
        small = workload.flops < 4e6
        if small and (schedule := random_schedule(rng, BY_NAME[template], workload, small_card())):
            return Case(workload, (Candidate(workload=workload, schedule=schedule),))


CASES = DIRECTED | {f"random-{seed}": random_case(seed) for seed in range(8)}
CASES |= {f"random-conv-{seed}": random_case(seed, CONV_KINDS[:2]) for seed in range(6)}
CASES |= {f"random-family-{seed}": random_case(seed, CONV_KINDS[2:]) for seed in range(6)}
CASES |= {f"random-llm-{seed}": random_case(seed, LLM_KINDS) for seed in range(5)}
