"""Seeded random workloads of the whole contract, each with a random legal schedule."""

import random

from warptune_schemas import dtypes
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.steps import GRADIENT_STEPS, NORM_STEPS
from warptune_schemas.weights import FORMATS
from warptune_schemas.workload import parse_workload
from warptune_tuner.kernels.steps import STEPS
from warptune_tuner.kernels.template import Rejected

WIDE = ("float16", "bfloat16", "tfloat32", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")
OUTPUTS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "int8")
KINDS = ("matmul", "conv2d", "subbyte", "chain")
CONV_KINDS = ("narrow", "planar", "family")
"""Convolutions that a plain draw seldom gives."""
LLM_KINDS = ("weights", "scaled", "grouped", "moe", "w8a8")


def _size(rng, largest):
    """Aligned and odd sizes are equally likely, as they take different paths."""
    unit = min(largest, rng.choice((1, 1, 2, 16, 16, 64)))
    return unit * max(1, round(largest // unit * rng.random() ** 1.5))


def _ending(rng, dtype):
    steps = rng.choices(
        [step for step in STEPS if step not in {*NORM_STEPS, *GRADIENT_STEPS}], k=rng.choice((0, 0, 1, 2, 4))
    )
    named = (steps and dtypes.is_integer(dtype)) or rng.random() < 0.3
    choices = OUTPUTS + ("int32",) * dtypes.is_integer(dtype)
    return {"dtype": dtype, "epilogue": steps, "out_dtype": rng.choice(choices) if named else None}


def _matmul(rng, scale, dtype):
    m, stretch = _size(rng, 300 * scale), max(1, 8 // dtypes.BITS[dtype])
    fields = {"op": "matmul", "n": _size(rng, 300 * scale), "k": _size(rng, 400 * scale) * stretch}
    fields["m"] = {"min": 1, "max": m} if rng.random() < 0.2 else m
    fields["batch"] = rng.choice((1, 1, 1, 2, 3))
    fields["batch_invariant"] = rng.random() < 0.1
    if dtypes.is_subbyte(dtype):
        fields["k"] += rng.choice((0, 0, 3))
        fields["bit_op"] = rng.choice(("xor", "and")) if dtype == "int1" else "xor"
    else:
        fields |= {"a_layout": rng.choice(("mk", "mk", "km")), "b_layout": rng.choice(("nk", "nk", "kn"))}
    return fields | _ending(rng, dtype)


def _conv(rng, scale):
    groups = rng.choice((1, 1, 1, 2, 3))
    fields = {
        "op": "conv2d",
        "batch": rng.randint(1, 2 * scale),
        "height": rng.randint(1, 8 + 6 * scale),
        "width": rng.randint(1, 12 + 6 * scale),
        "in_channels": groups * rng.choice((1, 3, 3, _size(rng, 64 * scale), _size(rng, 64 * scale), 64)),
        "out_channels": groups * _size(rng, 72 * scale),
        "groups": groups,
        "layout": rng.choice(("nhwc", "nhwc", "nchw")),
    }
    if rng.random() < 0.25:
        fields["batch"] = {"min": 1, "max": fields["batch"] + 1}
    options = {
        "kernel": (1, 2, 3, 3, 5),
        "stride": (1, 1, 1, 2, 3),
        "padding": (0, 1, 2),
        "dilation": (1, 1, 1, 2),
    }
    fields |= {name: rng.choices(values, k=2) for name, values in options.items()}
    return fields | _ending(rng, rng.choice(WIDE))


def _narrow(rng, scale):
    """Many groups of a few channels, on lines that often allow wide vectors."""
    groups, depth = _size(rng, 40 * scale), rng.choice((1, 1, 1, 2, 3, 4, 8))
    fields = _conv(rng, scale) | {"groups": groups, "layout": rng.choice(("nhwc", "nchw"))}
    fields |= {"in_channels": groups * depth, "out_channels": groups * rng.choice((depth, depth, 1, 2, 6))}
    return fields | {"width": _size(rng, 24 * scale)}


def _planar(rng, scale):
    """nchw, with the planes and filters that have loaders and stores of their own."""
    fields = _conv(rng, scale) | {"layout": "nchw", "stride": 1, "dilation": 1}
    fields |= {"height": 2 * rng.randint(1, 4 + 3 * scale), "width": _size(rng, 16 + 4 * scale)}
    if rng.random() < 0.5:
        return fields | {"kernel": 3, "padding": 1}
    return fields | {"kernel": 1, "padding": 0} | _ending(rng, rng.choice(WIDE[:2]))


def _family(rng, scale):
    """With a third axis or with upsampling, and half of the time with ranges for the sides."""
    fields = _conv(rng, scale)
    if rng.random() < 0.5:
        fields |= {"stride": 1, "upsample": [rng.choice((1, 2, 2, 3)) for _ in "hw"]}
    else:
        fields |= {"op": "conv3d", "depth": rng.randint(1, 2 + 2 * scale)}
        fields["layout"] = {"nhwc": "ndhwc", "nchw": "ncdhw"}[fields["layout"]]
        for name in ("kernel", "stride", "padding", "dilation"):
            fields[name] = [rng.choice(fields[name]), *fields[name]]
    if rng.random() < 0.5:
        fields |= {side: {"min": -(-fields[side] // 3), "max": fields[side]} for side in ("height", "width")}
    return fields


def _chain(rng, scale):
    widest = min(256, 96 * scale)
    return {
        "op": "matmul_chain",
        "m": _size(rng, 200 * scale**2),
        "k": _size(rng, widest),
        "widths": [_size(rng, widest) for _ in range(rng.choice((2, 2, 3, 4, 2 * min(scale, 4))))],
        "dtype": rng.choice(("float16", "bfloat16", "int8", "int4")),
        "activation": rng.choice(("none", "relu", "relu", "gelu", "gelu_tanh", "silu", "sigmoid")),
        "out_dtype": rng.choice((None, None, "float16", "float32")),
    }


def _format(rng, kind):
    half = rng.choice(WIDE[:2])
    if kind == "weights":
        name = rng.choice(list(FORMATS))
        group = None if FORMATS[name].group_size else rng.choice((None, 16, 32, 48, 64, 128, 128, 256))
        return {"dtype": half, "weight_dtype": name, "group_size": group}
    if kind == "scaled":
        return {"dtype": "float8_e4m3fn", "block_scale": 128, "quantise_from": rng.choice((None, half))}
    if kind == "w8a8":
        types = {"dtype": rng.choice(("float8_e4m3fn", "int8")), "quantise_from": half, "out_dtype": half}
        return types | {"fixed_scale": rng.random() < 0.5}
    return {"dtype": half}


def _language(rng, scale, kind):
    """The layers of language models: quantised, block-scaled, or of experts."""
    m = _size(rng, (40 if kind == "moe" else 150) * scale)
    formats = ("weights", "scaled", "w8a8")
    form = _format(rng, kind if kind in formats else rng.choice(("plain", "plain", *formats)))
    fields = {"m": {"min": 1, "max": m} if rng.random() < 0.25 else m} | form
    n, k, groups = _size(rng, 300 * scale), _size(rng, 400 * scale), rng.choice((1, 3, 8, 33))
    if kind == "moe":
        sizes = {"experts": groups, "top_k": rng.randint(1, min(groups, 4)), "hidden": k, "intermediate": n}
        biased = {"gate_up_epilogue": ["bias", "clamped_swiglu"], "down_epilogue": ["scale", "bias"]}
        return fields | sizes | {"op": "moe"} | rng.choice(({}, {}, biased))
    op = {"op": "grouped_matmul", "groups": groups} if kind == "grouped" else {"op": "matmul"}
    return fields | op | {"n": n, "k": k} | _ending(rng, form["dtype"])


def random_workload(rng: random.Random, kind: str, scale: int = 1):
    makers = {
        "matmul": lambda: _matmul(rng, scale, rng.choice(WIDE + WIDE[:2])),
        "subbyte": lambda: _matmul(rng, scale, rng.choice(("int4", "uint4", "int1", "int1"))),
        "conv2d": lambda: _conv(rng, scale),
        "narrow": lambda: _narrow(rng, scale),
        "planar": lambda: _planar(rng, scale),
        "family": lambda: _family(rng, scale),
        "chain": lambda: _chain(rng, scale),
    } | dict.fromkeys(LLM_KINDS, lambda: _language(rng, scale, kind))
    while True:
        try:
            return parse_workload(makers[kind]())
        except InvalidWorkloadError:
            continue


def random_schedule(rng: random.Random, template, workload, device, moves: int = 60):
    """A random walk over legal schedules from a seed, or None if the template has none."""
    knobs = template.knobs(workload, device)
    if isinstance(knobs, Rejected):
        return None

    def legal(schedule):
        return not isinstance(template.plan(workload, schedule, device), Rejected)

    seeds = list(template.seeds(workload, device))
    rng.shuffle(seeds)
    schedule = next(filter(legal, seeds), None)
    for _ in range(moves if schedule else 0):
        moved = schedule | {
            name: rng.choice(knobs[name]) for name in rng.sample(list(knobs), rng.choice((1, 2, 3)))
        }
        schedule = moved if legal(moved) else schedule
    return schedule


def random_gradient(rng, op, **fixed):
    """A small `conv2d_dgrad` or `conv2d_wgrad` of any geometry."""
    kernel, stride, dilation = ([rng.choice(values) for _ in "hw"] for values in _GRADIENT_GEOMETRY)
    groups = rng.choice((1, 1, 1, 2, 4))
    steps = ([], ["residual"], ["bias", "relu"], ["row_scale", "scale"])[: 4 if op == "conv2d_dgrad" else 2]
    fields = {
        "op": op, "batch": rng.choice((1, 3, {"min": 1, "max": 4})), "groups": groups,
        "height": dilation[0] * (kernel[0] - 1) + rng.randint(1, 9),
        "width": dilation[1] * (kernel[1] - 1) + rng.randint(1, 9),
        "in_channels": groups * rng.choice((1, 3, 8, 24)), "out_channels": groups * rng.choice((1, 2, 8, 40)),
        "kernel": kernel, "stride": stride, "dilation": dilation,
        "padding": [rng.randint(0, 3) for _ in "hw"],
        "layout": rng.choice(("nhwc", "nhwc", "nchw")), "epilogue": rng.choice(steps),
        "dtype": rng.choice(("float16", "bfloat16", "tfloat32")), "out_dtype": rng.choice((None, "float32")),
    }  # fmt: skip
    return parse_workload(fields | fixed)


_GRADIENT_GEOMETRY = (1, 2, 3, 3, 4, 5), (1, 1, 2, 2, 3, 4), (1, 1, 1, 2, 3)
"""Kernels, strides and dilations."""
