// The same agent on each framework. `load` is `import` or `require`, and `tools` maps each name to its
// function.
"use strict";

const PROMPT = "Refund order A3 if it is damaged.";
const parameters = () => ({
  type: "object",
  properties: { order: { type: "string" } },
  required: ["order"],
  additionalProperties: false,
});
const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value, name)]));

async function aiSettings(load, tools, { plain = false, server } = {}) {
  const { jsonSchema, stepCountIs, tool } = await load("ai");
  const { openai } = await load("@ai-sdk/openai");
  const define = plain ? Object.freeze : tool;
  const own = mapValues(tools, (execute) => define({ inputSchema: jsonSchema(parameters()), execute }));
  return {
    model: openai.chat("scripted"),
    stopWhen: stepCountIs(9),
    maxRetries: 0,
    tools: Object.freeze({ ...own, ...server }),
  };
}

async function openaiAgents(load, tools, extend = () => ({})) {
  const sdk = await load("@openai/agents");
  sdk.setTracingDisabled(true);
  sdk.setOpenAIAPI("chat_completions");
  const common = {
    description: "A tool",
    parameters: parameters(),
    errorFunction: (_, error) => String(error),
  };
  const defined = Object.entries(tools).map(([name, execute]) => sdk.tool({ ...common, name, execute }));
  const agent = new sdk.Agent({
    name: "clerk",
    model: "scripted",
    tools: defined,
    ...(await extend(sdk, defined)),
  });
  return (await sdk.run(agent, PROMPT)).finalOutput;
}

async function handWritten(_, tools) {
  const offered = Object.keys(tools).map((name) => ({
    type: "function",
    function: { name, parameters: parameters() },
  }));
  const messages = [{ role: "user", content: PROMPT }];
  for (;;) {
    const body = JSON.stringify({ model: "scripted", messages, tools: offered });
    const options = { method: "POST", headers: { "content-type": "application/json" }, body };
    const { message } = (
      await (await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, options)).json()
    ).choices[0];
    if (!message.tool_calls) return message.content;
    messages.push(message);
    for (const { id, function: call } of message.tool_calls) {
      messages.push({
        role: "tool",
        tool_call_id: id,
        content: JSON.stringify(await tools[call.name](JSON.parse(call.arguments))),
      });
    }
  }
}

const server = {
  command: process.execPath,
  args: [`${__dirname}/mcp_server.mjs`],
  env: { EFFECTS: process.env.EFFECTS },
};

module.exports = {
  async generateText(load, tools) {
    const { generateText } = await load("ai");
    return (await generateText({ ...(await aiSettings(load, tools)), prompt: PROMPT })).text;
  },
  async streamText(load, tools) {
    const { streamText } = await load("ai");
    return streamText({ ...(await aiSettings(load, tools, { plain: true })), prompt: PROMPT }).text;
  },
  async ToolLoopAgent(load, tools) {
    const { ToolLoopAgent } = await load("ai");
    return (await new ToolLoopAgent(await aiSettings(load, tools)).generate({ prompt: PROMPT })).text;
  },
  openaiAgents: (load, tools) => openaiAgents(load, tools),
  handoff: (load, tools) =>
    openaiAgents(load, tools, ({ Agent, handoff }, defined) => {
      const billing = new Agent({ name: "billing", model: "scripted", tools: defined });
      return { tools: [], handoffs: [handoff(billing, { onHandoff: tools.refund })] };
    }),
  handWritten,

  async mcpSdk(load) {
    const { Client } = await load("@modelcontextprotocol/sdk/client/index.js");
    const { StdioClientTransport } = await load("@modelcontextprotocol/sdk/client/stdio.js");
    const client = new Client({ name: "clerk", version: "1" });
    await client.connect(new StdioClientTransport(server));
    const refund = ({ order }) => client.callTool({ name: "refund", arguments: { order } });
    return handWritten(load, { refund }).finally(() => client.close());
  },
  async mcpAi(load) {
    const { generateText } = await load("ai");
    const { createMCPClient } = await load("@ai-sdk/mcp");
    const { Experimental_StdioMCPTransport: Transport } = await load("@ai-sdk/mcp/mcp-stdio");
    const client = await createMCPClient({ transport: new Transport(server) });
    const settings = await aiSettings(load, {}, { server: await client.tools() });
    return (await generateText({ ...settings, prompt: PROMPT }).finally(() => client.close())).text;
  },
  async mcpOpenaiAgents(load) {
    const { MCPServerStdio } = await load("@openai/agents");
    const shop = new MCPServerStdio({ name: "shop", ...server });
    await shop.connect();
    return openaiAgents(load, {}, () => ({ mcpServers: [shop] })).finally(() => shop.close());
  },
  async mcpHandWritten(load) {
    const { spawn } = await load("node:child_process");
    const child = spawn(server.command, server.args, { env: server.env });
    const request = (id, method, params) =>
      new Promise((resolve) => {
        child.stdout.once("data", (data) => resolve(JSON.parse(data).result));
        child.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", id, method, params })}\n`);
      });
    await request(1, "initialize", {
      protocolVersion: "2025-06-18",
      capabilities: {},
      clientInfo: { name: "clerk", version: "1" },
    });
    const answer = await handWritten(load, {
      refund: (input) => request(2, "tools/call", { name: "refund", arguments: input }),
    });
    child.stdin.end();
    await new Promise((resolve) => child.once("close", resolve));
    return answer;
  },
};
