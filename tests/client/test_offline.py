"""A server that is named, and gone."""

import json

import pytest
from tests.client.hosting import serving
from tests.torch.helpers import Mlp, assert_served, optimize, tokens

import warptune

MATMUL = {"op": "matmul", "m": 4, "n": 4, "k": 4, "dtype": "float16"}


@pytest.fixture
def once_served(service, monkeypatch):
    """Runs a function against a server, and stops that server."""

    def run(function):
        with serving(service) as url:
            monkeypatch.setenv("WARPTUNE_SERVER", url)
            return function()

    return run


def test_tune_answers_with_what_was_fetched_and_with_nothing_else(once_served, tmp_path):
    kernel = once_served(lambda: warptune.tune(MATMUL, 1, arch="cpu"))
    with pytest.warns(warptune.OfflineWarning, match="cannot reach the server.*fetched before"):
        assert warptune.tune(MATMUL, arch="cpu").bundle == kernel.bundle
    for workload, options in ((MATMUL | {"m": 5}, {"arch": "cpu"}), (MATMUL, {"arch": "sm_90"})):
        with pytest.raises(warptune.ServerError, match=r"cannot reach .* has fetched no kernel for matmul"):
            warptune.tune(workload, **options)
    with pytest.raises(warptune.ServerError, match="cannot reach"):
        warptune.tune(MATMUL, arch="cpu", force=True)
    with pytest.raises(warptune.ServerError, match="cannot reach"), pytest.warns(warptune.OfflineWarning):
        warptune.tune(MATMUL, arch="cpu", force=True, wait=False)
    [path] = (tmp_path / "home/fetched").rglob("*.zip")
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(warptune.ServerError, match="has fetched no kernel"):
        warptune.tune(MATMUL, arch="cpu")


@pytest.mark.filterwarnings("ignore::warptune.torch.MissWarning")
def test_optimize_goes_on_and_says_so_once(once_served):
    model = Mlp().requires_grad_(False)
    once_served(lambda: optimize(model, tokens()))
    with pytest.warns(warptune.OfflineWarning) as said:
        assert_served(optimize(model, tokens()), model, tokens(5))
    assert [each.category for each in said].count(warptune.OfflineWarning) == 1


def test_the_command_writes_the_same_bundles(once_served, command, tmp_path):
    (tmp_path / "two.json").write_text(json.dumps([MATMUL, MATMUL | {"m": 2}]))
    first = once_served(lambda: command("tune two.json --arch cpu --trials 1 --out first"))
    second = command("tune two.json --arch cpu --trials 1 --out second")
    assert (first.status, second.status) == (0, 0) and "fetched before" in second.err
    bundles = [
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("first", "second")
    ]
    assert bundles[0] == bundles[1] and len(bundles[0]) == 2


def test_a_home_that_cannot_be_written_stops_nothing(once_served, tmp_path):
    (tmp_path / "home").touch()
    with pytest.warns(warptune.OfflineWarning, match="are not kept"):
        assert once_served(lambda: warptune.tune(MATMUL, 1, arch="cpu")).workload.m == 4
