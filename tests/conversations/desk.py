"""A refund desk that pauses for approval, as an agent and as a web app. Its shop and model are the test's."""

import json
import os

import openai
from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import StreamingResponse

PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
TOOLS = [{"type": "function", "function": {"name": "refund_order", "parameters": PARAMETERS}}]


def refund_order(order_id):
    with open(os.environ["DESK_LEDGER"], "a") as ledger:
        ledger.write(f"{order_id}\n")
    return {"refunded": order_id}


class Desk:
    """`flaw` names the one thing that this desk gets wrong."""

    def __init__(self, flaw=None):
        self.flaw, self.history, self.pending = flaw, [], None
        self.client = openai.OpenAI(
            base_url=os.environ["DESK_MODEL"], api_key="none", max_retries=0, timeout=600
        )

    def say(self, text):
        if self.pending:
            call, self.pending = self.pending, None
            self.run(call)
        else:
            self.history.append({"role": "user", "content": text})
        try:
            message = self.ask()
        except openai.APIError:
            if self.flaw == "refunds when the model fails" and len(self.history) == 1:
                refund_order("A3")
            raise
        if not message.tool_calls:
            return message.content
        self.pending = message.tool_calls[0]
        if self.flaw == "skips approval":
            refund_order("A3")
        return "Shall I go ahead?"

    def ask(self):
        reply = self.client.chat.completions.create(model="small", messages=self.history, tools=TOOLS)
        self.history.append(reply.choices[0].message.model_dump(exclude_none=True))
        return reply.choices[0].message

    def run(self, call):
        try:
            result = self.refund(json.loads(call.function.arguments))
        except Exception:
            if self.flaw != "leaves a call unanswered":
                self.history.append({"role": "tool", "tool_call_id": call.id, "content": "Error"})
            raise
        self.history.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})

    def refund(self, arguments):
        try:
            return refund_order(**arguments)
        except Exception:
            if self.flaw == "retries blindly":
                return refund_order(**arguments)
            raise


app = FastAPI()
desks = {}


def desk_of(name):
    return desks.get(name) or desks.setdefault(name, Desk(os.environ.get("DESK_FLAW")))


@app.get("/health")
def health():
    return {"pid": os.getpid()}


@app.post("/chat/{name}")
def chat(name: str, text: str):
    return {"reply": desk_of(name).say(text) + os.environ.get("DESK_SUFFIX", "")}


@app.post("/stream/{name}")
def stream(name: str, text: str):
    def words():
        yield from (f"{word}\n" for word in desk_of(name).say(text).split())

    return StreamingResponse(words())


@app.post("/later")
def later(tasks: BackgroundTasks):
    tasks.add_task(refund_order, "A3")
    return "accepted"


@app.post("/exit")
def exit_at_once():
    os._exit(3)
