"""A model and its layers as plain data, by which a pack knows them again."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pydantic import TypeAdapter

from warptune_runtime.torch.forms import FORMS, Form, op_of
from warptune_runtime.torch.weights.linear import quantised_layers

_FORMS: dict[str, TypeAdapter[Any]] = {op: TypeAdapter(kind) for op, kind in FORMS.items()}
_OF_DTYPE = ("dtype", "out_dtype", "quantise_from")


def form_fields(form: Form) -> tuple[Any, dict[str, Any]]:
    """Its op and its fields, less the device."""
    op = op_of(form)
    plain = form._replace(dtype=str(form.dtype).removeprefix("torch."), device=None)
    return op, dict(zip(form._fields, _FORMS[op].dump_python(plain, mode="json"), strict=True))


def read_form(op: str, fields: Mapping[str, Any], device: Any) -> Form:
    form: Form = _FORMS[op].validate_python(fields)
    return form._replace(dtype=getattr(torch, form.dtype), device=device)


def plain_tensors(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, the module and the value of each tensor that a checkpoint has, outside quantised layers."""
    quantised = set(quantised_layers(model).values())
    for prefix, part in model.named_modules():
        for name, tensor in () if part in quantised else (*part._parameters.items(), *part._buffers.items()):
            if tensor is not None and name not in part._non_persistent_buffers_set:
                yield f"{prefix}.{name}".removeprefix("."), part, tensor


def shapes_of(model: Any) -> dict[str, str]:
    found = {
        name: f"{list(each.shape)} in a {type(part).__name__}" for name, part, each in plain_tensors(model)
    }
    for name, layer in quantised_layers(model).items():
        fields = layer.workload(1).model_dump(mode="json", exclude={"op", "m", *_OF_DTYPE})
        found[f"{name}.weight"] = "quantised with " + ", ".join(
            f"{key}={fields[key]}" for key in sorted(fields)
        )
    return found


def dtypes_of(model: Any) -> dict[str, str]:
    def describe(tensor: Any) -> str:
        is_channels_last = tensor.dim() == 4 and not tensor.is_contiguous()
        return str(tensor.dtype).removeprefix("torch.") + " channels-last" * is_channels_last

    found = {name: describe(tensor) for name, _, tensor in plain_tensors(model) if tensor.dim() > 1}
    return found | {
        name: str(layer.dtype).removeprefix("torch.") for name, layer in quantised_layers(model).items()
    }


def mismatch(given: Mapping[str, str], packed: Mapping[str, str]) -> str | None:
    """A tensor that both have says more than one that is absent."""
    for name in (*(name for name in packed if name in given), *packed, *given):
        if (own := given.get(name, "absent")) != (wanted := packed.get(name, "absent")):
            return f"{name} is {own} here, and {wanted} in the pack"
    return None
