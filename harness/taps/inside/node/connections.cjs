// Sends HTTP to the run's proxy, and refuses other connections. Node 20's fetch ignores proxy variables.
//
// Only the socket changes, so a client keeps its URLs, its timeouts and its own errors.
"use strict";

const net = require("node:net");
const tls = require("node:tls");
const compat = require("./compat.cjs");

const UNDICI_BUFFER = 64 * 1024;

module.exports = (settings, proxy) => {
  const direct = new Set();
  const realTlsConnect = tls.connect;

  // Returns "tunnel", "refuse", "proxy" for a connection to the proxy itself, or "direct" to leave it unchanged.
  function routeOf(options) {
    const { host, port } = addressOf(options);
    if (options.path || options.socket || !port) return "direct"; // A Unix socket, or one that is open.
    if (canonical(host) === "localhost" && port === settings.port) return "proxy";
    if (isHttp(options)) return "tunnel";
    return settings.unguarded || settings.live.some((pattern) => matches(pattern, host, port)) ? "direct" : "refuse";
  }

  function divert(socket, route, options, scheme) {
    const { host, port } = addressOf(options);
    const target = `${host.includes(":") ? `[${host}]` : host}:${port}`;
    if (route === "tunnel") return proxy.tunnel(socket, target, scheme);
    const what = /http2/.test(new Error().stack) ? "speak HTTP/2 or gRPC to" : "open a connection that is not HTTP to";
    const message =
      `Node tried to ${what} ${target}, which the harness can neither record nor replay. ` +
      `Have the client use HTTP/1.1, or list "${target}" under \`live\`.`;
    socket.connecting = true; // Writes wait, as they would for a real connection.
    const fail = (text) => socket.destroy(Object.assign(new Error(text), { code: "ECONNREFUSED" }));
    if (settings.ignore?.some((pattern) => matches(pattern, host, port))) {
      process.nextTick(fail, `${target} is listed under \`ignore\`, so nothing is sent.`);
    } else {
      proxy.ask({ op: "refuse", message }, { keepAlive: true }).then(() => fail(message));
    }
    return socket;
  }

  net.Socket.prototype.connect = function connect(...args) {
    const [options, callback] = Array.isArray(args[0]) ? args[0] : normalizeArgs(args);
    const route = routeOf(options);
    if (route === "direct" && !direct.has(this)) direct.add(this.once("close", () => direct.delete(this)));
    if (route === "direct" || route === "proxy") return proxy.realConnect.apply(this, args);
    if (callback) this.once("connect", callback);
    // A socket that was made for TLS cannot send the tunnel's plain-text CONNECT request.
    return divert(this, this instanceof tls.TLSSocket ? "refuse" : route, options);
  };

  tls.connect = function connect(...args) {
    const [first, callback] = normalizeArgs(args);
    const options = Object.assign({}, first, ...args.slice(1, 3).filter((arg) => typeof arg === "object"));
    const route = routeOf(options);
    if (route === "direct" || route === "proxy") return realTlsConnect.apply(this, args);
    const socket = poseAsTls(new net.Socket({ signal: options.signal }), options);
    if (callback) socket.once("secureConnect", callback);
    if (options.timeout) socket.setTimeout(options.timeout);
    return divert(socket, route, options, "https");
  };

  require("node:module").syncBuiltinESMExports();
  return { direct };
};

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

function addressOf(options) {
  return { host: String(options.host || "localhost").replace(/^\[|\]$/g, ""), port: Number(options.port) };
}

function canonical(host) {
  const name = host.toLowerCase().replace(/^\[|\]$|\.$/g, "");
  return name === "127.0.0.1" || name === "::1" ? "localhost" : name;
}

// Takes the same patterns as hosts.py: "host", "host:port", "*.example.com" or "[::1]:5432".
function matches(pattern, host, port) {
  const [, name, wantedPort] = /^([^:]*|\[.*\]):(\d+)$/.exec(pattern) ?? [null, pattern];
  if (wantedPort && Number(wantedPort) !== port) return false;
  const wanted = canonical(name);
  return wanted.startsWith("*.") ? canonical(host).endsWith(wanted.slice(1)) : canonical(host) === wanted;
}
