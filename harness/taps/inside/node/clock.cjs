// The run's clock in Node. When the agent can only be woken by a timer, it moves all timers ahead together.
"use strict";

const { createHook } = require("node:async_hooks");
const compat = require("./compat.cjs");

const POLL_MS = 10;
// How many polls in a row must find the agent idle before time is skipped.
const IDLE_POLLS = 3;
// Anything else that keeps Node alive, such as a file read or a child process, may end by itself.
const IDLE_RESOURCES = new Set(["Timeout", "TCPSocketWrap", "PipeWrap", "TTYWrap"]);

module.exports = (settings, proxy, connections) => {
  const problem = compat.timerProblem();
  if (problem !== null) {
    console.error(`harness: ${problem}`);
    proxy.ask({ op: "refuse", message: problem }, { keepAlive: true });
    return;
  }

  const realTimeout = setTimeout;
  const timers = new Map();
  const moved = new WeakMap();
  let skipped = 0;
  let idlePolls = 0;
  let hasNewTimer = false;
  let isOwn = false;

  // An async hook also sees the timers of sockets, AbortSignal and undici, which patching would miss.
  createHook({
    init(id, type, _, resource) {
      if (type !== "Timeout" || isOwn) return;
      timers.set(id, resource);
      hasNewTimer = true;
    },
    destroy: (id) => timers.delete(id),
  }).enable();

  for (const clock of [Date, performance]) {
    const realNow = clock.now.bind(clock);
    clock.now = () => realNow() + skipped;
  }

  // Sets a timer of the clock's own, which is not tracked and does not keep Node alive.
  function setOwnTimer(callback, milliseconds) {
    isOwn = true;
    const timer = realTimeout(callback, milliseconds).unref();
    isOwn = false;
    return timer;
  }

  // Returns the agent's timers, each with the milliseconds until it is due.
  function pendingTimers() {
    const now = compat.timerStart(setOwnTimer(() => {}, 1));
    const alive = [...new Set(timers.values())].filter(compat.isTimerPending);
    return alive.map((timer) => {
      const last = moved.get(timer);
      const start = compat.timerStart(timer);
      const length = last?.start === start ? last.length : compat.timerDuration(timer);
      return { timer, left: Math.max(start + length - now, 0) };
    });
  }

  function advance(milliseconds) {
    skipped += milliseconds;
    for (const { timer, left } of pendingTimers()) {
      const length = Math.max(left - milliseconds, 1);
      compat.rescheduleTimer(timer, length);
      moved.set(timer, { start: compat.timerStart(timer), length });
    }
  }

  // Returns how far to skip, in milliseconds. Infinity means that nothing will ever happen.
  function skipLength({ next, holding }) {
    const waits = pendingTimers();
    const isAsleep = waits.some(({ timer }) => timer.hasRef() && !compat.isTimerRepeating(timer));
    if (!holding && next === null && !(isAsleep && settings.may_hang)) return 0;
    return Math.min(next === null ? Infinity : Math.ceil(next * 1000), ...waits.map(({ left }) => left));
  }

  async function poll() {
    const answer = await proxy.ask({ op: "poll" });
    if (answer === null) return;
    const isWaiting =
      !connections.direct.size && process.getActiveResourcesInfo().every((kind) => IDLE_RESOURCES.has(kind));
    idlePolls = answer.quiet && isWaiting && !hasNewTimer ? idlePolls + 1 : 0;
    hasNewTimer = false;
    const milliseconds = idlePolls >= IDLE_POLLS ? skipLength(answer) : 0;
    if (milliseconds === Infinity && settings.may_hang) {
      await proxy.ask({ op: "hang" });
    } else if (milliseconds > 0 && milliseconds < Infinity) {
      await proxy.ask({ op: "skip", seconds: milliseconds / 1000 });
      advance(milliseconds);
      // A client that counts its timeout in ticks needs hundreds of skips, and no reply can arrive meanwhile.
      if (answer.holding && answer.next === null) return setOwnTimer(poll, 2);
      idlePolls = 0;
    }
    setOwnTimer(poll, POLL_MS);
  }

  setOwnTimer(poll, POLL_MS);
};
