"""Linear layers: one or several of the same input, with plain or quantised weights."""

import json
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from warptune_runtime.torch import private
from warptune_runtime.torch.ops.base import (
    MISMATCHED,
    Call,
    NoPlanError,
    Plan,
    Rival,
    Runner,
    autocast,
    autocast_bias,
    check_operands,
    fixed,
    is_vector,
    workload_dtype,
    workload_of,
)
from warptune_runtime.torch.ops.epilogue import GATES, NO_EPILOGUE, Epilogue, EpilogueKey
from warptune_schemas.quantisable import LARGEST_CODE, LEAST_ROW_SCALE
from warptune_schemas.weights import UNIT_ROWS
from warptune_schemas.workload import Matmul

_NOT_JOINABLE = "its layers differ in dtype or shape, so no one kernel computes them"


class Linear(NamedTuple):
    """`x @ weight.T + bias` for each weight, side by side; then a gate or an epilogue."""

    x: Tensor
    weights: tuple[Tensor, ...]
    biases: tuple[Tensor | None, ...]
    is_kn: bool = False
    """Whether the product is `x @ weight` instead."""
    epilogue: Epilogue = NO_EPILOGUE
    gate: str | None = None
    """If set, the first half of the columns gates the second."""
    formats: tuple[str, ...] = ()
    """For each weight, if they are quantised, the fields of its own workload but m, as JSON."""
    scales: tuple[Tensor, ...] = ()
    """The operands that each quantised weight has between itself and its bias."""
    originals: tuple[Tensor, ...] = ()
    """The tensors of torchao's from which the weights come, and which PyTorch can multiply."""

    @property
    def is_required(self) -> bool:
        return bool(self.formats) and not self.originals

    def tensors(self) -> Sequence[Tensor | None]:
        if (epilogue := self.epilogue) is NO_EPILOGUE:
            return self.x, *self.weights, *self.biases
        return self.x, *self.weights, *self.biases, *epilogue.norm, epilogue.addend

    def signature(self) -> Hashable:
        x, weights, biases, is_kn, epilogue, gate, formats, _, originals = self
        weight = weights[0]
        return (
            x.shape, x.dtype, x.device, weight.shape, weight.stride(), biases[0] is None, is_kn, gate,
            formats, not originals, epilogue is NO_EPILOGUE or epilogue.signature(),
            len(weights) == 1 or tuple([(each.shape, bias is None) for each, bias in zip(weights, biases)]),  # noqa: B905
        )  # fmt: skip

    def autocast(self) -> "Linear":
        if self.formats:
            return self
        weights, biases = tuple(map(autocast, self.weights)), tuple(map(autocast_bias, self.biases))
        return self._replace(x=autocast(self.x), weights=weights, biases=biases)

    def plans(self) -> Sequence[Plan]:
        x, epilogue = self.x, self.epilogue
        if x.dim() == 0:
            raise NoPlanError(MISMATCHED)
        parts, fields = self._quantised_fields() if self.formats else self._plain_fields()
        if x.shape[-1] != fields["k"]:
            raise NoPlanError(MISMATCHED)
        if epilogue.norm and fields.get("quantise_from"):
            raise NoPlanError("a kernel of 8 bits cannot read a normalisation's statistics in 16 bits")
        n, steps, has_bias = sum(parts), fields["epilogue"], tuple(each is not None for each in self.biases)
        shape = (*x.shape[:-1], n // 2 if self.gate else n)
        if len(parts) > 1 or self.gate:
            _check_joinable(self, parts, fields)
        adds_bias = not (steps or self.formats or epilogue.norm) and is_vector(epilogue.addend, n, x)
        if adds_bias:
            steps, epilogue = ["bias"], epilogue._replace(addend=None)
        steps = [*steps, *filter(None, [self.gate]), *epilogue.steps(shape, x.dim() - 1, x)]
        workload = workload_of(
            **fields | {"m": 1, "n": n, "parts": parts * (len(parts) > 1), "epilogue": steps}
        )
        key = LinearKey(
            workload, self.is_required, epilogue.fixed_epsilon(), has_bias * (len(set(has_bias)) > 1)
        )
        transposes = self.is_kn != (fields.get("b_layout") == "kn")
        return [LinearPlan(key, math.prod(x.shape[:-1]), shape, transposes, adds_bias)]

    def _plain_fields(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        if any(weight.dim() != 2 for weight in self.weights):
            raise NoPlanError(MISMATCHED)
        parts, depths = zip(
            *(fixed(each.shape)[:: -1 if self.is_kn else 1] for each in self.weights), strict=True
        )
        for weight, bias, n in zip(self.weights, self.biases, parts, strict=True):
            check_operands(self.x, weight, bias, n)
        if len(set(depths)) > 1:
            raise NoPlanError(MISMATCHED)
        # A transposed view, as in `x @ weight.T`, is read as the matrix that it views.
        return parts, {
            "op": "matmul", "k": depths[0], "dtype": workload_dtype(self.x),
            "b_layout": "kn" if self.is_kn != is_transposed(self.weights[0]) else "nk",
            "epilogue": ["bias"] * any(bias is not None for bias in self.biases),
        }  # fmt: skip

    def _quantised_fields(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        first, *others = formats = [json.loads(each) for each in self.formats]
        # A kernel takes one set of scales, and only those with a value for each column can be concatenated.
        can_join = not self.scales or (len(self.scales) == len(formats) and "scale" in first["epilogue"])
        if others and (not can_join or any(each | {"n": first["n"]} != first for each in others)):
            raise NoPlanError(_NOT_JOINABLE)
        return tuple(each["n"] for each in formats), first

    def unfused(self) -> Sequence[Call]:
        alone = self._replace(epilogue=NO_EPILOGUE, gate=None)
        if len(self.weights) == 1:
            return [alone]
        own = ("weights", "biases", "formats", "scales", "originals")
        return [
            alone._replace(**{name: getattr(self, name)[at : at + 1] for name in own})
            for at in range(len(self.weights))
        ]

    def on_pytorch(self) -> Tensor:
        x, weights = self.x, self.originals or self.weights
        if self.is_kn and self.biases[0] is None:
            return self.epilogue.on_pytorch(x @ weights[0])
        if self.is_kn:
            # For a strided batch, `linear` would round before it adds the bias, which `addmm` does not.
            dense = x if x.dim() == 2 else x.contiguous()
            return self.epilogue.on_pytorch(functional.linear(dense, weights[0].t(), self.biases[0]))
        parts = [functional.linear(x, *pair) for pair in zip(weights, self.biases, strict=True)]
        if self.gate:
            return GATES[self.gate](*(parts if len(parts) > 1 else parts[0].chunk(2, dim=-1)))
        return self.epilogue.on_pytorch(torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0])


def is_transposed(weight: Tensor) -> bool:
    return not weight.is_contiguous() and weight.stride(0) == 1


def _check_joinable(call: Linear, parts: Sequence[int], fields: dict[str, Any]) -> None:
    is_aligned = min(parts) > 0 and math.gcd(*parts, sum(parts) // 2 if call.gate else 0) % UNIT_ROWS == 0
    is_dense = not call.is_kn and all(weight.is_contiguous() for weight in call.weights)
    if not (is_aligned and is_dense) or fields["dtype"] == "tfloat32":
        raise NoPlanError(_NOT_JOINABLE)


@dataclass(frozen=True)
class LinearKey(EpilogueKey):
    """Its inputs are x, each weight, any scales, each bias that there is, and the epilogue's operands."""

    workload: Matmul
    has_bias: tuple[bool, ...] = ()
    """For each part, if only some have a bias."""

    def trusts_vendor_time(self, is_faster: bool) -> bool:
        """The vendor's time is for one joined weight, which PyTorch would not have."""
        return is_faster or not (self.workload.parts or self.workload.gated)

    def constants(self, device: torch.device) -> Tensor | None:
        if not self.has_bias:
            return super().constants(device)
        return torch.zeros(max(self.workload.parts), dtype=getattr(torch, self.workload.dtype), device=device)

    def kernel_inputs(self, inputs: Sequence[Tensor], constants: Tensor | None) -> Sequence[Tensor]:
        if constants is None or not self.has_bias:
            return super().kernel_inputs(inputs, constants)
        biases = zip(self._biases(inputs), self.workload.parts, strict=True)
        return [
            *inputs[: 1 + len(self.has_bias)],
            *[constants[:n] if bias is None else bias for bias, n in biases],
        ]

    def _biases(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        count = len(self.workload.parts) or 1
        given = iter(inputs[1 + count :])
        return [
            next(given) if has else None for has in self.has_bias or ["bias" in self.workload.steps] * count
        ]

    def flatten(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        rows = (0, len(inputs) - 1) if "residual" in self.workload.steps else (0,)
        return [each.reshape(-1, each.shape[-1]) if at in rows else each for at, each in enumerate(inputs)]

    def sample_inputs(self, size: int, device: torch.device) -> list[Tensor]:
        inputs, count = super().sample_inputs(size, device), 1 + len(self.has_bias)
        return [
            each
            for at, each in enumerate(inputs)
            if not self.has_bias or at < count or self.has_bias[at - count]
        ]

    def fallback(self, inputs: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
        if self.workload.quantise_from:
            result = self._in_8_bits(inputs)
            return result if out is None else out.copy_(result)
        workload, (x, *rest), biases = self.workload, inputs, self._biases(inputs)
        weights = [each.t() if workload.b_layout == "kn" else each for each in rest[: len(biases)]]
        if workload.steps in ((), ("bias",), ("residual",)):
            # These need no second pass over the result.
            out = x.new_empty(len(x), workload.n) if out is None else out
            addends = inputs[-1:] if "residual" in workload.steps else biases
            columns = out.split(list(workload.parts), dim=1) if workload.parts else [out]
            for weight, addend, part in zip(weights, addends, columns, strict=True):
                torch.mm(x, weight.t(), out=part) if addend is None else torch.addmm(
                    addend, x, weight.t(), out=part
                )
            return out
        gate = workload.steps[-1] if workload.gated else None
        result = Linear(x, tuple(weights), tuple(biases), False, self.epilogue_of(inputs), gate).on_pytorch()
        return result if out is None else out.copy_(result)

    def _in_8_bits(self, inputs: Sequence[Tensor]) -> Tensor:
        """For torchao's layers, at a size that a graph's kernel does not serve. bfloat16 holds every code."""
        workload, count = self.workload, len(self.workload.parts) or 1
        x, weights, (scales, *rest) = inputs[0], inputs[1 : 1 + count], inputs[1 + count :]
        largest = x.float().abs().amax(-1, keepdim=True)
        row_scales = (largest / LARGEST_CODE[workload.dtype]).clamp(min=LEAST_ROW_SCALE)
        codes = x / row_scales
        codes = (codes.round() if workload.dtype == "int8" else codes.to(weights[0].dtype)).bfloat16()
        out = torch.cat([codes @ each.bfloat16().T for each in weights], dim=1) * row_scales * scales
        if "bias" in workload.steps:
            out += torch.cat(rest[:count])
        if workload.gated:
            return GATES[workload.steps[-1]](*out.chunk(2, dim=-1)).to(x.dtype)
        return self.epilogue_of(inputs).on_pytorch(out).to(x.dtype)


@dataclass
class LinearPlan(Plan):
    transposes_weight: bool
    adds_bias: bool
    """Whether the epilogue's addend is a vector, which the kernel takes as its bias."""

    def run(self, call: Linear, runner: Runner) -> Tensor:  # type: ignore[override]
        x, weights, biases, _, epilogue, _, _, scales, originals = call
        if scales and len(weights) > 1:
            scales = (torch.cat(scales),)
        if originals and scales:
            # A kernel of 8 bits adds its bias in float32.
            biases = tuple(None if each is None else each.float() for each in biases)
        inputs = [runner.rows(x), *([weights[0].t()] if self.transposes_weight else weights), *scales]
        for bias in biases:
            if bias is not None:
                inputs.append(bias)
        if epilogue is not NO_EPILOGUE:
            inputs += epilogue.norm
            if (addend := epilogue.addend) is not None:
                is_whole = self.adds_bias or addend.shape == self.shape
                inputs.append(runner.dense(addend if is_whole else addend.expand(self.shape)))
        return runner(inputs, self.shape)

    def rival(self, call: Linear) -> Rival | None:  # type: ignore[override]
        can_run = call.originals and not isinstance(call.x, private.FakeTensor)
        return partial(_contest_with_torchao, call) if can_run else None


def _contest_with_torchao(
    call: Linear, runner: Runner, size: int
) -> tuple[Callable[[], object], Callable[[], object]]:
    sample = call._replace(x=call.x.new_ones(size, call.x.shape[-1]))
    if (addend := call.epilogue.addend) is not None:
        sample = sample._replace(
            epilogue=call.epilogue._replace(addend=addend.new_ones(size, addend.shape[-1]))
        )
    return sample.on_pytorch, partial(sample.plans()[0].run, sample, runner)
