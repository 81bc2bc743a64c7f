"""What the model cannot see replays from the old cassette, and what only looks like a rename does not."""

import contextlib
import json
import sys

import pytest

import harness

KINDS = pytest.mark.parametrize(
    "declared", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["declared", "discovered"]
)


def renamed(new):
    return "def refund(", f"def {new}(", '"refund": refund', f'"refund": {new}'


FREE = {
    "function": renamed("issue_refund"),
    "alias": (*renamed("pay_back"), "TABLE = ", "refund = pay_back\nTABLE = "),
    "result class": ("Approved", "RefundApproved"),
    "exception": ("OrderError", "OrderLookupError"),
    "optional argument": ('currency="EUR"', 'currency="EUR", *, note=None, retries=3'),
}
BROKEN = {
    "swapped": ('"refund": refund, "charge": charge', '"refund": charge, "charge": refund'),
    "changed default": ('"EUR"', '"USD"'),
    "new argument in use": (
        *("def refund(order_id, cents,", "def refund(order_id, cents, twice=False,"),
        *("(**arguments)", '(**arguments, **{"twice": True} if name == "refund" else {})'),
    ),
    "Rejected for Approved": ("@dataclass\nclass Approved:\n    order_id: str\n", "", "Approved", "Rejected"),
}


@KINDS
@pytest.mark.parametrize("edit", FREE.values(), ids=FREE)
def test_a_change_that_the_model_cannot_see_is_free(project, edit, declared):
    project.run(declared, record="all")
    project.edit(*edit)
    assert project.run(declared).evidence == "recorded"
    assert (len(project.server.seen), project.effects) == (3, ["refund 1025"])


@KINDS
@pytest.mark.parametrize("edit", BROKEN.values(), ids=BROKEN)
def test_a_change_of_behaviour_fails_even_in_an_update(project, edit, declared):
    project.run(declared, record="all")
    project.edit(*edit)
    for options in ({}, {"update": True, "match": "relaxed"}):
        with pytest.raises(harness.CheckFailed):
            project.run(declared, **options)
    assert project.effects == ["refund 1025"]


@pytest.mark.parametrize("kept", [True, False], ids=["old one kept", "old one deleted"])
def test_another_tool_with_the_same_arguments_is_no_rename(project, kept):
    project.run(record="all")
    project.edit('"refund": refund', '"refund": charge', *(() if kept else ("def refund(", "def _unused(")))
    with pytest.raises(harness.CheckFailed):
        project.run(update=True)
    assert project.effects == ["refund 1025"]


@pytest.mark.parametrize("edit", [renamed("pay_back"), ("Approved", "Granted")], ids=["function", "class"])
def test_an_unrelated_name_needs_one_update(project, edit):
    project.run(record="all")
    project.edit(*edit)
    with pytest.raises(harness.CheckFailed, match=r"no key is needed.*update=True"):
        project.run()
    project.run(update=True)
    assert project.run().evidence == "recorded"
    assert (len(project.server.seen), project.effects) == (3, ["refund 1025"])


@KINDS
def test_a_method_of_a_renamed_class(project, declared):
    method = "class Till:\n    def __init__(self):\n        self.name = 'front'\n\n"
    method += "    def refund(self, order_id, cents):\n"
    project.edit(
        *(
            'def refund(order_id, cents, currency="EUR"):\n',
            method + "        return _pay(order_id, self.name, 0)\n\n\ndef _pay(order_id, cents, _):\n",
        ),
        *('"refund": refund', '"refund": Till().refund'),
    )
    project.run(declared, record="all")
    project.edit("Till", "ShopTill")
    assert project.run(declared).evidence == "recorded"
    assert project.effects == ["refund front"]


def test_a_moved_class(project):
    project.run(record="all")
    definition = "@dataclass\nclass Approved:\n    order_id: str\n"
    (project.folder / "clerk_types.py").write_text(f"from dataclasses import dataclass\n{definition}")
    project.edit(definition, "import clerk_types\n", "Approved", "clerk_types.Approved")
    try:
        assert project.run().evidence == "recorded"
    finally:
        vars(project.module.clerk_types).clear()


@pytest.mark.slow
def test_a_function_that_is_found_by_its_parameters(project):
    project.edit(
        *("TABLE[name](**arguments)", '(get_order if name == "get_order" else pay_back)(**arguments)'),
        *("def refund(", "def pay_back(", '"refund": refund, ', ""),
    )
    project.run(False, record="all")
    project.edit("pay_back", "send_money")
    assert project.run(False).evidence == "recorded"
    assert project.effects == ["refund 1025"]


def test_a_format_1_cassette(project):
    project.run(record="all")
    lines = [json.loads(line) for line in project.tape.path.read_text().splitlines()]
    lines[0] = {name: value for name, value in lines[0].items() if name != "tools"} | {"version": 1}
    for line in lines:
        line.pop("ended", None)
    project.tape.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    project.edit(*FREE["function"], *FREE["optional argument"], *FREE["result class"])
    assert project.run().evidence == "recorded"


@pytest.mark.slow
def test_a_command_follows_renames_too(project):
    command = [sys.executable, "-B", "-c", f"import clerk; print(clerk.ask({project.server.url!r}))"]
    with contextlib.chdir(project.folder):
        project.tape.record(command)
        project.edit(*FREE["function"], *FREE["optional argument"], *FREE["result class"], *FREE["exception"])
        assert project.tape.replay(command).evidence == "recorded"
    assert project.effects == ["refund 1025"]


def test_a_fault_finds_a_renamed_function(project):
    project.run(record="all")
    project.edit(*FREE["function"], *FREE["optional argument"])
    run = project.run(faults=["delay:1@issue_refund"])
    run.expect.called(project.module.issue_refund, times=1).no_unexpected_effects()
