// Runs an agent with tools: node tool_agent.cjs FRAMEWORK import|require. TOOLS holds the source of the
// tools.
"use strict";

const [framework, style] = process.argv.slice(2);
const load = style === "import" ? (name) => import(name) : require;
const effect = (name) => require("node:fs").appendFileSync(process.env.EFFECTS, `${name}\n`);
const tools = new Function("effect", "require", `return ${process.env.TOOLS}`)(effect, require);

require("./frameworks.cjs")[framework](load, tools).then(console.log);
