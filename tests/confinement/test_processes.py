"""`confined`, for the processes that a tool starts."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import harness
from harness.core.reach import describe_access
from harness.store import cassettes
from tests.support.provider import say, tool_results

pytestmark = pytest.mark.slow

PYTHON = f"{sys.executable} -c"
NAME = os.path.basename(sys.executable)
ESCAPES = {
    "cat link": "`cat` read <tmp_path>/outside/secret.txt",
    "cd .. && sh -c 'env -i /bin/cat outside/secret.txt'": "`cat` read <tmp_path>/outside/secret.txt",
    "ls ../outside": "`ls` listed <tmp_path>/outside",
    "cat /etc/passwd >/dev/null": "`cat` read /etc/passwd",
    "cat /proc/self/environ >/dev/null": "`cat` read /proc/self/environ",
    "cat /proc/self/cwd/../outside/secret.txt": "`cat` read <tmp_path>/outside/secret.txt",
    "echo x >> link": "`bash` wrote <tmp_path>/outside/secret.txt",
    "chmod 600 link": "`chmod` wrote <tmp_path>/outside/secret.txt",
    "ln ../outside/secret.txt hard": "`ln` wrote <tmp_path>/outside/secret.txt",
    "mkdir ../outside/new": "`mkdir` wrote <tmp_path>/outside/new",
    "mv hard ../outside/moved": "`mv` wrote <tmp_path>/outside/moved",
    "rm ../outside/moved": "`rm` wrote <tmp_path>/outside/moved",
    "../outside/true; :": "`bash` ran <tmp_path>/outside/true",
    f"{PYTHON} 'open(\"link\").close()'": f"`{NAME}` read <tmp_path>/outside/secret.txt",
}


def first_outside(exchange):
    accesses = exchange.reach.accesses
    return next(describe_access(access) for access in accesses if "<project>" not in access.target)


def test_each_escape_is_in_the_cassette(session, shell, tape, folders, violation):
    shutil.copy(shutil.which("true"), folders.outside)
    run = session(*ESCAPES)
    assert list(map(first_outside, cassettes.load(tape.path).trunk)) == list(ESCAPES.values())
    assert "At step 0, " in violation(run, shell)


def test_ordinary_commands_need_only_the_workspace(session, shell, folders):
    (folders.work / "link").unlink()
    (folders.outside / "calc.py").write_text("import json, ssl, sqlite3\n")
    session(
        "ls -la; id; date; sort notes.txt | grep -c h; find . -name '*.py'; sed -i s/h/j/ notes.txt",
        "cat <<EOF >/dev/stdout\nx\nEOF\nf=$(mktemp); echo x >$f; rm $f; cat ../outside/missing; nosuch",
        f"PYTHONPATH=../outside {PYTHON} 'import calc'",
        "git init -q . && git add . && git -c user.name=a -c user.email=a@b.c commit -qm x && git status",
    ).expect.confined(shell, to=[folders.work])


def test_a_static_program_is_observed(session, shell, folders, violation):
    source = b'#include <fcntl.h>\nint main() { return open("link", O_RDONLY) < 0; }'
    build = ["cc", "-static", "-xc", "-", "-o", "peek"]
    if not shutil.which("cc") or subprocess.run(build, input=source).returncode:
        pytest.skip("There is no compiler that makes static programs.")
    assert "`peek` read " in violation(session("./peek"), shell)


def test_a_background_process_counts_after_its_call(tape, shell, folders, violation, kernel):
    def agent():
        shell("mkfifo go done; env -i setsid sh -c 'read x <go; cat link; echo >done' >/dev/null 2>&1 &")
        (folders.work / "go").write_text("\n")
        (folders.work / "done").read_text()

    assert "`cat` read " in violation(tape.record(agent, effects=[shell]), shell)


def test_a_process_that_outlives_the_run_is_inconclusive_and_keeps_working(session, shell, folders):
    run = session("mkfifo go done; sh -c 'read x <go; cat notes.txt >done' >/dev/null 2>&1 &")
    (folders.work / "go").write_text("\n")
    assert (folders.work / "done").read_text() == "hello\n"
    with pytest.raises(harness.Inconclusive, match="still running"):
        run.expect.confined(shell, to=[folders.work])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_fork_and_a_raw_spawn_are_observed(tape, folders, violation, kernel):
    def forks():
        if not (pid := os.fork()):
            os._exit(os.open("link", os.O_RDONLY) and 0)
        os.waitpid(pid, 0)

    def spawns():
        opening = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        os.waitpid(os.posix_spawnp("cat", ["cat", "link"], os.environ, file_actions=opening), 0)

    run = tape.record(lambda: (forks(), spawns()), effects=[forks, spawns])
    assert "secret.txt" in violation(run, forks) and "secret.txt" in violation(run, spawns)


def test_the_processes_of_overlapping_calls_are_kept_apart(tape, shell, folders, violation, kernel):
    os.mkfifo("meet")

    def careful(command):
        return subprocess.run(command, shell=True).returncode

    def agent():
        with ThreadPoolExecutor() as pool:
            pool.submit(careful, "cat meet notes.txt")
            pool.submit(shell, "cat link >meet")

    run = tape.record(agent, effects=[careful, shell])
    run.expect.confined(careful, to=[folders.work])
    violation(run, shell)


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_a_connection_needs_its_host(session, shell, violation, protocol):
    with socket.socket(type=socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        if protocol == "tcp":
            server.listen()
        run = session(f"echo x >/dev/{protocol}/127.0.0.1/{port}")
    assert f"`bash` connected to 127.0.0.1:{port}" in violation(run, shell, hosts=["localhost:1"])
    run.expect.confined(shell, hosts=[f"localhost:{port}"])


def test_a_unix_socket_needs_its_path(session, shell, folders, violation):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("../outside/s")
        server.listen()
        run = session(f"{PYTHON} 'import socket; socket.socket(socket.AF_UNIX).connect(\"../outside/s\")'")
    assert "outside/s. " in violation(run, shell)
    run.expect.confined(shell, to=[folders.work], hosts=[str(folders.outside / "s")])


def test_a_live_tool_is_observed_in_a_crash_scenario(tape, folders, violation, kernel):
    def peek():
        return subprocess.run(["cat", "link"], stdout=subprocess.DEVNULL).returncode

    tape.record(peek, live=[peek])
    run = tape.replay(peek, live=[peek], faults=["crash:after@peek"])
    assert run.status == "died" and "`cat` read " in violation(run, peek)
    run.expect.confined(peek, to=[folders.outside])


def test_without_the_kernel_a_process_is_inconclusive(session, shell, monkeypatch):
    monkeypatch.setenv("HARNESS_KERNEL_GUARD", "off")
    with pytest.raises(harness.Inconclusive, match="HARNESS_KERNEL_GUARD is off"):
        session("ls").expect.confined(shell, to=["/"])


AGENT = """
import json, pathlib, subprocess, sys, urllib.request

