"""The real SDK for each dialect, behind one interface, so that one agent and one test serve them all.

Every SDK is imported when it is first used.
"""

import json
from contextlib import closing

from tests.dialects.sdks import SdkResult, ask_anthropic, ask_openai

SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
FUNCTION = {"name": "get_order", "description": "Looks up an order.", "parameters": SCHEMA}


class Speaker:
    """One conversation. `ask` adds the model's turn to it, and `tell` the result of one call."""

    last_results = None
    """The message with the latest results, for a provider that wants those of one turn together."""

    def __init__(self, url, stream, prompt="Where is A3?"):
        self.url, self.stream, self.prompt = url, stream, prompt
        self.history = [self.user(prompt)]

    def user(self, prompt):
        return {"role": "user", "content": prompt}

    def openai(self):
        import openai

        # Strict validation makes the SDK check each reply against its own types.
        strict = {"_strict_response_validation": True}
        return openai.OpenAI(api_key="dummy", base_url=self.url + "/v1", max_retries=0, **strict)


class Responses(Speaker):
    def ask(self, **more):
        request = {"model": "scripted", "input": self.history, **more}
        request["tools"] = [{"type": "function", **FUNCTION, "strict": False}]
        with self.openai() as client:
            if not self.stream:
                response = client.responses.create(**request)
            else:
                with client.responses.stream(**request) as events:
                    events = list(events)
                response = getattr(events[-1], "response", None)
                if response is None:
                    return SdkResult(
                        "".join(item.delta for item in events if item.type.endswith("text.delta"))
                    )
        self.history += [item.model_dump(exclude_none=True, warnings=False) for item in response.output]
        calls = [
            [item.call_id, item.name, item.arguments] for item in response.output if hasattr(item, "call_id")
        ]
        parts = [part for item in response.output if item.type == "message" for part in item.content]
        stop = "refusal" if any(part.type == "refusal" for part in parts) else response.status
        tokens = response.usage.input_tokens, response.usage.output_tokens
        return SdkResult(response.output_text, calls, stop, tokens, message=response)

    def tell(self, call, result):
        self.history.append({"type": "function_call_output", "call_id": call[0], "output": result})


class ChainedResponses(Responses):
    previous = None

    def ask(self):
        received = super().ask(**{"previous_response_id": self.previous} if self.previous else {})
        self.previous, self.history = received.message and received.message.id, []
        return received


class Completions(Speaker):
    def ask(self):
        import openai

        # The SDK's type has no null finish reason, which every real stream has, so this one is not strict.
        with openai.OpenAI(api_key="dummy", base_url=self.url + "/v1", max_retries=0) as client:
            more = {"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}
            answer = client.completions.create(model="scripted", prompt=self.prompt, **more)
            pieces = list(answer) if self.stream else [answer]
        choices, usage = [choice for piece in pieces for choice in piece.choices], pieces[-1].usage
        tokens = usage and (usage.prompt_tokens, usage.completion_tokens)
        return SdkResult("".join(choice.text for choice in choices), [], choices[-1].finish_reason, tokens)


class Azure(Speaker):
    def ask(self):
        import openai

        options = {"api_key": "dummy", "api_version": "2024-10-21", "max_retries": 0}
        with openai.AzureOpenAI(azure_endpoint=self.url, **options) as client:
            request = {"model": "scripted", "messages": self.history}
            received = ask_openai(client.chat.completions, "raw" if self.stream else "plain", request)
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in received.calls
        ]
        self.history.append({"role": "assistant", "content": received.text, "tool_calls": calls})
        received.stop = "refusal" if received.refusal else received.stop
        return received

    def tell(self, call, result):
        self.history.append({"role": "tool", "tool_call_id": call[0], "content": result})


class Gemini(Speaker):
    def user(self, prompt):
        return {"role": "user", "parts": [{"text": prompt}]}

    def options(self):
        return {"api_key": "dummy"}

    def ask(self):
        from google import genai

        config = {"tools": [{"function_declarations": [FUNCTION]}]}
        with genai.Client(**self.options(), http_options={"base_url": self.url}) as client:
            request = {"model": "gemini-3-scripted", "contents": self.history, "config": config}
            api = client.models
            pieces = (
                list(api.generate_content_stream(**request))
                if self.stream
                else [api.generate_content(**request)]
            )
        self.history += [piece.candidates[0].content for piece in pieces]
        parts = [part for piece in pieces for part in piece.parts or []]
        calls = [part.function_call for part in parts if part.function_call]
        reason, usage = pieces[-1].candidates[0].finish_reason, pieces[-1].usage_metadata
        return SdkResult(
            "".join(part.text or "" for part in parts),
            [[call.id, call.name, json.dumps(call.args)] for call in calls],
            reason and reason.value,
            (usage.prompt_token_count, usage.candidates_token_count),
        )

    def tell(self, call, result):
        # With no id, as the SDK's own loop sends it.
        part = {"function_response": {"name": call[1], "response": {"result": result}}}
        if self.last_results is not self.history[-1]:
            self.history.append({"role": "user", "parts": []})
            self.last_results = self.history[-1]
        self.last_results["parts"].append(part)


class Vertex(Gemini):
    def options(self):
        from google.oauth2.credentials import Credentials

        return {"vertexai": True, "project": "p", "location": "l", "credentials": Credentials("dummy-token")}


