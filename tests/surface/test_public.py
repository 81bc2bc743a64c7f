"""The public surface is what public.txt lists."""

import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import cli, model, project  # noqa: F401
from tests.surface import names, outputs

LISTING = Path(__file__).with_name("public.txt")
NAMES = {
    "python": names.python,
    "options": names.options,
    "values": names.values,
    "faults": names.fault_names,
    "checks": names.checks,
    "pytest": names.pytest_names,
    "command line": names.command_line,
    "variables": names.variables,
    "routes": names.routes,
}
OUTPUTS = {"json of files": outputs.of_files, "json and exit codes of runs": outputs.of_runs}


def promised(section):
    lines = LISTING.read_text("utf-8").partition(f"\n[{section}]\n")[2].partition("\n\n")[0]
    return lines.splitlines()


def complaint(section, promises, today):
    gone, new = [one for one in promises if one not in today], [one for one in today if one not in promises]
    words = []
    if gone:
        words += [
            "A program written against a release keeps working in every later one, and this change "
            "would break "
            "one. Bring back what is gone or changed, and add the new form beside it:",
            *(f"- {line}" for line in gone),
        ]
    if new:
        words += [
            f"This would become public for good. Make it private, or add it under [{section}] in "
            "tests/surface/public.txt and to the docs:",
            *(f"+ {line}" for line in new),
        ]
    return "\n".join(words)


def check(section, lines):
    if words := complaint(section, promised(section), list(dict.fromkeys(lines))):
        pytest.fail(words, pytrace=False)


@pytest.mark.parametrize("section", NAMES)
def test_names(section):
    check(section, NAMES[section]())


@pytest.mark.skipif(not shutil.which("git"), reason="no git")
@pytest.mark.parametrize("section", OUTPUTS)
def test_outputs(section, cli, project):  # noqa: F811
    check(section, OUTPUTS[section](cli, project))


def test_a_renamed_argument_fails_with_the_promise(monkeypatch):
    monkeypatch.setattr("harness.Expect.spend_under", lambda self, dollars: self)
    with pytest.raises(
        pytest.fail.Exception, match=r"(?s)keeps working.*- harness.Expect.spend_under\(usd\)"
    ):
        check("python", names.python())
