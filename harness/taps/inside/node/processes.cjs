// Keeps the processes that a Node agent starts in the run, even those given an environment of their own.
"use strict";

const childProcess = require("node:child_process");
const path = require("node:path");

const BOOT = path.join(path.dirname(__dirname), "boot");
const PRELOAD = `--require ${JSON.stringify(path.join(__dirname, "preload.cjs"))}`;

module.exports = (settings) => {
  const names = (process.env.HARNESS_PASS_ON ?? "").split(",");
  const runVariables = Object.entries(process.env).filter(([name]) => name.startsWith("HARNESS_") || names.includes(name));

  function hookedEnvironment(given) {
    if (given.HARNESS_RUN && !given.HARNESS_RUN.includes(settings.token)) return given; // An inner run wins.
    const { NODE_OPTIONS: options = "", PYTHONPATH: entries = "" } = given;
    return {
      ...given,
      ...Object.fromEntries(runVariables),
      // Only the top process may be declared hung, since a parent may have a timeout on its child.
      HARNESS_RUN: JSON.stringify({ ...settings, may_hang: false }),
      NODE_OPTIONS: options.includes(PRELOAD) ? options : `${PRELOAD} ${options}`,
      PYTHONPATH: [BOOT, ...entries.split(path.delimiter).filter((entry) => entry && entry !== BOOT)].join(path.delimiter),
    };
  }

  const realSpawn = childProcess.ChildProcess.prototype.spawn;
  childProcess.ChildProcess.prototype.spawn = function spawn(options) {
    const given = Object.fromEntries((options.envPairs ?? []).map((pair) => pair.split(/=(.*)/s, 2)));
    options.envPairs = Object.entries(hookedEnvironment(given)).map(([name, value]) => `${name}=${value}`);
    return realSpawn.call(this, options);
  };

  for (const name of ["spawnSync", "execSync", "execFileSync"]) {
    const real = childProcess[name];
    childProcess[name] = (command, ...rest) => {
      const argLists = rest.filter(Array.isArray);
      const options = rest.find((arg) => arg && !Array.isArray(arg)) ?? {};
      return real(command, ...argLists, { ...options, env: hookedEnvironment(options.env ?? process.env) });
    };
  }
  require("node:module").syncBuiltinESMExports();
};
