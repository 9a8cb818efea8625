"""What the tests of the passes share."""

import pytest
import torch

from warptune_runtime.torch import private_inductor


@pytest.fixture
def without_inductor(monkeypatch):
    """The backend's rewritten graph runs on PyTorch's own kernels, which saves seconds of compiling."""
    trace = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(private_inductor, "compile_fx", lambda graph, inputs, *_: trace(graph, inputs))
