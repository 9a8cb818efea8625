import os

import pytest
from tests.service.postgresql import Postgresql, find_programs
from tests.service.scripted import Script, serving

from warptune_service.service import Service
from warptune_service.settings import Settings


@pytest.fixture(scope="session")
def postgresql():
    if (programs := find_programs()) is None:
        assert not os.environ.get("REQUIRE_POSTGRESQL"), "PostgreSQL is required, and was not found"
        pytest.skip("PostgreSQL is not installed")
    with Postgresql(programs) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def any_database(request):
    """A new database's URL, once for each kind. None stands for the SQLite file in the home."""
    return request.getfixturevalue("postgresql").new_database() if request.param == "postgresql" else None


@pytest.fixture
def settings(tmp_path, request):
    url = request.getfixturevalue("any_database") if "any_database" in request.fixturenames else None
    return Settings(home=tmp_path / "home", database_url=url)


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)


@pytest.fixture
def service(settings, script):
    with Service(settings) as service:
        yield service


@pytest.fixture
def server(settings, script):
    with serving(settings) as server:
        yield server
