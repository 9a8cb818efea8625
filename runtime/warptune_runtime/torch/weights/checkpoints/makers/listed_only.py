"""Methods whose layers can be listed, although their checkpoints cannot be loaded."""

from warptune_runtime.torch.weights.checkpoints.formats import Activations, Format
from warptune_runtime.torch.weights.checkpoints.scheme import Scheme
from warptune_runtime.torch.weights.checkpoints.settings import Settings
from warptune_runtime.torch.weights.matrix import FP8


def parse(settings: Settings, method: str) -> Scheme:
    if method == "nvfp4":
        return Scheme(Format(weight_dtype=method, group_size=16))
    if settings.get(False, "load_in_4bit"):
        return Scheme(Format(weight_dtype=settings.get("fp4", "bnb_4bit_quant_type"), group_size=64))
    if method == "fbgemm_fp8" or settings.get(False, "load_in_8bit"):
        dtype = FP8 if method == "fbgemm_fp8" else "int8"
        return Scheme(Format(weight_dtype=dtype, activations=Activations(dtype, "token")))
    return Scheme(None, unread_method=method)
