"""The PyTorch tests tune on the client tests' server, and run without gradients."""

import pytest
import torch
from tests.client.conftest import _own_settings, client, command, kernel_for, remote, service, url  # noqa: F401


@pytest.fixture(autouse=True)
def _inference(remote):  # noqa: F811
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
