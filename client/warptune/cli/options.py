"""Options that several commands share."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from warptune.errors import InputFileError
from warptune.inputs.cells import parse_cell
from warptune.inputs.listing import Entry, Listing
from warptune.inputs.serving import Serving
from warptune_schemas.errors import InvalidWorkloadError
from warptune_schemas.job import JobOptions
from warptune_schemas.workload import OPS, parse_workload

_OPS = {name: name for name in OPS} | {"chain": "matmul_chain", "grouped": "grouped_matmul"}
_OF_MODELS = {"dim", "input", "tensor_parallel", "expert_parallel", "engine"}

Server = Annotated[
    str | None, typer.Option(metavar="URL", help="Ask this server. Default: WARPTUNE_SERVER, else work here.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Arch = Annotated[
    str | None, typer.Option(help="Such as sm_90 or cpu. Default: this host's GPU, else its CPU.")
]
DeviceName = Annotated[str | None, typer.Option(help="A part of the device's name, if several would fit.")]
KernelId = Annotated[
    str, typer.Argument(metavar="KERNEL", help="A kernel's id, as `warptune kernels` lists.")
]
Limit = Annotated[int, typer.Option(min=1, help="List at most this many.")]
Source = Annotated[
    str,
    typer.Argument(
        metavar="FILE|OP",
        help="A list or table of workloads, an ONNX model, a transformers config, folder or name, "
        f"a cuBLASLt log or a TunableOp file; or an op, with flags: {', '.join(OPS)}.",
    ),
]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as options, and gather them again for the call."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            )
        command(**values)

    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


@dataclass(frozen=True)
class Budget:
    trials: Annotated[
        int | None, typer.Option(help="Schedules to measure for each workload. 0 predicts without measuring.")
    ] = None
    seconds: Annotated[float | None, typer.Option(help="Stop each search after this long.")] = None
    arch: Arch = None
    device: DeviceName = None
    force: Annotated[bool, typer.Option("--force", help="Search on even if a kernel is stored.")] = False
    sizes: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="The values of a range that get the full search.")
    ] = None

    def options(self) -> JobOptions:
        sizes = None if self.sizes is None else self.sizes.replace(",", " ").split()
        return JobOptions(**dataclasses.asdict(self) | {"sizes": sizes})


@dataclass(frozen=True)
class Packing:
    pack: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write a transformers model's pack, or add a device to it. Needs no weights."
        ),
    ] = None
    architecture: Annotated[
        str | None,
        typer.Option(metavar="CLASS", help="With --pack: the class to serve. Default: the config's."),
    ] = None
    max_rows: Annotated[
        int | None, typer.Option(help="With --pack: the most tokens in a call. Default: 8192.")
    ] = None
    max_growth: Annotated[
        int | None,
        typer.Option(help="With --pack: also serve other image sizes, of up to this many times the pixels."),
    ] = None
    fuse: Annotated[
        bool,
        typer.Option("--fuse", help="With --pack: also move norms and other small kernels into products."),
    ] = False
    min_speedup: Annotated[
        float | None, typer.Option(help="With --pack: sizes that gain no more stay with PyTorch. Default: 1.")
    ] = None


def _field(text: str, metavar: str = "N") -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


@dataclass(frozen=True)
class Selection:
    """Which workloads are meant: some of a file's, or one given field by field."""

    source: Source
    dtype: Annotated[str | None, _field("Of the inputs. With a model, replaces its own.", "TYPE")] = None
    out_dtype: Annotated[str | None, _field("Of the output.", "TYPE")] = None
    epilogue: Annotated[list[str] | None, _field("Steps in order, such as bias,relu.", "STEPS")] = None
    batch: Annotated[
        str | None, _field("Matrices or images; for a convolution, or a range such as 1..64.")
    ] = None
    m: Annotated[str | None, _field("Rows, or a moe's tokens; or a range such as 1..4096.")] = None
    n: Annotated[str | None, _field("matmul, grouped: columns.")] = None
    k: Annotated[str | None, _field("matmul, grouped, chain: length of each sum.")] = None
    a_layout: Annotated[str | None, _field("matmul.", "mk|km")] = None
    b_layout: Annotated[str | None, _field("matmul, moe.", "nk|kn")] = None
    bit_op: Annotated[str | None, _field("matmul of int1.", "xor|and")] = None
    batch_invariant: Annotated[
        bool | None,
        typer.Option("--batch-invariant", help="matmul, moe: a row's bits depend on no other row."),
    ] = None
    parts: Annotated[str | None, _field("matmul: columns of each separate weight.", "N,N,...")] = None
    weight_dtype: Annotated[str | None, _field("Of quantised weights, such as uint4.", "TYPE")] = None
    group_size: Annotated[str | None, _field("Quantised weights that share a scale.")] = None
    block_scale: Annotated[str | None, _field("For fp8 with a scale for each block.", "128")] = None
    quantise_from: Annotated[
        str | None, _field("For fp8 and int8: of 16-bit inputs that the call quantises.", "TYPE")
    ] = None
    fixed_scale: Annotated[
        bool | None, typer.Option("--fixed-scale", help="Quantise by a given scale, not by each row's own.")
    ] = None
    experts: Annotated[str | None, _field("moe.")] = None
    top_k: Annotated[str | None, _field("moe: experts that a token visits.")] = None
    hidden: Annotated[str | None, _field("moe: features of a token.")] = None
    intermediate: Annotated[str | None, _field("moe: features inside an expert.")] = None
    interleaved: Annotated[
        bool | None, typer.Option("--interleaved", help="moe: gating and gated columns alternate.")
    ] = None
    gate_up_epilogue: Annotated[list[str] | None, _field("moe: after the first product.", "STEPS")] = None
    down_epilogue: Annotated[list[str] | None, _field("moe: after the second product.", "STEPS")] = None
    depth: Annotated[str | None, _field("conv3d: of the input, or a range.")] = None
    height: Annotated[str | None, _field("Convolutions: of the input, or a range such as 32..256.")] = None
    width: Annotated[str | None, _field("Convolutions: of the input, or a range.")] = None
    size: Annotated[str | None, _field("With several ranges: the range of their product.", "MIN..MAX")] = None
    in_channels: Annotated[str | None, _field("Convolutions.")] = None
    out_channels: Annotated[str | None, _field("Convolutions.")] = None
    kernel: Annotated[str | None, _field("Convolutions: size of the filter.", "N|HxW|DxHxW")] = None
    stride: Annotated[str | None, _field("Convolutions.", "N|HxW|DxHxW")] = None
    padding: Annotated[str | None, _field("Convolutions.", "N|HxW|DxHxW")] = None
    dilation: Annotated[str | None, _field("Convolutions.", "N|HxW|DxHxW")] = None
    upsample: Annotated[str | None, _field("conv2d: repeat each pixel of the input.", "N|HxW")] = None
    layout: Annotated[
        str | None, _field("Convolutions: nhwc or nchw; for conv3d, ndhwc or ncdhw.", "NAME")
    ] = None
    heads: Annotated[str | None, _field("attention: of the queries.")] = None
    kv_heads: Annotated[
        str | None, _field("attention, rotary: of the keys and values. Default: --heads.")
    ] = None
    queries: Annotated[str | None, _field("attention: in a sequence; or a range.")] = None
    keys: Annotated[str | None, _field("attention: in a sequence; or a range.")] = None
    head_dim: Annotated[str | None, _field("attention, rotary: features of a head.")] = None
    head_norm: Annotated[
        bool | None, typer.Option("--head-norm", help="rotary: normalise each head first.")
    ] = None
    cache_length: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="rotary, or --fuse: positions in the static KV cache."),
    ] = None
    norm_groups: Annotated[str | None, _field("group_stats: groups of output channels.")] = None
    causal: Annotated[bool | None, typer.Option("--causal", help="attention: a query sees no later key.")] = (
        None
    )
    mask: Annotated[str | None, _field("attention: takes a mask of this kind.", "bool|additive")] = None
    softmax_scale: Annotated[str | None, _field("attention. Default: 1/sqrt(head_dim).", "X")] = None
    widths: Annotated[str | None, _field("chain: each layer's outputs.", "N,N,...")] = None
    activation: Annotated[str | None, _field("chain: between layers.", "NAME")] = None
    groups: Annotated[
        str | None, _field("grouped: matrices. conv: channel groups. With a file: only these.", "N|NAMES")
    ] = None
    dim: Annotated[list[str] | None, _field("ONNX: the size of a named axis; repeatable.", "NAME=N")] = None
    input: Annotated[
        list[str] | None, _field("ONNX: an input's values, where sizes depend on them.", "NAME=X,...")
    ] = None
    tensor_parallel: Annotated[int | None, _field("transformers: one of this many ranks' shards.")] = None
    expert_parallel: Annotated[
        bool | None, typer.Option("--expert-parallel", help="transformers: each rank has whole experts.")
    ] = None
    engine: Annotated[str | None, _field("transformers: the layers as this engine runs them.", "vllm")] = None

    def read(self) -> Listing:
        flags = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        del flags["source"]
        if op := _OPS.get(self.source.lower().replace("-", "_")):
            if stray := sorted(flags.keys() & _OF_MODELS):
                raise InputFileError(f"--{stray[0].replace('_', '-')} goes with a model, not with an op")
            return Listing((Entry(parse_workload({"op": op, **_fields(flags)})),))
        if "cache_length" in flags:
            raise InputFileError("--cache-length goes with matmul, or with a model and --pack --fuse")
        if stray := sorted(flags.keys() - {"dtype", "groups", *_OF_MODELS}):
            raise InputFileError(
                f"--{stray[0].replace('_', '-')} goes with an op ({', '.join(OPS)}), "
                f"and {self.source!r:.60} is none"
            )
        from warptune.inputs.files import read_workloads

        listing = read_workloads(
            Path(self.source),
            dtype=self.dtype,
            dims=_sizes(self.dim or []),
            values=_values(self.input or []),
            serving=Serving(
                self.engine,
                1 if self.tensor_parallel is None else self.tensor_parallel,
                bool(self.expert_parallel),
            ),
        )
        return _of_groups(listing, self.groups) if self.groups else listing


