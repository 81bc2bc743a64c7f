"""The kernel keeps children in any language from reaching past the proxy."""

import asyncio
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import pytest

import harness
from harness.store import journals
from harness.taps.kernel import dns, why_unavailable
from harness.taps.kernel.caller import Caller

CHECKOUT = Path(harness.__file__).parent.parent


def needs(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"{program} is not installed")


def unhooked(code):
    """A Python that loads none of the harness's hooks."""
    return [sys.executable, "-I", "-S", "-c", "import socket, os\n" + textwrap.dedent(code)]


def swallowing(code):
    return unhooked(f"try:\n    {code}\nexcept OSError:\n    pass")


def bash_line(port, protocol="tcp"):
    return f"(echo DEL orders >/dev/{protocol}/127.0.0.1/{port}) 2>/dev/null; true"


def bash(port, protocol="tcp"):
    return ["bash", "-c", bash_line(port, protocol)]


def quietly(action):
    return lambda: (action(), "")[1]


def test_a_swallowed_connection_fails_the_replay_with_the_line_to_add(refusal, tcp):
    message = refusal(bash(tcp.port))
    assert f"bash tried to connect to 127.0.0.1:{tcp.port}" in message
    assert f'live=["127.0.0.1:{tcp.port}"]' in message
    assert not tcp.was_reached()


def test_a_recording_reports_it_too(tape, tcp):
    with pytest.raises(harness.CheckFailed, match="bash tried to connect"):
        tape.record(bash(tcp.port))
    assert not tcp.was_reached()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_live_host_is_reached(tape, tcp, udp, host):
    command = ["bash", "-c", f"{bash_line(tcp.port)}; {bash_line(udp.port, 'udp')}"]
    tape.round_trip(command, live=[f"{host}:{tcp.port}", f"{host}:{udp.port}"])
    assert tcp.was_reached()
    assert udp.was_reached()


def test_an_ignored_host_is_down_and_fails_nothing(tape, tcp, udp):
    command = ["bash", "-c", f"{bash_line(tcp.port)}; {bash_line(udp.port, 'udp')}"]
    tape.round_trip(command, ignore=[f"127.0.0.1:{tcp.port}", f"127.0.0.1:{udp.port}"])
    assert not tcp.was_reached()
    assert not udp.was_reached()


def with_asyncio(command, run=asyncio.run):
    async def main():
        await (await asyncio.create_subprocess_exec(*command)).wait()

    run(main())


def with_multiprocessing(method, command):
    process = multiprocessing.get_context(method).Process(target=os.execvp, args=(command[0], command))
    process.start()
    process.join()


def in_a_thread(command):
    thread = threading.Thread(target=subprocess.run, args=(command,))
    thread.start()
    thread.join()


STARTERS = {
    "subprocess": subprocess.run,
    "empty environment": lambda command: subprocess.run(["env", "-i", *command], env={}),
    "preexec_fn": lambda command: subprocess.run(command, preexec_fn=os.setsid),
    "thread": in_a_thread,
    "asyncio": with_asyncio,
    "uvloop": lambda command: with_asyncio(command, pytest.importorskip("uvloop").run),
    "system": lambda command: os.system(f"bash -c '{command[2]}'"),
    "posix_spawn": lambda command: os.waitpid(os.posix_spawnp("bash", command, os.environ), 0),
    "spawn": lambda command: with_multiprocessing("spawn", command),
}


@pytest.mark.parametrize("starter", STARTERS)
def test_every_way_to_start_a_process_is_guarded(refusal, tcp, starter):
    if starter == "uvloop":
        pytest.importorskip("uvloop")
    assert "bash tried to connect" in refusal(quietly(lambda: STARTERS[starter](bash(tcp.port))))
    assert not tcp.was_reached()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_c_code_in_a_forked_copy_is_guarded(refusal, tcp):
    import ctypes

    address = socket.AF_INET.to_bytes(2, sys.byteorder) + tcp.port.to_bytes(2, "big") + bytes([127, 0, 0, 1])
    libc = ctypes.CDLL(None)

    def agent():
        if (pid := os.fork()) == 0:
            libc.connect(libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0), address + bytes(8), 16)
            os._exit(0)
        os.waitpid(pid, 0)
        return ""

    assert f"tried to connect to 127.0.0.1:{tcp.port}" in refusal(agent)
    assert not tcp.was_reached()


