"""compressed-tensors, as llmcompressor writes it."""

from dataclasses import dataclass

import torch

from warptune_runtime.torch.weights.checkpoints.codes import check_middle, integers, unpack
from warptune_runtime.torch.weights.checkpoints.formats import (
    FLOATS,
    FP4,
    Activations,
    Format,
    Fp4,
    Fp8,
    Spec,
    Tensors,
)
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme, rules_of
from warptune_runtime.torch.weights.checkpoints.settings import Settings
from warptune_runtime.torch.weights.matrix import FP8, QuantisedWeights

_LAYOUTS = (
    "mixed-precision", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
_STRATEGIES = {"tensor", "channel", "group", "block", "tensor_group"}
_OF_CALIBRATION = ("observer", "observer_kwargs", "zp_dtype")


@dataclass(frozen=True, kw_only=True)
class Integers(Format):
    """Signed codes in a byte each, or those codes plus half their range packed along k."""

    is_packed: bool

    def _weight_tensors(self, n: int, k: int) -> dict[str, Spec]:
        in_word, shapes, groups = 32 // self.bits, self.scale_shapes(n, k), self.grid(n, k)[1]
        specs = (
            {"weight_packed": Spec((torch.int32,), ((n, -(-k // in_word)),))}
            if self.is_packed
            else {"weight": Spec((torch.int8,), ((n, k),))}
        )
        # Later releases pack the zero points too, along n.
        zeros = (torch.int8, torch.int32), (*shapes, (-(-n // in_word), groups))
        return specs | {
            "weight_scale": Spec(FLOATS, shapes),
            "weight_zero_point": Spec(*zeros, self.weight_dtype.startswith("u")),
            "weight_g_idx": Spec((torch.int32, torch.int64), ((k,),), self.permutes and groups > 1),
        }

    def decode(self, tensors: Tensors, n: int, k: int) -> QuantisedWeights:
        if self.is_packed:
            codes = unpack(tensors["weight_packed"], self.bits, k)
        else:
            codes = self._unsigned(tensors["weight"])
        zeros = self._zeros(tensors["weight_zero_point"], n, k) if "weight_zero_point" in tensors else None
        if zeros is not None and self.weight_dtype.startswith("int"):
            check_middle(zeros, self.bits)
        g_idx = tensors.get("weight_g_idx")
        if g_idx is not None and bool((g_idx == -1).all()):
            g_idx = None  # It was never set.
        scales = self.by_row(tensors["weight_scale"], n, k)
        return integers(self.bits, self.group_in(k), codes, scales, zeros, g_idx)

    def _unsigned(self, values: torch.Tensor) -> torch.Tensor:
        return values.view(torch.uint8) + (1 << self.bits - 1)

    def _zeros(self, stored: torch.Tensor, n: int, k: int) -> torch.Tensor:
        if stored.dtype == torch.int8:
            Spec((torch.int8,), self.scale_shapes(n, k)).check("weight_zero_point", stored)
            return self._unsigned(self.by_row(stored, n, k))
        packed = -(-n * self.bits // 32), self.grid(n, k)[1]
        Spec((torch.int32,), (packed,)).check("weight_zero_point", stored)
        return unpack(stored.T, self.bits, n).T


def parse(settings: Settings) -> Scheme:
    settings.part(settings.mapping("sparsity_config")).choice("format", "dense")
    if settings.find(dict, "transform_config"):
        settings.refuse("a transform_config, as of SpinQuant or QuIP,")
    settings.ignore("quantization_status", "global_compression_ratio")
    layout = settings.choice("format", *_LAYOUTS)
    others = [_activations(settings, "kv_cache_scheme")]
    formats: dict[str, Format | None] = {}
    for group in map(settings.part, settings.mapping("config_groups").values()):
        found = _format(group, group.choice("format", *_LAYOUTS) if "format" in group.values else layout)
        formats |= dict.fromkeys(group.names("targets") or ["Linear"], found)
        others.append(_activations(group, "output_activations"))
        if found is None:
            others.append(_activations(group, "input_activations"))
        group.refuse_the_rest()
    # The maker prefers a name to a regular expression, and both to a class. It sorts each kind.
    default = formats.pop("Linear", None)
    labels = [each.label for each in others if each]
    return Scheme(default, rules_of(dict(sorted(formats.items()))), has_head=True, other_activations=labels)


def _format(group: Settings, layout: str) -> Format | None:
    if not (values := group.find(dict, "weights")):
        return None
    weights, inputs = group.part(values), _activations(group, "input_activations")
    bits, is_symmetric = weights.bits("num_bits"), weights.get(True, "symmetric")
    rows, size = _extent(weights)
    permutes = weights.find(object, "actorder") in ("group", "dynamic", True)
    has_exponents = weights.get("", "scale_dtype").endswith("uint8") or layout.startswith("mx")
    is_integer = weights.choice("type", "int", "float") == "int"
    weights.ignore(*_OF_CALIBRATION)
    weights.refuse_the_rest()
    if is_integer:
        is_packed = layout == "pack-quantized" or (layout == "mixed-precision" and not inputs)
        return Integers(
            weight_dtype=f"{'int' if is_symmetric else 'uint'}{bits}", group_rows=rows, group_size=size,
            permutes=permutes, activations=inputs, is_packed=is_packed,
        )  # fmt: skip
    if permutes or not is_symmetric:
        weights.refuse(f"a floating-point type with {'actorder' if permutes else 'zero points'}")
    if bits == 8:
        # Releases from before `scale_dtype` mark MXFP8 only by its groups.
        return Fp8(
            group_rows=rows, group_size=size, has_exponents=has_exponents or size == 32, activations=inputs
        )
    if size not in (16, 32) or rows != 1:
        weights.refuse(f"FP4 with group_size {size}", "NVFP4 and MXFP4")
    return Fp4(
        weight_dtype="nvfp4" if size == 16 else "mxfp4", group_size=size, codes="weight_packed",
        tensor_scale="weight_global_scale" if size == 16 else None, divides=True, activations=inputs,
    )  # fmt: skip


def _extent(weights: Settings) -> tuple[int | None, int | None]:
    """Returns the rows and the features that share a scale."""
    size, block = weights.group_size("group_size"), weights.block("block_structure")
    implied = (
        "block" if block else "group" if size else "channel" if "group_size" in weights.values else "tensor"
    )
    strategy = weights.choice("strategy", implied, *sorted(_STRATEGIES - {implied}))
    if strategy == "block" and block:
        return block
    return (None, None) if strategy == "tensor" else (1, None if strategy == "channel" else size)


def _activations(owner: Settings, side: str) -> Activations | None:
    if not (values := owner.find(dict, side)):
        return None
    how = owner.part(values)
    kind, bits, size = how.get("int", "type"), how.get(8, "num_bits"), how.get(0, "group_size")
    dtype = {"float8": FP8, "float4": FP4}.get(name := f"{kind}{bits}", name)
    dtype = dtype if how.get(True, "symmetric") else f"u{dtype}"
    # Only dynamic scales can be per token, and FP4's groups have a fixed scale too.
    is_by_token, label = how.get("", "strategy") == "token", f"{side} in {name}"
    is_fixed = not is_by_token and how.find(object, "dynamic") is not True
    scale = ("input_global_scale" if dtype == FP4 else "input_scale") if is_fixed else None
    if size > 0:
        return Activations(dtype, "group", size, scale, label)
    return Activations(dtype, "token" if is_by_token else "tensor", None, scale, label)
