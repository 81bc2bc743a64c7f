// Stores a tool's arguments, results and errors as JSON, with a `$type` tag where JSON cannot hold a value as
// it is.
//
// An instance of the user's own class is stored as the data that `JSON.stringify` shows the model.
"use strict";

const { types } = require("node:util");

const MAX_DEPTH = 100;
const UNDEFINED = { $type: "undefined", value: null };
const ERROR_CLASSES = { Error, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError };

class Unstorable extends Error {}

// Throws `Unstorable` if the value is not data.
function encode(value, depth = 0) {
  if (depth > MAX_DEPTH) throw new Unstorable("it contains itself, or is nested too deeply");
  if (value === undefined || typeof value === "function" || typeof value === "symbol") return UNDEFINED;
  if (typeof value === "bigint") return { $type: "BigInt", value: String(value) };
  if (typeof value === "number" && !Number.isFinite(value)) return { $type: "Number", value: String(value) };
  if (typeof value !== "object" || value === null) return value;
  const inner = (item) => encode(item, depth + 1);
  if (Array.isArray(value)) return Array.from(value, inner);
  if (types.isDate(value)) return { $type: "Date", value: value.toJSON() };
  if (types.isSet(value)) return { $type: "Set", value: Array.from(value, inner) };
  if (types.isMap(value)) return { $type: "Map", entries: Array.from(value, (entry) => entry.map(inner)) };
  if (value instanceof URL) return { $type: "URL", value: value.href };
  if (Buffer.isBuffer(value)) return { $type: "Buffer", base64: value.toString("base64") };
  if (types.isUint8Array(value))
    return { $type: "Uint8Array", base64: Buffer.from(value).toString("base64") };
  if (types.isArrayBuffer(value))
    return { $type: "ArrayBuffer", base64: Buffer.from(value).toString("base64") };
  if (typeof value.toJSON === "function") return inner(value.toJSON());
  if (value instanceof Error) return { $type: "Error", ...encodeError(value, depth + 1) };
  if (typeof value.then === "function" || Symbol.asyncIterator in value)
    throw new Unstorable("it holds a promise or a stream");
  const entries = Object.entries(value).map(([key, item]) => [key, inner(item)]);
  const stored = entries.filter(([, item]) => item !== UNDEFINED);
  return stored.some(([key]) => key === "$type")
    ? { $type: "Object", entries: stored }
    : Object.fromEntries(stored);
}

const bytes = ({ base64 }) => Uint8Array.from(Buffer.from(base64, "base64"));
const DECODERS = new Map(
  Object.entries({
    undefined: () => undefined,
    BigInt: ({ value }) => BigInt(value),
    Number: ({ value }) => Number(value),
    Date: ({ value }) => new Date(value ?? NaN),
    Set: ({ value }) => new Set(decode(value)),
    Map: ({ entries }) => new Map(decode(entries)),
    Object: ({ entries }) => Object.fromEntries(decode(entries)),
    URL: ({ value }) => new URL(value),
    Buffer: (stored) => Buffer.from(bytes(stored)),
    Uint8Array: bytes,
    ArrayBuffer: (stored) => bytes(stored).buffer,
    Error: decodeError,
    // A result from a trace. Frameworks give the model a value as compact JSON, so any other text was text.
    traced: ({ value, text }) => (text === undefined || text === JSON.stringify(value) ? value : text),
  }),
);

function decode(stored) {
  if (typeof stored !== "object" || stored === null) return stored;
  if (Array.isArray(stored)) return stored.map(decode);
  if (DECODERS.has(stored.$type)) return DECODERS.get(stored.$type)(stored);
  return Object.fromEntries(Object.entries(stored).map(([key, item]) => [key, decode(item)]));
}

// A property that cannot be stored is left out. JavaScript can throw any value, not only an `Error`.
function encodeError(error, depth = 0) {
  if (!(error instanceof Error || types.isNativeError(error))) {
    const thrown = encodeOrNothing(error, depth);
    return {
      type: "node:Error",
      message: typeof error === "string" ? error : JSON.stringify(thrown),
      state: { thrown },
    };
  }
  const names = [...Object.keys(error), "cause"].filter(
    (name) => !["name", "message", "stack"].includes(name),
  );
  const fields = names
    .map((name) => [name, encodeOrNothing(error[name], depth)])
    .filter(([, item]) => item !== UNDEFINED);
  const state = fields.length > 0 ? { fields: Object.fromEntries(fields) } : null;
  return { type: `node:${error.name}`, message: String(error.message), state };
}

function encodeOrNothing(value, depth) {
  // An error's properties often lead back to it, so they get only a few levels.
  try {
    return encode(value, Math.max(depth + 1, MAX_DEPTH - 8));
  } catch {
    return UNDEFINED;
  }
}

// An injected fault has a Python type such as "builtins:TimeoutError", which gives the name "TimeoutError".
function decodeError({ type, message, state }) {
  if (state && "thrown" in state) return decode(state.thrown);
  const name = type.slice(type.indexOf(":") + 1);
  const error = new (Object.hasOwn(ERROR_CLASSES, name) ? ERROR_CLASSES[name] : Error)(message);
  const define = (key, value, enumerable) =>
    Object.defineProperty(error, key, { value, enumerable, writable: true, configurable: true });
  if (error.name !== name) define("name", name, false);
  for (const [key, item] of Object.entries(state?.fields ?? {})) define(key, decode(item), key !== "cause");
  return error;
}

module.exports = { decode, decodeError, encode, encodeError };
