// Sends HTTP to the run's proxy, and refuses other connections. Node 20's fetch ignores proxy variables.
//
// Only the socket changes, so a client keeps its URLs, its timeouts and its own errors.
"use strict";

const diagnostics = require("node:diagnostics_channel");
const fs = require("node:fs");
const http = require("node:http");
const net = require("node:net");
const path = require("node:path");
const tls = require("node:tls");
const compat = require("./compat.cjs");
const hosts = require("./hosts.cjs");
const { intercept } = require("./scope.cjs");

const UNDICI_BUFFER = 64 * 1024;
// A connection to the proxy itself, to another process of the run, and to a host that may be reached.
const UNCHANGED = ["proxy", "inside", "direct"];
const PARENT_HEADER = "harness-parent";
const { appendFileSync, existsSync, readFileSync } = fs;

module.exports = (settings, proxy, scope) => {
  // The open connections that no tap records, each with its address.
  const direct = new Map();
  const realTlsConnect = tls.connect;
  const ownSockets = path.join(
    process.env.HARNESS_SCRATCH ?? require("node:os").tmpdir(),
    `node-sockets-${settings.port}`,
  );

  // Returns "tunnel", the error with which to refuse the connection, or one of `UNCHANGED`.
  function routeOf(options, canTunnel) {
    const { host, port } = addressOf(options);
    if (options.socket || port === undefined) return "direct"; // It is open already, or Node will reject it.
    if (port === null && isMissing(host)) return missingSocketError(host);
    if (port === null && isOwn(host)) return "inside";
    if (hosts.canonical(host) === "localhost" && port === settings.port) return "proxy";
    if (port !== null && canTunnel && isHttp(options)) return "tunnel";
    const decide = (...words) => hosts.decide(settings, scope, host, port, ...words) ?? "direct";
    if (port === null) return decide("connect to the Unix socket");
    const action = /http2/.test(new Error().stack)
      ? "speak HTTP/2 or gRPC to"
      : "open a connection that is not HTTP to";
    return decide(action, "Have the client use HTTP/1.1, connect inside a tool");
  }

  // A runner such as tsx talks to its own child over a Unix socket, and tries to even if it has no parent.
  const isOwn = (file) =>
    scope.runOwn(() => existsSync(ownSockets) && readFileSync(ownSockets, "utf8").split("\n").includes(file));
  const isMissing = (file) =>
    !file.startsWith("@") && process.platform !== "win32" && !scope.runOwn(() => existsSync(file));

  intercept(net.Server.prototype, "listen", (listen, args, server) => {
    const error = scope.touch("listen on a socket", "used a socket");
    if (error) throw error;
    const { host, port } = addressOf(normalizeArgs(args)[0]);
    if (port === null && existsSync(path.dirname(ownSockets))) {
      server.prependOnceListener("listening", () =>
        scope.runOwn(() => appendFileSync(ownSockets, `${host}\n`)),
      );
    }
    return listen();
  });

  function divert(socket, route, options, headers) {
    const { host, port } = addressOf(options);
    if (route === "tunnel") return proxy.tunnel(socket, hosts.authority(host, port), headers);
    socket.connecting = true; // Writes wait, as they would for a real connection.
    setImmediate(() => socket.destroy(route));
    return socket;
  }

  net.Socket.prototype.connect = function connect(...args) {
    const [options, callback] = Array.isArray(args[0]) ? args[0] : normalizeArgs(args);
    // A socket that was made for TLS cannot send the tunnel's plain-text CONNECT request.
    const route = routeOf(options, !(this instanceof tls.TLSSocket));
    proxy.hasSentHttp ||= route === "tunnel" || route === "proxy";
    if (route === "direct") track(this, addressOf(options));
    if (UNCHANGED.includes(route)) return proxy.realConnect.apply(this, args);
    if (callback) this.once("connect", callback);
    return divert(this, route, options);
  };

  tls.connect = function connect(...args) {
    const [first, callback] = normalizeArgs(args);
    const options = Object.assign({}, first, ...args.slice(1, 3).filter((arg) => typeof arg === "object"));
    const route = routeOf(options, true);
    proxy.hasSentHttp ||= route === "tunnel";
    if (UNCHANGED.includes(route)) {
      const secure = realTlsConnect.apply(this, args);
      if (direct.has(options.socket)) track(secure, direct.get(options.socket));
      return secure;
    }
    const socket = poseAsTls(new net.Socket({ signal: options.signal }), options);
    if (callback) socket.once("secureConnect", callback);
    if (options.timeout) socket.setTimeout(options.timeout);
    return divert(socket, route, options, { "harness-scheme": "https" });
  };

  // A connection may stay in a pool, from which another tool takes it, so each use is checked too.
  function track(socket, address) {
    if (!direct.has(socket)) socket.once("close", () => direct.delete(socket));
    direct.set(socket, address);
  }

  for (const method of ["write", "end"]) {
    intercept(net.Socket.prototype, method, (write, [data], socket) => {
      const address = direct.get(socket);
      if (address?.port === undefined || !data || scope.current() === undefined) return write();
      const error = hosts.decide(settings, scope, address.host, address.port, "use a connection to");
      if (error) throw error;
      return write();
    });
  }

  // Connections are shared between tools, so each request names the tool call that it is made in.
  const parentOfRequest = () => (scope.current() === undefined ? null : scope.parent());
  diagnostics.subscribe("undici:request:create", ({ request }) => {
    if (parentOfRequest() !== null) request.addHeader(PARENT_HEADER, String(parentOfRequest()));
  });
  intercept(http.Agent.prototype, "addRequest", (add, [request, options]) => {
    if (parentOfRequest() !== null && !request.headersSent && !options.socketPath)
      request.setHeader(PARENT_HEADER, parentOfRequest());
    return add();
  });

  return { direct };
};

