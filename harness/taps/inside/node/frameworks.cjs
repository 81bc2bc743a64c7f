// Says where each framework is handed its tools. loader.cjs intercepts those functions as their files load.
"use strict";

// `path` matches the framework's files, and `marker` is text that identifies it inside a bundle.
// Each adapter is called as `adapter(tools, callReal, ...args)`, where `tools` is what calls.cjs returns.
const FRAMEWORKS = [
  {
    path: /node_modules\/ai\/dist\//,
    marker: "AI_NoSuchToolError",
    // The agent classes call these too.
    functions: {
      generateText: withToolSet,
      streamText: withToolSet,
      streamTextLowMemory: withToolSet,
      generateObject: withOutputTool,
      streamObject: withOutputTool,
    },
  },
  {
    path: /node_modules\/(ai|@ai-sdk\/mcp)\/dist\//,
    marker: "AI_MCPClientError",
    functions: { createMCPClient: markMcpTools },
  },
  {
    path: /node_modules\/@openai\/agents-core\/dist\/(tool|mcp|handoff)\./,
    marker: "Tool name cannot be empty",
    functions: {
      tool: functionTool,
      mcpToFunctionTool: withoutDiscovery,
      handoff,
      shellTool: toolWithBackend("shell"),
      applyPatchTool: toolWithBackend("editor"),
      computerTool: toolWithBackend("computer"),
    },
  },
];

// For some providers, the AI SDK gets structured output by offering this tool, which runs nothing.
const OUTPUT_TOOL = "json";

// The `execute` functions to leave alone: those that are intercepted already, and those of MCP tools, whose
// calls are recorded as MCP.
const accountedFor = new WeakSet();
let isDiscovering = true;

// Returns a live view of an object in which each property is `replace(key, value)`. The object may be frozen,
// or be used under several names, so it is never changed.
function view(object, replace) {
  const get = (_, key) => replace(key, object[key]);
  return new Proxy(
    {},
    {
      get,
      set: (_, key, value) => Reflect.set(object, key, value),
      deleteProperty: (_, key) => Reflect.deleteProperty(object, key),
      has: (_, key) => key in object,
      ownKeys: () => Reflect.ownKeys(object),
      getPrototypeOf: () => Object.getPrototypeOf(object),
      getOwnPropertyDescriptor(_, key) {
        const { enumerable } = Object.getOwnPropertyDescriptor(object, key) ?? {};
        return enumerable === undefined
          ? undefined
          : { value: get(_, key), enumerable, writable: true, configurable: true };
      },
    },
  );
}

// The AI SDK takes `{ tools: { name: { execute(input, { abortSignal }) } } }`. Agents may add to it between
// steps.
function withToolSet(tools, callReal, options, ...rest) {
  if (options?.output ?? options?.experimental_output) tools.announce(OUTPUT_TOOL, "schema");
  if (typeof options?.tools !== "object" || options.tools === null) return callReal(options, ...rest);
  const toolSet = view(options.tools, (name, tool) => {
    if (typeof name !== "string" || typeof tool?.execute !== "function" || accountedFor.has(tool.execute))
      return tool;
    tools.announce(name);
    const execute = (...args) => tools.call(name, args[0], () => tool.execute(...args), args[1]?.abortSignal);
    accountedFor.add(execute);
    return view(tool, (key, value) => (key === "execute" ? execute : value));
  });
  return callReal({ ...options, tools: toolSet }, ...rest);
}

function withOutputTool(tools, callReal, ...args) {
  tools.announce(OUTPUT_TOOL, "schema");
  return callReal(...args);
}

async function markMcpTools(_, callReal, ...args) {
  const client = await callReal(...args);
  const mark = (toolSet) => {
    for (const { execute } of Object.values(toolSet)) accountedFor.add(execute);
    return toolSet;
  };
  const { tools: list, toolsFromDefinitions: convert } = client;
  if (list) client.tools = async (...options) => mark(await list.apply(client, options));
  if (convert) client.toolsFromDefinitions = (...options) => mark(convert.apply(client, options));
  return client;
}

// @openai/agents takes `tool({ name, execute(input, context, { signal }) })`, and may adjust the name.
function functionTool(tools, callReal, options, ...rest) {
  if (!isDiscovering || typeof options?.execute !== "function" || !("parameters" in options))
    return callReal(options, ...rest);
  const execute = (...args) =>
    tools.call(tool.name, args[0], async () => options.execute(...args), args[2]?.signal);
  Object.defineProperty(execute, "name", { value: options.execute.name });
  const tool = callReal(
    view(options, (key, value) => (key === "execute" ? execute : value)),
    ...rest,
  );
  tools.announce(tool.name);
  return tool;
}

function withoutDiscovery(_, callReal, ...args) {
  isDiscovering = false;
  try {
    return callReal(...args);
  } finally {
    isDiscovering = true;
  }
}

// The model sees a handoff as a tool, and it runs the user's `onHandoff`. Its result is stored as the agent's
// name.
function handoff(tools, callReal, ...args) {
  const transfer = callReal(...args);
  const invoke = transfer?.onInvokeHandoff;
  if (typeof invoke !== "function") return transfer;
  tools.announce(transfer.toolName);
  transfer.onInvokeHandoff = async (context, text) => {
    await tools.call(
      transfer.toolName,
      parseOrKeep(text),
      async () => (await invoke.call(transfer, context, text)).name,
    );
    return transfer.agent;
  };
  return transfer;
}

function parseOrKeep(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

// These tools have no `execute`. They call the methods of an object that the user gives under `field`.
function toolWithBackend(field) {
  return (tools, callReal, options, ...rest) => {
    const isData = (arg) =>
      typeof arg !== "object" ||
      Array.isArray(arg) ||
      (arg?.constructor === Object && !("runContext" in arg));
    const intercept = (backend) =>
      view(backend, (method, value) => {
        if (typeof value !== "function" || method in Object.prototype) return value;
        return (...args) =>
          tools.call(tool.name, { method, arguments: args.filter(isData) }, async () =>
            backend[method](...args),
          );
      });
    const given = options?.[field];
    if (!given) return callReal(options, ...rest);
    let backend;
    if (typeof given === "function") backend = async (...args) => intercept(await given(...args));
    else if (typeof given.create === "function")
      backend = { ...given, create: async (...args) => intercept(await given.create(...args)) };
    else backend = intercept(given);
    const tool = callReal({ ...options, [field]: backend }, ...rest);
    tools.announce(tool.name);
    return tool;
  };
}

module.exports = FRAMEWORKS;
