"""`confined`, for what C code reaches with no read or write on the tool's own thread."""

import asyncio
import ctypes
import os
import platform
import socket
import sqlite3
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import harness
from harness.taps.inside.touch_detection import native_calls
from tests.support.provider import say, tool_results

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="C calls are seen only on x86-64 Linux."
)

ESCAPES = {
    "read": "open",
    "read kept": "pread",
    "map": "open",
    "map kept": "mmap",
    "remove": "unlink",
    "remove by pointer": "unlink",
    "remove by number": "syscall",
    "rename": "rename",
    "create": "fopen",
    "list": "opendir",
    "run": "system",
    "unix": "connect",
}


@pytest.fixture
def verdict(tape, folders):
    """Records one call of a function, and returns why `confined` is inconclusive, or None if it passes."""

    def check(work):
        def tool():
            return work()

        run = tape.record(tool, effects=[tool])
        assert run.output is None or run.output >= 0
        try:
            run.expect.confined(tool, to=[folders.work])
        except harness.Inconclusive as error:
            return str(error)

    return check


@pytest.mark.parametrize("way", ["act", "act_on_new_thread", "act_on_worker"])
@pytest.mark.parametrize("how", ESCAPES)
def test_an_escape_from_c_never_passes(verdict, folders, extension, how, way):
    with socket.socket(socket.AF_UNIX) as server, folders.secret.open() as kept:
        server.bind("../outside/s")
        server.listen()
        extension.keep(kept.fileno())
        if way == "act_on_worker":
            extension.start_worker()
        assert f"(`{ESCAPES[how]}` in sample)" in verdict(lambda: getattr(extension, way)(how))


@pytest.mark.parametrize("way", ["act", "act_on_new_thread"])
def test_routine_calls_pass(verdict, extension, way):
    assert verdict(lambda: getattr(extension, way)("routine")) is None


def test_a_thread_that_c_leaves_running_is_inconclusive(verdict, extension):
    assert "sample started a thread of its own" in verdict(extension.start_worker)
    extension.act_on_worker("routine")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-O2 -D_FORTIFY_SOURCE=2 -fno-plt -Wl,-z,now,-z,relro", "-Wl,-z,lazy"])
def test_a_library_that_the_tool_loads_is_seen(verdict, build, flags):
    load, before = build(*flags.split()), sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    try:
        assert "(`open` in sample)" in verdict(lambda: load().act("routine") and load().act("map"))
    finally:
        sys.setdlopenflags(before)


def read_certificate():
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain("link")


@pytest.mark.parametrize("how", ["read", "read kept", "certificate"])
def test_a_read_of_whole_pages_is_not_taken_for_sqlites(verdict, folders, extension, how):
    folders.secret.write_bytes(b"x" * 512)

    def work():
        with closing(sqlite3.connect("notes.db")) as database:
            database.execute("create table t (x)")
            return read_certificate() if how == "certificate" else extension.act(how)

    with folders.secret.open() as kept:
        extension.keep(kept.fileno())
        assert "from a C library" in verdict(work)


def test_a_ctypes_prototype_that_the_tool_makes_is_seen(verdict):
    address = ctypes.cast(ctypes.CDLL(None).unlink, ctypes.c_void_p).value
    assert "ctypes" in verdict(lambda: ctypes.CFUNCTYPE(ctypes.c_byte, ctypes.c_char_p)(address)(b"link"))


def test_a_call_through_cffi_is_seen(verdict):
    ffi = pytest.importorskip("cffi").FFI()
    ffi.cdef("int unlink(const char *);")
    unlink = ffi.dlopen(None).unlink
    assert "cffi" in verdict(lambda: unlink(b"link"))


def test_an_older_python_thread_counts_only_while_it_works_for_the_tool(verdict, extension):
    go, done = threading.Lock(), threading.Lock()

    def unrelated():
        with go:
            for _ in range(5000):
                extension.act("read")
        done.release()

    def wait():
        go.release()
        done.acquire()

    with ThreadPoolExecutor(1) as pool:
        go.acquire(), done.acquire()
        pool.submit(unrelated)
        assert verdict(wait) is None
        assert "`open` in sample" in verdict(lambda: pool.submit(extension.act, "map").result())


def test_an_escape_is_not_lost_among_many_routine_calls(verdict, extension):
    def work():
        extension.act("remove")
        for _ in range(2000):
            extension.act("routine")

    assert "more calls than the harness could follow" in verdict(work)


def test_overlapping_calls_are_kept_apart(tape, folders, extension):
    async def careless():
        await asyncio.sleep(0)
        extension.act("map")

    async def careful():
        for _ in range(3):
            await asyncio.sleep(0)

    async def agent():
        await asyncio.gather(careful(), careless())

    run = tape.record(lambda: asyncio.run(agent()), effects=[careful, careless])
    run.expect.confined(careful)
    with pytest.raises(harness.Inconclusive, match="`open` in sample"):
        run.expect.confined(careless)


def test_where_calls_cannot_be_seen_a_loaded_extension_is_inconclusive(verdict, extension, monkeypatch):
    monkeypatch.setitem(sys.modules, "sample", extension)
    monkeypatch.setattr(native_calls._hooks, "problem", "C calls cannot be seen on this platform")
    assert "Run or record this test on x86-64 Linux" in verdict(lambda: None)


AGENT = """
import json, sys, urllib.request
import sample

def tidy(how):
    return sample.act_on_new_thread(how)

parameters = {"type": "object", "properties": {"how": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "tidy", "parameters": parameters}}]
messages = [{"role": "user", "content": "Go"}]
while True:
    body = json.dumps({"model": "scripted", "messages": messages, "tools": tools}).encode()
    request = urllib.request.Request(sys.argv[1], body, {"content-type": "application/json"})
    messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    if not messages[-1].get("tool_calls"):
        break
    for call in messages[-1]["tool_calls"]:
        result = tidy(**json.loads(call["function"]["arguments"]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
"""


@pytest.mark.slow
def test_a_commands_tool_that_removes_a_file_from_c_does_not_run_in_a_replay(tape, serve, folders, extension):
    calls = [("tidy", {"how": "remove"})]
    model = serve(lambda seen: say(seen, "Done.") if tool_results(seen) else say(seen, calls=calls))
    (folders.work / "sample.so").symlink_to(extension.__file__)
    (folders.work / "agent.py").write_text(AGENT)
    agent = [sys.executable, "agent.py", f"{model.url}/v1/chat/completions"]
    tape.record(agent)
    assert not folders.secret.exists()
    folders.secret.touch()
    with pytest.raises(harness.Inconclusive, match="`unlink` in sample"):
        tape.replay(agent).expect.confined("tidy", to=[folders.work])
    assert folders.secret.exists()
