"""The PyTorch tests tune on the client tests' server, and run without gradients."""

import pytest
import torch
from tests.client.conftest import _own_settings, client, command, kernel_for, remote, service, url  # noqa: F401

from warptune_runtime.torch.frontends import backend


@pytest.fixture(autouse=True)
def _inference(remote):  # noqa: F811
    torch.manual_seed(0)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    # Tables are shared so that kernels load once, but each warns of a kind of miss only once.
    for table in backend._tables.values():
        table.coverage.missed.clear()
    with torch.no_grad():
        yield
