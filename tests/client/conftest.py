"""One service on the CPU, behind one server, for all of the client's tests."""

import contextlib
import functools
import os
from dataclasses import dataclass

import pytest
from tests.client.hosting import serving

import warptune
from warptune import cli
from warptune_runtime.verification import child, verdicts
from warptune_service.service import Service
from warptune_service.settings import Settings


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    with Service(Settings(home=tmp_path_factory.mktemp("home"))) as service:
        yield service


@pytest.fixture(scope="package")
def url(service):
    with serving(service) as url:
        yield url


@pytest.fixture(scope="package")
def client(url):
    with warptune.Client(url) as client:
        yield client


@pytest.fixture(scope="package")
def kernel_for(client):
    """A CPU kernel for a matmul with these fields. One trial is enough to have it built and checked."""
    return lambda **fields: client.tune({"op": "matmul", **fields}, trials=1, arch="cpu")


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WARPTUNE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WARPTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(verdicts, "_run_child", functools.partial(_check_here, verdicts._run_child))


def _check_here(in_child, bundles, ordinal):
    """Predicted `cpu` kernels get their whole check, without a second for starting its process."""
    if any(bundle.manifest.record.hardware.is_gpu for bundle in bundles):
        return in_child(bundles, ordinal)
    return [verdicts.Verdict(*child.outcome_of(bundle, ordinal)) for bundle in bundles]


@pytest.fixture
def remote(url, monkeypatch, _own_settings):
    """Sends what would be tuned locally to the shared server, whose child processes are running already."""
    monkeypatch.setenv("WARPTUNE_SERVER", url)


@dataclass
class Ran:
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, tmp_path):
    """Runs a command line in a scratch folder."""

    def run(line):
        with contextlib.chdir(tmp_path), pytest.raises(SystemExit) as ending:
            cli.run(line.split())
        return Ran(ending.value.code, *capsys.readouterr())

    return run
