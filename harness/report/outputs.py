"""Write test results to files for CI, as JSON, Markdown or JUnit XML."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from harness.core.errors import UsageError
from harness.core.text import inert
from harness.report import markdown
from harness.report.results import Results
from harness.store.lines import display_path, replace_file, writing

_SUFFIXES = {"json": (".json",), "summary": (".md", ".markdown", ".txt"), "junit": (".xml",)}


def check_destination(kind: str, path: Path) -> None:
    """Raise `UsageError` if the report would overwrite another kind of file, such as a cassette or a test."""
    if path.is_dir():
        raise UsageError(
            f"{display_path(path)} is a folder. Name a file, such as results{_SUFFIXES[kind][0]}."
        )
    if _has_content(path) and not _is_step_summary(path) and path.suffix.lower() not in _SUFFIXES[kind]:
        raise UsageError(
            f"The report would replace {display_path(path)}. "
            f"Give it a name that ends in {_SUFFIXES[kind][0]}."
        )


def write(kind: str, path: Path, results: Results) -> None:
    """Write the results as `json`, `summary` (Markdown) or `junit`.

    A regular file is replaced. GitHub's step summary and special files such as pipes are appended to,
    because other programs write to them too.
    """
    text = {"json": Results.as_text, "summary": markdown.render, "junit": junit}[kind](results)
    data = text.encode(errors="backslashreplace")
    if _is_step_summary(path) or (path.exists() and not path.is_file()):
        with writing(path), path.open("ab") as file:
            if _has_content(path):
                data = b"\n" + data
            file.write(data)
    else:
        replace_file(path, [data])


def junit(results: Results) -> str:
    """Return the results as JUnit XML of the xunit2 family. Each problem of the session is a failed test."""
    totals, problems = results.totals(), results.problems()
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name="replay-harness",
        tests=str(totals["tests"] + len(problems)),
        failures=str(totals["failed"] + len(problems)),
        errors="0",
        skipped=str(sum(test.outcome == "skipped" for test in results.tests)),
    )
    if any(test.properties for test in results.tests):
        properties = SubElement(suite, "properties")
        for test in results.tests:
            for key, value in suite_properties(test.id, test.properties):
                SubElement(properties, "property", name=_xml_safe(key), value=_xml_safe(value))
    for test in results.tests:
        file, _, name = test.id.partition("::")
        module = file.removesuffix(".py").replace("/", ".")
        case = SubElement(
            suite, "testcase", classname=_xml_safe(module), name=_xml_safe(name), time=f"{test.seconds:.3f}"
        )
        if test.outcome != "passed":
            _add_message(case, "failure" if test.outcome == "failed" else "skipped", test.message)
    for number, problem in enumerate(problems, 1):
        case = SubElement(suite, "testcase", classname="harness", name=f"problem {number}")
        _add_message(case, "failure", problem)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def suite_properties(test: str, properties: Iterable[Sequence[str]]) -> list[tuple[str, str]]:
    """Name a test's properties for the suite, which is the only place that xunit2 has for them."""
    return [(f"{name}[{test}]", value) for name, value in properties]


def _add_message(case: Element, tag: str, message: str) -> None:
    SubElement(case, tag, message=_xml_safe(message.partition("\n")[0])).text = _xml_safe(message)


def _xml_safe(text: str) -> str:
    """Replace the characters that XML does not allow."""
    return re.sub("[\ufffe\uffff]", "\ufffd", "\n".join(map(inert, text.split("\n"))))


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_step_summary(path: Path) -> bool:
    step_summary = os.environ.get("GITHUB_STEP_SUMMARY", "")
    return bool(step_summary) and path.resolve() == Path(step_summary).resolve()
