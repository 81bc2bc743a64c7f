import shutil

import pytest

import harness
from tests.taps.mcp.parts import WAYS, Office, mail, office_over_http


@pytest.fixture(scope="session")
def http_office(tmp_path_factory):
    log = tmp_path_factory.mktemp("office") / "log"
    with office_over_http(log) as url:
        yield log, url


@pytest.fixture(params=WAYS)
def office(request, tmp_path):
    if request.param.startswith("http"):
        return Office(request.param, *request.getfixturevalue("http_office"))
    return Office(request.param, tmp_path / "log")


@pytest.fixture(scope="session")
def _recordings(tmp_path_factory):
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture
def mailed(office, tape, _recordings):
    """A tape that holds `mail`. Each way is recorded once, since a server takes a second to start."""
    path = _recordings / f"{office.way}.jsonl"
    if not path.exists():
        with harness.Replay(path, record="all") as replay:
            replay.run(office.agent(mail))
    shutil.copy(path, tape.path)
    return tape
