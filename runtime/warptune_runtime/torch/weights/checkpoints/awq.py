"""AWQ's `gemm` format. Codes and zero points are packed along n, the even ones of each eight first."""

from typing import Any

from warptune_runtime.torch.weights.checkpoints import unpacking
from warptune_runtime.torch.weights.checkpoints.unpacking import Settings, Tensors, take
from warptune_runtime.torch.weights.matrix import QuantisedWeights


class Awq:
    markers: tuple[str, ...] = ("qweight",)
    activations: str | None = None
    in_blocks = False

    def __init__(self, settings: Settings) -> None:
        for name in ("version", "format", "checkpoint_format"):
            if (version := str(settings.get(name) or "gemm").lower()) != "gemm":
                raise ValueError(f"AWQ's {name} {version} is not supported, only gemm")
        if settings.get("backend") == "llm-awq":
            raise ValueError("AWQ's backend llm-awq is not supported, only the gemm format")
        rules = [settings, *filter(None, (settings.get("dynamic") or {}).values())]
        for rule in rules:
            if (bits := rule.get("bits", rule.get("w_bit", 4))) != 4:
                raise ValueError(f"{bits}-bit AWQ is not supported, only 4-bit")
        self.sizes = [
            unpacking.check_group(rule.get("group_size", rule.get("q_group_size"))) for rule in rules
        ]

    def read(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        scales = take(tensors, "scales", None, n).T
        groups, words = scales.shape[1], -(-n // 8)
        codes, zeros = (
            _rows(take(tensors, "qweight", k, words), n),
            _rows(take(tensors, "qzeros", groups, words), n),
        )
        return unpacking.integers(4, unpacking.group_size(k, groups, self.sizes), codes, scales, zeros)


def _rows(words: Any, n: int) -> Any:
    codes = unpacking.unpack(words, 4, 8 * words.shape[1])
    return codes.reshape(len(words), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(words))[:n]
