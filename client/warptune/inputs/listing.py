"""A list of workloads, with how often each is used and what was left out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import overload

from warptune_schemas.workload import Workload


@dataclass(frozen=True)
class Entry:
    workload: Workload
    count: int = 1
    names: tuple[str, ...] = ()
    """The layers that compute it."""
    group: str = ""
    sizes: tuple[int, ...] = ()
    """The values in its range that get the full search."""

    @property
    def weight(self) -> int:
        """Floating-point operations over all its uses."""
        return self.count * self.workload.flops


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


@dataclass(frozen=True)
class Difference:
    """A layer that is listed as the nearest workload, and one way in which it differs from that."""

    name: str
    reason: str


@dataclass
class Remarks:
    """What a reader has to say so far."""

    notices: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)


Finding = tuple[str, Workload] | Entry | Skipped | Difference
"""A layer's name and workload, the same with a count, or a remark on a layer."""


@dataclass(frozen=True)
class Listing(Sequence[Entry]):
    """A sequence of entries. `skipped` names the layers of a model that are no workload, and why."""

    entries: tuple[Entry, ...]
    skipped: tuple[Skipped, ...] = ()
    differences: tuple[Difference, ...] = ()
    notices: tuple[str, ...] = ()
    """What was assumed or ignored in the input as a whole."""

    @classmethod
    def of(cls, findings: Iterable[Finding], notices: Iterable[str] = ()) -> "Listing":
        """The distinct workloads, in the order of their first use."""
        uses: dict[Workload, list[Entry]] = defaultdict(list)
        skipped, differences = [], []
        for found in findings:
            if isinstance(found, Skipped):
                skipped.append(found)
            elif isinstance(found, Difference):
                differences.append(found)
            else:
                use = found if isinstance(found, Entry) else Entry(found[1], names=(found[0],))
                uses[use.workload].append(use)
        entries = tuple(
            Entry(workload, sum(use.count for use in same), tuple(name for use in same for name in use.names))
            for workload, same in uses.items()
        )
        return cls(entries, tuple(skipped), tuple(differences), tuple(notices))

    @classmethod
    def of_model(cls, layers: Iterable[Finding], notices: Iterable[str] = ()) -> "Listing":
        """The distinct workloads of these layers, heaviest first."""
        listing = cls.of(layers, notices)
        return replace(listing, entries=tuple(sorted(listing, key=lambda entry: -entry.weight)))

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self.entries[index]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def to_json(self) -> list[dict[str, object]]:
        """The entries as a workload file holds them."""
        return [
            {"workload": entry.workload.model_dump(mode="json"), "count": entry.count}
            | ({"names": list(entry.names)} if entry.names else {})
            | ({"group": entry.group} if entry.group else {})
            | ({"sizes": list(entry.sizes)} if entry.sizes else {})
            for entry in self.entries
        ]

    def skipped_lines(self) -> list[str]:
        """One line for each reason."""
        return _by_reason("skipped", self.skipped)

    def remarks(self) -> list[str]:
        """All that the entries do not show: notices, differences and skipped layers."""
        notices = [f"note: {notice}" for notice in self.notices]
        return notices + _by_reason("approximated", self.differences) + self.skipped_lines()

    def __str__(self) -> str:
        rows = [f"{entry.count:4} x {entry.workload}" for entry in self.entries]
        return "\n".join(rows + self.remarks())


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _by_reason(verb: str, layers: Iterable[Skipped | Difference]) -> list[str]:
    names = defaultdict(list)
    for layer in layers:
        names[layer.reason].append(layer.name)
    return [f"{verb} {some_of(same)}: {reason}" for reason, same in names.items()]
