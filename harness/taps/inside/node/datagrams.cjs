// Refuses UDP and explicit DNS queries, which the harness can neither record nor replay.
"use strict";

const dgram = require("node:dgram");
const dns = require("node:dns");
const hosts = require("./hosts.cjs");
const { intercept } = require("./scope.cjs");

const DNS_PORT = 53;

module.exports = (settings, scope) => {
  const decide = (host, port, action) => hosts.decide(settings, scope, host, port, action);

  intercept(dgram.Socket.prototype, "send", (send, args, socket) => {
    const { address, port } = destinationOf(socket, args);
    const error = decide(address, port, "send UDP to");
    if (error === null) return send();
    // Senders of metrics rarely listen for errors, and the run has been told already.
    const callback = args.at(-1);
    if (typeof callback === "function") process.nextTick(callback, error.isIgnored ? null : error, 0);
  });

  const queries = Object.keys(dns).filter((name) => name.startsWith("resolve") || name === "reverse");
  for (const name of queries) {
    for (const owner of [dns, dns.Resolver.prototype]) {
      intercept(owner, name, (query, args) => {
        const error = decide(String(args[0]), DNS_PORT, "query DNS about");
        return error === null ? query() : process.nextTick(args.at(-1), error);
      });
    }
    for (const owner of [dns.promises, dns.promises.Resolver.prototype]) {
      intercept(owner, name, (query, args) => {
        const error = decide(String(args[0]), DNS_PORT, "query DNS about");
        return error === null ? query() : Promise.reject(error);
      });
    }
  }
};

// The arguments are (message, [offset, length], [port], [address], [callback]).
function destinationOf(socket, args) {
  try {
    return socket.remoteAddress();
  } catch {
    const rest = args.slice(1).filter((arg) => typeof arg !== "function");
    const [port, address] = rest.length > 2 ? rest.slice(2) : rest;
    return { address: address || "localhost", port: Number(port) };
  }
}
