"""The assistant and the web app that the page on conversations speaks of."""

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from shop import RefundAgent, chat


class Assistant(RefundAgent):
    """Pauses before a refund, and takes the next message as its approval."""

    def __init__(self):
        super().__init__()
        self.messages, self.pending = [], None

    def say(self, text):
        call, self.pending = self.pending, None
        if call:
            self.answer(call)
        else:
            self.messages.append({"role": "user", "content": text})
        for _ in range(10):
            self.messages.append(reply := chat(self.messages))
            if not reply.get("tool_calls"):
                return reply["content"]
            [call] = reply["tool_calls"]
            if call["function"]["name"] == "refund":
                self.pending = call
                return "Shall I refund it?"
            self.answer(call)
        raise RuntimeError("too many turns")

    def answer(self, call):
        self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Error"})
        self.messages[-1] = self.use(call)  # If this raises, the call still has a result.

    async def asay(self, text):
        return self.say(text)


app = FastAPI()
sessions = {}


@app.get("/health")
def health():
    return "ok"


@app.post("/chat")
def talk(message: dict[str, str]):
    reply = sessions.setdefault(message["session"], Assistant()).say(message["text"])
    return StreamingResponse(iter([reply]))
