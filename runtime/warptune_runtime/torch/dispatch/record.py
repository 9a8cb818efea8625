"""`WARPTUNE_RECORD`: a file of the workloads that no kernel served, for `warptune tune FILE --pack`."""

import json
import os
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from warptune_runtime.saving import locked, write_atomically
from warptune_runtime.torch.ops.base import LayerKey
from warptune_runtime.torch.options import Options
from warptune_schemas.workload import Workload, parse_workload

VARIABLE = "WARPTUNE_RECORD"
MAX_SIZES = 8
"""For each workload. Every size gets the full search, and a server meets thousands."""

_seen: dict[tuple[str, LayerKey, bool], set[int]] = defaultdict(set)


def record_miss(key: LayerKey, size: int, batch_invariant: bool) -> None:
    """Add the workload to the file at once, as a server is more often killed than ended."""
    if not (path := os.environ.get(VARIABLE)):
        return
    sizes = _seen[path, key, batch_invariant]
    if size in sizes or (len(sizes) >= MAX_SIZES and size < max(sizes)):
        return
    sizes.add(size)
    workload = key.workload.with_span(1, key.max_size(Options(), [size]))
    if batch_invariant and hasattr(workload, "batch_invariant"):
        workload = workload.model_copy(update={"batch_invariant": True})
    try:
        _add(Path(path), workload, size)
    except (OSError, ValueError, LookupError, TypeError) as error:
        # A fault in the log must not stop the model.
        warnings.warn(f"{VARIABLE}: {path} is left as it is, as it cannot be added to: {error}", stacklevel=1)


def _add(path: Path, workload: Workload, size: int) -> None:
    with locked(path):
        content = path.read_bytes() if path.exists() else b""
        items: list[dict[str, Any]] = [*json.loads(content or b"[]")]
        sizes = [size]
        for item in items[:]:
            known = parse_workload(item["workload"])
            if known.with_span(1, 1) == workload.with_span(1, 1):
                items.remove(item)
                sizes = [*item.get("sizes", ()), *sizes]
                workload = workload.with_span(1, max(known.max_size, workload.max_size))
        items.append(
            {
                "workload": workload.model_dump(mode="json"),
                "sizes": sorted([*dict.fromkeys(sizes)][:MAX_SIZES]),
            }
        )
        write_atomically(path, ("[\n" + ",\n".join(map(json.dumps, items)) + "\n]\n").encode())
