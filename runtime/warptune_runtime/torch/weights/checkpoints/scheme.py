"""The parsed form of a `quantization_config`: which layers are quantised, and the format of each."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from warptune_runtime.torch.weights.checkpoints.formats import FP4, Format
from warptune_runtime.torch.weights.checkpoints.settings import malformed
from warptune_runtime.torch.weights.matrix import FP8

_SUBMODEL = re.compile(r"\b(\w+_)?model\.")


class Patterns:
    """Layers, as quantisers name them: by `re:` and a regular expression, a wildcard, or part of a path."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._paths: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        for pattern in patterns:
            try:
                if pattern.startswith("re:"):
                    self._expressions.append(re.compile(pattern.removeprefix("re:")))
                elif set(pattern) & set("*?["):
                    wildcard = fnmatch.translate(pattern.strip(".")).removesuffix(r"\Z").removesuffix(r"\z")
                    self._expressions.append(re.compile(rf"(.*\.)?{wildcard}(\.|$)"))
                else:
                    self._paths.add(pattern.strip("."))
            except re.error as error:
                raise malformed(f"{pattern!r:.60} is no regular expression: {error}") from None
        # A checkpoint may nest its submodels in another order than the model does.
        self._bare_paths = {_SUBMODEL.sub("", path) for path in self._paths}

    def match(self, names: Sequence[str]) -> bool:
        """Whether a pattern matches any of one layer's names."""
        return any(map(self._matches, names))

    def _matches(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return (
            not self._paths.isdisjoint(runs)
            or _SUBMODEL.sub("", name) in self._bare_paths
            or any(expression.match(name) for expression in self._expressions)
        )


Rule = tuple[Patterns, Format | None]
"""A format of None leaves the layers as they are."""


def rules_of(formats: Mapping[str, Format | None]) -> list[Rule]:
    """Takes a format for each pattern. Paths come before regular expressions, which keep their order."""
    paths: dict[Format | None, list[str]] = defaultdict(list)
    for pattern, each in formats.items():
        if not pattern.startswith("re:"):
            paths[each].append(pattern)
    expressions = [(Patterns([name]), each) for name, each in formats.items() if name.startswith("re:")]
    return [(Patterns(names), each) for each, names in paths.items()] + expressions


@dataclass
class Scheme:
    default: Format | None
    """The format of the layers that no rule matches."""
    rules: list[Rule] = field(default_factory=list)
    """The first that matches a layer applies."""
    default_of_experts: Format | None = None
    """If it differs from `default`."""
    left_out: list[str] = field(default_factory=list)
    chosen: list[list[str]] = field(default_factory=list)
    """Apart from the head, a quantised layer matches a pattern in each of these lists."""
    has_head: bool = False
    """Whether the head is quantised like any other layer."""
    other_activations: list[str] = field(default_factory=list)
    """What it quantises as it runs, apart from the layers' inputs."""
    optional_activations: list[str] = field(default_factory=list)
    """What the maker leaves to the server to quantise or not."""
    prefers_bfloat16: bool = False
    """Such checkpoints often name no dtype, and their models overflow float16."""
    refusals: list[str] = field(default_factory=list)
    """Why the checkpoint cannot be loaded. It can still be listed."""
    unread_method: str | None = None
    """Set if the method is unknown, so that nothing is known of any layer."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The `quantization_config` itself."""

    def format_of(self, names: Sequence[str], is_expert: bool = False) -> Format | None:
        """Returns the format that a layer with these names has, if it is quantised at all."""
        for patterns, each in self.rules:
            if patterns.match(names):
                return each
        return self.default_of_experts or self.default if is_expert else self.default

    def leaves_out(self, names: Sequence[str], is_head: bool) -> bool:
        """Whether the config says that a layer is plain. The loader asks the files instead."""
        left_out, chosen = self._filters
        is_chosen = self.has_head if is_head else all(each.match(names) for each in chosen)
        return not is_chosen or left_out.match(names)

    @cached_property
    def _filters(self) -> tuple[Patterns, list[Patterns]]:
        return Patterns(self.left_out), [Patterns(each) for each in self.chosen if each]

    @property
    def formats(self) -> list[Format]:
        found = (self.default, self.default_of_experts, *(each for _, each in self.rules))
        return [each for each in found if each]

    @property
    def has_activations(self) -> bool:
        is_any_run = any(each.runs_in_8_bits for each in self.formats)
        return is_any_run or bool(self.activations or self.always_widened)

    @property
    def multiplies_in_fp8(self) -> bool:
        return any(each.runs_in_8_bits and each.weight_dtype == FP8 for each in self.formats)

    @property
    def activations(self) -> str | None:
        """What the checkpoint quantises as it runs and no kernel does. It needs `widen_activations`."""
        inputs = (each.activations for each in self.formats if not each.runs_in_8_bits)
        labels = {each.label for each in inputs if each and each.dtype != FP4}
        return " and ".join(sorted(labels.union(self.other_activations))) or None

    @property
    def always_widened(self) -> str | None:
        """What the checkpoint quantises as it runs, and stays in 16 bits with only a warning."""
        inputs = (each.activations for each in self.formats)
        labels = {each.label for each in inputs if each and each.dtype == FP4}
        return " and ".join(sorted(labels.union(self.optional_activations))) or None
