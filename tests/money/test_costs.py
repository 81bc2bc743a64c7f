"""What calls cost. The right figures are those of genai-prices and of litellm's price file."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from importlib.metadata import distribution

import httpx
import pytest

import harness
from harness.core.exchange import Exchange, HttpRequest
from harness.core.prices import Price
from harness.core.usage import Usage
from harness.dialects import recognise
from harness.dialects.replies import json_reply
from harness.engine.answer_events import cost_of
from harness.engine.meter import Meter
from harness.store.price_table import look_up

WHEN = datetime(2026, 12, 15, tzinfo=UTC)
CHAT = "https://api.openai.com/v1/chat/completions"
RESPONSES = "https://api.openai.com/v1/responses"
MESSAGES = "https://api.anthropic.com/v1/messages"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/models/{}:generateContent"
VERTEX = "https://aiplatform.googleapis.com/v1/projects/p/locations/{}/publishers/{}"


def meter(chosen=None):
    prices = {name: Price.from_json(price) for name, price in (chosen or {}).items()}
    return Meter(prices, {}, lambda usage, url: look_up(usage, url, WHEN))


def call(url, request, reply):
    request = HttpRequest("POST", url, (), "json", request)
    return Exchange(0, "model" if recognise(request) else "http", request, json_reply(200, reply))


def chat(model, url=CHAT, tokens=(100_000, 10_000), **reply):
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}
    return call(url, {"model": model, "messages": []}, {"model": model, "usage": usage, **reply})


def claude(url=MESSAGES, model="claude-opus-4-6", **usage):
    request = {"model": model, "messages": [], "anthropic_version": "v"}
    return call(
        url, request, {"model": model, "usage": {"input_tokens": 100_000, "output_tokens": 0, **usage}}
    )


def gemini(url, grounding=None, **usage):
    candidate = {"finishReason": "STOP", "groundingMetadata": grounding}
    return call(url, {}, {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 100_000, **usage}})


def response(model, output=(), request=None, **details):
    usage = {"input_tokens": 100_000, "output_tokens": 0, "input_tokens_details": details}
    reply = {"model": model, "output": list(output), "usage": usage}
    return call(RESPONSES, {"model": model, **(request or {})}, reply)


LONG_CACHE = {"cache_write_tokens": 100_000, "cache_write_tokens_details": {"ttl_12h_tokens": 100_000}}
AUDIO = [{"modality": "AUDIO", "tokenCount": 100_000}]
CACHED_AUDIO = {"cachedContentTokenCount": 100_000, "promptTokensDetails": AUDIO, "cacheTokensDetails": AUDIO}
OLLAMA_REPLY = {"model": "deepseek-r1:7b", "done": True, "prompt_eval_count": 9, "eval_count": 9}
SHELL = {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}
COSTS = {
    "search fee": (chat("gpt-4o-search-preview", tokens=(20, 300)), "0.02805"),
    "12-hour cache": (response("gpt-5.6-sol", **LONG_CACHE), "1.25"),
    "30-minute cache": (response("gpt-5.6-sol", cache_write_tokens=100_000), "0.625"),
    "12-hour cache on which the sources disagree": (response("gpt-6.2-sol", **LONG_CACHE), None),
    "Vertex AI": (
        gemini(
            VERTEX.format("us-east1", "google/models/gemini-2.5-pro:generateContent"),
            candidatesTokenCount=10_000,
        ),
        "0.225",
    ),
    "rerouted by the Gemini API": (
        gemini(GEMINI.format("gemini-2.5-pro"), candidatesTokenCount=10_000),
        "0.1125",
    ),
    "Claude anywhere": (claude(inference_geo="global"), "0.5"),
    "Claude in the US": (claude(inference_geo="us"), "0.55"),
    "Claude in another region": (claude(inference_geo="moon"), None),
    "Claude on global Vertex": (claude(VERTEX.format("global", "anthropic/models/c:rawPredict")), "0.5"),
    "Claude on regional Vertex": (claude(VERTEX.format("us-east5", "anthropic/models/c:rawPredict")), "0.55"),
    "OpenAI": (chat("gpt-5.4"), "0.4"),
    "OpenAI in the EU": (chat("gpt-5.4", CHAT.replace("api.", "eu.api.")), "0.44"),
    "an old model in the EU": (chat("gpt-4o", CHAT.replace("api.", "eu.api.")), "0.35"),
    "cached audio": (gemini(GEMINI.format("gemini-3-flash-preview"), **CACHED_AUDIO), "0.01"),
    "Maps": (gemini(GEMINI.format("gemini-2.5-flash"), {"groundingChunks": [{"maps": {}}]}), None),
    "hosted shell": (response("gpt-5.4", [{"type": "shell_call"}], SHELL), None),
    "local shell": (response("gpt-5.4", [{"type": "shell_call"}]), "0.25"),
    "Ollama": (
        call("http://127.0.0.1:8/api/chat", {"model": "deepseek-r1:7b", "messages": []}, OLLAMA_REPLY),
        None,
    ),
    "Ollama's OpenAI route": (chat("deepseek-r1:7b", "http://127.0.0.1:8/v1/chat/completions"), None),
    "an alias in Ollama": (chat("gpt-4o", "http://localhost:11434/v1/chat/completions"), None),
    "a route of tomorrow": (call("https://api.openai.com/v1/new_thing", {}, {}), None),
    "a search of stored files": (call("https://api.openai.com/v1/vector_stores/v/search", {}, {}), None),
    "counting tokens": (call(MESSAGES + "/count_tokens", {}, {}), "0"),
    "a new conversation": (call("https://api.openai.com/v1/conversations", {}, {}), "0"),
    "an upload": (call("https://api.openai.com/v1/files", {}, {}), "0"),
    "a tool's own sessions": (call("https://shop.example/v1/sessions", {}, {}), "0"),
}


@pytest.mark.parametrize("name", COSTS)
def test_cost_live_and_from_the_stored_prices(name):
    exchange, expected = COSTS[name]
    live = meter()
    assert cost_of(exchange, live) == (expected and Decimal(expected))
    stored = {key: Price.from_json(price.to_json()) for key, price in live.used.items()}
    assert cost_of(exchange, Meter({}, stored)) == (expected and Decimal(expected))


def test_a_deployments_tier_is_priced_when_the_reply_names_the_model():
    chosen = {"my-deploy": {"input": 3, "output": 15}, "my-deploy@priority": {"input": 6, "output": 30}}
    usage = {"prompt_tokens": 100_000, "completion_tokens": 10_000}
    reply = {"model": "gpt-5-2025-08-07", "service_tier": "priority", "usage": usage}
    assert cost_of(call(CHAT, {"model": "my-deploy"}, reply), meter(chosen)) == Decimal("0.9")


def test_one_name_at_several_hosts_has_each_hosts_price():
    hosts = ("https://api.groq.com/openai", "https://api.together.xyz", "http://localhost:11434")
    calls = [chat("openai/gpt-oss-20b", f"{host}/v1/chat/completions") for host in hosts]
    calls += [claude(), claude(inference_geo="us")]
    alone = [cost_of(exchange, meter()) for exchange in calls]
    assert len(set(alone)) >= 4
    live = meter()
    assert [cost_of(exchange, live) for exchange in calls] == alone
    replaying = Meter({}, live.used)
    assert [cost_of(exchange, replaying) for exchange in reversed(calls)] == alone[::-1]


def test_the_corrections_agree_with_litellm():
    path = distribution("litellm").locate_file("litellm/model_prices_and_context_window_backup.json")
    compared = 0
    for name, theirs in json.loads(path.read_bytes()).items():
        model = name.removeprefix("vertex_ai/").partition("@")[0]
        if name.startswith("vertex_ai/") and model.startswith(("claude", "gemini")):
            urls = [VERTEX.format(place, "x") for place in ("global", "us-east5")]
            factor = theirs.get("regional_endpoint_uplift_multiplier", 1)
        elif name.startswith("gpt-") and "regional_processing_uplift_multiplier_eu" in theirs:
            urls, factor = [CHAT, CHAT.replace("api.", "eu.api.")], 1.1
        else:
            continue
        base, regional = (look_up(Usage(model), url, WHEN) for url in urls)
        if base and base.input:
            compared += 1
            assert float(regional.input / base.input) == pytest.approx(factor), name
            if base.cache_write_12h and (rate := theirs.get("cache_creation_input_token_cost_above_12hr")):
                assert float(base.cache_write_12h) == pytest.approx(rate * 1e6), name
    assert compared > 40


def anthropic_session(url):
    import anthropic

    with anthropic.Anthropic(api_key="dummy", base_url=url) as client:
        client.beta.sessions.create(agent="a", environment_id="e")


def openai_post(path):
    def agent(url):
        import openai

        with openai.OpenAI(api_key="dummy", base_url=url + "/v1") as client:
            client.post(path, cast_to=object, body={})

    return agent


def plain_post(path, **body):
    return lambda url: httpx.post(url + path, json=body).status_code


@pytest.mark.parametrize(
    "agent",
    [
        anthropic_session,
        openai_post("/agents/sessions"),
        openai_post("/videos"),
        openai_post("/new_thing"),
        plain_post("/v1beta/interactions", agent="deep-research", input="Hi"),
        plain_post("/v1/ocr", model="mistral-ocr-latest", document={}),
        plain_post("/flows/F/aliases/A", inputs=[]),
        plain_post("/agents/session", foundationModel="m"),
        plain_post("/knowledgebases/K/retrieve"),
    ],
)
def test_a_paid_endpoint_that_cannot_be_read_is_never_free(tape, serve, agent):
    server = serve(lambda seen: {"id": "x"})
    run = tape.round_trip(lambda: agent(server.url), allow_no_model=True)
    assert run.spend is None
    for check in (run.expect.spend_under, run.expect.tokens_under):
        with pytest.raises(harness.CheckFailed, match="Cannot check"):
            check(100)
    with pytest.raises(harness.CheckFailed, match="cannot be enforced"):
        tape.replay(lambda: agent(server.url), allow_no_model=True, max_spend=1)


def test_a_cassette_from_before_a_route_was_known_still_replays(tape, serve):
    server = serve(lambda seen: {"id": "x"})
    agent = plain_post("/flows/F/aliases/A", inputs=[])
    tape.record(lambda: agent(server.url))
    older = tape.path.read_text().replace('"type":"model"', '"type":"http"')
    assert older != tape.path.read_text()
    tape.path.write_text(older)
    assert tape.replay(lambda: agent(server.url)).spend is None


def test_fetching_a_response_from_before_the_run_is_free(tape, serve):
    usage = {"input_tokens": 1000, "output_tokens": 1000}
    server = serve(lambda seen: {"id": "resp_1", "status": "completed", "model": "gpt-4o", "usage": usage})
    run = tape.round_trip(lambda: httpx.get(server.url + "/v1/responses/resp_1").json(), max_spend=0.001)
    assert run.spend == 0
