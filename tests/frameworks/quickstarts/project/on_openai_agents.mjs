// An agent on the OpenAI Agents SDK for JavaScript. Its argument is the task.
import { Agent, run, setTracingDisabled, tool } from "@openai/agents";
import { lookUp, lookUpInput, payBack, payBackInput } from "./shop.mjs";

setTracingDisabled(true);
const tools = [
  tool({ name: "get_order", description: "Return an order.", parameters: lookUpInput, execute: lookUp }),
  tool({ name: "refund", description: "Give money back.", parameters: payBackInput, execute: payBack }),
];
const desk = new Agent({ name: "Help desk", model: "gpt-4o-mini", tools });
console.log((await run(desk, process.argv[2])).finalOutput);
