// The run's clock in Node: when only time can make anything happen, every timer moves ahead together.
"use strict";

const { createHook } = require("node:async_hooks");

const POLL_MS = 10;
const CALM_POLLS = 3;
// Anything else that keeps Node alive, such as a file read or a child process, may end by itself.
const WAITS = new Set(["Timeout", "TCPSocketWrap", "PipeWrap", "TTYWrap"]);

module.exports = (settings, proxy, connections) => {
  const realTimeout = setTimeout;
  const timers = new Map();
  const moved = new WeakMap();
  let [skipped, calm, news, isOwn] = [0, 0, false, false];

  // A hook sees the timers that patching would miss: sockets', AbortSignal's and undici's.
  createHook({
    init(id, type, _, resource) {
      if (type !== "Timeout" || isOwn) return;
      timers.set(id, resource);
      news = true;
    },
    destroy: (id) => timers.delete(id),
  }).enable();

  for (const clock of [Date, performance]) {
    const realNow = clock.now.bind(clock);
    clock.now = () => realNow() + skipped;
  }

  function own(callback, milliseconds) {
    isOwn = true;
    const timer = realTimeout(callback, milliseconds).unref();
    isOwn = false;
    return timer;
  }

  function pending() {
    const now = own(() => {}, 1)._idleStart;
    const alive = [...new Set(timers.values())].filter((timer) => !timer._destroyed && timer._idleTimeout > 0);
    return alive.map((timer) => {
      const last = moved.get(timer);
      const length = last?.start === timer._idleStart ? last.length : timer._idleTimeout;
      return { timer, left: Math.max(timer._idleStart + length - now, 0) };
    });
  }

  function advance(milliseconds) {
    skipped += milliseconds;
    for (const { timer, left } of pending()) {
      // The timer keeps its own length, for when it repeats or is refreshed.
      const [whole, length] = [timer._idleTimeout, Math.max(left - milliseconds, 1)];
      timer._idleTimeout = length;
      timer.refresh();
      timer._idleTimeout = whole;
      moved.set(timer, { start: timer._idleStart, length });
    }
  }

  // How far to skip, in milliseconds. Infinity means that nothing will ever happen.
  function stride({ next, holding }) {
    const waits = pending();
    const isAsleep = waits.some(({ timer }) => timer.hasRef() && !timer._repeat);
    if (!holding && next === null && !(isAsleep && settings.may_hang)) return 0;
    return Math.min(next === null ? Infinity : Math.ceil(next * 1000), ...waits.map(({ left }) => left));
  }

  async function poll() {
    const answer = await proxy.ask({ op: "poll" });
    if (answer === null) return;
    const isWaiting = !connections.direct.size && process.getActiveResourcesInfo().every((one) => WAITS.has(one));
    calm = answer.quiet && isWaiting && !news ? calm + 1 : 0;
    news = false;
    const milliseconds = calm >= CALM_POLLS ? stride(answer) : 0;
    if (milliseconds === Infinity && settings.may_hang) {
      await proxy.ask({ op: "hang" });
    } else if (milliseconds > 0 && milliseconds < Infinity) {
      await proxy.ask({ op: "skip", seconds: milliseconds / 1000 });
      advance(milliseconds);
      // A client that counts its time limit in ticks needs hundreds of skips, and no reply can come between.
      if (answer.holding && answer.next === null) return own(poll, 2);
      calm = 0;
    }
    own(poll, POLL_MS);
  }

  own(poll, POLL_MS);
};