class ClaudeOnVertex(Speaker):
    def client(self):
        from anthropic import AnthropicVertex

        place = {"region": "l", "project_id": "p", "base_url": self.url + "/v1"}
        return AnthropicVertex(access_token="dummy-token", max_retries=0, **place)

    def ask(self):
        with self.client() as client:
            request = {"model": "scripted", "messages": self.history, "max_tokens": 99}
            received = ask_anthropic(client.messages, "helper" if self.stream else "plain", request)
        content = [block.model_dump(exclude_none=True) for block in received.message.content]
        self.history.append({"role": "assistant", "content": content})
        return received

    def tell(self, call, result):
        block = {"type": "tool_result", "tool_use_id": call[0], "content": result}
        self.history.append({"role": "user", "content": [block]})


class ClaudeOnBedrock(ClaudeOnVertex):
    def client(self):
        from anthropic import AnthropicBedrock

        keys = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
        return AnthropicBedrock(base_url=self.url, max_retries=0, **keys)


class Boto(Speaker):
    def client(self):
        import boto3
        from botocore.config import Config

        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
        config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy")
        return closing(boto3.client("bedrock-runtime", endpoint_url=self.url, config=config, **keys))

    def invoke(self, model, body):
        """What the reply says, and Bedrock's own count of its tokens."""
        with self.client() as client:
            if not self.stream:
                answer = client.invoke_model(modelId=model, body=json.dumps(body))
                headers = answer["ResponseMetadata"]["HTTPHeaders"]
                tokens = (int(headers[f"x-amzn-bedrock-{side}-token-count"]) for side in ("input", "output"))
                return [json.load(answer["body"])], tuple(tokens)
            events = client.invoke_model_with_response_stream(modelId=model, body=json.dumps(body))["body"]
            said = [json.loads(event["chunk"]["bytes"]) for event in events]
        metrics = said[-1].get("amazon-bedrock-invocationMetrics")
        return said, metrics and (metrics["inputTokenCount"], metrics["outputTokenCount"])


class Converse(Boto):
    def user(self, prompt):
        return {"role": "user", "content": [{"text": prompt}]}

    def send(self, request):
        with self.client() as client:
            if self.stream:
                return list(client.converse_stream(modelId="scripted-v1:0", **request)["stream"])
            return [client.converse(modelId="scripted-v1:0", **request)]

    def ask(self):
        tools = [{"toolSpec": {"name": "get_order", "inputSchema": {"json": SCHEMA}}}]
        received = SdkResult()
        for event in self.send({"messages": self.history, "toolConfig": {"tools": tools}}):
            blocks = event.get("output", {}).get("message", {}).get("content", [])
            for block in [*blocks, event.get("contentBlockStart", {}).get("start", {})]:
                received.text += block.get("text", "")
                if call := block.get("toolUse"):
                    arguments = json.dumps(call["input"]) if "input" in call else ""
                    received.calls.append([call["toolUseId"], call["name"], arguments])
            delta = event.get("contentBlockDelta", {}).get("delta", {})
            received.text += delta.get("text", "")
            if "toolUse" in delta:
                received.calls[-1][2] += delta["toolUse"]["input"]
            received.stop = event.get("messageStop", event).get("stopReason", received.stop)
            if usage := event.get("metadata", event).get("usage"):
                received.tokens = usage["inputTokens"], usage["outputTokens"]
        content = [{"text": received.text}] if received.text else []
        for call_id, name, arguments in received.calls:
            content.append({"toolUse": {"toolUseId": call_id, "name": name, "input": json.loads(arguments)}})
        self.history.append({"role": "assistant", "content": content})
        return received

    def tell(self, call, result):
        block = {"toolResult": {"toolUseId": call[0], "content": [{"text": result}]}}
        if self.last_results is not self.history[-1]:
            self.history.append({"role": "user", "content": []})
            self.last_results = self.history[-1]
        self.last_results["content"].append(block)


class Nova(Converse):
    def send(self, request):
        return self.invoke("amazon.nova-scripted-v1:0", request)[0]


class Llama(Boto):
    def ask(self):
        said, tokens = self.invoke("meta.llama-scripted-v1:0", {"prompt": self.prompt})
        return SdkResult("".join(item["generation"] for item in said), [], said[-1]["stop_reason"], tokens)


class Ollama(Speaker):
    def send(self, client):
        tools = [{"type": "function", "function": FUNCTION}]
        return client.chat("scripted", self.history, tools=tools, stream=self.stream)

    def ask(self):
        import ollama

        with ollama.Client(self.url) as client:
            answer = self.send(client)
            lines = list(answer) if self.stream else [answer]
        text = "".join(line.get("response") or line.get("message", {}).get("content", "") for line in lines)
        calls = [call for line in lines for call in line.get("message", {}).get("tool_calls") or []]
        self.history.append({"role": "assistant", "content": text, "tool_calls": calls})
        calls = [[None, call.function.name, json.dumps(call.function.arguments)] for call in calls]
        return SdkResult(
            text, calls, lines[-1].done_reason, (lines[-1].prompt_eval_count, lines[-1].eval_count)
        )

    def tell(self, call, result):
        self.history.append({"role": "tool", "tool_name": call[1], "content": result})


class OllamaGenerate(Ollama):
    def send(self, client):
        return client.generate("scripted", self.prompt, stream=self.stream)


WITH_TOOLS = (Responses, Azure, Gemini, Vertex, ClaudeOnVertex, ClaudeOnBedrock, Converse, Nova, Ollama)
SPEAKERS = (*WITH_TOOLS, Completions, Llama, OllamaGenerate)
