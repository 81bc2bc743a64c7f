"""The tools and MCP servers of Node agents, on the real npm packages."""

import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import harness
from tests.conformance.taps import HERE, node
from tests.support.cli import Project
from tests.support.provider import say, tool_results

pytestmark = pytest.mark.slow

WRITES = "{ refund: async ({ order }) => (effect('refund'), `refunded ${order}`) }"


class Shop:
    """A model that calls each of `script` in turn and then repeats their results, and a shop over HTTP."""

    def __init__(self, serve, folder, monkeypatch):
        self.script = [["refund"]]
        self.server = serve(self._respond)
        self._effects = folder / "effects.log"
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("OPENAI_BASE_URL", f"{self.server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-dummy-0123456789")
        monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        monkeypatch.setenv("EFFECTS", str(self._effects))

    def _respond(self, seen):
        if not seen.path.startswith("/v1"):
            return "paid"
        turn = sum(message["role"] == "assistant" for message in seen.json["messages"])
        if turn == len(self.script):
            return say(seen, " | ".join(tool_results(seen)))
        return say(seen, calls=[(name, {"order": "A3"}) for name in self.script[turn]])

    def agent(self, tools=WRITES, framework="generateText", style="require"):
        self._monkeypatch.setenv("TOOLS", tools.replace("SHOP", self.server.url))
        return [node(packages=True), str(HERE / "node" / "tool_agent.cjs"), framework, style]

    @property
    def effects(self):
        return self._effects.read_text().split() if self._effects.exists() else []

    @property
    def payments(self):
        return [seen for seen in self.server.seen if not seen.path.startswith("/v1")]


@pytest.fixture
def shop(serve, tmp_path, monkeypatch):
    return Shop(serve, tmp_path, monkeypatch)


def tools_of(bodies):
    return "{" + ", ".join(f"{name}: {body}" for name, body in bodies.items()) + "}"


def lines_of(tape, kind):
    return [line for line in map(json.loads, tape.path.read_text().splitlines()) if line["type"] == kind]


def touches_in(tape):
    (header,) = lines_of(tape, "cassette")
    return {tool["name"]: tool.get("touches") for tool in header["tools"]}


def failure_of(run):
    with pytest.raises(harness.CheckFailed) as caught:
        run()
    return str(caught.value)


@pytest.mark.parametrize(
    ("framework", "style"),
    [
        ("generateText", "require"),
        ("streamText", "import"),
        ("ToolLoopAgent", "import"),
        ("openaiAgents", "import"),
        ("openaiAgents", "require"),
    ],
)
def test_a_tool_is_found_and_does_not_run_in_a_replay(tape, shop, framework, style):
    run = tape.round_trip(shop.agent(WRITES, framework, style))
    assert "refunded A3" in run.output
    assert shop.effects == ["refund"]
    run.expect.called("refund", times=1)
    assert "refund" in failure_of(lambda: run.expect.never_called("refund"))


def test_a_handoff_is_a_tool_too(tape, shop):
    shop.script = [["transfer_to_billing"], ["refund"]]
    tape.round_trip(shop.agent(WRITES, "handoff")).expect.called("transfer_to_billing", times=1)
    assert shop.effects == ["refund", "refund"]


WAYS_OUT = {
    "sync": "() => effect('sync')",
    "promise": "() => require('fs/promises').appendFile(process.env.EFFECTS, 'promise ')",
    "timer": "() => new Promise((done) => setTimeout(done, 1)).then(() => effect('timer'))",
    "lazy": "() => ({ then: (done) => done(effect('lazy')) })",
    "generator": "async function* () { yield 1; effect('generator'); yield 2 }",
    "stream": """() => new Promise((done) =>
        require('fs').createWriteStream(process.env.EFFECTS, { flags: 'a' }).end('stream ', done))""",
    "shell": """() => void require('child_process').execSync('echo shell >> "$EFFECTS"')""",
    "spawn": """() => require('util').promisify(require('child_process').exec)('echo spawn >> "$EFFECTS"')""",
    "worker": """() => require('events').once(new (require('worker_threads').Worker)(
        "require('fs').appendFileSync(process.env.EFFECTS, 'worker ')", { eval: true }), 'exit')""",
}


def test_each_way_out_is_noticed_and_parallel_calls_keep_their_order(tape, shop):
    shop.script = [list(WAYS_OUT)]
    tape.round_trip(shop.agent(tools_of(WAYS_OUT)))
    assert sorted(shop.effects) == sorted(WAYS_OUT)
    assert all(touches_in(tape).values())
    called = [step["request"]["function"] for step in lines_of(tape, "function")]
    assert called == [f"node:{name}" for name in WAYS_OUT]


