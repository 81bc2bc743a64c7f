// Notices when a tool uses a file, a thread, native code, the clock or random numbers.
//
// Sockets are watched in connections.cjs and datagrams.cjs, and processes in processes.cjs.
"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const threads = require("node:worker_threads");
const compat = require("./compat.cjs");
const { callers, intercept } = require("./scope.cjs");

const words = (text) => text.trim().split(/\s+/);
const WRITES = words(`
  appendFile chmod chown copyFile cp createWriteStream fchmod fchown ftruncate futimes lchmod lchown link
  lutimes mkdir mkdtemp mkdtempDisposable rename rm rmdir symlink truncate unlink utimes write writeFile
  writev`);
const READS = words(`
  access createReadStream exists glob lstat openAsBlob opendir read readableWebStream readdir readFile
  readLines readlink readv stat statfs watch watchFile`);
const RANDOM = words(`
  generateKey generateKeyPair generateKeyPairSync generateKeySync randomBytes randomFill randomFillSync
  randomInt randomUUID`);
const WRITE_FLAGS = fs.constants.O_WRONLY | fs.constants.O_RDWR | fs.constants.O_CREAT | fs.constants.O_TRUNC;
const STANDARD_OUTPUTS = [1, 2, "/dev/stdout", "/dev/stderr", "/dev/null"];
// Addons that only compute, or that belong to a compiler. Any other may reach outside without being seen.
const HARMLESS_ADDONS = words(`
  @rollup @rolldown @swc @oxc- @msgpackr-extract bufferutil utf-8-validate fsevents lightningcss`);

module.exports = (scope) => {
  watchFiles(scope);
  watchThreads(scope);
  watchClockAndRandom(scope);

  let addon = null;
  intercept(process, "dlopen", (load, [, file]) => {
    const inPackage = file.split(/node_modules[\\/]/).at(-1);
    if (!HARMLESS_ADDONS.some((name) => inPackage.startsWith(name))) {
      addon = `the native addon ${require("node:path").basename(file)}`;
      raise(checkNativeCode());
    }
    return load();
  });

  // Calls into native code cannot be watched, so once some is loaded, every tool is taken to use it.
  function checkNativeCode() {
    const name = addon ?? (compat.hasLoadedSqlite() ? "node:sqlite" : null);
    return name && scope.touch(`run with ${name} loaded`, `may have used ${name}`);
  }

  let watchesDates = false;
  // `new Date()` needs a proxy in place of the class, so that waits until a tool is observed.
  function watchDates() {
    if (watchesDates) return;
    watchesDates = true;
    globalThis.Date = Date.prototype.constructor = new Proxy(Date, {
      apply: (real) => (scope.noteClockOrRandom(), real()),
      construct(real, args, target) {
        if (args.length === 0) scope.noteClockOrRandom();
        return Reflect.construct(real, args, target);
      },
    });
  }

  return { checkNativeCode, watchDates };
};

function raise(error) {
  if (error) throw error;
}

function watchFiles(scope) {
  let isInside = false; // Some of these functions call others.

  const checkWrite = ([file]) =>
    STANDARD_OUTPUTS.includes(file) ? null : scope.change("write a file", "wrote a file");
  const checkOpen = (args) => (isForWriting(args[1]) ? checkWrite(args) : checkRead(args));
  function checkRead([file]) {
    const call = scope.current();
    if (call === undefined || call.hasTouched || call.handling === "allow" || isLoadingCode(file))
      return null;
    return scope.touch("read a file", "read a file");
  }

  function watch(owner, name, check, { rejects = false } = {}) {
    intercept(owner, name, (callReal, args) => {
      if (isInside) return callReal();
      const error = check(args);
      if (error && rejects) return Promise.reject(error);
      raise(error);
      isInside = true;
      try {
        return callReal();
      } finally {
        isInside = false;
      }
    });
  }

  const checks = [
    ...WRITES.map((name) => [name, checkWrite]),
    ...READS.map((name) => [name, checkRead]),
    ["open", checkOpen],
  ];
  for (const [name, check] of checks) {
    watch(fs, name, check);
    watch(fs, `${name}Sync`, check);
    watch(fs.promises, name, check, { rejects: true });
  }

  // A stream may do its real write later, in the scope of an earlier write.
  for (const name of ["write", "end"]) {
    intercept(fs.WriteStream.prototype, name, (callReal, _, stream) => {
      raise(checkWrite([stream.fd ?? stream.path]));
      return callReal();
    });
  }

  // The class of file handles is not exported, so it is patched when the first one is opened.
  let watchesHandles = false;
  intercept(fs.promises, "open", async (open) => {
    const handle = await open();
    if (!watchesHandles) {
      watchesHandles = true;
      for (const [name, check] of checks) watch(Object.getPrototypeOf(handle), name, () => check([]));
    }
    return handle;
  });
}

function isForWriting(flags) {
  return typeof flags === "number"
    ? (flags & WRITE_FLAGS) !== 0
    : typeof flags === "string" && /[wa+]/.test(flags);
}

// Returns whether a read is part of importing a module, or is a package reading its own files.
function isLoadingCode(file) {
  const isPath = typeof file === "string" || file instanceof URL;
  const [caller = ""] = callers();
  return (
    compat.isModuleLoader(caller) ||
    (isPath && [String(file), caller].every((text) => text.includes("node_modules")))
  );
}

// A tool's scope does not follow its work to another thread.
function watchThreads(scope) {
  const check = () => raise(scope.touch("use a worker thread", "used a worker thread"));
  threads.Worker = new Proxy(threads.Worker, {
    construct: (real, args, target) => (check(), Reflect.construct(real, args, target)),
  });
  for (const { prototype } of [threads.Worker, threads.MessagePort, threads.BroadcastChannel]) {
    intercept(prototype, "postMessage", (post) => {
      // Node uses message ports itself, to clone values and to import modules.
      if (scope.current() !== undefined && !callers()[0]?.includes(" node:")) check();
      return post();
    });
  }
}

function watchClockAndRandom(scope) {
  const sources = [
    [Date, "now"],
    [performance, "now"],
    [process.hrtime, "bigint"],
    [process, "hrtime"],
    [process, "uptime"],
    [Math, "random"],
    [crypto.webcrypto, "getRandomValues"],
    [crypto.webcrypto, "randomUUID"],
    ...RANDOM.map((name) => [crypto, name]),
  ];
  for (const [owner, name] of sources) {
    intercept(owner, name, (read) => (scope.noteClockOrRandom(), read()));
  }
}
