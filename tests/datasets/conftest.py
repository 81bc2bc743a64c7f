import json
import re

import pytest

from tests.support.cli import Project
from tests.support.provider import last_user_text, say


class Scripted:
    """A model that answers in capitals, and grades by whether an output holds the last word of a rubric."""

    def __init__(self):
        self.wrong = set()
        self.grade = None

    def __call__(self, seen):
        text = last_user_text(seen)
        if found := re.search(r"Rubric:\n(.*)\n\nThe output is .*\n(.*)\n", text):
            word, output = found[1].split()[-1], found[2]
            verdict = {"reason": f"It {'has' if word in output else 'lacks'} {word}.", "pass": word in output}
            return say(seen, json.dumps(verdict) if self.grade is None else self.grade)
        return say(seen, "no idea" if text in self.wrong else text.upper())


@pytest.fixture
def script():
    return Scripted()


@pytest.fixture
def model(serve, script):
    return serve(script)


@pytest.fixture
def project(tmp_path, model):
    return Project(tmp_path, model)
