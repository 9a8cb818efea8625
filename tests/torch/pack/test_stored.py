"""Stored packs of every format, each for x86-64."""

import json
import platform
import tarfile
from pathlib import Path

import pytest
import torch
from tests.torch import networks
from tests.torch.helpers import Mlp, assert_served, coverage, moe_model, optimize, profiled, tokens, twin_of
from tests.torch.weights.test_checkpoints import error_of, written  # noqa: F401
from tests.torch.weights.test_torchao import ao, quantised
from torch import nn

from warptune_runtime.torch import load_kernels, load_pack, save_pack
from warptune_runtime.torch.dispatch.custom_op import callee_named
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.pack.file import read_pack

pytestmark = [
    pytest.mark.filterwarnings("error::warptune.torch.MissWarning"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored kernels are for x86-64"),
]

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = {
    "fused": lambda: (Mlp(), tokens(3, 5)),
    "resnet": lambda: (networks.resnet((1,), 4).half().eval(), torch.randn(3, 3, 16, 16).half()),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).half().eval(), tokens()),
    "experts": lambda: (moe_model("qwen3_moe"), torch.tensor([[1, 7, 19, 4]])),
    "torchao": lambda: quantised(ao.Int8WeightOnlyConfig()),
    "transposed": lambda: (_decoder(), torch.randn(2, 4, 3, 5).half()),
}


def _decoder():
    layers = nn.ConvTranspose2d(4, 6, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2)
    return nn.Sequential(*layers).half().eval()


@pytest.fixture(params=["as stored", "saved again"])
def stored(request, tmp_path):
    """A folder of packs of format 1, or of what becomes of each when a kernel is added to it."""
    with tarfile.open(FIXTURES / "packs-format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    if request.param == "saved again":
        other = optimize(nn.Linear(8, 3).half(), tokens())
        for path in tmp_path.glob("*.pack"):
            count = len(read_pack(path).choices)
            assert len(read_pack(save_pack(other, path)).choices) == count + 1
    return tmp_path


@pytest.mark.parametrize("name", MODELS)
def test_format_1_serves_every_layer_that_it_served(stored, name):
    model, x = MODELS[name]()
    fast = load_pack(twin_of(model), stored / f"{name}.pack", strict=True)
    assert_served(fast, model, x)
    assert coverage(fast)["served"] == 2 * {"resnet": 6, "encoder": 4, "experts": 7}.get(name, 2)


@pytest.mark.parametrize(
    ("name", "case"), [("quantised", "gptq-zeros-desc-act"), ("quantised-experts", "qwen3_moe-ct-mixed")]
)
def test_format_1_serves_its_checkpoint(stored, written, name, case):  # noqa: F811
    fast = load_pack(folder := written(case), stored / f"{name}.pack", strict=True)
    error, left = profiled(error_of, fast, folder)
    assert left == 0 and error < 4e-3


@pytest.mark.parametrize("name", ["fused", "transposed"])
def test_the_backend_runs_the_kernels_of_format_1(stored, name):
    model, x = MODELS[name]()
    compiled = torch.compile(
        model, backend="warptune", options={"pack": stored / f"{name}.pack", "strict": True}
    )
    compiled(x)
    assert_served(compiled, model, x)


def test_programs_that_were_exported_with_format_1_find_their_kernels(stored):
    program, model, x = (
        load_pack(torch.export.load(stored / "fused.pt2"), stored / "fused.pack"),
        Mlp(),
        tokens(5, 3),
    )
    model.load_state_dict(program.state_dict())
    assert difference(program(x), model(x)) < 5e-3 and coverage(program) == {"served": 2, "missed": {}}
    for name, stems in json.loads((stored / "names.json").read_text()).items():
        load_kernels(stored / f"{name}.pack")
        for stem in stems:
            [choice] = callee_named(f"{stem}_0", torch.device("cpu")).choices
            assert stem.startswith(choice.kernel.record.id)


@pytest.mark.parametrize("name", ["fused", "torchao"])
def test_format_2_serves_both_models_that_were_saved_to_it(name):
    model, x = MODELS[name]()
    fast = load_pack(twin_of(model), FIXTURES / "format-2.pack", strict=True)
    assert_served(fast, model, x)
    assert coverage(fast) == {"served": 4, "missed": {}}
