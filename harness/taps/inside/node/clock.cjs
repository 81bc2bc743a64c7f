// The run's clock in Node. When the agent can only be woken by a timer, it moves all timers ahead together.
"use strict";

const { createHook } = require("node:async_hooks");
const diagnostics = require("node:diagnostics_channel");
const { readdirSync, readFileSync } = require("node:fs");
const compat = require("./compat.cjs");

const POLL_MS = 10;
// How many polls in a row must find the agent idle before time is skipped.
const IDLE_POLLS = 3;
const CAN_SEE_THREADS = process.platform === "linux";
// Anything else that keeps Node alive, such as a file read or a child process, may end by itself.
const IDLE_RESOURCES = new Set(["Timeout", "TCPSocketWrap", "PipeWrap", "TTYWrap"]);

// Returns whether another thread is at work. Node does not list hashing or compression as a resource.
function isComputing() {
  if (!CAN_SEE_THREADS) return false;
  try {
    const others = readdirSync("/proc/self/task").filter((id) => Number(id) !== process.pid);
    return others.some((id) => /\) [RD] /.test(readFileSync(`/proc/self/task/${id}/stat`, "latin1")));
  } catch (error) {
    return error.code === "ESRCH"; // A thread has just ended. Any other error means that there is no /proc.
  }
}

module.exports = (settings, proxy, connections) => {
  const problem = compat.timerProblem();
  if (problem !== null) {
    console.error(`harness: ${problem}`);
    proxy.ask({ op: "refuse", message: problem }, { keepAlive: true });
    return;
  }

  const realTimeout = setTimeout;
  const timers = new Set();
  const children = new Set();
  let stdin = null;
  const moved = new WeakMap();
  let skipped = 0;
  let idlePolls = 0;
  let hasNewTimer = false;
  let isOwn = false;

  // An async hook also sees the timers of sockets, AbortSignal and undici, which patching would miss.
  createHook({
    init(_id, type, _trigger, resource) {
      if (type !== "Timeout" || isOwn) return;
      timers.add(resource);
      hasNewTimer = true;
    },
  }).enable();

  // Node does not list a child that has been unreferenced, and lists standard input like any other pipe.
  diagnostics.subscribe("child_process", ({ process: child }) => {
    children.add(child.once("exit", () => children.delete(child)));
  });
  const stdinProperty = Object.getOwnPropertyDescriptor(process, "stdin");
  Object.defineProperty(process, "stdin", { ...stdinProperty, get: () => (stdin ??= stdinProperty.get()) });

  for (const clock of [Date, performance]) {
    const realNow = clock.now.bind(clock);
    clock.now = () => realNow() + skipped;
  }

  // The other ways to read the time are replaced only at the first skip, since until then they are right.
  function replaceOtherClocks() {
    const RealDate = Date;
    globalThis.Date = RealDate.prototype.constructor = new Proxy(RealDate, {
      construct: (_, args, target) => Reflect.construct(RealDate, args.length ? args : [RealDate.now()], target),
      apply: () => new Date().toString(),
    });
    const realNanoseconds = process.hrtime.bigint;
    const bigint = () => realNanoseconds() + BigInt(Math.round(skipped * 1e6));
    const hrtime = ([seconds, nanoseconds] = [0, 0]) => {
      const elapsed = bigint() - BigInt(seconds) * 1_000_000_000n - BigInt(nanoseconds);
      return [Number(elapsed / 1_000_000_000n), Number(elapsed % 1_000_000_000n)];
    };
    process.hrtime = Object.assign(hrtime, { bigint });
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
    return [...timers].filter(compat.isTimerPending).map((timer) => {
      const last = moved.get(timer);
      const start = compat.timerStart(timer);
      const length = last?.start === start ? last.length : compat.timerDuration(timer);
      return { timer, left: Math.max(start + length - now, 0) };
    });
  }

  function advance(milliseconds) {
    if (skipped === 0 && settings.clean) replaceOtherClocks();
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
    if (!settings.clean && !holding && next === null && !(isAsleep && settings.may_hang)) return 0;
    // A timer's length may have a fraction, but `Date.now()` must stay a whole number.
    return Math.ceil(Math.min(next === null ? Infinity : next * 1000, ...waits.map(({ left }) => left)));
  }

  function isWaiting() {
    if (connections.direct.size || (stdin?.readableFlowing && !stdin.readableEnded)) return false;
    // tsx keeps its compiler running for as long as the agent runs.
    if ([...children].some((child) => child.pid && !child.spawnfile.endsWith("esbuild"))) return false;
    return process.getActiveResourcesInfo().every((kind) => IDLE_RESOURCES.has(kind)) && !isComputing();
  }

  async function poll() {
    for (const timer of timers) if (!compat.isTimerPending(timer)) timers.delete(timer); // A refresh adds it.
    // A clean replay holds no call, so there is nothing to skip unless a timer is what keeps Node alive.
    if (settings.clean && ![...timers].some((timer) => timer.hasRef())) {
      idlePolls = 0;
      return setOwnTimer(poll, POLL_MS);
    }
    const answer = await proxy.ask({ op: "poll" });
    if (answer === null) return;
    const isIdle = answer.quiet && isWaiting();
    idlePolls = isIdle && !hasNewTimer ? idlePolls + 1 : 0;
    hasNewTimer = false;
    const milliseconds = idlePolls >= IDLE_POLLS ? skipLength(answer) : 0;
    if (milliseconds === Infinity && settings.may_hang && !settings.clean) {
      await proxy.ask({ op: "hang" });
    } else if (milliseconds > 0 && milliseconds < Infinity) {
      await proxy.ask({ op: "skip", seconds: milliseconds / 1000 });
      advance(milliseconds);
      // A client that counts its timeout in ticks needs hundreds of skips, and no reply can arrive meanwhile.
      if (answer.holding && answer.next === null) return setOwnTimer(poll, 2);
      idlePolls = 0;
    }
    // The kernel has shown that no thread is at work, so the next poll need not leave time for one to end.
    if (isIdle && CAN_SEE_THREADS && idlePolls < IDLE_POLLS && settings.clean) return pollSoon();
    setOwnTimer(poll, POLL_MS);
  }

  // Polls after one turn of the event loop, or after the timers that a skip has made due.
  function pollSoon() {
    if (idlePolls === 0) setOwnTimer(poll, 1);
    else poll();
  }

  setOwnTimer(poll, POLL_MS);
};
