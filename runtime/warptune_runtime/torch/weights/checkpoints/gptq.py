"""GPTQ, as GPTQModel, AutoGPTQ and Optimum write it. Codes are packed along k, and zero points along n."""

from warptune_runtime.torch.weights.checkpoints import unpacking
from warptune_runtime.torch.weights.checkpoints.unpacking import Settings, Tensors, take, unpack
from warptune_runtime.torch.weights.matrix import QuantisedWeights


class Gptq:
    markers: tuple[str, ...] = ("qweight",)
    activations: str | None = None
    in_blocks = False

    def __init__(self, settings: Settings) -> None:
        self.format = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if settings.get("is_marlin_format"):
            self.format = "marlin"
        if self.format not in ("gptq", "gptq_v2"):
            raise ValueError(f"GPTQ's format {self.format} is not supported, only gptq and gptq_v2")
        for name in ("adapter", "rotation"):
            if settings.get(name):
                raise ValueError(f"GPTQ with {name} {settings[name]!r:.60} is not supported")
        rules = [settings, *filter(None, (settings.get("dynamic") or {}).values())]
        for rule in rules:
            unpacking.check_bits(rule.get("bits", 4))
        self.sizes = [unpacking.check_group(rule.get("group_size")) for rule in rules]

    def read(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        words, scales = take(tensors, "qweight", None, n).T, take(tensors, "scales", None, n).T
        bits, groups = unpacking.bits_of(words, k), scales.shape[1]
        zeros = take(tensors, "qzeros", groups, None)
        if self.format == "gptq":
            # One is taken from every code of a word at once, so a zero point of 0 borrows from the next.
            zeros = zeros + sum(1 << at for at in range(0, 8 * zeros.element_size(), bits))
        g_idx = take(tensors, "g_idx", k) if "g_idx" in tensors else None
        size = unpacking.group_size(k, groups, self.sizes)
        return unpacking.integers(bits, size, unpack(words, bits, k), scales, unpack(zeros, bits, n).T, g_idx)
