import pytest

from evals.research import agent
from evals.research.server import serve_site


@pytest.fixture
def trail_site(pytestconfig, monkeypatch):
    """Serves the research agent's site while recording. In replay, nothing listens."""
    if pytestconfig.getoption("--harness-record") in (None, "none"):
        yield
        return
    with serve_site() as url:
        monkeypatch.setattr(agent, "SITE_URL", url)
        yield
