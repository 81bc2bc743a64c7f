import pytest

from tests.cli.conftest import cli, project  # noqa: F401
from tests.report.agents import OPTIONS, shopper
from tests.report.showcase import build
from tests.support.inspected import inspected


@pytest.fixture(scope="session")
def showcase(tmp_path_factory):
    """A project whose tests have been recorded, run once sound and once broken, and viewed."""
    return build(tmp_path_factory.mktemp("showcase"))


@pytest.fixture
def model(serve):
    return serve(shopper)


@pytest.fixture
def record(cli, capsys):  # noqa: F811
    """Records an agent in the project, and returns the run."""

    def run(name, agent, **options):
        with inspected(name, **{"record": "all", **OPTIONS, **options}) as replay:
            made = replay.run(agent)
        capsys.readouterr()  # A recording lists its effects, which the next command must not seem to print.
        return made

    return run
