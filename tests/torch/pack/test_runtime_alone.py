"""The runtime's wheel, installed alone in an empty environment."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from tests.torch.helpers import OPTIONS, optimize, tokens
from torch import nn

from warptune.torch import save_pack

ROOT = Path(__file__).parents[3]
PYTORCH = (
    "torch", "torchgen", "functorch", "fsspec", "jinja2", "markupsafe", "mpmath", "networkx",
    "setuptools", "_distutils_hack", "sympy",
)  # fmt: skip

CALL_A_BUNDLE = """
import importlib.util, numpy, warptune_runtime
for name in ("warptune", "warptune_tuner", "tvm", "torch", "sqlalchemy", "httpx", "scipy", "xgboost"):
    assert importlib.util.find_spec(name) is None, name
ones = numpy.ones((4, 4), numpy.float16)
assert (warptune_runtime.load("kernel.zip")(ones, ones) == 4).all()
"""

SERVE_A_MODEL = """
import torch, warptune_runtime.torch as runtime
torch.set_grad_enabled(False)
model, x, expected = torch.load("model.pt", weights_only=False)

def check(function, report):
    assert torch.allclose(function(x), expected, atol=2e-3)
    assert report.coverage() == {"served": 2, "missed": {}}

try:
    torch.compile(model, backend="warptune")(x)
except RuntimeError as error:
    assert "needs options" in str(error)
else:
    raise AssertionError("the backend ran without kernels")
program = torch.export.load("program.pt2")
try:
    program.module()(x)
except ValueError as error:
    assert "load_kernels" in str(error)
else:
    raise AssertionError("a program ran without its pack")
fast = runtime.load_pack(model, "model.pack")
check(fast, fast.warptune_report)
fast = runtime.load_pack(program, "model.pack")
check(fast, fast.warptune_report)
report = runtime.load_kernels("model.pack")
check(torch._inductor.aoti_load_package("compiled.pt2"), report)
"""


COMPILE_A_MODEL = """
import importlib.util, sys, torch, warptune_runtime.torch as runtime
from torch._dynamo.utils import counters
assert importlib.util.find_spec("warptune") is None
torch.set_grad_enabled(False)
model, x, expected = torch.load("model.pt", weights_only=False)
fast = torch.compile(model, backend="warptune", options={"pack": "model.pack", "strict": True})
assert torch.equal(fast(x), expected) and runtime.compiled_report().coverage() == {"served": 7, "missed": {}}
caches = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
assert caches == (HITS, HITS), counters
"""


def uv(*words):
    subprocess.run([os.environ.get("UV", "uv"), "--quiet", *map(str, words)], check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtime")
    for source in (ROOT, ROOT / "runtime"):
        uv("build", "--wheel", "--out-dir", folder, source)
    uv("venv", "--no-project", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", *folder.glob("warptune_runtime-*.whl"))
    return folder


def run(installed, script, folder, **variables):
    """With no compiler on its path."""
    command = [installed / "venv/bin/python", "-c", script]
    subprocess.run(command, cwd=folder, env={"PATH": "", "HOME": str(folder), **variables}, check=True)


def test_the_main_wheel_holds_the_runtime_which_is_small(installed):
    whole, part = (
        {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
        for pattern in ("warptune-*.whl", "warptune_runtime-*.whl")
        for wheel in installed.glob(pattern)
    )
    assert part < whole and {name.split("/")[0] for name in part} == {"warptune_runtime", "warptune_schemas"}
    files = [path for path in (installed / "venv/lib").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert sum(path.stat().st_size for path in files) < 100e6


def test_a_bundle_runs_without_pytorch(installed, kernel_for, tmp_path):
    kernel_for(m=4, n=4, k=4, dtype="float16").save(tmp_path / "kernel.zip")
    run(installed, CALL_A_BUNDLE, tmp_path)


def test_a_model_a_program_and_a_compiled_package_run_on_the_pack(installed, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh"), nn.Linear(8, 8)).half().eval()
    fast, x = optimize(model, tokens()), tokens(5, 3)
    save_pack(fast, tmp_path / "model.pack")
    torch.save((model, x, fast(x)), tmp_path / "model.pt")
    program = torch.export.export(fast, (tokens(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, tmp_path / "program.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "compiled.pt2"))
    run(installed, SERVE_A_MODEL, tmp_path, PYTHONPATH=pytorch_alone(tmp_path))


def test_a_compiled_model_runs_on_its_pack_and_its_second_start_is_cached(installed, tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, x = nn.Sequential(layer, joined_layers()).half().eval(), tokens()
    compiled = torch.compile(model, backend="warptune", options=OPTIONS)
    torch.save((model, x, compiled(x)), tmp_path / "model.pt")
    save_pack(compiled, tmp_path / "model.pack")
    # Inductor compiles its own kernels for a CPU with g++.
    variables = {"PYTHONPATH": pytorch_alone(tmp_path), "PATH": os.defpath, "TMPDIR": str(tmp_path)}
    for hits in "01":
        run(installed, COMPILE_A_MODEL.replace("HITS", hits), tmp_path, **variables)


def joined_layers():
    """Three projections of one input, as a graph, so that loading it needs no class of the tests."""

    class Projections(nn.ModuleList):
        def forward(self, x):
            query, key, value = (layer(x).transpose(0, 1) for layer in self)
            return query * key + value

    return torch.fx.symbolic_trace(Projections(nn.Linear(8, 8) for _ in range(3)))


def pytorch_alone(folder):
    """A folder for PYTHONPATH with PyTorch and what it needs."""
    (links := folder / "pytorch").mkdir()
    for name in PYTORCH:
        (links / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    return str(links)
