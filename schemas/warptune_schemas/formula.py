"""Whole numbers that follow from the sizes of a call, such as the height of a convolution's output."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

Length: TypeAlias = Any
"""An int, or a `Formula` where the value is known only at the call."""

Functions = Mapping[str, Callable[[Any, Any], Any]]
FUNCTIONS: Functions = {"//": operator.floordiv, "min": min, "max": max}


@dataclass(frozen=True)
class _Applied:
    function: str
    left: Length
    right: Length

    def __str__(self) -> str:
        if self.function != "//":
            return f"{self.function}({self.left}, {self.right})"
        left, right = (text if text.isalnum() else f"({text})" for text in map(str, (self.left, self.right)))
        return f"({left} // {right})"


_Term = tuple[tuple[str | _Applied, ...], int]
"""Factors, of which each text names a size, and a coefficient."""


@dataclass(frozen=True)
class Formula:
    """A polynomial in the sizes and in their quotients. Arithmetic returns an int where the sizes cancel.

    It has no order and no remainder, so code cannot depend on one call's sizes by accident.
    Neither side of `//` may be negative at any call, because C and Python would round differently.
    """

    terms: tuple[_Term, ...]

    @classmethod
    def of(cls, size: str) -> "Formula":
        return cls((((size,), 1),))

    @cached_property
    def divisor(self) -> int:
        """What divides its value at every call."""
        return math.gcd(*(coefficient for _, coefficient in self.terms))

    @property
    def constant(self) -> int:
        """The term that has no size in it."""
        return dict(self.terms).get((), 0)

    def __add__(self, other: Length) -> Length:
        return _sum((*self.terms, *_terms(other))) if isinstance(other, int | Formula) else NotImplemented

    def __mul__(self, other: Length) -> Length:
        if not isinstance(other, int | Formula):
            return NotImplemented
        return _sum(((*f, *g), a * b) for f, a in self.terms for g, b in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Length) -> Length:
        return self + other * -1

    def __rsub__(self, other: Length) -> Length:
        return self * -1 + other

    def __floordiv__(self, other: Length) -> Length:
        if isinstance(other, int) and not any(each % other for factors, each in self.terms if factors):
            return _sum((factors, each // other) for factors, each in self.terms)
        return _applied("//", self, other)

    def __rfloordiv__(self, other: Length) -> Length:
        return _applied("//", other, self)

    def __str__(self) -> str:
        products = (
            " * ".join([str(each)] * (each != 1 or not factors) + list(map(str, factors)))
            for factors, each in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")


def _terms(value: Length) -> tuple[_Term, ...]:
    return value.terms if isinstance(value, Formula) else (((), value),)


def _sum(terms: Iterable[_Term]) -> Length:
    """In one order, so that equal polynomials compare equal."""
    totals = Counter[tuple[str | _Applied, ...]]()
    for factors, coefficient in terms:
        totals[tuple(sorted(factors, key=str))] += coefficient
    kept = [term for term in totals.items() if term[1]]
    kept.sort(key=lambda term: (-len(term[0]), list(map(str, term[0]))))
    return Formula(tuple(kept)) if kept and kept[0][0] else totals[()]


def _applied(function: str, left: Length, right: Length) -> Length:
    if isinstance(left, int) and isinstance(right, int):
        return FUNCTIONS[function](left, right)
    return Formula((((_Applied(function, left, right),), 1),))


def minimum(left: Length, right: Length) -> Length:
    return _applied("min", left, right)


def maximum(left: Length, right: Length) -> Length:
    return _applied("max", left, right)


def divisor(value: Length) -> int:
    """What divides the value at every call. For an int, that is itself."""
    return value.divisor if isinstance(value, Formula) else int(value)


def evaluate(value: Length, sizes: Mapping[str, Any], functions: Functions = FUNCTIONS) -> Any:
    """The value at these sizes. They may be arrays or a compiler's expressions, with `functions` to suit."""
    if not isinstance(value, Formula):
        return value

    def factor(each: str | _Applied) -> Any:
        if isinstance(each, str):
            return sizes[each]
        return functions[each.function](
            *(evaluate(side, sizes, functions) for side in (each.left, each.right))
        )

    return sum(math.prod(map(factor, factors), start=coefficient) for factors, coefficient in value.terms)
