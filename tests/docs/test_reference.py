"""The generated reference is up to date, and every public name, flag and field is in its reference."""

import re
import runpy
from typing import get_args

import pytest

import harness
from harness.checks import scenario
from harness.core.events import Event
from harness.runner.forks import CHANGES
from harness.runner.options import OPTIONS
from harness.store import records
from tests.docs.pages import PAGES, ROOT, code_spans, text_of
from tests.surface import names
from tests.surface.test_public import promised


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "ci/reference"))


def test_the_generated_sections_are_up_to_date(generator):
    stale = [page for page in PAGES if generator["regenerated"](ROOT / page) != text_of(page)]
    assert stale == [], "Run ci/reference."


def test_each_generated_section_is_in_one_page(generator):
    marked = [found[2] for page in PAGES for found in generator["MARKED"].finditer(text_of(page))]
    assert sorted(marked) == sorted(generator["SECTIONS"])


def test_no_entry_of_the_reference_lacks_its_description():
    assert [line for page in PAGES for line in re.findall(r"(?m)^- `.*: *(?:None)?$", text_of(page))] == []


def missing_from(words, *pages):
    spans = [span for page in pages for span in code_spans(f"docs/{page}.md")]
    named = {word for span in spans for word in re.findall(r"-*\w[\w-]*", span)}
    return sorted(set(words) - named)


def test_every_option_is_in_its_reference():
    assert re.findall(r"(?m)^- `(\w+)`", text_of("docs/options.md")) == list(OPTIONS)
    assert missing_from({*CHANGES, "min_pass_rate"}, "forks") == []
    rates = (line.split()[1] for line in promised("options") if line.startswith("prices: "))
    assert missing_from(rates, "providers") == []


def test_every_fault_and_its_arguments_are_in_their_reference():
    entries = dict(re.findall(r"(?m)^- `(\w+)`: (.*)", text_of("docs/faults.md")))
    for name, _, argument in (line.partition(":") for line in promised("faults")):
        assert name in entries and argument.lower() in entries[name].lower(), f"{name}:{argument}"


def python_names(*owners):
    """Their members and their parameters."""
    lines = (line for line in promised("python") if line.startswith(owners) and " derives " not in line)
    words = (re.findall(r"(?<![='])\b[A-Za-z]\w*", re.sub(r" async$|\*\*\w+", "", line)) for line in lines)
    return {word for some in words for word in some} - {"harness", "faults"}


def test_every_check_is_in_its_reference():
    assert missing_from({*python_names("harness.Expect."), *scenario.NAMES} - {"Expect"}, "checks") == []


def test_every_python_name_is_in_its_reference():
    assert missing_from(python_names("harness.faults."), "faults", "api") == []
    owners = [f"harness.{name}" for name in harness.__all__ if name not in ("Expect", "faults")]
    handed_out = [cls.__name__ for cls in names.HANDED_OUT]
    assert missing_from({*harness.__all__, *python_names(*owners, *handed_out)}, "api") == []


def test_every_command_and_its_flags_are_in_their_reference():
    page = text_of("docs/cli.md")
    shared = dict(re.findall(r"(?m)^The \*\*(.*?)\*\* are (.*)", page))
    sections = dict(re.findall(r"(?ms)^### (.*?)\n(.*?)(?=^### |\Z)", page))
    for title, command in list(names.commands())[1:]:
        section = sections[title.removeprefix("harness ")]
        section += " ".join(flags for group, flags in shared.items() if group in section)
        flags = {flag for option in command.params for flag in option.opts if flag.startswith("-")}
        assert flags <= set(re.findall(r"-[\w-]+", section)), title


def test_every_pytest_flag_and_marker_is_in_its_reference():
    flags = [line.split()[0] for line in promised("pytest") if line[0] == "-"]
    assert missing_from([*flags, "replay", "sweep", "dataset"], "pytest") == []


def test_every_json_field_is_in_its_reference():
    lines = [*promised("json of files"), *promised("json and exit codes of runs")]
    fields = {name for line in lines for name in re.findall(r"\.(\w+)", line)}
    assert missing_from(fields, "json") == []


def test_every_kind_of_line_is_in_the_formats_reference():
    events = {event.__name__.lower() for event in get_args(Event)}
    assert events and missing_from({*records.BY_TYPE, *events}, "cassettes") == []
