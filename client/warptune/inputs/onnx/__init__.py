"""The matmuls and convolutions of an ONNX model."""

from collections.abc import Mapping
from pathlib import Path

from warptune.errors import InputFileError
from warptune.inputs.listing import Listing
from warptune_runtime.errors import MissingExtraError

try:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
except ImportError as missing:
    raise MissingExtraError("Reading a model", "onnx") from missing

from warptune.inputs.onnx.graph import Graph
from warptune.inputs.onnx.loading import Values, load
from warptune.inputs.onnx.products import layers, operands
from warptune.inputs.onnx.shapes import find_shapes


def onnx_workloads(
    path: Path,
    *,
    dtype: str | None = None,
    dims: Mapping[str, int] | None = None,
    values: Mapping[str, Values] | None = None,
) -> Listing:
    """`dtype` replaces the model's floating-point type, `dims` sizes its axes, `values` fills its inputs."""
    try:
        model = load(path, dims or {}, values or {})
        graph = Graph(model.graph)
        shapes = find_shapes(model, path.parent, graph, operands(graph), values or {})
    except (DecodeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InputFileError(f"is not a valid ONNX model: {error}") from None
    return Listing.of_model(layers(graph, shapes, dtype), shapes.notices)
