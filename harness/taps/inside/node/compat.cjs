// Every use of Node's private names, with the probe that checks for them.
"use strict";

const TIMER_FIELDS = ["_idleStart", "_idleTimeout", "_destroyed", "_repeat"];

// Returns why the clock cannot move this version's timers, or null if it can.
function timerProblem() {
  const timer = setTimeout(() => {}, 1000);
  const missing = TIMER_FIELDS.find((name) => !(name in timer));
  clearTimeout(timer);
  if (missing === undefined) return null;
  return (
    `Node ${process.versions.node} does not have \`Timeout.${missing}\`, which the harness needs to skip ` +
    "the agent's waits. Upgrade replay-harness, or use Node 20."
  );
}

// When a timer was started or last refreshed, in milliseconds on the event loop's clock.
const timerStart = (timer) => timer._idleStart;
const timerDuration = (timer) => timer._idleTimeout;
const isTimerPending = (timer) => !timer._destroyed && timer._idleTimeout > 0;
const isTimerRepeating = (timer) => Boolean(timer._repeat);

// Makes a timer fire `milliseconds` from now. It keeps its own duration, for when it repeats or is refreshed.
function rescheduleTimer(timer, milliseconds) {
  const duration = timer._idleTimeout;
  timer._idleTimeout = milliseconds;
  timer.refresh();
  timer._idleTimeout = duration;
}

// Returns whether a connection is being opened by one of Node's own HTTP agents.
// If these names change, the connection is taken for another protocol and refused, so they need no probe.
function isFromHttpAgent(options) {
  return "_agentKey" in options || "_defaultAgent" in options || /node:_http_/.test(new Error().stack);
}

// Returns whether this is the thread on which Node runs the hooks of `module.register`. It gets the preload
// too.
function isLoaderThread() {
  const { isInternalThread, isMainThread, parentPort } = require("node:worker_threads");
  return isInternalThread ?? (!isMainThread && parentPort === null);
}

// Returns whether to use `module.registerHooks`. In earlier versions it breaks loaders such as tsx.
function hasSoundSynchronousHooks() {
  const [major, minor] = process.versions.node.split(".").map(Number);
  return major > 25 || (major === 25 && minor >= 2) || (major === 24 && minor >= 12);
}

// Passes the source of each file that `require` loads through `edit(file, source)`.
// If this name changes, tools go undiscovered and their replay fails, so it needs no probe.
function editCommonJs(edit) {
  const { prototype } = require("node:module");
  const compile = prototype._compile;
  prototype._compile = function _compile(source, file, ...rest) {
    return compile.call(this, edit(file, source), file, ...rest);
  };
}

// Returns whether a stack frame is Node's own code for importing a module.
const isModuleLoader = (frame) => / node:internal\/(modules|source_map)\//.test(frame);

// Returns whether node:sqlite, which uses files from C++, is in use. If Node no longer says, it is assumed to
// be.
const hasLoadedSqlite = () => process.moduleLoadList?.includes("NativeModule sqlite") ?? true;

module.exports = {
  editCommonJs,
  hasLoadedSqlite,
  hasSoundSynchronousHooks,
  isLoaderThread,
  isModuleLoader,
  timerProblem,
  timerStart,
  timerDuration,
  isTimerPending,
  isTimerRepeating,
  rescheduleTimer,
  isFromHttpAgent,
};
