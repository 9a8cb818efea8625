"""The `warptune` command."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, NoReturn

import typer
from pydantic import ValidationError

from warptune.cli import bench, doctor, records, serving, transfer, tune, upkeep
from warptune.cli.options import with_option_groups
from warptune.jobs import SWITCH_SECONDS
from warptune_schemas.errors import InvalidWorkloadError, WarptuneError
from warptune_schemas.workload import describe_errors

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for _command in (
    tune.tune, tune.workloads, bench.bench, serving.serve, serving.worker, records.workers,
    records.best, records.kernels, records.jobs, records.cancel,
    records.history, records.pin, records.unpin, records.rollback, tune.revalidate,
    upkeep.delete, upkeep.prune, upkeep.backup,
    transfer.standalone, transfer.export, transfer.import_, doctor.doctor,
):  # fmt: skip
    app.command(_command.__name__.rstrip("_"))(with_option_groups(_command))
app.add_typer(serving.token, name="token")


def _print_version(wanted: bool) -> None:
    if wanted:
        print("warptune", metadata.version("warptune"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find, keep and serve the fastest tensor-core kernel for a matmul, a convolution or attention."""


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command. Exits with 2 for bad input and 1 for any other failure, naming the cause."""
    try:
        app(args=arguments, prog_name="warptune")
    except ValidationError as error:
        _fail(str(InvalidWorkloadError(describe_errors(error.errors()))), 2)
    except WarptuneError as error:
        is_bad_input = isinstance(error, ValueError) or getattr(error, "status", None) in (400, 413, 422)
        _fail(str(error), 2 if is_bad_input else 1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    sys.exit(0)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


def _stems_from_interrupt(error: BaseException | None) -> bool:
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


def main() -> NoReturn:
    # Leave by the same way as on Ctrl-C, so that child processes are ended.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # A search holds the GIL for a long time, and would keep builders and the GPU waiting for their next task.
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        run()
    except BaseException as error:
        # Ctrl-C in the middle of an import may come out as that library's own error.
        if isinstance(error, SystemExit) or not _stems_from_interrupt(error):
            raise
        sys.exit(128 + signal.SIGINT)
    finally:
        with contextlib.suppress(OSError, ValueError):
            try:
                sys.stdout.flush()
            except BrokenPipeError:
                # The reader has gone, as `head` does; Python would complain once more on its way out.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
