"""The measuring child. It touches its device only when told to `open`, so a spare can wait beside it."""

import contextlib
import importlib
import os
import sys
from typing import Any

from warptune_tuner.measure import process
from warptune_tuner.measure.bench import Bench, FixedSizes


class _Server:
    bench: Bench

    def handle(self, method: str, *arguments: Any) -> object:
        return getattr(self if method in ("load", "open") else self.bench, method)(*arguments)

    def load(self, gpu: bool) -> None:
        # `open` reports a failure.
        with contextlib.suppress(Exception):
            importlib.import_module(f"warptune_tuner.measure.{'cuda.bench' if gpu else 'cpu'}")

    def open(self, ordinal: int | None) -> None:
        if ordinal is None:
            from warptune_tuner.measure.cpu import CpuBench

            self.bench = FixedSizes(CpuBench())
        else:
            from warptune_tuner.measure.cuda.bench import CudaBench

            self.bench = FixedSizes(CudaBench(ordinal))


def main() -> None:
    connection = process.connect_to_parent()
    process.import_ffi_alone()
    del sys.modules["torch"]  # vendor timing may import it
    process.serve(connection, _Server().handle)
    os._exit(0)


if __name__ == "__main__":
    main()
