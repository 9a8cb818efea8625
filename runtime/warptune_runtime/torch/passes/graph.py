"""What Dynamo records about the nodes of a graph."""

import contextlib
import math
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from warptune_runtime.torch import private

Arguments = TypeVar("Arguments")

_CASTS = ("to", "type", "type_as")


def value_of(node: Any) -> Any:
    """The fake tensor or the symbol that stood for a node's result while Dynamo traced."""
    return node.meta["example_value"] if "example_value" in node.meta else node.meta["val"]


def values_of(arguments: Arguments) -> Arguments:
    """The same structure, with those values in place of its nodes."""
    return fx.map_arg(arguments, value_of)  # type: ignore[type-var]


def is_call(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method")


def name_of_call(node: fx.Node) -> str:
    """`relu` for `torch.relu`, `Tensor.relu` and `aten.relu.default`."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return str(name).partition(".")[0] if is_call(node) else ""


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def swap_in(new: fx.Node, old: fx.Node) -> None:
    # AOTAutograd caches no graph that calls a method of a node with no example value.
    new.meta.update(old.meta)
    old.replace_all_uses_with(new)


def constant_factor(node: fx.Node) -> float | None:
    """For `x * 0.125`, that number, if it is positive and the product keeps the dtype of `x`."""
    numbers = [each for each in node.args if isinstance(each, int | float) and 0 < each < math.inf]
    if node.target is not operator.mul or not numbers:
        return None
    return numbers[0] if value_of(node).dtype == value_of(node.all_input_nodes[0]).dtype else None


def is_plain_inference(value: object) -> bool:
    return isinstance(value, private.FakeTensor) and not value.requires_grad


def is_static(module: fx.GraphModule) -> bool:
    """Whether every tensor has one shape, whenever the graph runs."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    values = private.tree_leaves(
        [node.meta.get("example_value") for part in parts for node in part.graph.nodes]
    )
    return all(type(size) is int for value in values if isinstance(value, Tensor) for size in value.shape)


def is_parameter(node: fx.Node) -> bool:
    """Whether it is one of the model's parameters or buffers."""
    if node.op != "placeholder":
        return node.op == "get_attr"
    return private.is_static_input(node) or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


def _derived(graph: fx.Graph, roots: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes whose values come from `roots` alone, as a transposed or a cast weight does."""
    found = set(roots)
    for node in graph.nodes:
        inputs = node.all_input_nodes[: 1 if node.target in _CASTS else None]
        if inputs and found.issuperset(inputs):
            found.add(node)
    return found


def weights_of(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that come from the model's matrices, or else a function's matrices of a fixed shape.

    What is made of vectors alone is left out, as a rotary embedding's frequencies are.
    """
    roots = list(filter(is_parameter, graph.nodes))
    vectors = [node for node in roots if getattr(node.meta.get("example_value"), "ndim", 2) < 2]
    if roots:
        return _derived(graph, roots) - _derived(graph, vectors)
    return {
        matrix
        for node in graph.find_nodes(op="placeholder")
        if [type(size) for size in getattr(node.meta.get("example_value"), "shape", ())] == [int, int]
        for matrix in [node, *filter(_is_transpose, node.users)]
    }


def _is_transpose(node: fx.Node) -> bool:
    return name_of_call(node) in ("t", "transpose") or (
        node.target is getattr and node.args[1] in ("T", "mT")
    )


def name_of_layer(node: fx.Node) -> str:
    """Its module's path from the traced one, which Dynamo spells as `L['self']._modules['layers']`."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", paths[-1])[2:] if paths else []
    if paths and paths[-1].startswith("L['args']"):
        words = words[1:]  # The module came as a wrapper's first argument.
    return ".".join(word for word in words if word not in ("_modules", "forward", "args", "__self__"))


@contextlib.contextmanager
def modes_of(first: fx.Node, result: private.FakeTensor) -> Iterator[None]:
    """Set autocast and gradients as they stood for a product and for the result of the steps after it."""
    product = private.tree_leaves(value_of(first))[0]
    operands = [value for value in map(value_of, first.all_input_nodes) if isinstance(value, Tensor)]
    is_cast = any(each.is_floating_point() and each.dtype != product.dtype for each in operands)
    with torch.set_grad_enabled(result.requires_grad), result.fake_mode, contextlib.ExitStack() as stack:
        if product.device.type in ("cpu", "cuda"):
            stack.enter_context(
                torch.autocast(product.device.type, product.dtype if is_cast else None, is_cast)
            )
        yield
