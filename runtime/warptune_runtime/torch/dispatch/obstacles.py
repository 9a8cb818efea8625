"""The conditions under which no kernel may read a call's tensors, whatever their shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from warptune_runtime.torch import private

TRAINING = "the module is in training mode"
GRADIENT = "a gradient is wanted; run the model under torch.no_grad()"
NOT_DENSE = "an operand is sparse or nested"

PLAIN: set[type] = {Tensor, nn.Parameter, type(None)}
"""The types that change nothing about what an op does. Subclasses that are found to be such are added."""
TRACED = (private.FakeTensor, private.FunctionalTensor)


def obstacle(tensors: Sequence[Tensor | None]) -> str | None:
    """Why PyTorch has to run this call, if it has to. This runs at every eager call."""
    if private.transforms_active() or private.forward_ad_active():
        return "a torch.func transform or forward-mode differentiation is active"
    if private.jit_tracing():
        return "torch.jit is tracing"
    for tensor in tensors:
        if type(tensor) not in PLAIN and not _is_readable(type(tensor)):
            return f"an operand is a {type(tensor).__name__}, not a plain tensor"
        if tensor is not None and tensor.is_neg():
            return "an operand is a negated view, whose memory holds the other sign"
    # A program is exported for inference, mostly with gradients left on. Differentiating it raises.
    if torch.is_grad_enabled() and private.any_requires_grad(*tensors) and not torch.compiler.is_exporting():
        return GRADIENT
    return None


def _is_readable(kind: type) -> bool:
    if kind in TRACED:
        return True
    if not issubclass(kind, Tensor) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    if kind.__torch_function__ is nn.Parameter.__torch_function__:
        PLAIN.add(kind)
        return True
    # Its `__torch_function__` has had its say by the time that it passes the call on to the dispatcher.
    return not private.torch_function_enabled()


def are_dense(tensors: Sequence[Tensor | None]) -> bool:
    return all(each is None or (each.layout == torch.strided and not each.is_nested) for each in tensors)
