"""A mapping of settings that checks each value's type, and knows which settings nobody has read."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from warptune_runtime.errors import CheckpointError

T = TypeVar("T")

_PROVENANCE = re.compile(
    r"_.*|(autoround_|transformers_)?version|producer|provider|meta|comment|dataset|calib.*"
)


class Settings:
    """One level of a `quantization_config`. A setting that is null counts as absent."""

    def __init__(self, values: object, refusals: list[str] | None = None) -> None:
        if not isinstance(values, Mapping):
            raise malformed(f"{values!r:.60} is no mapping")
        self.values: Mapping[str, Any] = {name: each for name, each in values.items() if each is not None}
        self.refusals = [] if refusals is None else refusals
        """Why the checkpoint cannot be loaded. All levels share the list. A listing goes on regardless."""
        self._read: set[str] = set()

    def part(self, values: object) -> "Settings":
        return Settings(values, self.refusals)

    def find(self, kind: type[T], *spellings: str) -> T | None:
        """Returns the setting that has any of these names. Those that are present must agree."""
        self._read.update(spellings)
        found = {name: self.values[name] for name in spellings if name in self.values}
        for name, value in found.items():
            if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
                raise malformed(f"{name} must be of type {kind.__name__}, not {value!r:.60}")
        values: list[T] = list(found.values())
        if len({str(value).lower() for value in values}) > 1:
            first, *others = (f"{name} {value!s:.60}" for name, value in found.items())
            self.refusals.append(f"{first} is not supported with {' and '.join(others)}")
        return values[0] if values else None

    def get(self, default: T, *spellings: str) -> T:
        found = self.find(type(default), *spellings)
        return default if found is None else found

    def mapping(self, name: str) -> Mapping[str, Any]:
        return self.find(dict, name) or {}

    def choice(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        if (value := self.get(choices[0], name).lower()) not in choices:
            self.refuse(f"{name} {value:.60}", ", ".join(choices))
        return value

    def names(self, *spellings: str) -> list[str]:
        """Returns the layer names of all these settings, each of which may be a list of lists."""
        self._read.update(spellings)
        return [name for each in spellings for name in _flattened(each, self.values.get(each, []))]

    def group_size(self, *spellings: str) -> int | None:
        """Returns None for one scale to a row, which makers also write as -1 or 0."""
        size = self.get(-1, *spellings)
        if size < -1 or (size > 0 and size % 16):
            self.refuse(f"{spellings[0]} {size}", "multiples of 16")
        return size if size > 0 else None

    def block(self, name: str) -> tuple[int, int] | None:
        if (sizes := self.find(list, name)) is None:
            return None
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise malformed(f"{name} must be two positive integers, not {sizes!r:.60}")
        if sizes[1] % 16:
            self.refuse(f"{name} {sizes}", "widths that are multiples of 16")
        return sizes[0], sizes[1]

    def bits(self, *spellings: str) -> int:
        if (bits := self.get(4, *spellings)) not in (4, 8):
            self.refusals.append(f"{bits}-bit weights are not supported, only 4-bit and 8-bit")
        return bits

    def refuse(self, what: str, only: str | None = None) -> None:
        self.refusals.append(f"{what} is not supported" + (f", only {only}" if only else ""))

    def ignore(self, *names: str) -> None:
        """Marks settings that cannot change a stored weight's value, such as those of the calibration."""
        self._read.update(names)

    def refuse_the_rest(self) -> None:
        """Refuses each unread setting, unless it is empty or switched off, or says who wrote the file."""
        for name, value in self.values.items():
            is_off = value is False or value in ("", [], {})
            if not (name in self._read or is_off or _PROVENANCE.fullmatch(name)):
                self.refusals.append(
                    f"the setting {name:.60} = {value!r:.60} is not supported, and could change the weights"
                )


def malformed(cause: str) -> CheckpointError:
    return CheckpointError(f"its quantization_config is malformed: {cause}")


def _flattened(setting: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple):
        raise malformed(f"{setting} must hold names of layers, not {value!r:.60}")
    return [name for each in value for name in _flattened(setting, each)]
