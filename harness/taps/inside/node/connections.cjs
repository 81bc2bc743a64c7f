// Sends HTTP to the run's proxy, and refuses other connections. Node 20's fetch ignores proxy variables.
//
// Only the socket changes, so a client keeps its URLs, its time limits and its own errors.
"use strict";

const net = require("node:net");
const tls = require("node:tls");

const UNDICI_BUFFER = 64 * 1024;

module.exports = (settings, proxy) => {
  const direct = new Set();
  const realTlsConnect = tls.connect;

  // "tunnel", "refuse", or "direct" for what goes as the client would send it.
  function wayOf(options) {
    const { host, port } = addressOf(options);
    if (options.path || options.socket || !port) return "direct"; // A Unix socket, or one that is open.
    if (canonical(host) === "localhost" && port === settings.port) return "proxy";
    if (isHttp(options)) return "tunnel";
    return settings.unguarded || settings.live.some((one) => matches(one, host, port)) ? "direct" : "refuse";
  }

  function divert(socket, way, options, scheme) {
    const { host, port } = addressOf(options);
    const target = `${host.includes(":") ? `[${host}]` : host}:${port}`;
    if (way === "tunnel") return proxy.tunnel(socket, target, scheme);
    const what = /http2/.test(new Error().stack) ? "speak HTTP/2 or gRPC to" : "open a connection that is not HTTP to";
    const message =
      `Node tried to ${what} ${target}, which the harness can neither record nor replay. ` +
      `Have the client use HTTP/1.1, or list "${target}" under \`live\`.`;
    socket.connecting = true; // Writes wait, as they would for a real connection.
    const down = (words) => socket.destroy(Object.assign(new Error(words), { code: "ECONNREFUSED" }));
    if (settings.ignore?.some((one) => matches(one, host, port))) {
      process.nextTick(down, `${target} is listed under \`ignore\`, so nothing is sent.`);
    } else {
      proxy.ask({ op: "refuse", message }, { keepAlive: true }).then(() => down(message));
    }
    return socket;
  }

  net.Socket.prototype.connect = function connect(...args) {
    const [options, callback] = Array.isArray(args[0]) ? args[0] : net._normalizeArgs(args);
    const way = wayOf(options);
    if (way === "direct" && !direct.has(this)) direct.add(this.once("close", () => direct.delete(this)));
    if (way === "direct" || way === "proxy") return proxy.realConnect.apply(this, args);
    if (callback) this.once("connect", callback);
    // A socket that was made for TLS cannot carry the tunnel's plain opening.
    return divert(this, this instanceof tls.TLSSocket ? "refuse" : way, options);
  };

  tls.connect = function connect(...args) {
    const [first, callback] = net._normalizeArgs(args);
    const options = Object.assign({}, first, ...args.slice(1, 3).filter((one) => typeof one === "object"));
    const way = wayOf(options);
    if (way === "direct" || way === "proxy") return realTlsConnect.apply(this, args);
    const socket = secured(new net.Socket({ signal: options.signal }), options);
    if (callback) socket.once("secureConnect", callback);
    if (options.timeout) socket.setTimeout(options.timeout);
    return divert(socket, way, options, "https");
  };

  require("node:module").syncBuiltinESMExports();
  return { direct };
};

// The proxy verifies the real server's certificate, so the tunnel passes for a verified TLS socket.
function secured(socket, options) {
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

// Node's own agents pass the request's options on. undici may be bundled, so its options tell too.
function isHttp(options) {
  return (
    "_agentKey" in options ||
    "_defaultAgent" in options ||
    options.highWaterMark === UNDICI_BUFFER ||
    (Array.isArray(options.ALPNProtocols) && options.ALPNProtocols.includes("http/1.1")) ||
    /undici|node:_http_/.test(new Error().stack)
  );
}

function addressOf(options) {
  return { host: String(options.host || "localhost").replace(/^\[|\]$/g, ""), port: Number(options.port) };
}

function canonical(host) {
  const name = host.toLowerCase().replace(/^\[|\]$|\.$/g, "");
  return name === "127.0.0.1" || name === "::1" ? "localhost" : name;
}

// As hosts.py has it: "host", "host:port", "*.example.com" or "[::1]:5432".
function matches(pattern, host, port) {
  const [, name, wantedPort] = /^([^:]*|\[.*\]):(\d+)$/.exec(pattern) ?? [null, pattern];
  if (wantedPort && Number(wantedPort) !== port) return false;
  const wanted = canonical(name);
  return wanted.startsWith("*.") ? canonical(host).endsWith(wanted.slice(1)) : canonical(host) === wanted;
}
