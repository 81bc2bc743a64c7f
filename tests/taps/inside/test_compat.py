"""What happens when Python or a library renames a private name.

Each test runs the real library in a new interpreter, with the name changed in its source as it is imported.
The agents swallow their errors, and the traffic is counted on the server's side.
"""

import os
import platform
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from harness import CheckFailed
from harness.taps.inside import compat
from harness.taps.inside.compat import cpython
from harness.taps.inside.patches import PatchError, acquire
from tests.conformance.taps import node
from tests.conftest import CHECKOUT

RENAME = """
import re
from importlib.machinery import SourceFileLoader

def rename(package, old, new="renamed"):
    real_get_code = SourceFileLoader.get_code

    def get_code(loader, name):
        if f"{name}.".startswith(f"{package}.") and re.search(rf"\\b{old}\\b", loader.get_source(name)):
            return compile(re.sub(rf"\\b{old}\\b", new, loader.get_source(name)), loader.path, "exec")
        return real_get_code(loader, name)

    SourceFileLoader.get_code = get_code
"""

RUN = """
import asyncio, sys, urllib.request
import harness

def call(work):
    try:
        if asyncio.iscoroutine(pending := work()):
            asyncio.run(pending)
    except Exception:
        pass

def run(work, attempts=1):
    def agent():
        urllib.request.urlopen(URL + "/tapped").close()
        for _ in range(attempts):
            call(work)

    try:
        with harness.Replay("./c.jsonl", record="all") as replay:
            replay.run(agent)
        print("passed")
    except harness.CheckFailed as error:
        print("failed:", " ".join(str(error).split()))
"""


