import pytest

from tests.support.cli import Project, shout


@pytest.fixture
def project(tmp_path, serve):
    return Project(tmp_path, serve(shout))
