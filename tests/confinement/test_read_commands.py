"""A shell tool's command that changed nothing while it was recorded counts as a read."""

import asyncio
import contextlib
import shutil
import subprocess

import pytest

import harness
from harness.core.tools import Tool
from harness.engine.tool_registry import ToolRegistry
from harness.runner.scenarios.targets import Targets
from harness.store import cassettes

pytestmark = pytest.mark.slow

READS = [
    "ls -la",
    "cat notes.txt link missing",
    "grep -r hello . | sort",
    "git status",
    "f=$(mktemp); echo x >$f; rm $f",
    "sleep 5 & kill $!; wait",
]


def effects_of(run):
    return [effect.arguments["command"] for effect in run.effects]


def test_each_command_is_judged_by_itself(session, tape, shell, serve):
    subprocess.run("git init -q . && git add . && touch -d 2020-01-01 notes.txt", shell=True, check=True)
    with subprocess.Popen(["sleep", "60"]) as other:
        effects = [
            "echo x >> ../outside/log",
            "rm ../outside/log",
            "touch notes.txt",
            "mkdir -p made",
            "mkdir -p made",
            "git add .",
            f"kill {other.pid}",
            "sleep 0.2 >/dev/null 2>&1 &",
            *([f"curl -sX POST {serve(lambda seen: 'ok').url}"] if shutil.which("curl") else []),
        ]
        assert effects_of(session(*READS, *effects)) == effects
    replayed = tape.replay(lambda: [shell(command) for command in (*READS, *effects)], effects=[shell])
    assert effects_of(replayed) == effects


def test_repeating_a_read_is_no_double_effect(session, tape, shell):
    def retries():
        for command in ("ls", "echo x >> log"):
            for _ in range(2):
                with contextlib.suppress(OSError):
                    shell(command)
                    break

    tape.record(retries, effects=[shell])
    tape.replay(retries, effects=[shell], faults=["lost_reply@run_shell#1"]).expect.no_duplicate_effects()
    with pytest.raises(harness.CheckFailed, match="duplicate"):
        tape.replay(retries, effects=[shell], faults=["lost_reply@run_shell#2"]).expect.no_duplicate_effects()


def test_a_sweep_gives_a_read_the_faults_of_a_read(session, tape, shell):
    session("ls", "touch new")
    trunk = cassettes.load(tape.path).trunk
    targets = Targets(trunk, ToolRegistry([Tool("run_shell", "effect")]))
    assert [targets.scene(exchange).is_effect for exchange in trunk] == [False, True]


def test_a_declaration_with_settings_or_a_live_tool_stays_an_effect(session, shell):
    assert effects_of(session("ls", effects=[harness.Effect(shell, identity=["command"])])) == ["ls"]
    assert effects_of(session("ls", live=[shell])) == ["ls"]


def test_a_tool_that_only_passes_a_value_to_a_command_stays_an_effect(tape, kernel):
    def deploy(command):
        subprocess.run(["sh", "-c", f"echo deploying {command}"])

    assert effects_of(tape.record(lambda: deploy("prod"), effects=[deploy])) == ["prod"]


def test_an_async_shell_is_judged_too(tape, folders, kernel):
    async def shell(command):
        process = await asyncio.create_subprocess_shell(command, stdout=subprocess.PIPE)
        return (await process.communicate())[0]

    async def agent():
        return await asyncio.gather(shell("cat notes.txt"), shell("touch new"))

    run = tape.record(lambda: asyncio.run(agent()), effects=[shell])
    assert effects_of(run) == ["touch new"]
    run.expect.confined(shell, to=[folders.work])


def test_an_unobserved_command_stays_an_effect(session, monkeypatch):
    monkeypatch.setenv("HARNESS_KERNEL_GUARD", "off")
    assert effects_of(session("ls")) == ["ls"]


def test_a_refresh_runs_no_command_on_the_strength_of_the_recording(session, tape, shell, folders):
    session("rm -f later")
    assert cassettes.load(tape.path).trunk[0].reach.changed_nothing
    (folders.work / "later").touch()
    for second in ("rm -f later", "ls"):
        with pytest.raises(harness.CheckFailed, match="effect, and was not run"):
            tape.replay(
                lambda second=second: [shell("rm -f later"), shell(second)], effects=[shell], record="missing"
            )
    assert (folders.work / "later").exists()
