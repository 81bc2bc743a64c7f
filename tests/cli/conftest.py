import pytest

from tests.support.cli import Project, shout


@pytest.fixture
def model(serve):
    return serve(shout)


@pytest.fixture
def project(tmp_path, model):
    return Project(tmp_path, model)
