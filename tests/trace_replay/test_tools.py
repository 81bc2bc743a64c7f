"""Tools are answered from a trace, and faults and sweeps work on them."""

import json
import sqlite3
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel

import harness
from tests.support.cli import Project
from tests.trace_replay import desk

ROOT = Path(__file__).resolve().parents[2]


def with_tools(**tools):
    return lambda: desk.chat(run=lambda name, arguments: desk.report(name, arguments, desk.TOOLS | tools))


@pytest.mark.slow
def test_discovered_tools_are_answered_here_and_in_a_child(run, monkeypatch):
    run(tools={}).expect.called("pay_back", times=1)
    assert desk.REALLY_RAN == []
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = run([sys.executable, desk.__file__], tools={"reads": ["look_up"]})
    assert done.output.strip() == desk.ANSWER
    done.expect.called("pay_back", times=1)


@pytest.mark.slow
def test_a_function_may_have_another_name_than_its_tool(run):
    def transfer(order, cents):
        raise AssertionError("It really ran.")

    tools = {"look_up": desk.look_up, "pay_back": transfer}
    done = run(
        lambda: desk.chat(run=lambda name, arguments: desk.report(name, arguments, tools)),
        tools={"reads": [desk.look_up], "effects": [transfer]},
    )
    done.expect.called(transfer, times=1)


def test_reads_may_name_a_tool_that_only_the_agent_lists(run, trace):
    desk.save(trace, desk.steps(desk.RUNS[2:], tools=None))
    run(tools={"reads": ["look_up"]}).expect.called("pay_back", times=1)
    with pytest.raises(harness.CheckFailed, match="'look_upp', which names no tool"):
        run(tools={"reads": ["look_upp"]})
    assert desk.REALLY_RAN == []


class Order(BaseModel):
    cents: int


def as_annotated_text(order) -> str:
    raise desk.NoOrder(order)


def as_dumped_text(order):
    return json.dumps(order)


def as_model(order) -> Order:
    raise desk.NoOrder(order)


def as_value(order):
    return {}[order]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (as_annotated_text, '{"cents": 1250}'),
        (as_dumped_text, '{"cents": 1250}'),
        (as_model, Order(cents=1250)),
        (as_value, {"cents": 1250}),
    ],
)
def test_a_result_has_the_type_that_the_function_returns(run, trace, function, expected):
    desk.save(trace, desk.steps([replace(desk.RUNS[1], name=function.__name__)]))
    results = []

    def use(name, arguments):
        results.append(function(**arguments))
        return '{"cents": 1250}'

    run(lambda: desk.chat(run=use), tools={"reads": [function], "live": list(desk.SCHEMAS)})
    assert results == [expected]


def test_an_error_has_the_class_that_the_agent_catches(run, trace):
    desk.save(trace, desk.steps([replace(desk.RUNS[0], name="as_value")]))

    def use(name, arguments):
        try:
            return as_value(**arguments)
        except KeyError as error:
            return f"error: {error}"

    done = run(lambda: desk.chat(run=use), tools={"reads": [as_value], "live": list(desk.SCHEMAS)})
    assert done.output == desk.ANSWER


def test_other_arguments_than_the_models_are_a_miss(run):
    with pytest.raises(harness.Mismatch, match=r"\$\.cents: \[-1250-\]\{\+2500\+\}"):
        run(with_tools(pay_back=lambda order, cents: desk.pay_back(order, cents * 2)))
    assert desk.REALLY_RAN == []


def test_a_dropped_effect_is_left_over(run):
    with pytest.raises(harness.Mismatch, match=r"(?s)Left over.*pay_back"):
        run(with_tools(pay_back=lambda order, cents: "paid"))


def test_a_repeated_effect_is_a_miss(run):
    with pytest.raises(harness.Mismatch, match="more often"):
        run(with_tools(pay_back=lambda **given: desk.pay_back(**given) and desk.pay_back(**given)))


@pytest.mark.slow
@pytest.mark.parametrize("record", ["none", "missing"])
def test_a_tool_with_no_function_does_not_run(tmp_path, record):
    desk.save(path := tmp_path / "c.jsonl", desk.steps([replace(desk.RUNS[2], name="wire")], tools=None))
    script = tmp_path / "agent.py"
    script.write_text(
        "from tests.trace_replay import desk\n"
        "desk.SCHEMAS = {'wire': {}}\n"
        f"desk.chat(run=lambda *call: open({str(tmp_path / 'wired')!r}, 'w') and 'paid')\n"
    )
    with pytest.raises(harness.CheckFailed, match="cannot find a function"), harness.Replay(path) as replay:
        replay.run(["env", f"PYTHONPATH={ROOT}", sys.executable, str(script)], record=record)
    assert not (tmp_path / "wired").exists()


