// A control channel that blocks until its answer comes. A worker thread holds the socket.
//
// The guards need it inside synchronous functions such as `writeFileSync`. It also keeps tool calls in the
// order in which the agent made them, and a refusal reaches the run even if the agent exits straight
// afterwards.
"use strict";

const threads = require("node:worker_threads");

const { Worker, MessageChannel, receiveMessageOnPort } = threads;
const { postMessage } = threads.MessagePort.prototype;
const START_TIMEOUT_MS = 60_000;
const [STARTED, ANSWERED] = [0, 1];

// Starts the thread, and returns a function that sends a message. Its answer is null if the run has ended.
function open(settings) {
  const flags = new Int32Array(new SharedArrayBuffer(8));
  const { port1: port, port2: threadPort } = new MessageChannel();
  // With no environment and no arguments, the thread loads neither these hooks nor the agent's own.
  const options = {
    workerData: { settings, flags, port: threadPort },
    transferList: [threadPort],
    env: {},
    execArgv: [],
  };
  new Worker(__filename, options).unref();

  return (message) => {
    if (Atomics.wait(flags, STARTED, 0, START_TIMEOUT_MS) === "timed-out") {
      throw new Error(
        "The harness could not start its worker thread. Allow this process to use worker threads.",
      );
    }
    Atomics.store(flags, ANSWERED, 0);
    postMessage.call(port, message);
    while (Atomics.load(flags, ANSWERED) === 0) Atomics.wait(flags, ANSWERED, 0);
    return receiveMessageOnPort(port).message;
  };
}

function serve({ settings, flags, port }) {
  const proxy = require("./proxy.cjs")(settings);
  const raise = (flag) => {
    Atomics.store(flags, flag, 1);
    Atomics.notify(flags, flag);
  };
  port.on("message", async (message) => {
    port.postMessage(await proxy.ask(message));
    raise(ANSWERED);
  });
  raise(STARTED);
}

module.exports = { open };
if (require.main === module) serve(threads.workerData);
