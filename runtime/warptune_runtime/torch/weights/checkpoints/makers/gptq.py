"""GPTQ, as GPTQModel, AutoGPTQ, Optimum and AutoRound write it."""

from dataclasses import dataclass

import torch

from warptune_runtime.torch.weights.checkpoints.codes import check_middle, integers, unpack
from warptune_runtime.torch.weights.checkpoints.formats import FLOATS, Format, Spec, Tensors
from warptune_runtime.torch.weights.checkpoints.makers import gptqmodel
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_runtime.torch.weights.checkpoints.settings import Settings
from warptune_runtime.torch.weights.matrix import QuantisedWeights

_WORDS = {"int32": torch.int32, "int8": torch.int8, "int16": torch.int16, "int64": torch.int64}


@dataclass(frozen=True, kw_only=True)
class Gptq(Format):
    """Codes are packed along k, and zero points along n."""

    word: torch.dtype = torch.int32
    is_first_format: bool = True
    """The first format stores each zero point less one."""
    is_from_gptqmodel: bool = False

    def _weight_tensors(self, n: int, k: int) -> dict[str, Spec]:
        groups, in_word = self.grid(n, k)[1], 8 * self.word.itemsize // self.bits
        return {
            "qweight": Spec((self.word,), ((-(-k // in_word), n),)),
            "scales": Spec(FLOATS, ((groups, n),)),
            "qzeros": Spec((self.word,), ((groups, -(-n // in_word)),)),
            "g_idx": Spec((torch.int32, torch.int64), ((k,),), self.permutes and groups > 1),
        }

    def decode(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        codes, zeros = unpack(tensors["qweight"].T, self.bits, k), self._zeros(tensors["qzeros"], n).T
        if self.weight_dtype.startswith("int"):
            check_middle(zeros, self.bits)
        return integers(self.bits, self.group_in(k), codes, tensors["scales"].T, zeros, tensors.get("g_idx"))

    def _zeros(self, words: torch.Tensor, n: int) -> torch.Tensor:
        if not self.is_first_format:
            return unpack(words, self.bits, n)
        # GPTQModel subtracts from a whole word at once, so a zero point of 0 borrows from the next one.
        ones = sum(1 << at for at in range(0, 8 * self.word.itemsize, self.bits))
        zeros = unpack(words + ones, self.bits, n)
        # Other makers wrap around, borrow, or overwrite the rest of the word, and no file says which.
        wrapped = (unpack(words, self.bits, n) + 1) & (2**self.bits - 1)
        if not self.is_from_gptqmodel and not torch.equal(zeros, wrapped):
            raise ValueError(
                "it has a zero point of 0, which each maker stores differently in GPTQ's first format; "
                "only GPTQModel's files and the format gptq_v2 can be read with one"
            )
        return zeros


def parse(settings: Settings) -> Scheme:
    return gptqmodel.scheme_with_rules(settings, _format)


def _format(settings: Settings) -> Format:
    layout = settings.get("gptq", "checkpoint_format", "format").lower()
    if (version := str(settings.values.get("version", "")).lower())[:1].isalpha():
        layout = version  # GPTQModel reads this as another name for the format.
    if settings.get(False, "is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        settings.refuse(f"GPTQ's format {layout:.40}", "gptq and gptq_v2")
    gptqmodel.check_weight_only_integers(settings)
    is_sorted, is_static = settings.get(False, "desc_act"), settings.get(False, "static_groups")
    makers = settings.part(settings.mapping("meta")).names("quantizer")
    return Gptq(
        weight_dtype=f"{'int' if settings.get(True, 'sym') else 'uint'}{settings.bits('bits', 'wbits')}",
        group_size=settings.group_size("group_size"),
        permutes=is_sorted and not is_static,
        word=_WORDS.get(settings.choice("pack_dtype", *_WORDS), torch.int32),
        is_first_format=layout == "gptq",
        is_from_gptqmodel=any(maker.lower().startswith("gptqmodel") for maker in makers),
    )
