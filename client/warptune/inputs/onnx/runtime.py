"""Asks ONNX Runtime for shapes, by running a model on the CPU or by its symbolic inference."""

import importlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.external_data_helper import ExternalDataInfo

from warptune.errors import InputFileError
from warptune.inputs.onnx.graph import RANDOM, attributes, free_inputs
from warptune.inputs.onnx.loading import Values, data_file, external_tensors
from warptune_runtime.errors import MissingExtraError

_DTYPES = {"float": "float32", "double": "float64"}


class NoShapesError(Exception):
    """ONNX Runtime cannot handle the model. The message says why."""


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, data_type: int, shape: Iterable[int]) -> "Tensor":
        return cls(dtype_name(data_type), tuple(map(int, shape)))


def dtype_name(data_type: int) -> str:
    name = str(onnx.TensorProto.DataType.Name(data_type)).lower()
    return _DTYPES.get(name, re.sub(r"(?<=\d)(?=e\dm)", "_", name))


def tensors_of(values: Iterable[onnx.ValueInfoProto]) -> dict[str, Tensor]:
    """Those whose type and every size are known."""
    found = {}
    for value in values:
        tensor = value.type.tensor_type
        sizes = [axis.dim_value if axis.HasField("dim_value") else -1 for axis in tensor.shape.dim]
        if tensor.elem_type and tensor.HasField("shape") and min(sizes, default=0) >= 0:
            found[value.name] = Tensor.of(tensor.elem_type, sizes)
    return found


def _module(name: str) -> Any:
    # Its official builds report each model to their maker, unless told not to before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(name)
    except ImportError as missing:
        raise NoShapesError(str(MissingExtraError("that", missing.name or name))) from None


def deduce(model: onnx.ModelProto) -> dict[str, Tensor]:
    """Needs no weights and no kernels, but cannot follow values that the model computes from its inputs."""
    helper = _module("onnxruntime.transformers.shape_infer_helper").SymbolicShapeInferenceHelper
    inference = helper(model, auto_merge=False)
    try:
        inference.infer({})
    except Exception as error:  # It asserts whatever it expects of a model.
        raise NoShapesError(str(error)) from None
    return tensors_of(inference.known_vi_.values())


def measure(
    model: onnx.ModelProto, folder: Path, names: Sequence[str], values: Mapping[str, Values]
) -> tuple[dict[str, Tensor], str]:
    """These tensors as one run has them, and that run's inputs in words."""
    runtime = _module("onnxruntime")
    inputs, described = _inputs(model.graph, values)
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # Fusing and packing weights take longer than the one run that they would speed up.
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    files = {ExternalDataInfo(item).location: data_file(item, folder) for item in external_tensors(model)}
    if absent := [location for location, file in files.items() if not file.is_file()]:
        raise NoShapesError(f"its weights' file {absent[0]} is missing")
    probes = [f"shape of {name}" for name in names]
    try:
        mapped = [np.memmap(file, mode="r") for file in files.values()]
        if mapped:
            lengths = [data.size for data in mapped]
            options.add_external_initializers_from_files_in_memory(list(files), mapped, lengths)
        probed = _probed(model, names, probes)

        def session(outputs: Sequence[str]) -> Any:
            probed.graph.ClearField("output")
            probed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
            return runtime.InferenceSession(probed.SerializeToString(), options, ["CPUExecutionProvider"])

        # A session tells the types of its outputs alone, but a run would keep all of those in memory.
        types = {item.name: item.type[len("tensor(") : -1].upper() for item in session(names).get_outputs()}
        shapes = session(probes).run(probes, inputs)
    except Exception as error:  # Its errors share no base class.
        cause = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ .*?\) ", "", str(error))
        raise NoShapesError(f"ONNX Runtime fails on it: {' '.join(cause.split()):.300}") from None
    return {
        name: Tensor.of(onnx.TensorProto.DataType.Value(types[name]), shape)
        for name, shape in zip(names, shapes, strict=True)
    }, described


def _probed(model: onnx.ModelProto, names: Sequence[str], probes: Sequence[str]) -> onnx.ModelProto:
    """A copy that computes these tensors' shapes, and the same ones in every run."""
    probed = onnx.ModelProto()
    probed.CopyFrom(model)
    for node in probed.graph.node:
        if node.op_type in RANDOM and "seed" not in attributes(node):
            node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    probed.graph.ClearField("value_info")
    for name, probe in zip(names, probes, strict=True):
        probed.graph.node.append(onnx.helper.make_node("Shape", [name], [probe]))
    return probed


def _inputs(graph: onnx.GraphProto, values: Mapping[str, Values]) -> tuple[dict[str, NDArray[Any]], str]:
    """Each input's values, and all of them in words."""
    declared = free_inputs(graph)
    tensors = tensors_of(declared)
    arrays, words = {}, []
    for value in declared:
        if value.name not in tensors:
            raise NoShapesError(f"the file gives no shape for the input {value.name}")
        dtype, shape = tensors[value.name]
        given = np.ravel(values.get(value.name, _usual(value.name, dtype, shape, tensors[declared[0].name])))
        array = np.empty(shape, onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        if given.size not in (1, array.size):
            raise InputFileError(f"the input {value.name} takes 1 or {array.size} values, not {given.size}")
        if "int" in dtype and (given % 1).any():
            raise InputFileError(f"the input {value.name} takes whole numbers")
        array.flat[:] = given
        arrays[value.name] = array
        words.append(
            f"{value.name}={','.join(f'{number:g}' for number in given[:4])}{',...' * (given.size > 4)}"
        )
    return arrays, " ".join(words) or "no inputs"


def _usual(name: str, dtype: str, shape: Sequence[int], first: Tensor) -> int:
    """Ones suit token ids, masks and scales, and zeros features. Lengths are those of the first input."""
    if "int" in dtype and len(shape) < 2 and re.search(r"len(gth)?s?$", name):
        return max(first.shape[1:], default=1)
    return 0 if "float" in dtype and len(shape) > 1 and "mask" not in name else 1
