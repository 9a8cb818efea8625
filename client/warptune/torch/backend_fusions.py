"""Tunes the kernels with which the backend fuses norms, rotary embeddings and FP8 quantising, for a pack."""

from torch import fx

from warptune.torch.tuner import TunerSource
from warptune_runtime.torch.dispatch.report import Decision
from warptune_runtime.torch.dispatch.source import Choice
from warptune_runtime.torch.dispatch.table import KernelTable
from warptune_runtime.torch.ops.attention import AttentionKey
from warptune_runtime.torch.passes.match import Resolver
from warptune_runtime.torch.passes.pipeline import choose_fusions, survey_layers
from warptune_runtime.torch.passes.variants import Variants


class BackendFusions:
    """Chooses as the backend does, from kernels for each graph's own sizes.

    A pack's user takes every fusion that it holds, so `choices` has only those that paid.
    """

    def __init__(self, tuner: TunerSource) -> None:
        candidates = TunerSource(tuner.options, tuner.target, tuner.name)
        candidates.failures = tuner.failures
        self._min_speedup, self._resolver = tuner.options.min_speedup, Resolver(KernelTable([candidates]))
        self.choices: list[Choice] = []
        self.decisions: dict[Decision, None] = {}
        """On the layers for which a fusion was weighed."""

    def tune(self, graph: fx.Graph) -> None:
        layers, survey = survey_layers(graph, self._resolver, is_exact=True)
        # Real calls have other lengths than the examples, and attention takes part in no fusion.
        survey.drop(AttentionKey)
        table = self._resolver.table
        plain, variants = table.fetch(survey), Variants(table, self._min_speedup)
        choose_fusions(graph, layers.matches, self._resolver, variants)
        self.decisions |= dict.fromkeys(each for each in variants.amend(plain) if each not in plain)
        self.choices += variants.choices
