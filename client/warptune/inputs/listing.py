"""A list of workloads, with how often each is used and what was left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import overload

from warptune_schemas.workload import Workload


@dataclass(frozen=True)
class Entry:
    workload: Workload
    count: int = 1
    names: tuple[str, ...] = ()
    """The layers that compute it."""
    group: str = ""

    @property
    def weight(self) -> int:
        """Floating-point operations over all its uses."""
        return self.count * self.workload.flops


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


@dataclass(frozen=True)
class Listing(Sequence[Entry]):
    """A sequence of entries. `skipped` names the layers of a model that are no workload, and why."""

    entries: tuple[Entry, ...]
    skipped: tuple[Skipped, ...] = ()

    @classmethod
    def of_model(cls, layers: Iterable[tuple[str, Workload] | Skipped]) -> "Listing":
        """The distinct workloads of these layers, heaviest first."""
        found: dict[str, Entry] = {}
        skipped = []
        for layer in layers:
            if isinstance(layer, Skipped):
                skipped.append(layer)
                continue
            name, workload = layer
            entry = found.get(workload.key, Entry(workload, count=0))
            found[workload.key] = replace(entry, count=entry.count + 1, names=(*entry.names, name))
        return cls(tuple(sorted(found.values(), key=lambda entry: -entry.weight)), tuple(skipped))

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
            for entry in self.entries
        ]

    def skipped_lines(self) -> list[str]:
        """One line for each reason."""
        counts = Counter(layer.reason for layer in self.skipped)
        lines = []
        for reason, count in counts.items():
            names = [layer.name for layer in self.skipped if layer.reason == reason][:3]
            more = f" and {count - len(names)} more" if count > len(names) else ""
            lines.append(f"skipped {', '.join(names)}{more}: {reason}")
        return lines

    def __str__(self) -> str:
        rows = [f"{entry.count:4} x {entry.workload}" for entry in self.entries]
        return "\n".join(rows + self.skipped_lines())