@pytest.fixture
def script(tmp_path, site, database):
    """Return a function that runs `setup` and then `code` in a new interpreter, and returns its outcomes."""

    def run(setup, code):
        addresses = f"URL, ADDRESS = {site.url!r}, '127.0.0.1:{database.port}'\n"
        source = RENAME + addresses + textwrap.dedent(setup) + RUN + textwrap.dedent(code)
        environment = {**os.environ, "PYTHONPATH": str(CHECKOUT), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        done = subprocess.run(
            [sys.executable, "-c", source], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return [line for line in done.stdout.splitlines() if line.startswith(("passed", "failed:"))]

    return run


def assert_explains(outcome, distribution, missing):
    installed = platform.python_version() if distribution == "Python" else version(distribution)
    assert outcome.startswith("failed:")
    assert f"{distribution} {installed} does not have" in outcome
    assert missing in outcome
    assert "Upgrade replay-harness" in outcome


def untapped_paths(site):
    return [seen.path for seen in site.seen if seen.path != "/tapped"]


GRPC = """
def call_grpc():
    import grpc
    grpc.insecure_channel(ADDRESS).unary_unary("/shop/Get")(b"", timeout=2)

async def call_async_grpc():
    import grpc
    await grpc.aio.insecure_channel(ADDRESS).unary_unary("/shop/Get")(b"", timeout=2)
"""


@pytest.mark.parametrize(("name", "work"), [("_target", "call_grpc"), ("_references", "call_async_grpc")])
def test_grpc_without_an_attribute_is_refused_only_when_it_is_used(script, database, name, work):
    imported, used = script(f"rename('grpc', {name!r}); import grpc", f"{GRPC}\nrun(int); run({work})")
    assert imported == "passed"
    assert_explains(used, "grpcio", name)
    assert not database.was_reached()


def test_grpc_with_renamed_classes_is_still_guarded(script, database):
    [outcome] = script("rename('grpc', '_UnaryUnaryMultiCallable')", f"{GRPC}\nrun(call_grpc)")
    assert f"gRPC call to 127.0.0.1:{database.port}" in outcome
    assert not database.was_reached()


def test_grpc_with_a_moved_module_fails_however_it_is_imported(script, database):
    moved = """
    import importlib.util, pathlib, shutil
    shutil.copytree(pathlib.Path(importlib.util.find_spec("grpc").origin).parent, "grpc")
    pathlib.Path("grpc/_channel.py").rename("grpc/_moved.py")
    source = pathlib.Path("grpc/__init__.py")
    source.write_text(source.read_text().replace("import _channel", "import _moved as _channel"))
    """
    import_again = (
        "\nfor name in [name for name in sys.modules if name.startswith('grpc.')]: del sys.modules[name]"
    )
    code = f"{GRPC}\nrun(call_grpc, attempts=2){import_again}\nimport grpc; run(call_grpc)"
    imported_in_the_run, imported_before = script(moved, code)
    assert_explains(imported_in_the_run, "grpcio", "grpc._channel")
    assert_explains(imported_before, "grpcio", "grpc._channel")
    assert not database.was_reached()


@pytest.mark.slow
def test_litellm_without_its_private_function(script, site):
    code = """
    import litellm
    from litellm.rust_bridge import runtime

    def send(path):
        return lambda: litellm.anthropic.messages.acreate(
            model="anthropic/claude-sonnet-4-5", messages=[{"role": "user", "content": "hello"}],
            max_tokens=5, api_base=URL + path, api_key="dummy", timeout=5,
        )

    call(send("/no-run"))
    run(int)
    run(send("/fallback"))
    del runtime.aattempt
    run(send("/no-fallback"))
    """
    imported, used, unguardable = script("rename('litellm.rust_bridge', '_aattempt_native')", code)
    assert imported == "passed"
    assert_explains(used, "litellm", "_aattempt_native")
    assert_explains(unguardable, "litellm", "_aattempt_native")
    assert {path.split("/")[1] for path in untapped_paths(site)} == {"no-run"}


def test_litellm_with_no_native_route_needs_no_guard(script, tmp_path):
    (tmp_path / "litellm").mkdir()
    (tmp_path / "litellm" / "__init__.py").touch()
    assert script("", "import litellm; run(int)") == ["passed"]
    (tmp_path / "litellm" / "native.abi3.so").touch()
    [outcome] = script("", "import litellm; run(int)")
    assert_explains(outcome, "litellm", "litellm.rust_bridge.runtime")


@pytest.mark.parametrize("name", ["_create_connection", "_factory"])
def test_aiohttp_is_refused_only_when_it_is_used(script, site, name):
    code = """
    import aiohttp

    async def get():
        async with aiohttp.ClientSession() as session:
            await session.get(URL + "/aiohttp")

    run(int); run(get)
    """
    imported, used = script(f"rename('aiohttp', {name!r})", code)
    assert imported == "passed"
    assert_explains(used, "aiohttp", name)
    assert untapped_paths(site) == []


@pytest.mark.parametrize("name", ["_connect", "_network_backend"])
def test_httpcore_in_a_child_is_refused(run_once, site, name):
    code = f"""{RENAME}
rename("httpcore", {name!r})
import contextlib, httpx
httpx.get("{site.url}/tapped")
with contextlib.suppress(Exception):
    httpx.get("{site.url}/direct", trust_env=False)
"""
    with pytest.raises(CheckFailed) as caught:
        run_once([sys.executable, "-c", code], record="all")
    assert_explains(f"failed: {caught.value}", "httpcore", name)
    assert untapped_paths(site) == []


def test_urllib3_refuses_only_subclasses(script, site):
    code = """
    import urllib3

    class Custom(urllib3.connection.HTTPConnection):
        pass

    run(lambda: urllib3.request("GET", URL + "/plain"))
    run(lambda: Custom(URL.removeprefix("http://")).request("GET", "/custom"))
    """
    plain, custom = script("rename('urllib3', '_new_conn')", code)
    assert plain == "passed"
    assert_explains(custom, "urllib3", "_new_conn")
    assert untapped_paths(site) == ["/plain"]


@pytest.mark.slow
def test_mcp_calls_are_refused(script, site, tmp_path):
    code = """
    from mcp import Client, StdioServerParameters
    from mcp.client.stdio import stdio_client
    from mcp.server import MCPServer

    server = MCPServer("shop")

    @server.tool()
    def refund() -> str:
        open("refunded", "w").close()
        return "done"

    async def in_process():
        async with Client(server) as client:
            await client.call_tool("refund")

    async def over_stdio():
        async with stdio_client(StdioServerParameters(command="touch", args=["started"])):
            pass

    run(int); run(in_process); run(over_stdio)
    """
    renames = (
        "rename('mcp.client.session', '_dispatcher'); rename('mcp.client.stdio', '_terminate_process_tree')"
    )
    imported, in_process, over_stdio = script(renames, code)
    assert imported == "passed"
    assert_explains(in_process, "mcp", "_dispatcher")
    assert_explains(over_stdio, "mcp", "_terminate_process_tree")
    assert not (tmp_path / "refunded").exists() and not (tmp_path / "started").exists()


def test_fork_server_is_refused_if_it_cannot_be_replaced(script, site):
    code = """
    import multiprocessing

    def work():
        worker = multiprocessing.get_context("forkserver").Process(target=urllib.request.urlopen, args=[URL])
        worker.start()
        worker.join()

    run(work)
    """
    [outcome] = script("rename('multiprocessing', '_Popen')", code)
    assert_explains(outcome, "Python", "_Popen")
    assert untapped_paths(site) == []


def test_only_a_run_with_a_clock_needs_asyncios_internals(script):
    code = """
    run(int)
    try:
        with harness.Replay("./c.jsonl", faults=["timeout@GET */tapped"]) as replay:
            replay.run(lambda: call(lambda: urllib.request.urlopen(URL + "/tapped", timeout=5)))
    except harness.CheckFailed as error:
        print("failed:", " ".join(str(error).split()))
    """
    without_clock, with_clock = script("rename('asyncio', '_ssock')", code)
    assert without_clock == "passed"
    assert_explains(with_clock, "Python", "_ssock")


def test_unknown_bytecode_for_a_with_block_is_noticed(monkeypatch):
    import dis

    real_instructions = dis.get_instructions

    def instructions(code):
        for instruction in real_instructions(code):
            is_known = instruction.opname in ("BEFORE_WITH", "LOAD_SPECIAL")
            yield instruction._replace(opname="ENTER") if is_known else instruction

    monkeypatch.setattr(dis, "get_instructions", instructions)
    monkeypatch.setattr(cpython, "_read_bytecode", cpython._read_bytecode.__wrapped__)
    with pytest.raises(PatchError, match=r"Python 3\S+ does not have the expected bytecode for `with lock:`"):
        cpython._probe_threading.__wrapped__()


def test_node_timers_are_probed():
    module = CHECKOUT / "harness/taps/inside/node/compat.cjs"
    code = f"""
    const {{ timerProblem }} = require({str(module)!r});
    console.log(timerProblem());
    globalThis.setTimeout = () => ({{}});
    console.log(timerProblem());
    """
    intact, changed = subprocess.check_output([node(), "-e", code], text=True).splitlines()
    assert intact == "null"
    assert "does not have `Timeout._idleStart`" in changed


def test_pool_workers_and_thread_targets():
    with ThreadPoolExecutor(1) as pool:
        assert compat.is_pool_worker(pool.submit(threading.current_thread).result())
    thread = threading.Thread(target=print)
    assert compat.thread_target(thread) is print
    assert not compat.is_pool_worker(thread)


def test_a_module_that_another_thread_is_importing_is_waited_for(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text("import gates; gates.started.set(); gates.go.wait(); name = 1")
    gates = SimpleNamespace(started=threading.Event(), go=threading.Event())
    monkeypatch.setitem(sys.modules, "gates", gates)
    monkeypatch.syspath_prepend(tmp_path)
    found = []

    def patch(module):
        try:
            found.append(module.name)
        finally:
            gates.go.set()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(__import__, "slow_library")
        gates.started.wait()
        acquire(lambda patches: patches.when_imported("slow_library", patch))()
    del sys.modules["slow_library"]
    assert found == [1]
