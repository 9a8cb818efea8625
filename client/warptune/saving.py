"""Names the files that commands leave."""

import re

from warptune_schemas.record import KernelRecord


def file_stem(record: KernelRecord) -> str:
    """A name that says what the kernel is, and is unique to it."""
    words = re.sub(r"[^a-z0-9_]+", "-", f"{record.workload} {record.arch}".lower())
    return f"{words[:100].strip('-')}-{record.id[:8]}"
