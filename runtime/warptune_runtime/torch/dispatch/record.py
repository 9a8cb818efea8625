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
_first_images: dict[tuple[str, LayerKey], LayerKey] = {}


def record_miss(key: LayerKey, size: int, batch_invariant: bool) -> None:
    """Add the workload to the file at once, as a server is more often killed than ended."""
    if not (path := os.environ.get(VARIABLE)):
        return
    # A layer that meets a second size of image will meet more.
    if (wider := key.for_any_size()) and _first_images.setdefault((path, wider), key) != key:
        key, size = wider, size * wider.workload.size_of(key.workload)
    sizes = _seen[path, key, batch_invariant]
    if size in sizes or (len(sizes) >= MAX_SIZES and size < max(sizes)):
        return
    sizes.add(size)
    workload = key.workload.up_to(key.max_size(Options(), [size]))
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
            if known.up_to(1) == workload.up_to(1):
                items.remove(item)
                sizes = [*item.get("sizes", ()), *sizes]
                workload = workload.up_to(max(known.max_size, workload.max_size))
        items.append(
            {
                "workload": workload.model_dump(mode="json"),
                "sizes": sorted([*dict.fromkeys(sizes)][:MAX_SIZES]),
            }
        )
        write_atomically(path, ("[\n" + ",\n".join(map(json.dumps, items)) + "\n]\n").encode())