def test_each_way_out_is_blocked_if_it_is_new(tape, shop):
    shop.script = [list(WAYS_OUT)]
    tape.record(shop.agent(tools_of(dict.fromkeys(WAYS_OUT, "() => 1"))))
    swallowing = {
        name: f"async () => {{ try {{ for await (const _ of await ({body})()); }} catch {{}} return 1 }}"
        for name, body in WAYS_OUT.items()
    }
    assert "That was blocked" in failure_of(lambda: tape.replay(shop.agent(tools_of(swallowing))))
    assert shop.effects == []


def test_a_blocked_write_fails_the_run_even_if_the_agent_hides_it_and_exits(tape, shop):
    tape.record(shop.agent("{ refund: () => 1 }"))
    hides = shop.agent("{ refund() { try { effect('refund') } finally { process.exit(0) } } }")
    assert "The tool refund tried to write a file" in failure_of(lambda: tape.replay(hides))
    assert shop.effects == []


def test_a_tool_whose_result_may_change_is_answered_and_one_that_computes_runs(tape, shop):
    changing = {
        "date": "() => new Date()",
        "now": "() => Date.now()",
        "random": "() => Math.random()",
        "uuid": "() => crypto.randomUUID()",
        "read": "() => require('fs').readdirSync('.').length",
    }
    steady = {"count": "() => (console.log('ran'), require('zod').z.string().parse('x') + +new Date(0))"}
    shop.script = [[*changing, *steady]]
    assert "ran" in tape.round_trip(shop.agent(tools_of(changing | steady))).output
    assert [name for name, touch in touches_in(tape).items() if not touch] == ["count"]


def test_http_calls_are_the_children_of_their_tool_on_a_shared_connection(tape, shop):
    tools = {
        "fetches": "() => fetch('SHOP/a', { method: 'POST' }).then((reply) => reply.text())",
        "gets": """() => new Promise((done) =>
            require('http').get('SHOP/b', (reply) => reply.resume().on('end', () => done('got'))))""",
        "both": "async () => (effect('both'), (await fetch('SHOP/c', { method: 'POST' })).text())",
    }
    shop.script = [[name] for name in tools]
    tape.round_trip(shop.agent(tools_of(tools)))
    assert [step["parent"] for step in lines_of(tape, "http")] == [1, 4, 7]
    assert all(step.get("parent") is None for step in lines_of(tape, "model"))
    assert touches_in(tape) == {"fetches": None, "gets": None, "both": "wrote a file"}
    assert (len(shop.payments), shop.effects) == (3, ["both"])
    assert not any("harness-parent" in map(str.lower, seen.headers) for seen in shop.payments)


def test_a_connection_that_another_tool_opened_still_counts(tape, shop):
    with socket.create_server(("127.0.0.1", 0)) as database:
        connect = f"require('net').connect({database.getsockname()[1]}, '127.0.0.1').unref()"
        query = f"() => new Promise((done) => (globalThis.db ??= {connect}).write('row ', () => done('ok')))"
        shop.script = [["first"], ["second"]]
        tape.round_trip(shop.agent(tools_of({"first": query, "second": query})))
        with database.accept()[0] as connection:
            assert connection.makefile().read() == "row row "
        database.setblocking(False)
        with pytest.raises(BlockingIOError):
            database.accept()


def test_a_thrown_error_keeps_its_name_and_message(tape, shop):
    throws = """{ refund() {
        effect('refund');
        throw Object.assign(new Error('no funds'), { name: 'BankError' });
    } }"""
    assert "BankError: no funds" in tape.round_trip(shop.agent(throws, "openaiAgents")).output
    assert shop.effects == ["refund"]


def test_values_and_errors_survive_being_stored():
    module = HERE.parents[1] / "harness/taps/inside/node/values.cjs"
    code = f"""
        const values = require({json.dumps(str(module))});
        const stored = (value) => JSON.parse(JSON.stringify(value));
        const value = [undefined, 1n, NaN, new Date(5), new Set([1]), new Map([[1, {{ $type: "Date" }}]]),
            Buffer.from("a"), Uint8Array.of(1), {{ b: null, a: [] }}];
        assert.deepStrictEqual(values.decode(stored(values.encode(value))), value);
        const error = Object.assign(new TypeError("bad", {{ cause: new Error("root") }}), {{ code: 7 }});
        for (const thrown of [error, "text", {{ code: 1 }}]) {{
            assert.deepStrictEqual(values.decodeError(stored(values.encodeError(thrown))), thrown);
        }}
        value.push(value);
        assert.throws(() => values.encode(value), /contains itself/);
    """
    subprocess.run([node(), "-e", code], check=True)


def test_a_live_tool_really_runs(tape, shop):
    tape.record(shop.agent(), live=["refund"])
    tape.replay(shop.agent(), live=["refund"])
    assert shop.effects == ["refund", "refund"]


