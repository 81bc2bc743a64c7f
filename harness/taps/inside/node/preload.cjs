// Joins a Node process to its run. Node loads this at start-up, because NODE_OPTIONS names it.
"use strict";

if (process.env.HARNESS_RUN && !require("./compat.cjs").isLoaderThread()) {
  const settings = JSON.parse(process.env.HARNESS_RUN);
  const proxy = require("./proxy.cjs")(settings);
  const scope = require("./scope.cjs")(settings, proxy);
  const connections = require("./connections.cjs")(settings, proxy, scope);
  require("./datagrams.cjs")(settings, scope);
  const processes = require("./processes.cjs")(settings, scope);
  require("./mcp.cjs")(proxy, scope, processes);
  if (settings.clock && require("node:worker_threads").isMainThread) {
    require("./clock.cjs")(settings, proxy, connections);
  }
  const touches = require("./touches.cjs")(scope);
  require("./loader.cjs").install(require("./calls.cjs")(proxy, scope, touches));
  require("node:module").syncBuiltinESMExports();
}