def _fields(flags: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, value in flags.items():
        try:
            fields[name] = parse_cell(name, ",".join(value) if isinstance(value, list) else str(value))
        except ValueError as error:
            raise InvalidWorkloadError([("", str(error))]) from None
    return fields


def _sizes(assignments: list[str]) -> dict[str, int]:
    sizes = {}
    for assignment in assignments:
        name, _, size = assignment.rpartition("=")
        if not (name and size.isdecimal() and len(size) < 11 and int(size) > 0):
            raise InputFileError(f"--dim takes a name and a size, such as batch=8, not {assignment!r:.40}")
        sizes[name] = int(size)
    return sizes


def _values(assignments: list[str]) -> dict[str, list[float]]:
    values = {}
    for assignment in assignments:
        name, _, numbers = assignment.rpartition("=")
        if not (name and all(re.fullmatch(r"-?\d*\.?\d{1,18}", part) for part in numbers.split(","))):
            raise InputFileError(
                f"--input takes a name and numbers, such as speed=1.5, not {assignment!r:.40}"
            )
        values[name] = [float(number) for number in numbers.split(",")]
    return values


def _of_groups(listing: Listing, names: str) -> Listing:
    """In the order asked for."""
    known = list(dict.fromkeys(entry.group for entry in listing if entry.group))
    wanted = list(dict.fromkeys(name.strip() for name in names.split(",")))
    if unknown := [name for name in wanted if name not in known]:
        raise InputFileError(f"the file has no group {unknown[0]!r:.40}; it has {', '.join(known) or 'none'}")
    entries = tuple(entry for name in wanted for entry in listing if entry.group == name)
    return dataclasses.replace(listing, entries=entries)
