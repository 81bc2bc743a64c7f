"""Replays traces from real instrumentors against the agents that made them, and tau-bench's runs.

The files are in ../shared/traces. The Vercel agents also need VERCEL6_FOLDER and VERCEL7_FOLDER: folders
whose node_modules hold that version of `ai` and the other packages that the agent imports.
"""

import copy
import importlib.util
import json
import os
import shutil
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import mean

import pytest

import harness
from harness.checks.rates import pass_hat
from harness.store import cassettes, datasets
from harness.store.importers.batch import Batch
from tests.dialects.corpus import SHARED
from tests.support.cli import Project

TRACES = SHARED / "traces"
TAU_BENCH = TRACES / "public/sierra-research__tau-bench/gpt-4o-airline.json"
WITHOUT_CALLS = "mlflow.messages.stream"
MADE = sorted(path.name for path in TRACES.glob("made/*.*.*") if path.name != WITHOUT_CALLS)
TOOLS = ["get_order", "refund"]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not MADE, reason="../shared/traces is missing")]


def edit_prompt(scenario):
    scenario["system"] = scenario["system"].replace("twice", "thrice")


def edit_result(scenario):
    scenario["turns"][0]["calls"][1]["result"]["cents"] += 1


def edit_model(scenario):
    for parameters in scenario["parameters"].values():
        parameters["model"] = parameters["model"].rpartition("-")[0]


@pytest.fixture(scope="module")
def agents():
    spec = importlib.util.spec_from_file_location("made_agents", TRACES / "agents.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def imported(folder, path):
    files = [file for file in folder.glob("*.jsonl") if file.name != "wire.jsonl"]
    with closing(Batch(())) as batch:
        for file in sorted(files):
            batch.add_file(file)
        cassettes.save(path, batch.only_cassette())
    return path


@pytest.mark.parametrize("name", MADE)
def test_the_agent_replays_unchanged_and_fails_after_each_edit(name, agents, tmp_path, serve, monkeypatch):
    source, agent, form = name.split(".")
    original = json.loads((TRACES / "made" / name / "scenario.json").read_text())
    cassette = imported(TRACES / "made" / name, tmp_path / "trace.jsonl")
    server = serve(lambda seen: {})
    monkeypatch.setenv("MODEL_URL", server.url)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    if agent == "vercel":
        if not (folder := os.environ.get(f"{source.upper()}_FOLDER")):
            pytest.skip(f"{source.upper()}_FOLDER is not set")
        (tmp_path / "node_modules").symlink_to(Path(folder, "node_modules"))
        shutil.copy(TRACES / "vercel.mjs", tmp_path)

    def replay(scenario, live=()):
        with harness.Replay(cassette) as replay:
            if agent != "vercel":
                run = getattr(agents, agent)
                return replay.run(lambda: run(scenario, form == "stream", lambda client: client), live=live)
            (file := tmp_path / "scenario.json").write_text(json.dumps(scenario))
            command = ["node", str(tmp_path / "vercel.mjs"), str(file), form]
            return replay.run(command, live=[*live, "POST */v1/traces"])

    run = replay(original)
    assert run.output.removeprefix("OUTPUT ").strip() == original["turns"][-1]["text"]
    assert run.evidence == "trace"
    for edit, place in [(edit_prompt, "content"), (edit_result, "result"), (edit_model, "model")]:
        edit(edited := copy.deepcopy(original))
        # A tool that is answered from the trace does not run, so only a live one can show an edit.
        with pytest.raises(harness.Mismatch, match=rf"at \$\S*\.{place}"):
            replay(edited, live=TOOLS)
    assert [seen.path for seen in server.seen if seen.path != "/v1/traces"] == []


LOOP = """
import json, httpx, pytest

NAMES = {names!r}
TOOLS = {{}}
for name in NAMES:
    exec(f"def {{name}}(**arguments) -> str: raise AssertionError('It really ran.')")
    TOOLS[name] = globals()[name]
CLIENT = httpx.Client()

def converse(turns):
    messages = [{{"role": "system", "content": {system!r}}}]
    for text in turns:
        if "###STOP###" in text:
            return
        messages.append({{"role": "user", "content": text}})
        while True:
            if sum(message["role"] == "assistant" for message in messages) == 30:
                return
            reply = CLIENT.post(
                "http://127.0.0.1:1/v1/chat/completions", json={{"model": "gpt-4o", "messages": messages}}
            )
            messages.append(message := reply.json()["choices"][0]["message"])
            for call in message.get("tool_calls", ()):
                name = call["function"]["name"]
                result = TOOLS[name](**json.loads(call["function"]["arguments"]))
                messages.append({{"role": "tool", "tool_call_id": call["id"], "content": result}})
                if name == "transfer_to_human_agents":
                    return
            if not message.get("tool_calls"):
                break

@pytest.mark.dataset("airline")
@pytest.mark.replay(effects=list(TOOLS.values()))
def test_airline(replay, case):
    run = replay.run(lambda: converse(case["turns"]))
    assert (run.evidence, run.spend) == ("trace", None)
"""


def test_a_plain_loop_replays_tau_bench_and_its_rewards_give_the_published_rates(tmp_path, serve):
    runs = json.loads(TAU_BENCH.read_text())
    names = sorted({message["name"] for run in runs for message in run["traj"] if message["role"] == "tool"})
    project = Project(tmp_path, serve(lambda seen: {}))
    project.harness("import", str(TAU_BENCH), "-o", "./airline/").exits(0)
    project.write("test_airline.py", LOOP.format(names=names, system=runs[0]["traj"][0]["content"]))
    assert "200 passed" in project.pytest().exits(0).out

    rewards = defaultdict(list)
    for case in datasets.load(tmp_path / "airline"):
        rewards[case["task_id"]].append(case["reward"] == 1)
    rates = [mean(pass_hat(sum(task), len(task), k) for task in rewards.values()) for k in (1, 2, 3, 4)]
    assert [round(rate, 3) for rate in rates] == [0.420, 0.273, 0.220, 0.200]
