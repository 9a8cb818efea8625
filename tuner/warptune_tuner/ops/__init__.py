"""One folder for each op, named as its workloads name it. Nothing outside asks which op it has.

| Module | Defines | As described by |
|---|---|---|
| `lowering` | `LOWERING` | `kernels.lowering.Lowering` |
| `oracle` | `ORACLE` | `measure.cuda.expectation.DeviceReference` |
| `vendor` | `VENDOR` | `measure.cuda.vendor.race.Vendor` |
| `cpu` | `CPU` | A function that writes a thread's work; only an op that needs its own has it |

Each is imported when it is first needed, so planning loads neither TVM nor PyTorch.
"""

from functools import cache
from importlib import import_module
from typing import Any, Literal


@cache
def op_part(op: str, part: Literal["lowering", "oracle", "vendor", "cpu"]) -> Any:
    return getattr(import_module(f"{__name__}.{op}.{part}"), part.upper())
