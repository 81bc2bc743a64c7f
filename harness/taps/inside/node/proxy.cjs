// Connects a Node process to the run's proxy, through tunnels and a control channel.
"use strict";

const net = require("node:net");
const blockingChannel = require("./blocking_channel.cjs");

const realConnect = net.Socket.prototype.connect;

module.exports = (settings) => {
  const credentials = Buffer.from(`harness:${settings.token}`).toString("base64");

  // Makes `socket` a tunnel that carries plain HTTP whatever the scheme. It can be written to at once.
  // It emits "tunnel" when the proxy has accepted it.
  function tunnel(socket, target, headers = {}) {
    const lines = [
      `CONNECT ${target} HTTP/1.1`,
      `Host: ${target}`,
      `Proxy-Authorization: Basic ${credentials}`,
    ];
    lines.push(...Object.entries(headers).map(([name, value]) => `${name}: ${value}`));
    if (Number.isInteger(settings.parent)) lines.push(`harness-parent: ${settings.parent}`);
    realConnect.call(socket, { host: "127.0.0.1", port: settings.port });
    socket.setNoDelay(true);
    socket.write([...lines, "", ""].join("\r\n"));
    consumeConnectReply(socket, target);
    return socket;
  }

  let channel = null;
  const waiting = [];

  // Sends a message to the run. The answer is null if the run has ended.
  function ask(message, { keepAlive = false } = {}) {
    channel ??= openChannel();
    if (keepAlive) channel.ref();
    channel.write(`${JSON.stringify(message)}\n`);
    return new Promise((resolve) => waiting.push(resolve));
  }

  let askBlocking = null;

  // Does the same as `ask`, but blocks until the answer comes.
  function askNow(message) {
    askBlocking ??= blockingChannel.open(settings);
    return askBlocking(message);
  }

  function openControlTunnel() {
    return tunnel(new net.Socket(), "harness.control:0").on("error", () => {}); // "close" follows.
  }

  function openChannel() {
    const socket = openControlTunnel().unref();
    let unfinished = "";
    socket.on("data", (data) => {
      const lines = data.toString().split("\n"); // The run's answers are ASCII.
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop();
      for (const line of lines) waiting.shift()(JSON.parse(line));
      if (!waiting.length) socket.unref();
    });
    socket.on("close", () => {
      channel = null;
      for (const resolve of waiting.splice(0)) resolve(null);
    });
    return socket;
  }

  // connections.cjs sets `hasSentHttp`. Until then, this process cannot have had a reply from a model.
  return { tunnel, ask, askNow, openControlTunnel, realConnect, hasSentHttp: false };
};

// Consumes the proxy's reply to CONNECT, so that the client never sees it.
function consumeConnectReply(socket, target) {
  let reply = Buffer.alloc(0);
  socket.push = (data) => {
    if (data !== null) reply = Buffer.concat([reply, data]);
    const end = reply.indexOf("\r\n\r\n");
    if (end < 0 && data !== null) return true;
    delete socket.push;
    if (reply.toString("latin1").startsWith("HTTP/1.1 200")) {
      process.nextTick(() => socket.emit("tunnel"));
      return end + 4 === reply.length || socket.push(reply.subarray(end + 4));
    }
    const message =
      `The harness's proxy refused a tunnel to ${target}. ` + `This process may have outlived its run.`;
    socket.destroy(Object.assign(new Error(message), { code: "ECONNREFUSED" }));
    return false;
  };
}
