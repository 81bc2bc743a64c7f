"""Writes results for CI: as JSON, as Markdown and as JUnit XML."""

import os
import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from harness.core.errors import UsageError
from harness.core.text import inert
from harness.report import markdown
from harness.report.results import Results
from harness.store.lines import replace_file, shown, writing

_SUFFIXES = {"json": (".json",), "summary": (".md", ".markdown", ".txt"), "junit": (".xml",)}


def check_destination(kind: str, path: Path) -> None:
    """So that a slip of the hand cannot put a report in the place of a cassette or a test."""
    if path.is_dir():
        raise UsageError(f"{shown(path)} is a folder. Name a file, such as results{_SUFFIXES[kind][0]}.")
    holds_something = path.is_file() and path.stat().st_size > 0
    if holds_something and not _is_step_summary(path) and path.suffix.lower() not in _SUFFIXES[kind]:
        raise UsageError(
            f"The report would replace {shown(path)}. Give it a name that ends in {_SUFFIXES[kind][0]}."
        )


def write(kind: str, path: Path, results: Results) -> None:
    text = {"json": Results.as_text, "summary": markdown.render, "junit": junit}[kind](results)
    data = text.encode(errors="backslashreplace")
    if _is_step_summary(path) or (path.exists() and not path.is_file()):
        with writing(path), path.open("ab") as file:  # Others write there too.
            file.write(b"\n" * (path.is_file() and path.stat().st_size > 0) + data)
    else:
        replace_file(path, [data])


def junit(results: Results) -> str:
    totals, problems = results.totals(), results.problems()
    root = Element("testsuites")
    figures = {"tests": totals["tests"] + len(problems), "failures": totals["failed"] + len(problems)}
    counts = {name: str(one) for name, one in {**figures, "errors": 0, "skipped": totals["skipped"]}.items()}
    suite = SubElement(root, "testsuite", {"name": "replay-harness", **counts})
    for test in results.tests:
        file, _, name = test.id.partition("::")
        module = file.removesuffix(".py").replace("/", ".")
        case = SubElement(
            suite, "testcase", classname=_xml(module), name=_xml(name), time=f"{test.seconds:.3f}"
        )
        properties = SubElement(case, "properties")
        for key, value in test.properties:
            SubElement(properties, "property", name=_xml(key), value=_xml(value))
        if test.outcome != "passed":
            _explain(case, "failure" if test.outcome == "failed" else "skipped", test.message)
    for number, problem in enumerate(problems, 1):
        _explain(
            SubElement(suite, "testcase", classname="harness", name=f"problem {number}"), "failure", problem
        )
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _explain(case: Element, tag: str, message: str) -> None:
    SubElement(case, tag, message=_xml(message.partition("\n")[0])).text = _xml(message)


def _xml(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", "\n".join(map(inert, text.split("\n"))))


def _is_step_summary(path: Path) -> bool:
    named = os.environ.get("GITHUB_STEP_SUMMARY")
    return bool(named) and path.resolve() == Path(named or "").resolve()
