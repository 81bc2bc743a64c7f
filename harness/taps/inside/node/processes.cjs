// Keeps the processes that a Node agent starts in the run, even those given an environment of their own.
//
// A tool that starts or signals a process has reached outside, so a replay blocks that.
"use strict";

const childProcess = require("node:child_process");
const path = require("node:path");
const { intercept } = require("./scope.cjs");

const BOOT = path.join(path.dirname(__dirname), "boot");
const PRELOAD = `--require ${JSON.stringify(path.join(__dirname, "preload.cjs"))}`;
// These programs start the agent as their child, and wait for it with no time limit.
const IS_LAUNCHER = /\/(\.?bin\/(npm|npx|pnpm|yarn|tsx)|(npm|npx)-cli\.js|(pnpm|yarn)\.c?js|tsx\/dist\/cli\.mjs)$/.test(
  process.argv[1] ?? "",
);

module.exports = (settings, scope) => {
  const names = (process.env.HARNESS_PASS_ON ?? "").split(",");
  const runVariables = Object.entries(process.env).filter(
    ([name]) => name.startsWith("HARNESS_") || names.includes(name),
  );
  const realSpawn = childProcess.spawn;
  let isHooking = true;
  // A parent may have a timeout on its child. So a child is never declared hung, and in a clean replay it
  // keeps real time.
  const inherited = { ...settings, may_hang: false, clock: settings.clock && (!settings.clean || IS_LAUNCHER) };

  function hookedEnvironment(given) {
    if (given.HARNESS_RUN && !given.HARNESS_RUN.includes(settings.token)) return given; // An inner run wins.
    const { NODE_OPTIONS: options = "", PYTHONPATH: entries = "" } = given;
    const parent = scope.parent();
    // A client that only knows the proxy's URL names its parent exchange in the user name.
    const withParent = (url) =>
      parent === null ? url : url.replace(/^http:\/\/harness(-\d+)?:/, `http://harness-${parent}:`);
    return {
      ...given,
      ...Object.fromEntries(runVariables.map(([name, value]) => [name, withParent(value)])),
      HARNESS_RUN: JSON.stringify({ ...inherited, parent, unguarded: scope.isUnguarded() }),
      NODE_OPTIONS: options.includes(PRELOAD) ? options : `${PRELOAD} ${options}`,
      PYTHONPATH: [BOOT, ...withoutBoot(entries)].join(path.delimiter),
    };
  }

  // Starts a process with the environment that it would have had without a run. Its calls are not the
  // agent's. `originals` holds the variables as they were before the run.
  function spawnOutside(command, args, options, originals) {
    const env = { ...(options.env ?? process.env), HARNESS_UNGUARDED: "1" }; // The kernel guard exempts it too.
    if (env.HARNESS_RUN) {
      for (const name of [...names, "NODE_OPTIONS", "HARNESS_PASS_ON", "HARNESS_RUN"]) {
        if (name in env) env[name] = originals[name];
      }
      env.PYTHONPATH = withoutBoot(env.PYTHONPATH ?? "").join(path.delimiter) || undefined;
    }
    isHooking = false;
    try {
      return realSpawn(command, args, { ...options, env });
    } finally {
      isHooking = true;
    }
  }

  function check(action, done) {
    const error = scope.change(action, done);
    if (error) throw error;
  }
  const checkStart = () => check("start a process", "started a process");

  function watchMessages(owner, name) {
    intercept(owner, name, (send, [, signal]) => {
      const isProbe = owner === process && name === "kill" && signal === 0;
      if (scope.current() !== undefined && !isProbe)
        check("signal or message a process", "signalled or messaged a process");
      return send();
    });
  }

  intercept(childProcess.ChildProcess.prototype, "spawn", (spawn, [options], child) => {
    if (!isHooking) return spawn();
    checkStart();
    const given = Object.fromEntries((options.envPairs ?? []).map((pair) => pair.split(/=(.*)/s, 2)));
    options.envPairs = Object.entries(hookedEnvironment(given)).map(([name, value]) => `${name}=${value}`);
    const result = spawn();
    watchMessages(child, "send");
    watchMessages(child.stdin, "write");
    watchMessages(child.stdin, "end");
    return result;
  });

  for (const name of ["spawnSync", "execSync", "execFileSync"]) {
    intercept(childProcess, name, (spawn, args) => {
      checkStart();
      const rest = args.splice(1);
      const options = rest.find((arg) => arg && !Array.isArray(arg)) ?? {};
      args.push(...rest.filter(Array.isArray), {
        ...options,
        env: hookedEnvironment(options.env ?? process.env),
      });
      return spawn();
    });
  }

  intercept(process, "execve", (execute, args) => {
    checkStart();
    args[2] = hookedEnvironment(args[2] ?? process.env);
    return execute();
  });

  watchMessages(childProcess.ChildProcess.prototype, "kill");
  watchMessages(process, "kill");
  watchMessages(process, "send");
  return { spawnOutside };
};

function withoutBoot(entries) {
  return entries.split(path.delimiter).filter((entry) => entry && entry !== BOOT);
}