@pytest.mark.parametrize("prefix", ['"$0" -I', 'PYTHONPATH=src "$0"', 'env -i "$0"', '"$0"'])
def test_a_python_child_gets_one_message_with_or_without_hooks(refusal, tcp, prefix):
    code = f"import socket; socket.create_connection(('127.0.0.1', {tcp.port}))"
    message = refusal(["sh", "-c", f'{prefix} -c "$1" 2>/dev/null; true', sys.executable, code])
    assert message.count("tried to") == 1
    assert not tcp.was_reached()


@needs("curl")
def test_curl_is_recorded_unless_it_ignores_the_proxy(tape, refusal, serve):
    server = serve(lambda seen: "refunded")
    assert tape.round_trip(["curl", "-s", server.url]).output == "refunded"
    message = refusal(["curl", "-s", "--noproxy", "*", "-d", "order=A3", server.url])
    assert "curl tried to connect" in message
    assert "ignores the proxy variables" in message
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    "send",
    [
        "s.sendto(b'x', a)",
        "s.sendmsg([b'x'], [], 0, a)",
        "s.connect(a); s.send(b'x')",
        "s.connect(a); os.write(s.fileno(), b'x')",
        "s = socket.socket(socket.AF_INET6, s.type); s.connect(('::ffff:' + a[0], a[1])); s.send(b'x')",
    ],
)
def test_datagrams_are_blocked(refusal, udp, send):
    code = f"s = socket.socket(type=socket.SOCK_DGRAM); a = {udp.address}; {send}"
    assert f"send a datagram to 127.0.0.1:{udp.port}" in refusal(swallowing(code))
    assert not udp.was_reached()


def test_connecting_a_udp_socket_to_learn_an_address_is_no_fault(tape, udp):
    code = f"s = socket.socket(type=socket.SOCK_DGRAM); s.connect({udp.address}); print(s.getsockname()[0])"
    assert tape.round_trip(unhooked(code)).output.strip() == "127.0.0.1"


@needs("node")
@pytest.mark.parametrize(
    "send", ["d.send('x', PORT, '127.0.0.1', end)", "d.connect(PORT, '127.0.0.1', () => d.send('x', end))"]
)
def test_udp_from_a_node_with_no_hooks(refusal, udp, send):
    code = f"const d = require('dgram').createSocket('udp4'), end = () => d.close(); {send}"
    message = refusal(["env", "-u", "NODE_OPTIONS", "node", "-e", code.replace("PORT", str(udp.port))])
    assert "node tried to send a datagram" in message
    assert not udp.was_reached()


def test_tcp_fast_open_is_a_connection(refusal, tcp):
    code = f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, {tcp.address})"
    assert "tried to connect" in refusal(swallowing(code))
    assert not tcp.was_reached()


