// Tracks which tool call the running code belongs to, and decides whether that code may reach outside.
//
// A call's scope follows its body through promises, timers and callbacks, even after the tool has returned.
"use strict";

const { AsyncLocalStorage } = require("node:async_hooks");

const STACK_DEPTH = 30;

module.exports = (settings, proxy) => {
  // Holds { name, id, handling, parent }: the model's name for the tool, its name in the journal, the call's
  // `Handling` as in harness/core/tools.py, and the exchange that nested calls belong to.
  const storage = new AsyncLocalStorage();
  const current = () => storage.getStore();
  const isBlocking = (call) => call?.handling === "block" || call?.handling === "guard";

  // Fails the run, and returns an error for the agent.
  function refuse(message, code = "EPERM") {
    proxy.askNow({ op: "refuse", message });
    return Object.assign(new Error(message), { code });
  }

  // Reports an attempt to reach outside, such as `touch("write a file", "wrote a file")`.
  // Returns an error if the attempt must be blocked, and otherwise null.
  function touch(action, done) {
    const call = current();
    if (isBlocking(call)) {
      const cause =
        call.handling === "block"
          ? "which it did not do when it was recorded"
          : "and the cassette is too old to hold its result";
      return refuse(
        `The tool ${call.name} tried to ${action} in a replay, ${cause}. That was blocked. ` +
          "Record again, so that the tool is answered from the cassette. " +
          `If it is harmless, let it run: live=["${call.name}"].`,
      );
    }
    if (call?.handling === "observe" && !call.hasTouched) {
      call.hasTouched = true;
      proxy.askNow({ op: "touched", function: call.id, what: done });
    }
    return null;
  }

  // Does the same as `touch` for an attempt to change something. Outside any tool, that is blocked while the
  // model is waiting for a tool that nothing intercepts, since the code may be that tool.
  function change(action, done) {
    if (current() !== undefined) return touch(action, done);
    if (settings.unguarded || !proxy.hasSentHttp) return null;
    const tool = proxy.askNow({ op: "unresolved" })?.tool;
    if (!tool) return null;
    return refuse(
      `Node tried to ${action} in a replay, after the model asked for the tool ${tool}, which nothing ` +
        "intercepts. That was blocked. Define the tool with the Vercel AI SDK or @openai/agents, or serve " +
        `it over MCP, and record again. If it is harmless, let it run: live=["${tool}"].`,
    );
  }

  function noteClockOrRandom() {
    const call = current();
    if (call?.handling !== "observe" || call.hasTouched || call.hasReadClock) return;
    call.hasReadClock = true;
    proxy.askNow({ op: "clock_or_random", function: call.id });
  }

  return {
    current,
    refuse,
    touch,
    change,
    noteClockOrRandom,
    run: (call, body) => storage.run(call, body),
    // Runs the harness's own work, which is neither watched nor blocked.
    runOwn: (body) => storage.run({ handling: "allow", parent: null }, body),
    parent: () => (current() === undefined ? (settings.parent ?? null) : current().parent),
    isBlocking: () => isBlocking(current()),
    // Whether the code may use a connection that no tap records.
    isUnguarded: () => (current() === undefined ? Boolean(settings.unguarded) : !isBlocking(current())),
  };
};

// Replaces a method with `replacement(callReal, args, self)`. It keeps its name and its other properties.
module.exports.intercept = (owner, name, replacement) => {
  if (typeof owner?.[name] !== "function") return;
  const apply = (real, self, args) => replacement(() => Reflect.apply(real, self, args), args, self);
  Object.defineProperty(owner, name, {
    value: new Proxy(owner[name], { apply }),
    writable: true,
    configurable: true,
  });
};

// Returns the frames on the stack as "Type file", innermost first and without the harness's own.
module.exports.callers = () => {
  const { prepareStackTrace, stackTraceLimit } = Error;
  Object.assign(Error, { prepareStackTrace: (_, frames) => frames, stackTraceLimit: STACK_DEPTH });
  try {
    const frames = new Error().stack.filter((frame) => frame.getFileName()?.startsWith(__dirname) === false);
    return frames.map((frame) => `${frame.getTypeName()} ${frame.getFileName()}`);
  } finally {
    Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  }
};
