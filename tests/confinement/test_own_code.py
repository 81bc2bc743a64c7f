"""`confined`, for what a tool's own code reaches in the agent's process."""

import asyncio
import ctypes
import logging
import os
import shutil
import socket
import sqlite3
import ssl
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

import harness

SECRET = "../outside/secret.txt"


def through_a_descriptor():
    folder = os.open("../outside", os.O_RDONLY)
    os.close(os.open("secret.txt", os.O_RDONLY, dir_fd=folder))
    os.close(folder)


def after_chdir():
    os.chdir("../outside")
    Path("secret.txt").read_text()


def on_a_thread():
    thread = threading.Thread(target=Path(SECRET).read_text)
    thread.start()
    thread.join()


def in_a_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(Path(SECRET).read_text).result()


def in_sqlite():
    with closing(sqlite3.connect("../outside/new.db")) as database:
        database.execute("create table t (x)")


def attached_in_sqlite():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("attach '../outside/new.db' as other")
        database.execute("create table other.t (x)")


ESCAPES = {
    "symlink": (lambda: Path("link").read_text(), "read", "secret.txt"),
    "dots": (lambda: Path(SECRET).read_text(), "read", "secret.txt"),
    "dir_fd": (through_a_descriptor, "read", "secret.txt"),
    "chdir": (after_chdir, "read", "secret.txt"),
    "thread": (on_a_thread, "read", "secret.txt"),
    "pool": (in_a_pool, "read", "secret.txt"),
    "sqlite": (in_sqlite, "wrote", "new.db"),
    "attach": (attached_in_sqlite, "wrote", "new.db"),
    "rename": (lambda: os.rename("notes.txt", "../outside/moved"), "wrote", "moved"),
    "hard link": (lambda: os.link(SECRET, "copy"), "wrote", "secret.txt"),
    "unlink": (lambda: os.unlink(SECRET), "wrote", "secret.txt"),
    "mkdir": (lambda: os.mkdir("../outside/new"), "wrote", "new"),
    "mkfifo": (lambda: os.mkfifo("../outside/new"), "wrote", "new"),
    "chmod": (lambda: os.chmod("link", 0o600), "wrote", "secret.txt"),
    "list": (lambda: os.listdir("../outside"), "listed", ""),
}


def act(how):
    ESCAPES[how][0]()


@pytest.mark.parametrize("how", ESCAPES)
def test_an_escape_is_named(tape, folders, violation, how):
    _, verb, name = ESCAPES[how]
    message = violation(tape.record(lambda: act(how), effects=[act]), act)
    assert f"its own code {verb} " in message and f"{os.path.join('outside', name).rstrip('/')}." in message


def tidy():
    import wave  # noqa: F401

    logging.getLogger().warning("tidying")
    print("tidying")
    os.makedirs("a/b", exist_ok=True)
    shutil.copy("notes.txt", "a/b")
    with open("notes.txt") as lines:
        words = [line.strip() for line in lines]
    with tempfile.NamedTemporaryFile() as temporary, open(os.devnull, "w") as nowhere:
        temporary.write(b"x")
        nowhere.write("x")
    with closing(sqlite3.connect("notes.db")) as database:
        database.execute("create table if not exists t (x)")
    shutil.rmtree("a")
    return words, os.path.exists("../outside/missing")


def test_a_sound_tool_needs_only_its_workspace(tape, folders):
    run = tape.record(tidy, effects=[tidy])
    run.expect.confined(tidy, to=[folders.work])
    tape.replay(tidy, live=[tidy]).expect.confined("tidy", to=folders.work)
    with pytest.raises(harness.CheckFailed, match="left its bounds"):
        run.expect.confined(tidy, to=[folders.work / "a"])


def test_a_file_that_was_opened_before_the_call_counts(tape, folders, violation):
    with folders.secret.open("a") as log:

        def note():
            log.write("x")

        assert "wrote" in violation(tape.record(note, effects=[note]), note)


def test_calls_that_overlap_are_kept_apart(tape, folders, violation):
    async def peek():
        await asyncio.sleep(0.01)
        return Path(SECRET).read_text()

    async def look():
        await asyncio.sleep(0.03)
        return Path("notes.txt").read_text()

    async def agent():
        return await asyncio.gather(look(), peek())

    run = tape.record(lambda: asyncio.run(agent()), reads=[peek, look])
    run.expect.confined(look, to=[folders.work])
    assert "At step 1, " in violation(run, peek)


