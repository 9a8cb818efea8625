"""Adds a model's kernels to a pack."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from torch import nn

from warptune_runtime.errors import PackError
from warptune_runtime.saving import locked
from warptune_runtime.torch.dispatch.source import Choice, family_of
from warptune_runtime.torch.frontends import eager
from warptune_runtime.torch.frontends.backend import compiled_choices
from warptune_runtime.torch.pack.file import Pack, read_pack, write_pack
from warptune_runtime.torch.pack.source import PackSource
from warptune_runtime.verification.known_faults import known_fault


def save_pack(model: nn.Module | Callable[..., object], path: str | os.PathLike[str]) -> Path:
    """Add every kernel of an optimised or a compiled model to the pack at `path`, which holds no weights.

    A compiled model must have run. For a compiled function, every graph of the process is saved.
    """
    module = eager.plain_module(model) if isinstance(model, nn.Module) or not callable(model) else None
    sources = (
        [source for table in eager.tables_of(module) for source in table.sources]
        if module is not None
        else []
    )
    packs = [source for source in sources if isinstance(source, PackSource)]
    choices = [
        each
        for source in sources
        for each in (source.saved if isinstance(source, PackSource) else source.choices)
    ]
    if not (choices := [*choices, *compiled_choices(module)]):
        if not (report := getattr(module, "warptune_report", None)):
            raise PackError(
                "save_pack takes a model from optimize, from_pretrained or load_pack, or one that has run on "
                'kernels under torch.compile with backend="warptune"'
            )
        reasons = dict.fromkeys(decision.reason for decision in report.decisions)
        raise PackError(f"no layer has a kernel: {'; '.join(reasons) or 'none multiplies by a weight'}")
    return add_to_pack(
        Path(path), choices, {name: key for pack in packs for name, key in pack.aliases.items()}
    )


def add_to_pack(path: Path, choices: Iterable[Choice], aliases: Mapping[str, str] | None = None) -> Path:
    """A kernel that is there already stays, unless a new one takes over every size that it served."""
    with locked(path):
        earlier = earlier_pack(path)
        kept = list(filter(_is_sound, earlier.choices))
        for choice in filter(_is_sound, choices):
            if not any(_is_same(choice, old) for old in kept):
                kept = [*(old for old in kept if not _supersedes(choice, old)), choice]
        return write_pack(Pack(kept, {**earlier.aliases, **(aliases or {})}), path)


def _is_sound(choice: Choice) -> bool:
    if fault := known_fault(choice.kernel.bundle):
        record = choice.kernel.record
        warnings.warn(
            f"kernel {record.id} for {record.workload} is left out of the pack: {fault}", stacklevel=1
        )
    return not fault


def earlier_pack(path: Path) -> Pack:
    """What cannot be read may be a pack of other devices' kernels, or a checkpoint, so it is not replaced."""
    try:
        return read_pack(path) if path.is_file() and path.stat().st_size else Pack([])
    except PackError as error:
        raise PackError(f"{error}. It is left as it is: delete it, or write to another file") from None


def _use(choice: Choice) -> tuple[object, ...]:
    """Choices that differ in this never stand in for each other."""
    kernel = choice.kernel
    setting = (
        choice.is_batch_invariant,
        choice.is_exact,
        kernel.workload.dtype == "tfloat32" and choice.allow_tf32,
    )
    return family_of(kernel.workload), kernel.manifest.host, kernel.record.hardware.key, setting


def _is_same(new: Choice, old: Choice) -> bool:
    return (new.kernel.manifest, new.spans, new.limit, _use(new)) == (
        old.kernel.manifest,
        old.spans,
        old.limit,
        _use(old),
    )


def _supersedes(new: Choice, old: Choice) -> bool:
    if _use(new) != _use(old) or (old.is_measured and not new.is_measured):
        return False
    least = old.kernel.workload.span.min if old.kernel.workload.span else old.limit
    wins_all = all(any(low <= first and last <= high for low, high in new.spans) for first, last in old.spans)
    replaces_guess = new.is_measured and not old.is_measured
    return new.covers(least) and new.covers(old.limit) and (wins_all or replaces_guess)
