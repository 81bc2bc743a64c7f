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

module.exports = {
  timerProblem,
  timerStart,
  timerDuration,
  isTimerPending,
  isTimerRepeating,
  rescheduleTimer,
  isFromHttpAgent,
};
