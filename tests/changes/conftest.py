"""Fixtures for the tests of changes to an agent."""

import sys

import pytest

from tests.changes.project import Project, model


@pytest.fixture
def project(tmp_path, monkeypatch, serve, tape):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project = Project(tmp_path, serve(model), tape)
    yield project
    project.unload()
