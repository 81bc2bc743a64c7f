// A stdio MCP server that notes its start and each refund in the file that EFFECTS names.
import { appendFileSync } from "node:fs";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { z } from "zod";

appendFileSync(process.env.EFFECTS, "start\n");
const server = new McpServer({ name: "shop", version: "1" });
server.registerTool("refund", { inputSchema: { order: z.string() } }, ({ order }) => {
  appendFileSync(process.env.EFFECTS, "refund\n");
  return { content: [{ type: "text", text: `refunded ${order}` }] };
});
await server.connect(new StdioServerTransport());