@pytest.mark.parametrize("name", ["db.sock", f"\0harness-test-{os.getpid()}"], ids=["path", "abstract"])
def test_unix_sockets_are_blocked(refusal, target, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    server = target(address=name, family=socket.AF_UNIX)
    message = refusal(swallowing(f"socket.socket(socket.AF_UNIX).connect({name!r})"))
    assert name.lstrip("\0") in message
    assert not server.was_reached()


def test_a_live_unix_socket_is_reached(tape, target, tmp_path):
    path = str(tmp_path / "db.sock")
    server = target(address=path, family=socket.AF_UNIX)
    tape.record(unhooked(f"socket.socket(socket.AF_UNIX).connect({path!r})"), live=[path])
    assert server.was_reached()


def test_a_server_that_is_down_still_fails_the_run(refusal):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert "bash tried to connect" in refusal(bash(reserved.getsockname()[1]))


C_PROGRAM = r"""
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sockaddr_in to = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}};
    connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&to, sizeof to);
    to.sin_port = htons(atoi(words[2]));
    struct iovec data = {"x", 1};
    struct mmsghdr message = {{&to, sizeof to, &data, 1}};
    sendmmsg(socket(AF_INET, SOCK_DGRAM, 0), &message, 1, 0);
    return 0;
}
"""


@needs("cc")
def test_a_static_c_program(refusal, tcp, udp, tmp_path):
    program = tmp_path / "refund"
    built = subprocess.run(["cc", "-static", "-o", program, "-xc", "-"], input=C_PROGRAM.encode())
    if built.returncode:
        pytest.skip("There is no static C library.")
    message = refusal([program, str(tcp.port), str(udp.port)])
    assert f"refund tried to connect to 127.0.0.1:{tcp.port}" in message
    assert "1 more problem" in message
    assert not tcp.was_reached()
    assert not udp.was_reached()


def test_io_uring_looks_missing(tape):
    code = """
        import ctypes, errno
        ctypes.CDLL(None, use_errno=True).syscall(425, 1, ctypes.create_string_buffer(120))
        print(errno.errorcode[ctypes.get_errno()])
    """
    assert tape.record(unhooked(code)).output.strip() == "ENOSYS"


def test_bad_arguments_get_the_kernels_errors(tape):
    code = """
        import ctypes, errno
        libc, s = ctypes.CDLL(None, use_errno=True), socket.socket()
        for arguments in ((s.fileno(), None, 16), (999, b"\\2" + bytes(15), 16)):
            libc.connect(*arguments)
            print(errno.errorcode[ctypes.get_errno()])
    """
    assert tape.record(unhooked(code)).output.split() == ["EFAULT", "EBADF"]


@pytest.mark.parametrize(
    ("family", "address"),
    [
        ("AF_INET", ("127.0.0.1", 0)),
        ("AF_UNIX", "own.sock"),
        ("AF_UNIX", f"\0harness-own-{os.getpid()}"),
    ],
    ids=["tcp", "path", "abstract"],
)
def test_the_runs_processes_may_talk_to_each_other(tape, tmp_path, monkeypatch, family, address):
    monkeypatch.chdir(tmp_path)
    code = f"""
        server = socket.socket(socket.{family}); server.bind({address!r}); server.listen()
        for _ in range(2):
            if os.fork() == 0:
                client = socket.socket(socket.{family}); client.connect(server.getsockname())
                client.sendmsg([b"hello"]); os._exit(0)
            os.wait()
        print(server.accept()[0].recv(9).decode())
    """
    assert tape.record(unhooked(code)).output.strip() == "hello"


def test_the_runs_processes_may_exchange_datagrams(tape):
    code = """
        server, client = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
        server.bind(("127.0.0.1", 0)); client.connect(server.getsockname()); client.send(b"ping")
        server.sendto(b"pong", server.recvfrom(9)[1]); print(client.recv(9).decode())
    """
    assert tape.record(unhooked(code)).output.strip() == "pong"


def test_polling_for_a_server_that_the_run_then_starts_is_no_fault(tape):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        code = f"""
            address = {reserved.getsockname()}
            assert socket.socket().connect_ex(address)
            server = socket.create_server(address); socket.create_connection(address)
        """
        tape.record(unhooked(code))


def test_a_child_may_reach_a_server_that_the_agent_starts_in_this_process(tape):
    def agent():
        with socket.create_server(("127.0.0.1", 0)) as server:
            subprocess.run(bash(server.getsockname()[1]))
            server.setblocking(False)
            server.accept()[0].close()

    tape.round_trip(agent)


def test_looking_up_users_and_this_machine_is_no_fault(tape):
    code = "import pwd; pwd.getpwall(); pwd.getpwuid(0); socket.getaddrinfo('localhost', 80)"
    tape.round_trip(unhooked(code))


QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\2db\4test\0\0\1\0\1"


@pytest.fixture
def name_server(udp, monkeypatch):
    monkeypatch.setattr(dns, "PORT", udp.port)
    monkeypatch.setattr(dns, "is_name_server", lambda host: host == "127.0.0.1")
    return udp


def look_up(name_server, how):
    return swallowing(
        f"s = socket.socket(type=socket.SOCK_DGRAM); a = {name_server.address}; q = {QUERY}; {how}"
    )


LOOK_UPS = ["s.sendto(q, a)", "s.connect(a); s.send(q)"]


@pytest.mark.parametrize("how", LOOK_UPS)
@pytest.mark.parametrize("live", [[], ["*.other.test"]])
def test_a_look_up_is_blocked_and_names_the_host(refusal, name_server, how, live):
    message = refusal(look_up(name_server, how), live=live)
    assert "tried to look up db.test" in message
    assert 'live=["db.test"]' in message
    assert not name_server.was_reached()


def test_a_blocked_look_up_gets_an_answer_at_once(tape, name_server):
    command = look_up(name_server, "s.connect(a); s.send(q); print(s.recv(99)[3] & 15)")
    assert tape.record(command, ignore=["db.test"]).output.strip() == "3"


@pytest.mark.parametrize("how", LOOK_UPS)
@pytest.mark.parametrize("pattern", ["db.test", "*.test"])
def test_a_live_name_is_looked_up_and_reached(tape, name_server, tcp, monkeypatch, how, pattern):
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: real("127.0.0.1", *a, **k))
    tape.record(look_up(name_server, f"{how}; socket.socket().connect({tcp.address})"), live=[pattern])
    assert name_server.was_reached()
    assert tcp.was_reached()


