// Connects stdio MCP clients to the run's proxy, and starts the real server only if the proxy asks for it.
//
// This is the Node side of harness/taps/proxy/mcp_stdio.py, and speaks the same lines as mcp_pipes.py. An
// SDK's transport is recognised on the stack, and gets a stand-in for its server's process. Any other client
// is recognised by the handshake that it writes first: its process is then killed, and its pipes are taken
// over.
"use strict";

const childProcess = require("node:child_process");
const { EventEmitter } = require("node:events");
const net = require("node:net");
const path = require("node:path");
const { PassThrough, Readable, Writable } = require("node:stream");
const { callers, intercept } = require("./scope.cjs");

const TARGET = "harness.mcp:0";
const TRANSPORT =
  /^_?Stdio(Client|MCP)Transport|@modelcontextprotocol[\\/].*client[\\/].*stdio|[\\/]mcp-stdio[\\/]/;
const HANDSHAKE = /^\s*\{(?=.*"jsonrpc")(?=.*"method")(?=.*[/"]protocolVersion"\s*:\s*"\d{4}-)/;
// The command is sent in a header, so it is truncated.
const MAX_ARGUMENTS = 40;
const MAX_ARGUMENT_LENGTH = 300;
// How long a server gets to exit before each signal, as in the protocol's own clients.
const EXIT_TIMEOUT_MS = 2000;

const NEWLINE = 10;

const randomId = require("node:crypto").randomUUID;
const line = (message) => `${JSON.stringify(message)}\n`;

module.exports = (proxy, scope, processes) => {
  intercept(childProcess, "spawn", (spawn, [command, ...rest]) => {
    const args = rest.find(Array.isArray) ?? [];
    const options = rest.find((arg) => arg && !Array.isArray(arg)) ?? {};
    const [stdin, stdout, stderr] = Array.isArray(options.stdio)
      ? options.stdio
      : Array(3).fill(options.stdio);
    if (!isPipe(stdin) || !isPipe(stdout)) return spawn();
    const server = { argv: withoutShim([command, ...args].map(String)), options, stderr };
    if (callers().some((frame) => TRANSPORT.test(frame))) return standIn(server);
    const child = spawn();
    if (child.pid !== undefined) takeOverOnHandshake(child, server);
    return child;
  });

  function standIn(server) {
    const child = Object.assign(new EventEmitter(), {
      pid: undefined,
      exitCode: null,
      signalCode: null,
      killed: false,
    });
    const output = () => new PassThrough();
    Object.assign(child, {
      stdin: new Writable(),
      stdout: output(),
      stderr: isPipe(server.stderr) ? output() : null,
    });
    child.stdio = [child.stdin, child.stdout, child.stderr];
    attach(child, server);
    const { signal } = server.options;
    signal?.addEventListener("abort", () => {
      const error = Object.assign(new Error("The operation was aborted", { cause: signal.reason }), {
        name: "AbortError",
      });
      if (child.kill()) child.emit("error", error);
    });
    process.nextTick(() => child.emit("spawn"));
    return child;
  }

  function takeOverOnHandshake(child, server) {
    const { stdin } = child;
    const { write, end } = stdin;
    for (const method of ["write", "end"]) {
      stdin[method] = (...args) => {
        Object.assign(stdin, { write, end });
        const isText = typeof args[0] === "string" || Buffer.isBuffer(args[0]);
        if (isText && HANDSHAKE.test(args[0].toString())) takeOver(child, server);
        return stdin[method](...args);
      };
    }
  }

  // Hides the real process's end from the client, whose listeners are on these objects already.
  function takeOver(child, server) {
    scope.runOwn(() => child.kill("SIGKILL"));
    child.emit = (event, ...args) => {
      if (event === "exit") child.signalCode = null;
      return event === "exit" || event === "close" || EventEmitter.prototype.emit.call(child, event, ...args);
    };
    for (const stream of [child.stdout, child.stderr]) {
      if (stream) stream.unref().push = () => true;
    }
    Object.defineProperty(child.stdin, "writable", { value: true });
    attach(child, server);
  }

  // Makes `child` behave as the server's process, with the proxy behind its streams.
  function attach(child, server) {
    const push = (stream, data) => stream && Readable.prototype.push.call(stream, data);
    const tunnel = connect(server, (data) => push(child.stderr, data));
    let isOpen = true;

    child.stdin.write = (data, ...rest) => {
      const callback = rest.find((arg) => typeof arg === "function");
      if (isOpen) tunnel.send(Buffer.from(data), scope.parent());
      if (callback) process.nextTick(callback);
      return true;
    };
    child.stdin.end = (...args) => {
      const [data] = args.filter((arg) => typeof arg !== "function");
      child.stdin.write(data ?? "", ...args);
      if (isOpen) tunnel.end();
      isOpen = false;
      return child.stdin;
    };
    child.kill = (signal) => {
      if (child.exitCode !== null || signal === 0) return child.exitCode === null;
      child.stdin.end();
      return (child.killed = true);
    };
    child.ref = () => void tunnel.socket.ref();
    child.unref = () => void tunnel.socket.unref();

    tunnel.socket.on("data", (data) => push(child.stdout, data));
    tunnel.socket.on("close", () => {
      isOpen = false;
      child.exitCode = 0;
      push(child.stdout, null);
      push(child.stderr, null);
      for (const event of ["exit", "close"])
        setImmediate(() => EventEmitter.prototype.emit.call(child, event, 0, null));
    });
  }

  // Opens the server's tunnel, and then the client's. What the client sends meanwhile is queued.
  function connect(server, onStderr) {
    const pair = { "Harness-Mcp": randomId() };
    const command = server.argv.slice(0, MAX_ARGUMENTS).map((arg) => arg.slice(-MAX_ARGUMENT_LENGTH));
    const ascii = JSON.stringify(command).replace(
      /[^ -~]/g,
      (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`,
    );
    const socket = new net.Socket().on("error", () => {}); // "close" follows.
    let queued = [];
    const whenOpen = (action) => (queued === null ? action() : queued.push(action));

    const serverTunnel = proxy.tunnel(new net.Socket({ allowHalfOpen: true }), TARGET, {
      ...pair,
      "Harness-Command": ascii,
    });
    serverTunnel.on("error", () => socket.destroy());
    serverTunnel.once("tunnel", () => {
      serverTunnel.unref();
      proxy.tunnel(socket, TARGET, pair).once("tunnel", () => {
        const actions = queued;
        queued = null;
        for (const action of actions) action();
      });
    });
    scope.runOwn(() => startOnRequest(serverTunnel, server, onStderr));

    const variables = Object.entries(server.options.env ?? process.env).filter(
      ([, value]) => typeof value === "string",
    );
    whenOpen(() =>
      socket.write(line({ "harness-variables": Object.fromEntries(variables), "harness-holds": true })),
    );
    let isMidLine = false;
    return {
      socket,
      send(data, parent) {
        if (data.length === 0) return;
        // The parent can only be named between two messages.
        const prefix = isMidLine ? "" : line({ "harness-parent": parent });
        isMidLine = data.at(-1) !== NEWLINE;
        whenOpen(() => socket.write(Buffer.concat([Buffer.from(prefix), data])));
      },
      end: () => whenOpen(() => socket.end(isMidLine ? "" : line({ "harness-holds": false }))),
    };
  }

  async function startOnRequest(tunnel, { argv: [command, ...args], options, stderr }, onStderr) {
    const request = await readLine(tunnel);
    if (request === null) return tunnel.destroy();
    const fail = (error) => tunnel.end(line({ "harness-failed": `${error.message}. Check its command.` }));
    const stdio = ["pipe", "pipe", stderr];
    let real;
    try {
      real = processes.spawnOutside(
        command,
        args,
        { ...options, stdio, signal: undefined },
        JSON.parse(request).environment,
      );
    } catch (error) {
      return fail(error);
    }
    real.once("error", fail).once("spawn", () => {
      real.stdin.on("error", () => {}); // The end of its output follows.
      tunnel.pipe(real.stdin);
      real.stdout.pipe(tunnel);
      real.stderr?.on("data", onStderr);
      const stop = () => {
        real.stdin.end();
        setTimeout(() => real.kill("SIGTERM"), EXIT_TIMEOUT_MS).unref();
        setTimeout(() => real.kill("SIGKILL"), 2 * EXIT_TIMEOUT_MS).unref();
      };
      tunnel.once("end", stop).once("error", stop);
    });
  }
};

// Resolves to the stream's first line, or to null if it ends first. The rest stays in the stream.
function readLine(stream) {
  return new Promise((resolve) => {
    let received = Buffer.alloc(0);
    const onEnd = () => resolve(null);
    stream.once("end", onEnd).once("close", onEnd);
    stream.on("data", function onData(data) {
      received = Buffer.concat([received, data]);
      const end = received.indexOf("\n");
      if (end < 0) return;
      stream.off("data", onData).pause();
      stream.unshift(received.subarray(end + 1));
      resolve(received.toString("utf8", 0, end));
    });
  });
}

function isPipe(stdio) {
  return stdio === undefined || stdio === null || stdio === "pipe" || stdio === "overlapped";
}

// Strips `harness mcp --` from a command, since a client that is already tapped does not need it.
function withoutShim(argv) {
  const index = argv.findIndex((arg, at) => path.parse(arg).name === "harness" && argv[at + 1] === "mcp");
  const server = index < 0 ? [] : argv.slice(index + (argv[index + 2] === "--" ? 3 : 2));
  return server.length > 0 ? server : argv;
}
