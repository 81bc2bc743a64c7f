// Connects a Node process to the run's proxy, through tunnels and a control channel.
"use strict";

const net = require("node:net");

const realConnect = net.Socket.prototype.connect;

module.exports = (settings) => {
  const credentials = Buffer.from(`harness:${settings.token}`).toString("base64");

  // Makes `socket` a tunnel that carries plain HTTP whatever the scheme. It can be written to at once.
  function tunnel(socket, target, scheme) {
    const lines = [`CONNECT ${target} HTTP/1.1`, `Host: ${target}`, `Proxy-Authorization: Basic ${credentials}`];
    if (scheme) lines.push(`harness-scheme: ${scheme}`);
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

  function openChannel() {
    const socket = tunnel(new net.Socket(), "harness.control:0").unref();
    let unfinished = "";
    socket.on("data", (data) => {
      const lines = (unfinished + data).split("\n");
      unfinished = lines.pop();
      for (const line of lines) waiting.shift()(JSON.parse(line));
      if (!waiting.length) socket.unref();
    });
    socket.on("error", () => {}); // "close" follows.
    socket.on("close", () => {
      channel = null;
      for (const resolve of waiting.splice(0)) resolve(null);
    });
    return socket;
  }

  return { tunnel, ask, realConnect };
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
      return end + 4 === reply.length || socket.push(reply.subarray(end + 4));
    }
    const message = `The harness's proxy refused a tunnel to ${target}. This process may have outlived its run.`;
    socket.destroy(Object.assign(new Error(message), { code: "ECONNREFUSED" }));
    return false;
  };
}
