// Turns each call of a discovered tool into an exchange. harness/taps/proxy/control.py describes the
// messages.
"use strict";

const { setTimeout: sleep } = require("node:timers/promises");
const { decode, decodeError, encode, encodeError } = require("./values.cjs");

// A buffered generator is closed after this many items, since it may be endless.
const MAX_BUFFERED_ITEMS = 10_000;

module.exports = (proxy, scope, touches) => {
  const announced = new Set();
  const idOf = (name) => `node:${name}`;

  function ask(message) {
    const answer = proxy.askNow(message);
    if (answer === null || answer.ended)
      throw new Error("The harness has ended this run, so its tools no longer run.");
    if (answer.error)
      throw scope.refuse(`${answer.error} This is a bug in replay-harness; please report it.`);
    return answer;
  }

  // Tells the run about the tool that the model knows by this name. `kind` is as in `FoundTool`.
  function announce(name, kind = "name") {
    if (announced.has(`${kind} ${name}`)) return;
    announced.add(`${kind} ${name}`);
    proxy.askNow({ op: "found", tools: [{ name, function: idOf(name), kind }] });
  }

  // Makes one call of a tool. `body` runs the real tool, and `signal` is how the agent gives up on it.
  // The result is a promise or an async iterable, unless the call is not journalled.
  function call(name, input, body, signal) {
    announce(name);
    const request = { function: idOf(name), arguments: argumentsOf(name, input) };
    const { handling } = ask({ op: "handling", ...request });
    if (handling === "ignore") return body();
    const state = { name, id: request.function, handling, parent: scope.parent() };
    if (handling === "guard") {
      const result = start(state, body);
      return isStream(result) ? scoped(state, result) : result;
    }
    const opened = ask({ op: "open", ...request, parent: state.parent });
    const exchange = {
      state: { ...state, parent: opened.call },
      call: opened.call,
      buffered: opened.buffered,
      signal,
    };
    if (opened.delivery) return (opened.delivery.reply?.items ? playStream : play)(exchange, opened.delivery);
    let result;
    try {
      result = start(exchange.state, body);
    } catch (error) {
      result = Promise.reject(error);
    }
    return isStream(result) ? recordStream(exchange, result) : record(exchange, result);
  }

  function argumentsOf(name, input) {
    try {
      const stored = encode(input ?? {});
      return stored.constructor === Object && !("$type" in stored) ? stored : { input: stored };
    } catch (error) {
      throw unsupported(
        `${name} was not called, because its input cannot be matched: ${error.message}. Give it plain data.`,
      );
    }
  }

  function unsupported(message) {
    proxy.askNow({ op: "refuse", kind: "unsupported", message });
    return new Error(message);
  }

  function start(state, body) {
    if (state.handling === "observe") touches.watchDates();
    return scope.run(state, () => {
      const error = touches.checkNativeCode();
      if (error) throw error;
      const result = body();
      // A lazy query, as Prisma and Knex return, only starts when its `then` is called.
      return typeof result?.then === "function" && !isStream(result)
        ? new Promise((resolve) => resolve(result))
        : result;
    });
  }

  // Runs each step of an async iterable in the call's scope.
  function scoped(state, iterable) {
    const iterator = scope.run(state, () => iterable[Symbol.asyncIterator]());
    const step = (method) => (value) => scope.run(state, () => iterator[method]?.(value) ?? { done: true });
    return { [Symbol.asyncIterator]: () => ({ next: step("next"), return: step("return") }) };
  }

  function store(exchange, value) {
    try {
      return encode(value);
    } catch (error) {
      const { name, handling } = exchange.state;
      if (handling !== "allow") {
        exchange.detail = "it cannot be replayed";
        unsupported(
          `What ${name} returns cannot be stored: ${error.message}. ` +
            `Return plain data, or list the tool as \`live\`.`,
        );
      }
      return null;
    }
  }

  // Ends the real call. Returns the delivery that replaces its outcome, or null if that outcome stands.
  function finish(exchange, result, ending = "complete") {
    scope.run(exchange.state, touches.checkNativeCode);
    const answer = proxy.askNow({
      op: "finish",
      call: exchange.call,
      ending,
      detail: exchange.detail,
      result,
    });
    return exchange.buffered ? (answer?.delivery ?? null) : null;
  }

  function finishWithError(exchange, error, generator) {
    const { signal } = exchange;
    const isCancelled = signal?.aborted && (error === signal.reason || error?.name === "AbortError");
    if (!isCancelled) return finish(exchange, { error: encodeError(error), generator });
    if (finish(exchange, generator ? { generator } : undefined, "stalled")) delivered(exchange, "stalled");
    return null;
  }

  const delivered = (exchange, ending) => proxy.askNow({ op: "delivered", call: exchange.call, ending });

  async function record(exchange, result) {
    let value;
    try {
      value = await result;
    } catch (error) {
      const delivery = finishWithError(exchange, error, false);
      if (delivery !== null) return play(exchange, delivery);
      await turn(exchange);
      throw error;
    }
    const delivery = finish(exchange, { value: store(exchange, value) });
    if (delivery !== null) return play(exchange, delivery);
    await turn(exchange);
    return value;
  }

  // Waits until the agent may see the end of a call that overlaps others.
  async function turn({ call }) {
    if (!proxy.askNow({ op: "turn", call })?.wait) return;
    const socket = proxy.openControlTunnel();
    socket.write(`${JSON.stringify({ op: "turn", call, block: true })}\n`);
    await new Promise((resolve) => socket.once("data", resolve).once("close", resolve));
    socket.destroy();
  }

  async function* recordStream(exchange, iterable) {
    let delivery;
    try {
      let count = 0;
      for await (const item of scoped(exchange.state, iterable)) {
        proxy.askNow({ op: "item", call: exchange.call, value: store(exchange, item) });
        if (!exchange.buffered) yield item;
        else if (++count >= MAX_BUFFERED_ITEMS) break;
      }
      delivery = finish(exchange, { generator: true }, count < MAX_BUFFERED_ITEMS ? "complete" : "abandoned");
    } catch (error) {
      delivery = finishWithError(exchange, error, true);
      if (delivery === null) throw error;
    } finally {
      if (delivery === undefined) finish(exchange, { generator: true }, "abandoned"); // The agent stopped reading.
    }
    if (delivery !== null) yield* playStream(exchange, delivery);
  }

  async function play(exchange, delivery) {
    const steps = playStream(exchange, delivery);
    for (;;) {
      const { done, value } = await steps.next();
      if (done) return value;
    }
  }

  // Yields a delivery's items, and then returns its value or throws its error.
  async function* playStream(exchange, { delay, stop_at: stopAt, ending, detail, reply }) {
    const { state, signal } = exchange;
    const items = reply?.items ?? [];
    const stop = () => proxy.ask({ op: "stop" }, { keepAlive: true });
    let outcome = "abandoned";
    try {
      if (delay > 0) await sleep(delay * 1000, undefined, { signal }).catch(() => signal.throwIfAborted());
      for (const [index, item] of items.entries()) {
        if (index === stopAt) await stop();
        yield decode(item);
      }
      if (stopAt !== null && stopAt >= items.length) await stop();
      if (stopAt !== null) signal?.throwIfAborted();
      await turn(exchange);
      if (ending === "stalled") await hold(exchange);
      if (ending === "abandoned") {
        proxy.askNow({ op: "overrun", call: exchange.call });
        throw new Error(`The agent wants more of ${state.name} than the recording holds. Record again.`);
      }
      outcome = ending;
    } catch (error) {
      if (signal?.aborted) outcome = "stalled";
      throw error;
    } finally {
      delivered(exchange, outcome);
    }
    if (reply?.error) throw decodeError(reply.error);
    if (ending !== "complete")
      throw Object.assign(new Error(detail ?? `${state.name}: ${ending}`), { code: "ECONNRESET" });
    return decode(reply?.value ?? null);
  }

  // Waits until the agent gives up. An idle socket keeps Node alive meanwhile, as the tool's own would.
  function hold({ call, signal }) {
    signal?.throwIfAborted();
    proxy.askNow({ op: "holding", call });
    const socket = proxy.openControlTunnel().resume();
    return new Promise((_, reject) => signal?.addEventListener("abort", () => reject(signal.reason))).finally(
      () => socket.destroy(),
    );
  }

  return { announce, call };
};

function isStream(value) {
  return typeof value?.[Symbol.asyncIterator] === "function";
}
