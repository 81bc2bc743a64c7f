"""The pages' links lead somewhere, and what they name or quote exists."""

import ast
import inspect
import json
import re
import tomllib
from pathlib import Path

import pytest

import harness
from harness.runner.forks import CHANGES
from harness.runner.options import OPTIONS as DECLARED_OPTIONS
from harness.runner.options import Options
from harness.store import cassettes
from tests.docs.pages import PAGES, ROOT, anchors, blocks, code_spans, inline, text_of
from tests.surface import names
from tests.surface.test_public import promised

each_page = pytest.mark.parametrize("page", PAGES)
COMMANDS = dict(names.commands())
OPTIONS = {*DECLARED_OPTIONS, *CHANGES, "min_pass_rate"}


@pytest.mark.parametrize("page", [*PAGES, "cassettes/README.md", "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_and_anchors_resolve(page):
    broken = []
    for link in (one.attrs.get("href") or one.attrs["src"] for one in inline(page, "link_open", "image")):
        path, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        if "://" not in link and (not target.exists() or (anchor and anchor not in anchors(target))):
            broken.append(link)
    assert broken == []


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("harness/**/*.py"), *filter(Path.is_file, ROOT.glob("ci/*"))]
    named = {page for path in files for page in re.findall(r"\bdocs/[\w-]+\.md", path.read_text("utf-8"))}
    assert named and named <= set(PAGES)


def test_the_readme_lists_every_page():
    table = text_of("README.md").partition("## Pages")[2]
    assert [page for page in PAGES[1:] if f"]({page})" not in table] == []


def span_attributes():
    """The word after `harness.` in each attribute of an exported span."""
    sources = ["harness/report/otlp.py", "harness/store/cassette_format.py"]
    return set(re.findall(r'"harness\.(\w+)', "".join(map(text_of, sources))))


def flags_of(command):
    return {flag for one in command.params for flag in one.opts if flag.startswith("-")}


def unknown_in(words):
    """The words of a command line that name nothing."""
    if words[0].startswith("ci/"):
        return [] if list(ROOT.glob(words[0])) else words[:1]
    flags = [word.partition("=")[0].strip("[]") for word in words[: [*words, "--"].index("--")]]
    if words[0] != "harness":
        known = {line.split()[0] for line in promised("pytest")}
        return [flag for flag in flags if flag.startswith("--harness-") and flag not in known]
    title = max((one for one in COMMANDS if words[: len(one.split())] == one.split()), key=len)
    if title == "harness" and len(words) > 1 and words[1].isalpha() and words[1].islower():
        return [] if words == ["harness", "results"] else words[:2]
    known = flags_of(COMMANDS[title]) | {"--help"}
    return [flag for flag in flags if re.match(r"--?[a-z]", flag) and flag not in known]


@each_page
def test_its_commands_and_flags_exist(page):
    lines = [words for block in blocks(page, "sh", "console") for words in block.commands()]
    lines += [span.split() for span in code_spans(page) if span.strip()]
    assert [(" ".join(words), unknown_in(words)) for words in lines if unknown_in(words)] == []


def called_by(call):
    """The public function that an example calls, if it is one."""
    path = ast.unparse(call.func)
    owner, _, name = path.rpartition(".")
    if re.search(r"\.expect(\.\w+\(.*\))?$", owner, re.DOTALL):
        return getattr(harness.Expect, name), [None]
    if owner == "replay":
        return getattr(harness.Replay, name), [None]
    if path in ("pytest.mark.replay", "pytest.mark.sweep"):
        return lambda cassette=None, **options: None, []
    module = {"harness": harness, "faults": harness.faults, "": harness}.get(owner)
    return (getattr(module, name), []) if module and (owner or name in harness.__all__) else (None, [])


def check_calls(source):
    source += "def test(): ...\n" * source.splitlines()[-1].startswith("@")
    for call in (one for one in ast.walk(ast.parse(source)) if isinstance(one, ast.Call)):
        function, first = called_by(call)
        if function is not None:
            keywords = {one.arg: None for one in call.keywords if one.arg}
            bound = inspect.signature(function).bind(*first, *call.args, **keywords)
            assert set(bound.arguments.get("options", ())) <= OPTIONS, ast.unparse(call)


@each_page
def test_its_python_calls_what_exists(page):
    for block in blocks(page, "python"):
        check_calls(block.text)
    for span in code_spans(page):
        for owner, name in re.findall(r"(?<![\w./])(harness|faults|replay|run|expect)\.([A-Za-z]\w+)", span):
            members = {one.partition("(")[0] for one in promised("python")}
            cls = {"faults": "faults.", "replay": "Replay.", "run": "Run.", "expect": "Expect."}.get(
                owner, ""
            )
            if page == "docs/capture.md" and owner == "harness" and name in span_attributes():
                continue
            assert f"harness.{cls}{name}" in members or name in ("NAME", "py", "md", "html", "jsonl"), span


@pytest.mark.parametrize(
    "wrong", ["run.expect.found([1]).spend_below(1)", "replay.run(f, folts=[])", "harness.Effect(f, keys=1)"]
)
def test_a_wrong_example_is_caught(wrong):
    with pytest.raises((AttributeError, AssertionError, TypeError)):
        check_calls(wrong)
    assert unknown_in(["harness", "show", "demo", "--jason"]) == ["--jason"]


@each_page
def test_its_settings_and_records_are_valid(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block.text):  # A setting may name this module.
            (tmp_path / named[1]).write_text(block.text, "utf-8")
    for block in blocks(page, "toml"):
        assert Options().with_(tomllib.loads(block.text)["tool"]["harness"], page) != Options()
    for block in blocks(page, "json"):
        if block.text.startswith('{"type":"cassette"'):
            (tmp_path / "c.jsonl").write_text(block.text, "utf-8")
            assert cassettes.load(tmp_path / "c.jsonl").outcome is not None
        else:
            json.loads(block.text)


def strings_in(source):
    """The literal text of each string, with the parts of an f-string apart and docstrings left out."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def test_each_common_failure_quotes_a_real_message():
    quoted = re.findall(r"(?m)^## `(.*)`$", text_of("docs/troubleshooting.md"))
    assert len(quoted) == len(anchors("docs/troubleshooting.md")) - 1
    sources = [path.read_text("utf-8") for path in ROOT.glob("harness/**/*.py")]

    def is_real(message):
        likely = (source for source in sources if all(word in source for word in message.split()))
        return any(message in text for source in likely for text in strings_in(source))

    assert [message for message in quoted if not is_real(message)] == []