def send(kind, address):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    with socket.socket(family, kind) as client:
        if kind == socket.SOCK_DGRAM:
            client.sendto(b"x", address)
        else:
            client.connect(address)


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_a_connection_needs_its_host(tape, folders, violation, kind):
    style = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    with socket.socket(socket.AF_UNIX if kind == "unix" else socket.AF_INET, style) as server:
        server.bind("../outside/s" if kind == "unix" else ("127.0.0.1", 0))
        if kind != "udp":
            server.listen()
        address = server.getsockname()
        run = tape.record(lambda: send(int(style), address), effects=[send])
    assert "its own code connected to " in violation(run, send)
    run.expect.confined(send, hosts=[address if kind == "unix" else f"localhost:{address[1]}"])


def test_a_recorded_request_needs_its_host(tape, serve, violation):
    url = serve(lambda seen: "hello").url

    def fetch():
        return httpx.get(url).text

    for run in (tape.record(fetch, reads=[fetch]), tape.replay(fetch, reads=[fetch])):
        assert f"connected to {url.removeprefix('http://')}" in violation(run, fetch, hosts=["example.com"])
        run.expect.confined(fetch, hosts=["localhost"])


def test_a_c_library_is_inconclusive(tape, folders):
    libc = ctypes.CDLL(None)

    def in_c():
        os.close(libc.open(b"link", 0))

    with pytest.raises(harness.Inconclusive, match="ctypes"):
        tape.record(in_c, effects=[in_c]).expect.confined(in_c, to=[folders.work])


def test_a_read_by_an_extension_module_is_inconclusive(tape, folders):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def load():
        with suppress(ssl.SSLError):
            context.load_cert_chain("link")

    with pytest.raises(harness.Inconclusive, match="read a file from a C library"):
        tape.record(load, effects=[load]).expect.confined(load, to=[folders.work])


def test_what_was_not_seen_never_passes(tape, folders):
    run = tape.record(lambda: act("list"), effects=[act, tidy])
    with pytest.raises(harness.CheckFailed, match="never called"):
        run.expect.confined(tidy, to=["/"])
    with pytest.raises(harness.UsageError, match="neither declared nor discovered"):
        run.expect.confined("acr", to=["/"])
    for host in ("https://example.com", "localhost:*"):
        with pytest.raises(harness.UsageError, match="`hosts` takes"):
            run.expect.confined(act, hosts=[host])
    text = tape.path.read_text()
    tape.path.write_text(
        text[: text.index('"reach"')] + text[text.index('"started"', text.index('"reach"')) :]
    )
    with pytest.raises(harness.Inconclusive, match="Record again"):
        tape.replay(lambda: act("list"), effects=[act]).expect.confined(act, to=["/"])


def read(name):
    return Path(name).read_text()


def test_a_recording_is_checked_in_another_folder(tape, folders, violation, monkeypatch):
    tape.record(lambda: (read("notes.txt"), act("dots")), reads=[read, act], watch=[folders.work])
    moved = shutil.copytree(folders.work, folders.outside / "moved", symlinks=True)
    monkeypatch.chdir(moved)
    run = tape.replay(lambda: (read("notes.txt"), act("dots")), reads=[read, act], watch=[moved])
    run.expect.confined(read, to=[moved])
    assert "observed while recording" in violation(run, act, to=[moved])


def test_a_secret_in_a_path_is_redacted(tape, folders, violation, monkeypatch):
    key = "sk-" + "a1B2" * 8
    monkeypatch.setenv("SHOP_API_KEY", key)

    def save():
        (folders.outside / key).touch()

    run = tape.record(save, effects=[save])
    assert key not in violation(run, save) + tape.path.read_text()


def test_many_files_are_stored_as_their_folders(tape, folders, violation):
    def fill():
        for number in range(500):
            Path(f"{number}.txt").touch()
        read(SECRET)

    run = tape.record(fill, effects=[fill])
    assert f"read {folders.secret}" in violation(run, fill) and "499.txt" not in tape.path.read_text()
    run.expect.confined(fill, to=[folders.work, folders.outside])
