"""The process that checks. A kernel that crashes or hangs ends only this, and spoils no caller's context."""

import json
import pickle
import signal
import sys

from warptune_runtime.cards import local_gpus
from warptune_runtime.verification.check import check
from warptune_runtime.verification.memory import GpuMemory, HostMemory, Memory
from warptune_schemas.bundle import Bundle
from warptune_schemas.errors import HostFaultError, WrongResultError


def _memory_for(arch: str, ordinal: int | None) -> Memory:
    if arch == "cpu":
        return HostMemory()
    if ordinal is None:
        ordinal = next((at for at, gpu in enumerate(local_gpus()) if gpu.arch == arch), None)
    if ordinal is None:
        raise HostFaultError(f"no {arch} GPU is visible")
    return GpuMemory(ordinal)


def outcome_of(bundle: Bundle, ordinal: int | None) -> tuple[str, str]:
    try:
        memory = _memory_for(bundle.manifest.record.arch, ordinal)
    except Exception as error:
        return "unchecked", str(error)
    try:
        check(bundle, memory)
    except WrongResultError as error:
        return "wrong", str(error)
    except (HostFaultError, MemoryError) as error:
        return "unchecked", str(error) or "the host is out of memory"
    except Exception as error:
        return "crashed", str(error)
    return "right", ""


def main() -> None:
    """Reads bundles with their deadlines, and appends a line for each to the file that is named."""
    # TVM-FFI would take seconds to import PyTorch.
    sys.modules["torch"] = None  # type: ignore[assignment]
    tasks, ordinal = pickle.load(sys.stdin.buffer)
    with open(sys.argv[1], "w", buffering=1) as lines:  # noqa: PTH123
        for bundle, seconds in tasks:
            # The signal ends the process even inside a call of the driver.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            print(json.dumps(outcome := outcome_of(bundle, ordinal)), file=lines)
            if outcome[0] in ("wrong", "crashed"):
                return  # The kernel may have spoilt this process.


if __name__ == "__main__":
    main()
