"""Commands that take kernels elsewhere: to another database, or out of warptune altogether."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from warptune.backend import open_backend
from warptune.cli import show
from warptune.cli.options import Json, Server
from warptune.errors import InputFileError
from warptune.standalone import build_library, find_nvcc, write_sources
from warptune_runtime.saving import replacing
from warptune_schemas.bundle import read_bundle
from warptune_schemas.record import ID_PATTERN


def export(
    file: Annotated[Path | None, typer.Argument(help="Default: standard output.")] = None,
    server: Server = None,
) -> None:
    """Write every kernel record and trial as JSON Lines."""
    target = replacing(file) if file and file != Path("-") else contextlib.nullcontext(sys.stdout.buffer)
    with open_backend(server) as backend, target as stream:
        for line in backend.export_lines():
            stream.write(line.encode())


def import_(
    file: Annotated[Path, typer.Argument(help="What `warptune export` wrote; - for standard input.")],
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Add exported records and trials. A bad line imports nothing."""
    try:
        source = contextlib.nullcontext(sys.stdin.buffer) if file == Path("-") else file.open("rb")
    except OSError as error:
        raise InputFileError(f"{file}: {error.strerror}") from None
    with source as stream, open_backend(server) as backend:
        report = backend.import_lines(stream)
    if as_json:
        show.print_json(report)
    else:
        print(f"Imported {report.kernels} kernels and {report.trials} trials; had {report.skipped} already.")


def standalone(
    kernel: Annotated[
        str, typer.Argument(metavar="BUNDLE|KERNEL", help="A bundle's path, or a kernel's id.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path(),
    name: Annotated[str, typer.Option(help="The files' name, before the suffix.")] = "kernel",
    server: Server = None,
) -> None:
    """Write a kernel as one .cu file and, with nvcc, a library. Neither needs TVM or warptune."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise typer.BadParameter("must be a plain file name", param_hint="--name")
    if re.fullmatch(ID_PATTERN, kernel) and not Path(kernel).exists():
        with open_backend(server) as backend:
            bundle = read_bundle(backend.bundle(kernel))
    else:
        bundle = read_bundle(kernel)
    paths = write_sources(bundle, out, name)
    print(*paths, sep="\n", flush=True)
    if bundle.manifest.record.arch == "cpu":
        return
    if nvcc := find_nvcc():
        print(build_library(nvcc, paths[0], bundle.manifest.record.arch))
    else:
        show.note("nvcc was not found, so no library was built. The bundle's kernel.so is an equivalent one.")
