"""Agents that keep their history in different ways, and the scripted models that drive them."""

import json
import re
import urllib.error
import urllib.request

from tests.support.provider import say

ANSWER = "The lamp was damaged, so I refunded 1250 cents."
TASK = "Refund order A3 if it is damaged."
LOOK, PAY = ("get_order", {"order_id": "A3"}), ("refund", {"order_id": "A3", "cents": 1250})


def get_order(order_id):
    return {"id": order_id, "item": "brass lamp", "state": "damaged"}


def refund(order_id, cents):
    return "reference RF-77"


TOOLS = {"get_order": get_order, "refund": refund}
OPTIONS = {"reads": [get_order], "effects": [refund]}


def next_call(seen):
    text = json.dumps(seen.json["messages"])
    return None if "RF-77" in text else PAY if "brass lamp" in text else LOOK


def native_model(seen):
    call = next_call(seen)
    return say(seen, calls=[call]) if call else say(seen, ANSWER)


def final_tool_model(seen):
    return say(seen, calls=[next_call(seen) or ("finish", {"answer": ANSWER})])


def text_model(seen):
    if call := next_call(seen):
        return say(seen, f"Thought: I need a tool.\nAction: {call[0]}\nInput: {json.dumps(call[1])}")
    return say(seen, f"Thought: That was all of it.\nFinal Answer: {ANSWER}")


def code_model(seen):
    call = next_call(seen)
    code = f"result = {call[0]}(**{call[1]})" if call else f"finish({ANSWER!r})"
    return say(seen, f"```python\n{code}\n```")


def two_stage_model(seen):
    if seen.json["messages"][0]["content"] == "Write the answer.":
        return say(seen, json.dumps({"answer": ANSWER}))
    name, arguments = next_call(seen) or ("finish", {})
    return say(seen, f"[[ tool ]]\n{name}\n[[ arguments ]]\n{json.dumps(arguments)}")


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=30) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        error.close()
        raise


def chat(url, messages, model="first", tools=(), **settings):
    if tools:
        settings["tools"] = [{"type": "function", "function": {"name": name}} for name in tools]
    reply = post(f"{url}/v1/chat/completions", {"model": model, "messages": messages, **settings})
    return reply["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def use(name, arguments):
    try:
        return repr(TOOLS[name](**arguments))
    except Exception as error:
        return f"Error: {error}"


def calls_of(message):
    for call in message.get("tool_calls") or ():
        yield call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])


def native_loop(ask, messages=None, use=use):
    messages = messages or [user(TASK)]
    for _ in range(8):
        message = ask(messages)
        if not message.get("tool_calls"):
            return message["content"]
        messages.append(message)
        for call_id, name, arguments in calls_of(message):
            messages.append({"role": "tool", "tool_call_id": call_id, "content": use(name, arguments)})
    raise RuntimeError("too many turns")


def window_agent(url):
    """Sends only the task and the latest call with its result."""
    return native_loop(lambda messages: chat(url, messages[:1] + messages[1:][-2:], tools=TOOLS))


def final_tool_agent(url):
    """Forces a tool call, and keeps its history as text with a step counter."""
    notes = []
    for step in range(8):
        messages = [user("\n".join([f"Step {step}. {TASK}", *notes]))]
        message = chat(url, messages, tools=[*TOOLS, "finish"], tool_choice="required")
        for _, name, arguments in calls_of(message):
            if name == "finish":
                return arguments["answer"]
            notes.append(f"{name}({arguments}) gave {use(name, arguments)}")
    raise RuntimeError("too many turns")


def text_agent(url):
    messages = [user(TASK)]
    for _ in range(8):
        text = chat(url, messages)["content"]
        if "Final Answer: " in text:
            return text.partition("Final Answer: ")[2]
        action = re.search(r"Action: (\w+)\nInput: (\{.*\})", text)
        result = use(action[1], json.loads(action[2])) if action else "Invalid format. Try again."
        messages += [{"role": "assistant", "content": text}, user(f"Observation: {result}")]
    raise RuntimeError("too many turns")


def code_agent(url):
    messages, answers = [user(TASK)], []
    for _ in range(8):
        text = chat(url, messages)["content"]
        names = {**TOOLS, "finish": answers.append}
        try:
            exec(re.search(r"(?s)```python\n(.*)```", text)[1], names)
        except Exception as error:
            names["result"] = f"Error: {error}"
        if answers:
            return answers[0]
        messages += [{"role": "assistant", "content": text}, user(repr(names["result"]))]
    raise RuntimeError("too many turns")


def two_stage_agent(url):
    """Rewrites one message with the trajectory, and then has another prompt write the answer."""

    def ask(system):
        text = "\n".join([TASK, *trajectory, "Reply in the usual form."])
        return chat(url, [{"role": "system", "content": system}, user(text)])["content"]

    trajectory = []
    for _ in range(8):
        text = ask("Choose the next tool.")
        choice = re.fullmatch(r"\[\[ tool \]\]\n(\w+)\n\[\[ arguments \]\]\n(\{.*\})", text)
        if choice and choice[1] == "finish":
            return json.loads(ask("Write the answer."))["answer"]
        trajectory.append(f"{choice[1]}: {use(choice[1], json.loads(choice[2]))}" if choice else "Bad format")
    raise RuntimeError("too many turns")


STYLES = {
    "window": (window_agent, native_model),
    "final tool": (final_tool_agent, final_tool_model),
    "text": (text_agent, text_model),
    "code": (code_agent, code_model),
    "two stages": (two_stage_agent, two_stage_model),
}