RESOLVER = r"""
#include <arpa/inet.h>
#include <netdb.h>
#include <resolv.h>
#include <stdlib.h>
int main(int count, char **words) {
    struct addrinfo *found;
    res_init();
    _res.nscount = 1;
    _res.nsaddr_list[0] = (struct sockaddr_in){AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}};
    return getaddrinfo("db.test", "5432", NULL, &found) == 0;
}
"""


@needs("cc")
@pytest.mark.parametrize("live", [[], ["*.other.test"]])
def test_the_c_librarys_look_up_is_blocked(refusal, name_server, tmp_path, live):
    program = tmp_path / "resolve"
    subprocess.run(["cc", "-o", program, "-xc", "-"], input=RESOLVER.encode(), check=True)
    assert "resolve tried to look up db.test" in refusal([program, str(name_server.port)], live=live)
    assert not name_server.was_reached()


def test_a_process_that_cannot_be_inspected_may_only_talk_to_its_family(tape, refusal, tcp, udp, monkeypatch):
    def deny(*_):
        raise PermissionError

    def hidden(code):
        return swallowing(f"import ctypes; ctypes.CDLL(None).prctl(4, 0); {code}")

    if os.geteuid() == 0:  # Root may inspect any process.
        for method in ("read", "protocol", "inode"):
            real = getattr(Caller, method)
            monkeypatch.setattr(
                Caller,
                method,
                lambda self, *args, real=real: (real if self.program() == "curl" else deny)(self, *args),
            )
    assert tape.record(hidden("a, b = socket.socketpair(); a.sendmsg([b'x']); print(1)")).output == "1\n"
    for code in (
        f"socket.socket().connect({tcp.address})",
        f"socket.socket(type=socket.SOCK_DGRAM).sendmsg([b'x'], [], 0, {udp.address})",
    ):
        assert "HARNESS_KERNEL_GUARD=off" in refusal(hidden(code))
    assert not tcp.was_reached()
    assert not udp.was_reached()


def notify(port):
    subprocess.run(bash(port))


def test_a_tools_own_child_is_its_business(tape, tcp):
    tape.record(lambda: notify(tcp.port), effects=[notify])
    assert tcp.was_reached()
    tape.replay(lambda: notify(tcp.port), effects=[notify])
    assert not tcp.was_reached()


shells = []


def run_in_shell(line):
    shells[-1].stdin.write(f"{line}; echo done\n")
    shells[-1].stdin.flush()
    return shells[-1].stdout.readline()


