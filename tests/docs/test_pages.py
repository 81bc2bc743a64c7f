"""The pages' links lead somewhere, what they name exists, and what exists is in its reference."""

import ast
import inspect
import json
import re
import tomllib

import pytest

import harness
from harness.runner.forks import CHANGES
from harness.runner.options import OPTIONS as DECLARED_OPTIONS
from harness.runner.options import Options
from harness.store import cassettes, records
from tests.docs.pages import PAGES, ROOT, anchors, blocks, code_spans, inline, text_of
from tests.formats.accounts import FORMAT_1
from tests.surface import names
from tests.surface.test_public import promised

each_page = pytest.mark.parametrize("page", PAGES)
COMMANDS = dict(names.commands())
OPTIONS = {*DECLARED_OPTIONS, *CHANGES, "min_pass_rate"}


@pytest.mark.parametrize("page", [*PAGES, "cassettes/README.md"])
def test_links_and_anchors_resolve(page):
    broken = []
    for link in (one.attrs.get("href") or one.attrs["src"] for one in inline(page, "link_open", "image")):
        path, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        if "://" not in link and (not target.exists() or (anchor and anchor not in anchors(target))):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    table = text_of("README.md").partition("## Pages")[2]
    assert [page for page in PAGES[1:] if f"| [{page}]({page}) |" not in table] == []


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
        elif (kind := json.loads(block.text).get("type")) in records.BY_TYPE:
            records.BY_TYPE[kind].model_validate_json(block.text)


def missing_from(words, *pages):
    spans = [span for page in pages for span in code_spans(f"docs/{page}.md")]
    named = {word for span in spans for word in re.findall(r"-*\w[\w-]*", span)}
    return sorted(set(words) - named)


def test_every_option_is_in_its_reference():
    rows = re.findall(r"(?m)^\| (`.*?) \|", text_of("docs/options.md"))
    assert sorted(OPTIONS - set(re.findall(r"\w+", " ".join(rows)))) == []
    rates = (one.split()[1] for one in promised("options") if one.startswith("prices: "))
    assert missing_from(rates, "options") == []


def test_every_fault_and_its_arguments_are_in_their_reference():
    rows = dict(re.findall(r"(?m)^\| `(\w+)` \|(.*?)\|", text_of("docs/faults.md")))
    for name, _, argument in (line.partition(":") for line in promised("faults")):
        assert name in rows and argument.lower() in rows[name].lower(), f"{name}:{argument}"


def python_names(*owners):
    """Their members and their parameters."""
    lines = (line for line in promised("python") if line.startswith(owners) and " derives " not in line)
    words = (re.findall(r"(?<![='])\b[A-Za-z]\w*", re.sub(r" async$|\*\*\w+", "", line)) for line in lines)
    return {word for some in words for word in some} - {"harness", "faults"}


def test_every_check_is_in_its_reference():
    assert missing_from(python_names("harness.Expect.") - {"Expect"}, "checks") == []


def test_every_python_name_is_in_its_reference():
    assert missing_from(harness.__all__, "api") == []
    assert missing_from(python_names("harness.faults."), "faults") == []
    assert missing_from(python_names("harness.Effect", "harness.Read"), "options") == []
    assert (
        missing_from(python_names("harness.Folder", "harness.Database") - {"path", "connect"}, "state") == []
    )
    owners = ("Replay", "Run", "Fork", "Exchange", "StateChange", "Trial", "AgentFailed", "CheckFailed")
    handed_out = tuple(one.__name__ for one in names.HANDED_OUT)
    members = python_names(*(f"harness.{owner}" for owner in owners), *handed_out) - set(handed_out)
    assert missing_from(members, "api") == []


def test_every_command_and_its_flags_are_in_their_reference():
    section = text_of("docs/cli.md").partition("## Commands and flags")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.*?) \|(.*)\|$", section)
    for title, command in COMMANDS.items():
        if not hasattr(command, "commands"):
            [own] = [flags for name, flags in rows if f"`{title.removeprefix('harness ')}`" in name]
            shared = [flags for name, flags in rows if name.startswith("Of ") and name.lower() in own.lower()]
            assert set(re.findall(r"`(-[\w-]+)`", " ".join([own, *shared]))) == flags_of(command), title


def test_every_pytest_flag_is_in_its_reference():
    assert missing_from((one.split()[0] for one in promised("pytest") if one[0] == "-"), "pytest") == []


def test_every_json_field_is_in_its_reference():
    lines = [*promised("json of files"), *promised("json and exit codes of runs")]
    fields = {name for line in lines for name in re.findall(r"\.(\w+)", line)}
    assert missing_from(fields, "cli", "ci", "api") == []


def test_every_kind_of_line_is_in_the_formats_reference():
    lines = (line for path in FORMAT_1.glob("journals/*") for line in path.read_bytes().splitlines()[1:])
    assert missing_from({*records.BY_TYPE, *(json.loads(line)["type"] for line in lines)}, "cassettes") == []
