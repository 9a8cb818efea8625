"""What a layer's quantised format makes of its workload."""

from warptune.inputs.nearest import PERMUTED, Layer, Weights
from warptune_runtime.torch.weights.checkpoints.formats import FP4, Format
from warptune_runtime.torch.weights.matrix import FP8


def quantise(layer: Layer, form: Format, widens: bool) -> None:
    """With `widens`, the layer's input keeps its 16 bits, as with the loader's `widen_activations`."""
    inputs = None if widens else form.activations
    if inputs and inputs.dtype in ("int8", FP8) and inputs.dtype == form.weight_dtype:
        # Both operands have 8 bits, and scales bring the sums back to the model's own type.
        layer.quantise_from = layer.dtype
        layer.dtype, layer.out_dtype = inputs.dtype, layer.dtype.replace("tfloat32", "float32")
        if form.group_size:
            layer.block_scale = f"{form.group_rows}x{form.group_size}"
        elif form.in_rows and layer.quantise_from in ("float16", "bfloat16"):
            # The loader repeats a tensor's one scale for each row.
            layer.fixed_scale = form.input_scale is not None
            layer.steps.append("scale")
        else:
            layer.quantise_from = None
            layer.steps += ["row_scale"] * (inputs.per == "token")
            layer.steps.append("scale" if form.group_rows else "tensor_scale")
        return
    layer.weights = Weights(form.weight_dtype, form.group_size)
    if form.permutes and form.group_in(layer.fields["k"]):
        layer.differences.append(PERMUTED)
    if inputs and inputs.dtype != FP4:
        layer.differences.append(f"its input is quantised to {inputs.dtype}, which the workload's is not")