def test_a_tool_may_use_a_child_that_the_agent_started(tape, tcp):
    def agent():
        with subprocess.Popen(["bash"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
            shells.append(shell)
            return run_in_shell(bash_line(tcp.port))

    tape.record(agent, effects=[run_in_shell])
    assert tcp.was_reached()
    tape.replay(agent, effects=[run_in_shell])
    assert not tcp.was_reached()


@pytest.mark.parametrize("setting", ["HARNESS_UNGUARDED=1", 'HARNESS_RUN={"unguarded": true}'])
def test_a_process_that_a_hook_has_exempted_passes_that_on(tape, tcp, setting):
    tape.record(["env", setting, "sh", "-c", 'env -i "$@"; true', "sh", *bash(tcp.port)])
    assert tcp.was_reached()


def test_the_users_environment_cannot_exempt_a_command(refusal, tcp, monkeypatch):
    monkeypatch.setenv("HARNESS_UNGUARDED", "1")
    assert "bash tried to connect" in refusal(bash(tcp.port))


def test_nothing_is_left_in_this_process(tape, tcp):
    def filters():
        lines = Path("/proc/thread-self/status").read_text().splitlines()
        return [line for line in lines if line.startswith(("Seccomp", "NoNewPrivs"))]

    # An earlier test's guard lasts as long as its processes, such as multiprocessing's resource tracker.
    before, earlier_threads = filters(), set(threading.enumerate())
    tape.record(quietly(lambda: subprocess.run(["true"])))
    assert filters() == before
    for thread in set(threading.enumerate()) - earlier_threads:
        if thread.name in ("harness-launcher", "harness-kernel-guard"):
            thread.join(10)
            assert not thread.is_alive()
    subprocess.run(bash(tcp.port))
    assert tcp.was_reached()


def test_a_child_that_dies_with_its_parent_lives_through_the_run(tape):
    code = "import ctypes; ctypes.CDLL(None).prctl(1, 9); print(flush=True); print(input())"

    def agent():
        with subprocess.Popen(unhooked(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            subprocess.run(["true"])
            return child.communicate(b"alive\n")[0].decode()

    assert tape.record(agent).output == "alive\n"


def test_a_child_that_outlives_its_run_stays_blocked(tape, tcp):
    children = []
    command = ["bash", "-c", f"read; {bash_line(tcp.port)}"]
    tape.record(quietly(lambda: children.append(subprocess.Popen(command, stdin=subprocess.PIPE))))
    children[0].communicate(b"\n")
    assert not tcp.was_reached()


def test_a_program_that_cannot_start_raises_as_usual(tape):
    def agent():
        with pytest.raises(FileNotFoundError):
            subprocess.run(["/no/such/program"])

    tape.record(agent)


def guard_of(run):
    return journals.load(run.journal_path).started.guard


def test_the_switch_falls_back_to_the_hooks_and_the_journal_says_so(tape, tcp, monkeypatch):
    assert guard_of(tape.record(["true"])) == "kernel"
    monkeypatch.setenv("HARNESS_KERNEL_GUARD", "off")
    assert why_unavailable() == "HARNESS_KERNEL_GUARD is off"
    assert guard_of(tape.record(bash(tcp.port))) == "hooks"
    assert tcp.was_reached()


@pytest.mark.slow
@needs("curl")
def test_the_doctor_blocks_a_call_that_is_not_captured(serve, tmp_path):
    server = serve(lambda seen: "refunded")
    command = [
        sys.executable,
        "-m",
        "harness",
        "doctor",
        "--",
        "curl",
        "--noproxy",
        "*",
        "-d",
        "A3",
        server.url,
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "The kernel keeps child processes" in done.stdout
    assert "curl tried to connect" in done.stdout
    assert not server.seen


@pytest.mark.slow
def test_a_nested_run_works_and_the_outer_guard_covers_its_children(tape, tcp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def nested(command):
        return [sys.executable, "-m", "harness", "record", str(tmp_path / command[0]), "--", *command]

    assert "hello" in tape.record(nested(["curl", "-s", tape.server.url])).output
    with pytest.raises(harness.CheckFailed, match="bash tried to connect"):
        tape.record(nested(bash(tcp.port)))
    assert not tcp.was_reached()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="The other tests are unprivileged.")
def test_it_needs_no_root(tape, tcp):
    # The interpreter's files may be readable only by root, so a first run imports everything.
    code = f"""
        import ctypes, json, os, harness
        def run(name, command):
            try:
                return harness.Replay(name, record="all").run(command).output
            except harness.CheckFailed as error:
                return str(error)
        os.mkdir("first"); os.chdir("first"); open("pyproject.toml", "w").close()
        run("a", ["curl", "-s", "{tape.server.url}"]); run("b", {bash(tcp.port)})
        os.chdir(".."); open("pyproject.toml", "w").close()
        os.setgroups([]); os.setgid(65534); os.setuid(65534)
        ctypes.CDLL(None).prctl(4, 1)  # Changing the user has made this process's /proc private.
        user = run("b", ["sh", "-c", "curl -so /dev/null {tape.server.url}; id -u"])
        print(json.dumps([user, run("c", {bash(tcp.port)})]))
    """
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
        environment.pop("SSL_CERT_FILE", None)  # The tests' own file is readable only by root.
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    user, message = json.loads(done.stdout.splitlines()[-1])
    assert user.strip() == "65534"
    assert "bash tried to connect" in message
    assert not tcp.was_reached()