@pytest.mark.slow
def test_a_dispatcher_runs_but_cannot_reach_outside(run, trace, tmp_path, monkeypatch):
    monkeypatch.setattr(desk, "SCHEMAS", {"wire": {}})
    desk.save(trace, desk.steps([replace(desk.RUNS[2], name="wire")]))
    ledger = sqlite3.connect(tmp_path / "ledger.db", isolation_level=None)
    ledger.execute("create table paid (cents)")
    monkeypatch.setattr(desk, "TOOLS", {})

    def agent(is_real):
        return lambda: desk.chat(run=lambda name, arguments: dispatch(name, arguments, is_real and ledger))

    assert run(agent(False), tools={}).output == desk.ANSWER
    with pytest.raises(harness.CheckFailed, match="reached outside"):
        run(agent(True), tools={})
    assert ledger.execute("select * from paid").fetchall() == []
    ledger.close()


def dispatch(name, arguments, ledger):
    if ledger:
        ledger.execute("insert into paid values (?)", [arguments["cents"]])
    return "paid"


@pytest.mark.parametrize("fault", ["status:500@model#2", "timeout@look_up#2", "bad_arguments@model#2"])
def test_a_fault_fires_in_a_trace(trace, fault):
    from tests.support.inspected import inspected
    from tests.trace_replay.conftest import DECLARED

    with inspected(trace, **DECLARED) as replay:
        done = replay.run(desk.chat, faults=[fault], then="retry")
    assert [step.index for step in done.exchanges if step.fault] == [3 if "look_up" in fault else 2]
    assert desk.REALLY_RAN == []


SWEEPS = """
import pytest
from tests.trace_replay import desk

pytestmark = pytest.mark.replay("trace.jsonl", reads=[desk.look_up], effects=[desk.pay_back])

@pytest.mark.sweep(faults="lost_reply@pay_back#1", then="carry_on")
@pytest.mark.parametrize("tries", [1, 2])
def test_desk(replay, tries):
    replay.run(lambda: desk.chat(run=lambda *call: desk.report(*call, tries=tries)))
"""
FOLDER = """
import pytest
from tests.trace_replay import desk

@pytest.mark.dataset("traces", by="topic")
@pytest.mark.replay(reads=[desk.look_up], effects=[desk.pay_back])
def test_desk(replay, case):
    assert (case["input"], case["turns"], case["topic"]) == (desk.TASK, [desk.TASK], case["id"])
    replay.run(lambda: desk.chat(seed=7))
"""


@pytest.fixture
def project(tmp_path, serve, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    project = Project(tmp_path, serve(lambda seen: {}))
    project.write("conftest.py", f"import sys\nsys.path.append({str(ROOT)!r})\n")
    return project


@pytest.mark.slow
def test_a_sweep_finds_a_double_refund(project, trace):
    project.write("test_it.py", SWEEPS)
    done = project.pytest().exits(1)
    failed = [line for line in done.out.splitlines() if line.startswith("FAILED")]
    assert any("lost_reply@pay_back#1" in line and "2" in line.partition("::")[2] for line in failed), (
        done.out
    )
    assert "no_duplicate_effects" in done.out


@pytest.mark.slow
def test_a_folder_is_a_data_set_before_and_after_an_update(project, tmp_path):
    (tmp_path / "traces").mkdir()
    for name in ("late", "broken"):
        desk.save(tmp_path / "traces" / f"{name}.jsonl", topic=name)
    project.write("test_it.py", FOLDER)
    done = project.pytest("--harness-json=out.json", "--harness-update").exits(0)
    assert "2 passed" in done.out and "the trace does not hold them: seed" in done.out
    runs = [run for test in json.loads((tmp_path / "out.json").read_text())["tests"] for run in test["runs"]]
    assert [(run["evidence"], run["uncompared"]) for run in runs] == [("trace", ["seed"])] * 2
    done = project.pytest().exits(0)
    assert "2 passed" in done.out and "does not hold" not in done.out
