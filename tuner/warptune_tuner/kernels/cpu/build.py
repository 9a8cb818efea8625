"""Compiles CPU plans with TVM and LLVM, and links them behind a small C launcher."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm import tirx
from tvm_ffi import libinfo

from warptune_schemas import dtypes
from warptune_schemas.arguments import Argument
from warptune_schemas.device import Device
from warptune_schemas.errors import CompileError
from warptune_schemas.workload import Workload
from warptune_tuner.kernels.cpu import host
from warptune_tuner.kernels.cpu import program as program  # loaded before builders fork
from warptune_tuner.kernels.cpu.blocking import LINE_WORDS
from warptune_tuner.kernels.cpu.template import CpuPlan
from warptune_tuner.kernels.launching import c_expression, freedoms, size_sources, widest, with_headers
from warptune_tuner.kernels.template import Built

_DLPACK_CODES = {
    "float32": "kDLFloat", "float16": "kDLFloat", "bfloat16": "kDLBfloat",
    "int64": "kDLInt", "int32": "kDLInt", "int8": "kDLInt", "uint8": "kDLUInt", "bool": "kDLBool",
    "float8_e4m3fn": "kDLFloat8_e4m3fn", "float8_e5m2": "kDLFloat8_e5m2",
}  # fmt: skip
_ISA_FEATURES = {
    "x86-64-v4": ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "x86-64-v3": ("avx2", "fma", "bmi2"),
    "x86-64-v2": ("sse4.2", "popcnt"),
}


def build(workload: Workload, plans: Sequence[CpuPlan], device: Device, folder: Path) -> Built:
    """Write kernel.so, and its sources kernel.ll and launcher.c. A dynamic m has a plan per bucket."""
    workspace_bytes = max(plan.threads * plan.scratch_bytes for plan in plans) + 4 * LINE_WORDS
    target = tvm.target.Target({"kind": "llvm", "mcpu": device.isa})
    functions = {f"bucket{number}": plan.program(f"bucket{number}") for number, plan in enumerate(plans)}
    # The functions are already flat and vectorised, and take plain pointers: no other pass applies.
    module = tirx.transform.LowerIntrin()(tirx.transform.BindTarget(target)(tvm.IRModule(functions)))
    compiled = tvm.target.codegen.build_module(module, target)
    compiled.write_to_file(str(folder / "kernel.o"))
    (folder / "kernel.ll").write_text(_without_addresses(compiled.inspect_source("ll")))
    (folder / "launcher.c").write_text(_launcher(workload, plans, device, workspace_bytes))
    includes = [f"-I{path}" for path in (libinfo.find_include_path(), libinfo.find_dlpack_include_path())]
    command = [host.compiler(), "-shared", "-fPIC", "-O1", "-pipe", "-s", *includes, "kernel.o"]
    # Every kernel names its buckets alike, so each must bind to its own.
    command += ["-x", "c", "launcher.c", "-o", "kernel.so", "-pthread", "-Wl,-Bsymbolic,--as-needed"]
    linked = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if linked.returncode:
        raise CompileError(f"g++ failed: {linked.stderr.strip():.1000}")
    (folder / "kernel.o").unlink()
    return Built(folder, workspace_bytes)


def _without_addresses(source: str) -> str:
    """TVM names alias classes after addresses in its own heap, which differ from build to build."""
    names: dict[str, str] = {}
    return re.sub(r'!"0x[0-9a-f]+', lambda found: names.setdefault(found[0], f'!"buffer{len(names)}'), source)


def _argument(workload: Workload, argument: Argument, strided: bool, formulas: list[str]) -> str:
    argument = widest(workload, argument)
    flags = ", ".join(str(int(flag)) for flag in freedoms(workload, argument, strided))
    dtype = f"{_DLPACK_CODES[argument.dtype]}, {dtypes.BITS[argument.dtype]}"
    shape = f"{len(argument.shape)}, {{{', '.join(map(str, argument.shape))}}}"
    if argument.formulas:
        shape += f", {{{', '.join(f'formula{formulas.index(each)}' for each in argument.formulas)}}}"
    return (
        f'  {{"{argument.name}", "{argument.dtype}", "{argument.shape_text()}", {dtype}, {flags}, {shape}}},'
    )


def _launcher(workload: Workload, plans: Sequence[CpuPlan], device: Device, workspace_bytes: int) -> str:
    arguments = (*workload.inputs, workload.output)
    max_m = workload.max_size
    strided = bool(workload.strided) and all(getattr(plan, "strided", False) for plan in plans)
    features = [f'__builtin_cpu_supports("{name}")' for name in _ISA_FEATURES.get(device.isa, ())]
    sources = list(size_sources(workload))
    formulas = list(
        dict.fromkeys(formula for each in arguments for formula in widest(workload, each).formulas)
    )
    constants = {
        "SOURCES": len(sources),
        "SIZE_NAME": f'"{workload.size_name}"',
        "MIN_M": workload.span.min if workload.span else max_m,
        "STRIDED": int(strided),
        "MAX_M": max_m,
        "MAX_THREADS": max(plan.threads for plan in plans),
        "WORKSPACE_BYTES": workspace_bytes,
        "SIGNATURE": f'"{", ".join(argument.name for argument in arguments)}, workspace"',
        "ISA": f'"{device.isa}"',
        "HAS_INSTRUCTIONS": " && ".join(features) or "1",
    }
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    lines += [
        f"static long long formula{at}(const long long *sizes) {{ return {c_expression(workload, each)}; }}"
        for at, each in enumerate(formulas)
    ]
    lines += [
        f"static const Source sources[] = {{{', '.join(sources) or '{0}'}}};",
        "static const Argument arguments[] = {",
        *(_argument(workload, each, strided, formulas) for each in arguments),
        "};",
    ]
    tensors = "".join(f"tensors[{position}], " for position in range(len(arguments)))
    sizes = "".join(f"sizes[{position}], " for position in range(len(sources)))
    types = "void *, " * len(arguments) + "int64_t, " * len(sources)
    for number in range(len(plans)):
        lines += [
            f"void bucket{number}({types}void *, int64_t, int64_t);",
            f"static void work{number}(void **tensors, const long long *sizes, void *scratch, int64_t m,",
            "                  int64_t thread) {",
            f"  bucket{number}({tensors}{sizes}scratch, m, thread);",
            "}",
        ]
    lines.append("static const Bucket buckets[] = {")
    for number, plan in enumerate(plans):
        lines.append(f"  {{work{number}, {plan.workload.max_size}, {plan.threads}, {plan.scratch_bytes}}},")
    source = with_headers(Path(__file__).with_name("launcher.c").read_text())
    return source.replace("/* GENERATED */", "\n".join([*lines, "};"]))
