"""The support agent as a web app. Each reply is a stream of JSON events, one on each line."""

import json
import logging
from collections.abc import Iterator

from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from evals.support.agent import MODEL, Agent, Event, model_client


class Message(BaseModel):
    text: str


class Decision(BaseModel):
    approved: bool


def create_app(model: str = MODEL) -> FastAPI:
    """Return an app with no sessions."""
    app, client = FastAPI(), model_client()
    agents: dict[str, Agent] = {}

    @app.get("/health")
    def health() -> str:
        return "ok"

    @app.post("/sessions/{session}/messages")
    def say(session: str, message: Message) -> StreamingResponse:
        agent = agents.setdefault(session, Agent(client, model))
        return StreamingResponse(_lines(agent.say(message.text)))

    @app.post("/sessions/{session}/approval")
    def decide(session: str, decision: Decision) -> StreamingResponse:
        if session not in agents or agents[session].pending is None:
            raise HTTPException(409, "No refund is waiting for approval.")
        return StreamingResponse(_lines(agents[session].decide(decision.approved)))

    return app


def _lines(events: Iterator[Event]) -> Iterator[str]:
    try:
        for event in events:
            yield json.dumps(event) + "\n"
    except Exception:  # The status has been sent already, so only an event can report the failure.
        logging.exception("The agent failed.")
        yield json.dumps({"type": "error"}) + "\n"
