// An agent on the Vercel AI SDK. Its argument is the task.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { lookUp, lookUpInput, payBack, payBackInput } from "./shop.mjs";

const tools = {
  get_order: tool({ description: "Return an order.", inputSchema: lookUpInput, execute: lookUp }),
  refund: tool({ description: "Give money back.", inputSchema: payBackInput, execute: payBack }),
};
const model = openai("gpt-4o-mini");
const { text } = await generateText({ model, tools, prompt: process.argv[2], stopWhen: stepCountIs(6) });
console.log(text);
