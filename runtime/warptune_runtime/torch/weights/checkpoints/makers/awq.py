"""AWQ's `gemm` format, as AutoAWQ, GPTQModel and AutoRound write it."""

from dataclasses import dataclass

import torch

from warptune_runtime.torch.weights.checkpoints.codes import check_middle, integers, unpack
from warptune_runtime.torch.weights.checkpoints.formats import FLOATS, Format, Spec, Tensors
from warptune_runtime.torch.weights.checkpoints.makers import gptqmodel
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_runtime.torch.weights.checkpoints.settings import Settings
from warptune_runtime.torch.weights.matrix import QuantisedWeights


@dataclass(frozen=True, kw_only=True)
class Awq(Format):
    """Codes and zero points are packed along n, the even ones of each eight first."""

    def _weight_tensors(self, n: int, k: int) -> dict[str, Spec]:
        groups, words = self.grid(n, k)[1], -(-n // 8)
        return {
            "qweight": Spec((torch.int32,), ((k, words),)),
            "scales": Spec(FLOATS, ((groups, n),)),
            "qzeros": Spec((torch.int32,), ((groups, words),)),
        }

    def decode(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        codes, zeros = _rows(tensors["qweight"], n), _rows(tensors["qzeros"], n)
        if self.weight_dtype == "int4":
            check_middle(zeros, 4)
        return integers(4, self.group_in(k), codes, tensors["scales"].T, zeros)


def _rows(words: torch.Tensor, n: int) -> torch.Tensor:
    codes = unpack(words, 4, 8 * words.shape[1])
    return codes.reshape(len(words), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(words))[:n]


def parse(settings: Settings) -> Scheme:
    return gptqmodel.scheme_with_rules(settings, _format)


def _format(settings: Settings) -> Format:
    for name in ("version", "format", "checkpoint_format"):
        settings.choice(name, "gemm")
    if settings.get("", "backend") == "llm-awq":
        settings.refuse("AWQ's backend llm-awq", "the gemm format")
    settings.choice("pack_dtype", "int32")
    gptqmodel.check_weight_only_integers(settings)
    # transformers writes GPTQ's defaults for these into an AWQ config, where they mean nothing.
    settings.ignore("sym", "desc_act")
    return awq_format(settings, is_symmetric=not settings.get(True, "zero_point"))


def awq_format(settings: Settings, is_symmetric: bool) -> Format:
    if (bits := settings.get(4, "bits", "w_bit")) != 4:
        settings.refuse(f"{bits}-bit AWQ", "4-bit")
    size = settings.group_size("group_size", "q_group_size")
    return Awq(weight_dtype=f"{'int' if is_symmetric else 'uint'}{bits}", group_size=size)