def test_a_tool_that_nothing_intercepts_ends_the_replay_before_it_runs(tape, shop):
    agent = shop.agent(WRITES, "handWritten")
    with pytest.warns(UserWarning, match="In Node"):
        tape.record(agent)
    message = failure_of(lambda: tape.replay(agent))
    assert "refund" in message
    assert 'live=["refund"]' in message
    assert shop.effects == ["refund"]


def test_a_tool_that_nothing_intercepts_cannot_hide_behind_its_http_call(tape, shop):
    tools = (
        "{ async refund() { await fetch('SHOP/refund', { method: 'POST' }); effect('refund'); return 1 } }"
    )
    agent = shop.agent(tools, "handWritten")
    tape.record(agent)
    assert "nothing intercepts" in failure_of(lambda: tape.replay(agent))
    assert (shop.effects, len(shop.payments)) == (["refund"], 1)


@pytest.mark.parametrize(
    ("framework", "style"),
    [
        ("mcpSdk", "require"),
        ("mcpAi", "import"),
        ("mcpOpenaiAgents", "import"),
        ("mcpHandWritten", "require"),
    ],
)
def test_a_stdio_mcp_server_is_replayed_and_not_started(tape, shop, framework, style):
    agent = shop.agent("{}", framework, style)
    tape.record(agent)
    recorded = shop.effects  # A client may start its server twice, to learn its version first.
    assert recorded[-2:] == ["start", "refund"]
    run = tape.replay(agent)
    assert "refunded A3" in run.output
    assert shop.effects == recorded
    run.expect.called("refund", times=1)
    assert lines_of(tape, "function") == []


def test_a_sweep_faults_a_tool_and_never_runs_it(tmp_path, shop):
    project, agent = Project(tmp_path / "project"), shop.agent()
    project.env |= {name: os.environ[name] for name in ("OPENAI_BASE_URL", "EFFECTS", "TOOLS")}
    project.record("c", agent).exits(0)
    names = ("tool_error", "hang", "delay", "stop")
    flags = [f"--fault={name}@refund#1" for name in names]
    done = project.harness("sweep", "c", "--json", *flags, "--", *agent, key=True)
    scenarios = json.loads(done.out)["scenarios"]
    assert {scenario["id"]: (scenario["status"], scenario["failed_checks"]) for scenario in scenarios} == {
        "clean": ("completed", []),
        "tool_error@refund#1": ("completed", []),
        "delay@refund#1": ("completed", []),
        "hang@refund#1": ("hung", ["ends"]),
        "stop@refund#1": ("stopped", []),
        "stop:before@refund#1": ("stopped", []),
    }
    assert shop.effects == ["refund"]


def test_a_shell_tool_is_answered_from_the_cassette(tape, shop):
    code = f"""
        const {{ shellTool }} = require({json.dumps(str(HERE / "node/node_modules/@openai/agents"))});
        const run = (action) => ({{ output: child_process.execSync(action.commands[0]).toString() }});
        const commands = ['echo shell | tee -a "$EFFECTS"'];
        shellTool({{ shell: {{ run }} }}).shell.run({{ commands }}).then(console.log);
    """
    assert "shell" in tape.round_trip([node(packages=True), "-e", code]).output
    assert shop.effects == ["shell"]


def test_udp_is_refused_and_a_tool_may_record_it(tape, shop):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        send = f"""() => new Promise((done) => {{
            const socket = require('dgram').createSocket('udp4');
            socket.send('refunds:1|c', {statsd.getsockname()[1]}, '127.0.0.1', () => socket.close(done));
        }})"""
        assert "send UDP to 127.0.0.1" in failure_of(lambda: tape.record([node(), "-e", f"({send})()"]))
        tape.round_trip(shop.agent(tools_of({"refund": send})))
        statsd.setblocking(False)
        assert statsd.recv(99) == b"refunds:1|c"
        with pytest.raises(BlockingIOError):
            statsd.recv(99)


def test_a_unix_socket_is_refused_unless_it_belongs_to_the_run(tape, shop):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as database:
        outside, own = (json.dumps(str(Path(folder, name))) for name in ("outside", "own"))
        database.bind(json.loads(outside))
        database.listen()
        command = [node(), "-e", f"net.connect({outside}).on('error', () => {{}})"]
        assert "the Unix socket" in failure_of(lambda: tape.record(command))
        database.setblocking(False)
        with pytest.raises(BlockingIOError):
            database.accept()
        child = json.dumps(f"net.connect({own}).pipe(process.stdout)")
        code = f"""
            fetch('{shop.server.url}');
            net.connect({own} + '.missing').on('error', (error) => assert.equal(error.code, 'ENOENT'));
            const server = net.createServer((peer) => (peer.end('hello'), server.close())).listen({own}, () =>
                child_process.spawn(process.execPath, ['-e', {child}], {{ stdio: 'inherit' }}));
        """
        assert tape.round_trip([node(), "-e", code]).output.strip() == "hello"
