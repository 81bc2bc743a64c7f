// Joins a Node process to its run. Node loads this at start-up, because NODE_OPTIONS names it.
"use strict";

if (process.env.HARNESS_RUN) {
  const settings = JSON.parse(process.env.HARNESS_RUN);
  const proxy = require("./proxy.cjs")(settings);
  const connections = require("./connections.cjs")(settings, proxy);
  require("./processes.cjs")(settings);
  if (settings.clock && require("node:worker_threads").isMainThread) {
    require("./clock.cjs")(settings, proxy, connections);
  }
}
