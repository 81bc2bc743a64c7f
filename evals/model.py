"""The model that the example agents talk to, through the OpenAI SDK."""

import json
import os
from typing import Any

import openai
from openai.types.chat import ChatCompletion, ChatCompletionMessage

from evals.control import Control

MODEL = "smollm2-360m"
TRANSIENT_ERRORS = (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError)

client = openai.OpenAI(
    base_url=os.environ.get("LOCAL_MODEL_URL", "http://127.0.0.1:8089/v1"),
    api_key="the-local-model-needs-none",
    timeout=120,
    max_retries=0,  # Control retries instead: the SDK's own retries would continue after a stop.
)


class BadReply(Exception):
    """The model's reply cannot be trusted."""


def ask(control: Control, messages: list[Any], **options: Any) -> ChatCompletionMessage:
    """Return the model's next message. Raise `BadReply` if it is incomplete or malformed."""

    def call() -> ChatCompletion:
        return client.chat.completions.create(
            model=MODEL, messages=messages, temperature=0, seed=1, **options
        )

    try:
        completion = control.retry(call, on=TRANSIENT_ERRORS)
    except json.JSONDecodeError as error:
        raise BadReply(f"The model's reply is not JSON: {error}") from error
    # The SDK validates nothing: it hands back an HTML page as a str, and `{}` as an empty completion.
    if not isinstance(completion, ChatCompletion) or not completion.choices:
        raise BadReply(f"The model's reply is not a completion: {str(completion)[:200]!r}")
    choice = completion.choices[0]
    if choice.finish_reason not in ("stop", "tool_calls"):
        raise BadReply(f"The model did not finish its reply: finish_reason is {choice.finish_reason!r}.")
    message = choice.message
    if message is None or message.refusal or not (message.content or message.tool_calls):
        raise BadReply(f"The model refused or said nothing: {message!r}")
    return message