// The attempt is never made, because the kernel guard would fail the run for it.
function missingSocketError(file) {
  return Object.assign(new Error(`connect ENOENT ${file}`), {
    code: "ENOENT",
    syscall: "connect",
    address: file,
  });
}

// The proxy verifies the real server's certificate, so the tunnel can pose as a verified TLS socket.
function poseAsTls(socket, options) {
  socket.once("connect", () => socket.emit("secureConnect"));
  return Object.assign(socket, {
    encrypted: true,
    authorized: true,
    alpnProtocol: "http/1.1",
    servername: options.servername,
    getPeerCertificate: () => ({}),
    getProtocol: () => null,
    getSession: () => undefined,
    isSessionReused: () => false,
  });
}

// undici may be bundled and so missing from the stack, which is why its options are recognised too.
function isHttp(options) {
  return (
    compat.isFromHttpAgent(options) ||
    options.highWaterMark === UNDICI_BUFFER ||
    (Array.isArray(options.ALPNProtocols) && options.ALPNProtocols.includes("http/1.1")) ||
    /undici/.test(new Error().stack)
  );
}

// Returns [options, callback] for any of the argument lists that `connect` accepts.
function normalizeArgs(args) {
  const [first, second] = args;
  const callback = typeof args.at(-1) === "function" ? args.at(-1) : null;
  if (typeof first === "object" && first !== null) return [first, callback];
  if (typeof first === "string" && !(Number(first) >= 0)) return [{ path: first }, callback];
  return [typeof second === "string" ? { port: first, host: second } : { port: first }, callback];
}

// A Unix socket has its path as `host`, and null as `port`.
function addressOf(options) {
  if (options.path)
    return {
      host: options.path.startsWith("\0") ? `@${options.path.slice(1)}` : path.resolve(options.path),
      port: null,
    };
  return {
    host: String(options.host || "localhost").replace(/^\[|\]$/g, ""),
    port: Number(options.port) || undefined,
  };
}
