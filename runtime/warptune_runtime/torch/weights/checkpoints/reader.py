"""Reads one quantised matrix, after checking its tensors against its format. Faults are `ValueError`s."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from warptune_runtime.torch.weights.checkpoints.formats import FLOATS, Format, Spec, Tensors
from warptune_runtime.torch.weights.experts import Projection
from warptune_schemas.quantisable import GREATEST_FIXED_SCALE, LEAST_ROW_SCALE

OF_ACTIVATIONS = frozenset(
    f"{side}_{part}"
    for side in ("input", "output", "q", "k", "v")
    for part in ("scale", "zero_point", "global_scale")
) | {"kv_scale", "k_bias", "v_bias"}
"""The tensors that only quantised activations use."""


@dataclass(frozen=True)
class Reader:
    dtype: torch.dtype
    widens: bool
    """Whether activations stay in 16 bits even where a kernel could quantise them."""
    has_activations: bool
    """Whether the checkpoint quantises any activations, so that it may have scales for them."""

    def as_run(self, stored: Format) -> Format:
        """Returns the format without the quantised activations that will stay in 16 bits."""
        return stored if stored.runs_in_8_bits and not self.widens else replace(stored, activations=None)

    def read(self, stored: Format, tensors: Tensors, n: int, k: int, has_bias: bool) -> Projection:
        form = self.as_run(stored)
        specs = form.tensors(n, k) | {"bias": Spec(FLOATS, ((n,),), has_bias)}
        tensors = self._checked(_renamed(tensors, form.spellings), specs, n, k)
        bias = tensors.get("bias")
        if bias is not None and not bias.to(self.dtype).isfinite().all():
            raise ValueError(f"its bias is not finite in {self.dtype}")
        if not has_bias and bias is not None and not bias.any():
            bias = None  # AutoGPTQ gave every layer one.
        weights = form.decode(tensors, n, k)
        if form.in_rows:
            weights = weights._replace(in_rows=True, input_scale=_input_scale(form, tensors))
        return Projection(weights, bias)

    def _checked(self, tensors: Tensors, specs: Mapping[str, Spec], n: int, k: int) -> Tensors:
        for name, spec in specs.items():
            if name in tensors:
                spec.check(name, tensors[name])
            elif spec.is_required:
                raise ValueError(f"it has no {name}")
        for name in sorted(tensors.keys() - specs.keys()):
            if name == "weight_shape":
                if (shape := tensors[name].tolist()) != [n, k]:
                    raise ValueError(f"its weight_shape is {shape}, where the config implies {[n, k]}")
            elif name == "weight_zero_point" and not tensors[name].float().any():
                continue  # Some releases of llmcompressor write these for floating-point weights.
            elif not (self.has_activations and name in OF_ACTIVATIONS):
                raise ValueError(f"its {name} is not supported")
        return tensors


def _input_scale(form: Format, tensors: Tensors) -> torch.Tensor | None:
    if form.input_scale is None:
        return None
    if "input_zero_point" in tensors and tensors["input_zero_point"].float().any():
        raise ValueError("the config says that its input is symmetric, but it has an input_zero_point")
    scale = tensors[form.input_scale].float().reshape(1)
    if not LEAST_ROW_SCALE <= float(scale) <= GREATEST_FIXED_SCALE:
        raise ValueError(
            f"its {form.input_scale} is {float(scale):g}; widen_activations=True runs it without one"
        )
    return scale


def _renamed(tensors: Tensors, spellings: Mapping[str, str]) -> Tensors:
    renamed: Tensors = {}
    for name, tensor in tensors.items():
        if renamed.setdefault(usual := spellings.get(name, name), tensor) is not tensor:
            both = " and ".join(sorted(each for each in tensors if spellings.get(each, each) == usual))
            raise ValueError(f"it has both {both}")
    return renamed
