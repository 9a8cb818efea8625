"""Every op has all its parts, and only its own modules ask which op a workload is."""

import ast
from pathlib import Path
from typing import get_args

import pytest

import warptune_runtime.reference
import warptune_runtime.verification
import warptune_tuner
from warptune_runtime.reference.ops import Reference, reference_of
from warptune_schemas.workload import OPS, Workload
from warptune_tuner.kernels.lowering import Lowering
from warptune_tuner.measure.cuda.expectation import DeviceReference
from warptune_tuner.ops import op_part

CLASSES = [get_args(member)[0] for member in get_args(get_args(Workload)[0])]


def test_the_names_and_the_classes_list_the_same_ops():
    assert tuple(each.model_fields["op"].default for each in CLASSES) == OPS


@pytest.mark.parametrize("kind", CLASSES)
def test_an_op_has_every_part(kind):
    workload = kind.model_construct()
    lowering = op_part(workload.op, "lowering")
    assert isinstance(lowering, Lowering)
    assert isinstance(reference_of(workload), Reference)
    assert isinstance(op_part(workload.op, "oracle"), DeviceReference)
    assert lowering.layers is None or callable(op_part(workload.op, "cpu"))


@pytest.mark.parametrize("op", OPS)
def test_an_op_has_a_vendor(op):
    pytest.importorskip("torch")
    from warptune_tuner.measure.cuda.vendor.race import Vendor

    assert isinstance(op_part(op, "vendor"), Vendor)


def asks_which_op(node):
    if isinstance(node, ast.Compare):
        return isinstance(node.left, ast.Attribute) and node.left.attr == "op"
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
        named = {each.id for each in ast.walk(node.args[1]) if isinstance(each, ast.Name)}
        return not named.isdisjoint(each.__name__ for each in CLASSES)
    return False


def test_nothing_outside_an_op_asks_which_op_it_has():
    roots = [
        Path(package.__file__).parent
        for package in (warptune_tuner, warptune_runtime.reference, warptune_runtime.verification)
    ]
    shared = [path for root in roots for path in root.rglob("*.py") if root / "ops" not in path.parents]
    asking = [
        f"{path}:{node.lineno}"
        for path in shared
        for node in ast.walk(ast.parse(path.read_text()))
        if asks_which_op(node)
    ]
    assert shared
    assert not asking
