"""Programs as the C++ tables of `launcher/program.h`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warptune_schemas.arguments import DYNAMIC, Argument
from warptune_schemas.dtypes import BITS
from warptune_schemas.formula import Formula
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cuda.program import Launch, Parameter, Program, TensorMap
from warptune_tuner.kernels.launching import c_expression, freedoms, size_sources, widest
from warptune_tuner.kernels.views import Address, Linear, Stride

DLPACK_CODES = {
    "int8": 0, "int32": 0, "int64": 0, "uint8": 1, "float16": 2, "float32": 2, "bfloat16": 4, "bool": 6,
    "float8_e4m3fn": 10, "float8_e5m2": 12,
}  # fmt: skip
_MACROS = """\
#ifdef WARPTUNE_CUBIN
extern "C" const char warptune_cubin[];
#define WARPTUNE_IMAGE(offset) warptune_cubin + offset
#define WARPTUNE_KERNEL(name) #name, nullptr
#else
#define WARPTUNE_IMAGE(offset) nullptr
#define WARPTUNE_KERNEL(name) #name, reinterpret_cast<const void*>(name)
#endif
"""


@dataclass(frozen=True)
class Module:
    """One compiled program: all that linking it into a library takes."""

    names: Sequence[str]
    header: str
    source: str
    launch_table: str
    workspace_bytes: int
    strided: bool
    image: bytes


def _braces(values: Iterable[object]) -> str:
    return "{" + ", ".join(_literal(value) for value in values) + "}"


def _function(workload: Workload, formula: object) -> str:
    return f"[](const long long* sizes) -> long long {{ return {c_expression(workload, formula)}; }}"


def _linear(workload: Workload, size: Linear | Stride) -> object:
    if isinstance(size, Linear) and isinstance(size.base, Formula):
        return 0, 0, 0, 0, _function(workload, size.base)
    return size


def _literal(value: object) -> str:
    if isinstance(value, Linear):
        return _braces((value.base, value.per_m))
    if isinstance(value, Stride):
        return _braces((0, 0, value.tensor, value.axis))
    if isinstance(value, tuple | list):
        return _braces(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _array(kind: str, name: str, items: Iterable[object]) -> str:
    return f"static {kind} {name}[] = {{\n" + "".join(f"  {_literal(item)},\n" for item in items) + "};\n"


def _tensor(workload: Workload, argument: Argument, strided: bool) -> tuple[object, ...]:
    argument = widest(workload, argument)
    shape: list[object] = [Linear(0, each * DYNAMIC) if each < 0 else Linear(each) for each in argument.shape]
    if argument.formulas:
        shape = [(0, 0, 0, 0, _function(workload, each)) for each in argument.formulas]
    dtype = f'"{argument.dtype}"', DLPACK_CODES[argument.dtype], BITS[argument.dtype]
    return f'"{argument.name}"', *dtype, len(shape), *freedoms(workload, argument, strided), shape


def _parameter(workload: Workload, parameter: Parameter) -> tuple[object, ...]:
    if isinstance(parameter, Formula):
        return "kFormula", 0, 0, (), _function(workload, parameter)
    if isinstance(parameter, Address):
        return "kPointer", parameter.tensor, parameter.offset
    if isinstance(parameter, Stride):
        return "kStride", parameter.tensor, parameter.axis
    if not isinstance(parameter, TensorMap):
        return ("kRowCount",)
    rank = len(parameter.extents)
    sizes = parameter.item_bytes, rank, parameter.swizzle_bytes, parameter.promotion_bytes
    modes = parameter.rounds_to_tf32, parameter.corners is not None
    lengths = ([_linear(workload, each) for each in own] for own in (parameter.extents, parameter.strides))
    axes = *lengths, parameter.box, parameter.steps or (1,) * rank
    return (
        "kTensorMap",
        parameter.address.tensor,
        parameter.address.offset,
        (*sizes, *modes, *axes, parameter.corners or (), parameter.remainder_axis),
    )


def _launch(workload: Workload, launch: Launch, name: str, number: int) -> tuple[object, ...]:
    geometry, grid = launch.geometry, launch.geometry.grid
    blocks = grid.blocks, grid.tile_rows, grid.blocks_per_tile, grid.rows_per_size
    needed = [] if grid.needed is None else [_function(workload, grid.needed)]
    block = geometry.threads, geometry.shared_bytes, geometry.cluster
    parameters = len(launch.parameters), f"kParameters{number}"
    return f"WARPTUNE_KERNEL({name})", *blocks, *block, launch.overlaps, *parameters, *needed


def launch_table(program: Program, names: Sequence[str]) -> str:
    """`kLaunches`, with the kernels of these names."""
    workload, launches = program.workload, list(enumerate(program.launches))
    arrays = [
        _array("const Parameter", f"kParameters{at}", (_parameter(workload, one) for one in each.parameters))
        for at, each in launches
    ]
    rows = (_launch(workload, each, names[at], at) for at, each in launches)
    return "".join(arrays) + _array("const Launch", "kLaunches", rows)


def program_table(workload: Workload, modules: Sequence[Module], buckets: Sequence[tuple[int, int]]) -> str:
    """`kProgram`. A bucket is its largest size, and the number of its module."""
    strided = all(module.strided for module in modules)
    tensors = [_tensor(workload, argument, strided) for argument in (*workload.inputs, workload.output)]
    parts, rows, launches, offset = [_MACROS, _array("const Tensor", "kTensors", tensors)], [], 0, 0
    for number, module in enumerate(modules):
        parts.append(f"namespace module{number} {{\n{module.launch_table}}}\n")
        rows.append((f"WARPTUNE_IMAGE({offset})", launches, len(module.names), f"module{number}::kLaunches"))
        launches, offset = launches + len(module.names), offset + len(module.image)
    sizes = max(module.workspace_bytes for module in modules), workload.span.min if workload.span else 0
    fields = [len(tensors), "kTensors", *sizes, len(buckets), "kBuckets", len(modules), launches, "kModules"]
    if sources := list(size_sources(workload)):
        parts.append(_array("const Source", "kSources", sources))
        fields += [len(sources), "kSources", f'"{workload.size_name}"']
    parts += [
        _array("const Module", "kModules", rows),
        _array("const Bucket", "kBuckets", buckets),
        f"const Program kProgram = {_braces(fields)};\n",
    ]
    return "namespace warptune {\n" + "".join(parts) + "}  // namespace warptune\n"
