"""Workloads in which several fields may be ranges at once."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from warptune_schemas.fields import MAX_EXTENT
from warptune_schemas.formula import Formula, Length
from warptune_schemas.operation import Operation, Range, lower_names

_MOST_TRIED = 256
"""Values of one field, in the search for a call of some size."""


class SeveralSizes(Operation):
    """A call's size is the product of the `size_fields`, and buckets divide the range of that product.

    Shapes and kernels are written in formulas of the fields. A kernel is timed and checked as the
    workloads of fixed sizes that `at` and `samples` return, so references and vendors see no formula.
    """

    size: Annotated[Range | None, BeforeValidator(lower_names)] = None

    range_fields: ClassVar[tuple[str, ...]]
    """The fields that may be ranges."""

    @model_validator(mode="after")
    def _size_is_possible(self) -> Self:
        if self.size and len(self.size_fields) < 2:
            raise ValueError(
                "size limits the product of several ranges, and this workload has no such ranges"
            )
        if len(self.size_fields) > 1:
            least, most = self._products()
            if self.size and (self.size.max < least or self.size.min > most):
                raise ValueError(f"size must overlap {least}..{most}, the range of {self.size_name}")
            if most > MAX_EXTENT and not self.size:
                raise ValueError(f"{self.size_name} could exceed {MAX_EXTENT}; limit it with size")
            if self.size:
                object.__setattr__(self, "size", self._limited(self.size.min, self.size.max))
        return self

    @classmethod
    def fields_with_ranges(cls) -> tuple[str, ...]:
        return *cls.range_fields, "size"

    @property
    def ranges(self) -> dict[str, Range]:
        return {name: value for name in self.range_fields if isinstance(value := getattr(self, name), Range)}

    @property
    def has_formulas(self) -> bool:
        return bool(self.ranges)

    @property
    def size_fields(self) -> tuple[str, ...]:
        """An op may leave out a range that hardly changes which schedule is best, but not all of them."""
        return tuple(self.ranges)

    def length(self, name: str) -> Length:
        """A field as it stands in shapes and kernels."""
        value = getattr(self, name)
        return Formula.of(name) if isinstance(value, Range) else value

    def _products(self) -> tuple[int, int]:
        counted = [getattr(self, name) for name in self.size_fields]
        return math.prod(each.min for each in counted), math.prod(each.max for each in counted)

    def _limited(self, low: int, high: int) -> Range | None:
        least, most = self._products()
        return None if low <= least and high >= most else Range(min=max(low, least), max=min(high, most))

    @property
    def span(self) -> Range | None:
        if len(names := self.size_fields) < 2:
            return getattr(self, names[0]) if names else None
        least, most = self._products()
        return self.size or Range(min=least, max=most)

    @property
    def max_size(self) -> int:
        return span.max if (span := self.span) else int(getattr(self, self.dynamic_field))

    def with_span(self, low: int, high: int) -> Self:
        if not self.has_formulas:
            return super().with_span(low, high)
        if len(names := self.size_fields) > 1:
            return self.model_copy(update={"size": self._limited(low, high)})
        # A convolution has a least width at which its filter fits.
        return self._with({names[0]: Range(min=max(low, self.least(names[0])), max=high)})

    def up_to(self, size: int) -> Self:
        if not self.has_formulas:
            return super().up_to(size)
        least = {name: self.least(name) for name in self.size_fields}
        size = max(size, smallest := math.prod(least.values()))
        ranges = {name: Range(min=low, max=size * low // smallest) for name, low in least.items()}
        return self._with({**ranges, "size": None}).with_span(1, size)

    def for_any_size(self) -> Self:
        """What the workloads have in common that differ only in their ranges."""
        return self.up_to(1)

    def least(self, name: str) -> int:
        """The least value that a field could have, given the fixed ones."""
        return 1

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        return self._with({**sizes, "size": None})

    def _with(self, sizes: Mapping[str, int | Range | None]) -> Self:
        """An op overrides this if some of its `range_fields` follow from the fields that it stores."""
        return self.model_copy(update=sizes)

    def size_of(self, other: Operation) -> int:
        fixed = [getattr(other, name) for name in self.size_fields if name not in other.ranges]
        return math.prod(fixed, start=other.span.max if other.span else 1)

    def holds(self, other: Operation) -> bool:
        if not self.has_formulas or not isinstance(other, type(self)):
            return super().holds(other)
        assert self.span
        own, ones = self.ranges, dict.fromkeys(self.ranges, 1)
        if other.with_sizes(ones) != self.with_sizes(ones):
            return False
        theirs = {name: Range(min=(at := getattr(other, name)), max=at) for name in own.keys() - other.ranges}
        theirs |= other.ranges
        within = all(
            each.min <= theirs[name].min and theirs[name].max <= each.max for name, each in own.items()
        )
        return within and self.size_of(other) <= self.span.max

    def sizes_at(self, size: int) -> dict[str, int]:
        """The usual call of at most this size. A range that does not count is at its largest."""
        if not (ranges := self.ranges):
            return {}
        counted = _usual(tuple(ranges[name] for name in self.size_fields), size)
        return {name: each.max for name, each in ranges.items()} | dict(
            zip(self.size_fields, counted, strict=True)
        )

    def at(self, size: int) -> Self:
        return self.with_sizes(self.sizes_at(size)) if self.has_formulas else super().at(size)

    def samples(self, buckets: Sequence[tuple[int, int]]) -> list[Self]:
        ranges, names, calls = self.ranges, self.size_fields, []
        for turn, (low, high) in enumerate(buckets):
            # Each field takes its turn at being the smallest.
            order = names[turn % len(names) :] + names[: turn % len(names)]
            counted = [ranges[name] for name in order]
            windows = (_calls(counted, low, top, is_even=False) for top in (min(high, low + low // 8), high))
            others = {name: min(each.max, each.min + 37 * turn) for name, each in ranges.items()}
            for found in itertools.islice(itertools.chain(*windows), 1):
                calls.append(others | dict(zip(order, found, strict=True)))
            calls.append(self.sizes_at(high))
        return list(dict.fromkeys(map(self.with_sizes, calls)))


@lru_cache(maxsize=4096)
def _usual(ranges: tuple[Range, ...], size: int) -> tuple[int, ...]:
    windows = (_calls(ranges, size - size // part, size, is_even=True) for part in (64, 16, 4, 1))
    return next(itertools.chain(*windows), tuple(each.min for each in ranges))


def _calls(ranges: Sequence[Range], low: int, high: int, is_even: bool) -> Iterator[tuple[int, ...]]:
    """Values whose product is from `low` to `high`.

    If `is_even`, the last two are about equal, and any before them are smaller. They are odd if they can be,
    so that no tile gains by fitting them exactly. Otherwise each is as small as those after it allow.
    """
    first, *rest = ranges
    least = max(first.min, -(-low // math.prod(each.max for each in rest)))
    most = min(first.max, high // math.prod(each.min for each in rest))
    if not rest:
        if least <= most:
            yield (most if is_even else least,)
        return
    even_share = round(high ** (1 / (2 if len(rest) == 1 else len(rest) + 2)))
    wanted = min(max(even_share, least), most) if is_even else least
    values = list(range(max(least, wanted - _MOST_TRIED), min(most, wanted + _MOST_TRIED) + 1))
    values.sort(key=lambda value: abs(value - wanted) + wanted // 4 * (is_even and value % 2 == 0))
    for value in values[:_MOST_TRIED]:
        for others in _calls(rest, -(-low // value), high // value, is_even):
            yield value, *others
