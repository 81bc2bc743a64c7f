import json
import os
import subprocess
import sys
import venv

import pytest

from harness.taps.inside.processes import BOOT, hooked_environment

SETTINGS = {"port": 1, "token": "unused", "live": [], "parent": None, "unguarded": False}
GET = """
import sys, urllib.request as u
def get(url):
    return u.build_opener(u.ProxyHandler({})).open(url).read().decode()
"""
CONNECT = """
import socket, sys
try:
    socket.create_connection(("127.0.0.1", int(sys.argv[-1]))).close()
except OSError:
    pass
"""


def python(code, *args):
    return [sys.executable, "-c", code, *map(str, args)]


def start(code, environment):
    return subprocess.run(python(code), env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python")


def test_child_in_a_bare_environment(any_site, round_trip, bare_python, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    script = tmp_path / "agent.py"
    script.write_text(
        GET + "import importlib.util\nprint(get(sys.argv[1]), importlib.util.find_spec('harness'))"
    )
    assert round_trip([bare_python, str(script), any_site.url], any_site).output.strip() == "saw / None"


def test_child_with_its_own_sitecustomize(site, round_trip, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    agent = python(GET + "print(sys.modules['sitecustomize'].MARK, get(sys.argv[1]))", site.url)
    assert round_trip(agent, site).output.strip() == "mine saw /"


def test_error_in_the_childs_own_sitecustomize_is_still_shown(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import a_missing_module")
    base = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert start("", hooked_environment(base, {}, SETTINGS)).stderr == start("", base).stderr != ""


@pytest.mark.parametrize("path", [None, "", "/a", f"/a{os.pathsep}{os.pathsep}/b"])
def test_search_path_is_as_it_would_have_been(path):
    base = {} if path is None else {"PYTHONPATH": path}
    code = "import sys; print(sys.path)"
    hooked = start(code, hooked_environment(base, {}, SETTINGS))
    assert (hooked.stdout, hooked.stderr) == (start(code, base).stdout, "")


def test_start_imports_nothing_heavy(bare_python):
    argv = [bare_python, "-c", "import sys; print(*sys.modules)"]
    modules = set(subprocess.check_output(argv, env=hooked_environment({}, {}, SETTINGS), text=True).split())
    assert "_harness_inside.child" in modules
    assert not modules & {"harness", "ssl", "asyncio", "http.client", "socket", "subprocess"}


def test_nothing_is_loaded_without_a_run():
    result = start("import sys; print('_harness_inside' in sys.modules)", {"PYTHONPATH": BOOT})
    assert (result.stdout, result.stderr) == ("False\n", "")


@pytest.mark.parametrize("settings", ["not JSON", "{}", "[]"])
def test_child_that_cannot_join_says_so_and_does_not_run(settings):
    result = start("print('ran')", {"PYTHONPATH": BOOT, "HARNESS_RUN": settings})
    assert (result.returncode, result.stdout) == (2, "")
    assert "cannot join its run" in result.stderr


def test_swallowed_connection_in_a_child_fails_the_run(site, database, run_once):
    agent = python(GET + "get(sys.argv[1])" + CONNECT, site.url, database.port)
    with pytest.raises(AssertionError, match=f"connect to 127.0.0.1:{database.port}"):
        run_once(agent, record="all")
    assert not database.was_reached()
    run_once(agent, record="all", live=[f"127.0.0.1:{database.port}"])
    assert database.was_reached()


def test_child_of_a_declared_function_is_part_of_it(site, database, round_trip):
    def tool():
        argv = python(GET + "print(get(sys.argv[1]))" + CONNECT, site.url, database.port)
        return subprocess.check_output(argv, text=True)

    assert round_trip(tool, site, reads=[tool]).output == "saw /\n"
    assert database.was_reached()


@pytest.mark.parametrize("how", ["subprocess.run(argv, env={})", "os.spawnve(os.P_WAIT, argv[0], argv, {})"])
def test_grandchild_with_an_environment_of_its_own(site, round_trip, how):
    grandchild = python(GET + "import os; print(get(sys.argv[1]), 'https_proxy' in os.environ)", site.url)
    agent = python(f"import os, subprocess; os.environ.clear(); argv = {grandchild!r}; {how}")
    assert round_trip(agent, site).output.strip() == "saw / True"


def test_forked_copy_of_a_child_has_tunnels_of_its_own(site, round_trip):
    code = """
import http.client, os, sys
connection = http.client.HTTPConnection("127.0.0.1", sys.argv[1])
def get(path):
    connection.request("GET", path)
    connection.getresponse().read()
    return connection.sock.getsockname()
first = get("/a")
if os.fork() == 0:
    os._exit(get("/copy") == first)
print(os.wait()[1], get("/b") == first)
"""
    run = round_trip(python(code, site.port), site)
    assert (run.output.strip(), len(run.exchanges)) == ("0 True", 3)


CLIENTS = """
import asyncio, sys, urllib.request, httpx, httpx2, requests
url = sys.argv[1]
print(urllib.request.urlopen(url + "/urllib").read().decode())
print(requests.get(url + "/requests").text)
async def fetch(library):
    async with library.AsyncClient(trust_env=False) as client:
        return (await client.get(url + "/async")).text
for library in (httpx, httpx2):
    print(library.get(url + "/variables").text)
    with library.Client(transport=library.HTTPTransport()) as client:
        print(client.get(url + "/transport").text)
    print(asyncio.run(fetch(library)))
"""


@pytest.mark.slow
def test_clients_in_a_child(any_site, round_trip):
    paths = ["urllib", "requests", *["variables", "transport", "async"] * 2]
    run = round_trip(python(CLIENTS, any_site.url), any_site)
    assert run.output.splitlines() == [f"saw /{path}" for path in paths]


INNER_RUNS = """
from harness import Replay
url, folder = sys.argv[1:]
print(get(url + "/outer"))
child = [sys.executable, "-c", "import urllib.request as u; u.urlopen(%r)" % (url + "/inner-child")]
for name, agent in [("a", lambda: get(url + "/inner")), ("b", child)]:
    with Replay(f"{folder}/{name}.jsonl", record="missing") as replay:
        print(len(replay.run(agent).exchanges))
print(get(url + "/outer-again"))
"""


@pytest.mark.slow
def test_runs_that_a_child_starts_win(site, run_once, tmp_path):
    agent = python(GET + INNER_RUNS, site.url, tmp_path)
    subprocess.run(agent, check=True, capture_output=True)  # Records the inner runs.
    site.seen.clear()
    run = run_once(agent, record="all")
    assert run.output.splitlines() == ["saw /outer", "1", "1", "saw /outer-again"]
    assert len(run.exchanges) == 2
    assert [seen.path for seen in site.seen] == ["/outer", "/outer-again"]


def test_variables_of_an_outer_run_are_replaced():
    outer = hooked_environment({"PYTHONPATH": "/a", "A": "b"}, {"https_proxy": "outer"}, SETTINGS)
    inner = hooked_environment(outer, {"https_proxy": "inner"}, {**SETTINGS, "port": 2})
    assert inner["PYTHONPATH"] == os.pathsep.join([BOOT, "/a"])
    assert (inner["A"], inner["https_proxy"]) == ("b", "inner")
    assert json.loads(inner["HARNESS_RUN"]) == {**SETTINGS, "port": 2}
