"""How each peer is called. None is charged for arranging its operands."""

import json
from collections.abc import Callable
from functools import partial

import torch
from benchmarks.peers.operands import Operands
from benchmarks.peers.racing import Entrant
from torch import Tensor

from warptune_schemas.workload import Attention, Workload
from warptune_tuner.ops.moe.vendor import expert_layer

Peer = Callable[[Operands], Entrant]

_TOLERANCES = {4: 0.2, 8: 0.02}
"""A peer that quantises the weights itself is compared with the originals. Four bits lose about 0.12."""
_TINYGEMM_ROWS = 64
"""Beyond this it takes over ten times as long as the 16-bit product."""
_DEEPGEMM_ROWS = 128
_HUMMING_FORMATS = {
    "uint4": {"dtype": "uint4", "has_zero_point": True},
    "uint8": {"dtype": "uint8", "has_zero_point": True},
    "int4": {"dtype": "uint4"},
    "int8": {"dtype": "uint8"},
    "float8_e4m3fn": {"dtype": "float8e4m3"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


def _starts(offsets: Tensor) -> Tensor:
    """Of each group, and then the last one's end."""
    return torch.nn.functional.pad(offsets.long(), (1, 0))


def humming(operands: Operands, pdl: bool = False) -> Entrant:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    workload, (a, b) = operands.workload, operands.take("a b")
    form, kind = workload.weights.format, "grouped_contiguous" if workload.routed else "dense"
    layer = HummingLayer(
        workload.n,
        workload.k,
        _HUMMING_FORMATS[workload.weight_dtype] | {"group_size": form.group_size or workload.group_size or 0},
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=len(b) if workload.routed else None,
        torch_dtype=a.dtype,
    ).to(a.device)
    layer.load_from_unquantized(b)
    layer.transform()
    held = {
        name: getattr(layer, name, None)
        for name in ("weight", "weight_scale", "zero_point", "weight_scale_2")
    }
    tensors = {"inputs": a} | {name: value.data for name, value in held.items() if value is not None}
    # Given its choice for this m, it does not compile its choices for every other.
    choice = get_heuristics_config(layer.humming_config, len(a), gemm_type=kind) | {"use_pdl": pdl}
    call = partial(humming_forward, layer.humming_config, locks=layer.locks, tuning_config=json.dumps(choice))
    if workload.routed:
        starts = _starts(operands.tensors["offsets"])
        call = partial(call, expert_layout=starts, compute_config=json.dumps({"gemm_type": kind}))
    return Entrant(
        lambda *given: call(**dict(zip(tensors, given, strict=True))),
        list(tensors.values()),
        operands.expected,
        _TOLERANCES[form.bits],
    )


def tinygemm(operands: Operands) -> Entrant:
    (a, b), size = operands.take("a b"), operands.workload.group_size
    groups = b.float().unflatten(1, (-1, size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = (high - low) / 15
    codes = ((groups - low) / scales).round().flatten(1).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    # It takes the value of code 8 in place of a zero point.
    pairs = torch.cat([scales, low + 8 * scales], 2).transpose(0, 1).contiguous().to(a.dtype)
    return Entrant(
        lambda a, packed, pairs: torch._weight_int4pack_mm(a, packed, size, pairs),
        [a, packed, pairs],
        operands.expected,
        _TOLERANCES[4],
    )


def _block_scaled(operands: Operands) -> list[Tensor]:
    """Both peers take the activations' scales column by column."""
    a, b, a_scales, b_scales = operands.take("a b a_scales b_scales")
    return [a, b, a_scales.T.contiguous().T, b_scales]


def scaled_mm(operands: Operands) -> Entrant:
    def call(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
        return torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16)

    return Entrant(call, _block_scaled(operands), operands.expected)


def deepgemm(operands: Operands, pdl: bool = False) -> Entrant:
    import deep_gemm

    def call(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
        out = a.new_empty(len(a), len(b), dtype=torch.bfloat16)
        deep_gemm.set_pdl(pdl)
        deep_gemm.fp8_gemm_nt((a, a_scales), (b, b_scales), out, compiled_dims="nk")
        return out

    return Entrant(call, _block_scaled(operands), operands.expected)


def deepgemm_grouped(operands: Operands, masked: bool) -> Entrant:
    """Masked, every group has room for the largest. Otherwise each is padded to whole tiles."""
    import deep_gemm

    a, b, offsets = operands.take("a b offsets")
    starts = _starts(offsets)
    counts = starts.diff()
    rooms = -(-(counts.max().repeat(len(b)) if masked else counts) // _DEEPGEMM_ROWS) * _DEEPGEMM_ROWS
    groups = torch.repeat_interleave(counts)
    places = torch.arange(len(a), device=a.device) + (rooms.cumsum(0) - rooms - starts[:-1])[groups]
    padded = a.new_zeros(int(rooms.sum()), a.shape[1]).index_copy_(0, places, a)
    owners = offsets.new_full((len(padded),), -1).index_copy_(0, places, groups.int())
    usual_rows = max(1, len(a) // len(b))

    def call(a: Tensor, b: Tensor, layout: Tensor) -> Tensor:
        out = a.new_empty(len(a), b.shape[1])
        deep_gemm.set_pdl(True)
        if masked:
            by_group, into = (each.unflatten(0, (len(b), -1)) for each in (a, out))
            deep_gemm.m_grouped_bf16_gemm_nt_masked(by_group, b, into, layout, usual_rows)
        else:
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, out, layout)
        return out

    layout = counts.int() if masked else owners
    return Entrant(call, [padded, b, layout], operands.expected, unpad=lambda out: out[places])


def grouped_mm(operands: Operands) -> Entrant:
    return Entrant(
        lambda a, b, offsets: torch._grouped_mm(a, b.mT, offsets),
        operands.take("a b offsets"),
        operands.expected,
    )


def moe(operands: Operands, compiled: bool) -> Entrant:
    x, gate_up, down, ids, weights = operands.tensors.values()
    layer = torch.compile(expert_layer, dynamic=False, fullgraph=True) if compiled else expert_layer
    return Entrant(layer, [x, gate_up, down, ids.long(), weights], operands.expected, 0.02)


def flash_attention_3(operands: Operands, planned: bool) -> Entrant:
    """vLLM's build. If `planned`, the tiles are scheduled beforehand, as vLLM does once for all layers."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    attention, tensors = operands.workload, operands.take("q k v")
    batch, queries, keys = attention.lengths
    starts = torch.arange(batch + 1, dtype=torch.int32, device=operands.device)
    settings = {"max_seqlen_q": queries, "max_seqlen_k": keys, "cu_seqlens_q": starts * queries}
    settings["causal"] = attention.causal
    if planned:
        settings["scheduler_metadata"] = get_scheduler_metadata(
            batch_size=batch,
            num_heads_q=attention.heads,
            num_heads_kv=attention.key_heads,
            headdim=attention.head_dim,
            cache_seqlens=torch.full_like(starts[1:], keys),
            qkv_dtype=tensors[0].dtype,
            **settings,
        )
    call = partial(
        flash_attn_varlen_func, cu_seqlens_k=starts * keys, softmax_scale=attention.scale, fa_version=3
    )
    return Entrant(
        lambda *given: call(*(each.flatten(0, 1) for each in given), **settings),
        tensors,
        operands.expected,
        unpad=lambda out: out.unflatten(0, (batch, queries)),
    )


def _attention_peers(attention: Attention) -> dict[str, Peer]:
    """FlashAttention takes no mask, and aligns a causal one with the last key."""
    if attention.mask or (attention.causal and attention.queries != attention.keys):
        return {}
    return {
        "flash_attention_3": partial(flash_attention_3, planned=False),
        "flash_attention_3_planned": partial(flash_attention_3, planned=True),
    }


def takes_tinygemm(workload: Workload) -> bool:
    fits = workload.op == "matmul" and workload.dtype == "bfloat16" and workload.m <= _TINYGEMM_ROWS
    return fits and workload.weight_dtype in ("uint4", "int4") and bool(workload.group_size)


def peers_of(workload: Workload) -> dict[str, Peer]:
    """Those that take the workload's format, the quickest to compile first."""
    if isinstance(workload, Attention) and not workload.span:
        return _attention_peers(workload)
    if workload.span or workload.steps or workload.op not in ("matmul", "grouped_matmul", "moe"):
        return {}
    if workload.op == "moe":
        plain = workload.dtype == "bfloat16" and not workload.weight_dtype and len(workload.inputs) == 5
        layers = {"eager_moe": partial(moe, compiled=False), "compiled_moe": partial(moe, compiled=True)}
        return layers if plain else {}
    peers: dict[str, Peer] = {}
    if workload.routed and workload.dtype == "bfloat16":
        peers["grouped_mm"] = grouped_mm
        if not workload.weight_dtype:
            peers["deepgemm_masked"] = partial(deepgemm_grouped, masked=True)
            peers["deepgemm_contiguous"] = partial(deepgemm_grouped, masked=False)
    if takes_tinygemm(workload):
        peers["tinygemm"] = tinygemm
    if workload.weight_dtype:
        peers |= {"humming_pdl": partial(humming, pdl=True), "humming": humming}
    if workload.block_scale and not (workload.routed or workload.quantise_from):
        peers |= {"scaled_mm": scaled_mm, "deepgemm_pdl": partial(deepgemm, pdl=True), "deepgemm": deepgemm}
    return peers
