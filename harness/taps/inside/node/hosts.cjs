// Matches hosts against `live` and `ignore`, and decides what happens to traffic that no tap records.
"use strict";

const path = require("node:path");

function canonical(host) {
  const name = host.toLowerCase().replace(/^\[|\]$|\.$/g, "");
  return name === "127.0.0.1" || name === "::1" ? "localhost" : name;
}

// Takes the same patterns as hosts.py: "host", "host:port", "*.example.com", "[::1]:5432" or a socket's path.
function matches(pattern, host, port) {
  if (port === null) return /^(\.{0,2}\/|@|\\\\)/.test(pattern) && matchesPath(pattern, host);
  const [, name, wantedPort] = /^([^:]*|\[.*\]):(\d+)$/.exec(pattern) ?? [null, pattern];
  if (wantedPort && Number(wantedPort) !== port) return false;
  const wanted = canonical(name);
  return wanted.startsWith("*.") ? canonical(host).endsWith(wanted.slice(1)) : canonical(host) === wanted;
}

// The pattern may hold * and ?. "@name" is a socket in Linux's abstract namespace.
function matchesPath(pattern, socketPath) {
  const whole = pattern.startsWith("@") ? pattern : path.resolve(pattern);
  const source = whole.replace(/[^\w/]/g, (sign) => ({ "*": ".*", "?": "." })[sign] ?? `\\${sign}`);
  return new RegExp(`^${source}$`).test(socketPath);
}

// `port` is null for a Unix socket, whose `host` is its path.
function authority(host, port) {
  if (port === null) return host;
  return `${host.includes(":") ? `[${host}]` : host}:${port}`;
}

// Returns null if the traffic may go out, and otherwise the error for the agent. `action` is like "send UDP
// to".
function decide(settings, scope, host, port, action, advice = "Do that inside a tool") {
  const target = authority(host, port);
  const isListed = (patterns = []) => patterns.some((pattern) => matches(pattern, host, port));
  const isLive = isListed(settings.live);
  if (!isLive && isListed(settings.ignore)) {
    const error = new Error(`${target} is listed under \`ignore\`, so nothing is sent.`);
    return Object.assign(error, { code: "ECONNREFUSED", isIgnored: true });
  }
  if (isLive && scope.isBlocking()) return null;
  if (isLive || scope.isBlocking() || scope.isUnguarded())
    return scope.touch(`${action} ${target}`, "used a socket");
  const message =
    `Node tried to ${action} ${target}, which the harness can neither record nor replay. ` +
    `${advice}, or list "${target}" under \`live\`.`;
  return scope.refuse(message, "ECONNREFUSED");
}

module.exports = { authority, canonical, decide };
