// Intercepts the functions that frameworks.cjs lists, by editing their files' source as Node loads it.
//
// A module's exports cannot be replaced, and its own calls would bypass them anyway. So each declaration is
// renamed, and a function with the old name goes in front of it on the same line.
"use strict";

const Module = require("node:module");
const { pathToFileURL } = require("node:url");
const compat = require("./compat.cjs");
const FRAMEWORKS = require("./frameworks.cjs");

const HOOK = "harness.intercept";
const SUFFIX = "$intercepted";
// Any other file is searched for frameworks only if it is large enough to be a bundle.
const MIN_BUNDLE_SIZE = 50_000;

function install(tools) {
  const dispatch = (index, name, real, self, args) => {
    return FRAMEWORKS[index].functions[name](tools, (...given) => real.apply(self, given), ...args);
  };
  Object.defineProperty(globalThis, Symbol.for(HOOK), { value: dispatch });

  compat.editCommonJs(edit);
  if (compat.hasSoundSynchronousHooks()) {
    Module.registerHooks({ load: (url, context, next) => editLoaded(url, next(url, context)) });
  } else {
    Module.register?.(pathToFileURL(__filename));
  }
}

// The hook for ES modules in older versions of Node, which call it on a thread of their own.
async function load(url, context, next) {
  return editLoaded(url, await next(url, context));
}

function editLoaded(url, loaded) {
  const { format, source } = loaded;
  if (!source || !/^(module|commonjs)/.test(format) || frameworksIn(url, source).length === 0) return loaded;
  return {
    ...loaded,
    source: edit(url, typeof source === "string" ? source : new TextDecoder().decode(source)),
  };
}

function frameworksIn(file, source) {
  const path = file.replaceAll("\\", "/");
  const mayBeBundle = source.length >= MIN_BUNDLE_SIZE;
  const text =
    mayBeBundle && typeof source !== "string"
      ? Buffer.from(source.buffer, source.byteOffset, source.length)
      : source;
  return FRAMEWORKS.filter(
    (framework) => framework.path.test(path) || (mayBeBundle && text.includes(framework.marker)),
  );
}

function edit(file, source) {
  const frameworks = frameworksIn(file, source);
  if (frameworks.length === 0 || source.includes(HOOK)) return source;
  for (const framework of frameworks) {
    // A bundler numbers the names that clash, as in `tool2` or `tool$1`.
    const names = Object.keys(framework.functions).join("|");
    const declaration = new RegExp(`^([ \\t]*(?:export )?)(async )?function ((${names})\\$?\\d*) ?\\(`, "gm");
    source = source.replace(declaration, (_, prefix, async = "", name, listed) => {
      const [index, real] = [FRAMEWORKS.indexOf(framework), name + SUFFIX];
      const call = `globalThis[Symbol.for("${HOOK}")](${index}, "${listed}", ${real}, this, args)`;
      return `${prefix}${async}function ${name}(...args) { return ${call}; } ${async}function ${real}(`;
    });
  }
  return source;
}

module.exports = { install, load };
