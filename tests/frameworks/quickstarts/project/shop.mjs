// The shop behind the Node agents. Each tool body adds a line to the file that TRACE names.
import { appendFile } from "node:fs/promises";
import { z } from "zod";

export const lookUpInput = z.object({ order_id: z.string() });
export const payBackInput = lookUpInput.extend({ cents: z.number().int() });

export async function lookUp() {
  await appendFile(process.env.TRACE, "get_order\n");
  return { article: "teapot-9", condition: "cracked", cents: 1250 };
}

export async function payBack() {
  await appendFile(process.env.TRACE, "refund\n");
  return "Paid with receipt-5512.";
}
