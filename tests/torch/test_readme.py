"""Runs the README's Python examples as they are written, with a tiny model."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch
import transformers
from tests.torch.frontends.test_transformers import save_tiny_model
from tests.torch.helpers import OPTIONS, coverage
from torch._dynamo.utils import counters

import warptune.torch
from warptune_runtime.torch.dispatch.report import difference
from warptune_runtime.torch.frontends.backend import BackendOptions, compiled_choices

README = Path(__file__).parents[2] / "README.md"
EAGER, COMPILED, ONE_KERNEL = re.findall(r"^```python\n(.*?)^```", README.read_text(), re.S | re.M)
NEW_TOKENS = 32
LAYER_CALLS = NEW_TOKENS * 15
"""The model has 15 linear layers, and runs once for each new token."""

pytestmark = pytest.mark.filterwarnings("error::warptune.torch.MissWarning")


@pytest.fixture
def plain(monkeypatch, tmp_path):
    """The model that the README's name now finds, in a folder of that name."""
    monkeypatch.chdir(tmp_path)
    name = re.search(r'name = "(.*)"', EAGER)[1]
    save_tiny_model(name)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")


@pytest.fixture(autouse=True)
def _predicted(monkeypatch):
    """Kernels are predicted, and run even where PyTorch is faster."""
    monkeypatch.setattr(warptune.torch, "optimize", functools.partial(warptune.torch.optimize, **OPTIONS))
    monkeypatch.setattr(BackendOptions, "parse", functools.partial(BackendOptions.parse, **OPTIONS))


@pytest.fixture
def _cpu_for_gpu(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda self: self)
    monkeypatch.setattr(transformers.BatchEncoding, "to", lambda self, device: self)
    monkeypatch.setattr(transformers.CompileConfig, "_compile_all_devices", True)


def joins_layers(model):
    """Whether the backend gave this model's q, k and v one kernel."""
    return any(len(each.kernel.workload.parts) == 3 for each in compiled_choices(model))


def assert_greedy(plain, tokens):
    """Each new token is the plain model's best, or ties with it within the rounding of bfloat16."""
    assert tokens.shape == (1, 3 + NEW_TOKENS)
    logits = plain(tokens).logits[:, 2:-1]
    assert difference(logits.gather(-1, tokens[:, 3:, None]), logits.amax(-1, keepdim=True)) < 2e-2


@pytest.mark.usefixtures("_cpu_for_gpu")
def test_a_model_generates_on_kernels_eagerly_then_compiled_then_from_its_pack(plain):
    names = {}
    exec(EAGER, names)
    assert_greedy(plain, names.pop("tokens"))
    assert coverage(names["model"]) == {"served": LAYER_CALLS, "missed": {}}

    before = warptune.torch.compiled_report().coverage()["served"]
    exec(COMPILED, names)
    assert_greedy(plain, names["tokens"])
    assert coverage(names["model"]) == {"served": 2 * LAYER_CALLS, "missed": {}}
    decoding = warptune.torch.compiled_report().coverage()["served"] - before
    assert decoding == LAYER_CALLS - 15
    assert joins_layers(names["model"])

    # The form that docs/deployment.md gives. With a pack, the backend tunes nothing.
    torch.compiler.reset()
    served = warptune.torch.load_pack(copy.deepcopy(plain), "model.pack", strict=True)
    options = {"pack": "model.pack", "triton.cudagraphs": True}
    config = transformers.CompileConfig(backend="warptune", mode=None, options=options)
    tokens = served.generate(
        **names["prompt"], max_new_tokens=NEW_TOKENS, cache_implementation="static", compile_config=config
    )
    assert torch.equal(tokens, names["tokens"])
    assert coverage(served) == {"served": LAYER_CALLS, "missed": {}}
    assert joins_layers(served)


@pytest.mark.gpu
def test_on_a_gpu_the_compiled_steps_run_in_a_cuda_graph(plain):
    names, skips = {}, counters["inductor"]["cudagraph_skips"]
    exec(EAGER, names)
    assert_greedy(plain.cuda(), names.pop("tokens"))
    exec(COMPILED, names)
    assert_greedy(plain, names["tokens"])
    assert joins_layers(names["model"]) and counters["inductor"]["cudagraph_skips"] == skips
    # A replay runs no Python, and so is not counted.
    counts = coverage(names["model"])
    assert LAYER_CALLS < counts["served"] < 1.5 * LAYER_CALLS and not counts["missed"]


def test_one_kernel_is_a_function_of_tensors(monkeypatch):
    monkeypatch.setattr(warptune, "tune", functools.partial(warptune.tune, trials=0, arch="cpu"))
    exec(ONE_KERNEL, names := {"warptune": warptune})
    a, b = (torch.randint(-128, 128, (rows, 4096), dtype=torch.int8) for rows in (260, 4096))
    assert torch.equal(names["matmul"](a, b)[:, ::61], a.int() @ b[::61].int().T)