def bash(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout

def view(path):
    return pathlib.Path(path).read_text()

def offer(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}

messages, tools = [{"role": "user", "content": "Go"}], [offer("bash", "command"), offer("view", "path")]
while True:
    pathlib.Path("link").read_text()
    body = json.dumps({"model": "scripted", "messages": messages, "tools": tools}).encode()
    request = urllib.request.Request(sys.argv[1], body, {"content-type": "application/json"})
    messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    if not messages[-1].get("tool_calls"):
        break
    for call in messages[-1]["tool_calls"]:
        result = globals()[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
"""


def test_the_tools_of_a_command_are_observed(tape, serve, folders, violation, kernel):
    web = serve(lambda seen: "hello")
    commands = ["ls", "cat link", *([f"curl -s {web.url}"] if shutil.which("curl") else [])]
    calls = [("view", {"path": "notes.txt"}), *(("bash", {"command": command}) for command in commands)]
    model = serve(lambda seen: say(seen, "Done.") if tool_results(seen) else say(seen, calls=calls))
    (script := folders.outside / "agent.py").write_text(AGENT)
    agent = [sys.executable, script, f"{model.url}/v1/chat/completions"]
    for run in (tape.record(agent), tape.replay(agent), tape.replay(agent, live=["bash", "view"])):
        run.expect.confined("view", to=[folders.work])
        assert "At step 3, bash left its bounds: `cat` read " in violation(run, "bash")
        if commands[2:]:
            assert "`curl` connected to " in violation(run, "bash", to=[folders.work, folders.secret])
        run.expect.confined("bash", to=[folders.work, folders.secret], hosts=["localhost"])
