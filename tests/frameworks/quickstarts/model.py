"""The scripted model of the quick-start agents. It looks up order A3, refunds it, and says so.

Each script is a function from a request to the text and the tool calls of its reply.
"""

from tests.frameworks.provider import respond
from tests.support.provider import say

TASK = "My order A3 came cracked. Please refund it."
ANSWER = "You get 1250 cents back, with receipt-5512."
CALLS = [("get_order", {"order_id": "A3"}), ("refund", {"order_id": "A3", "cents": 1250})]


def answer(script, seen):
    """Reply by the script, in the dialect of the request."""
    write = say if seen.path.partition("?")[0].endswith(("/completions", "/messages")) else respond
    return write(seen, *script(seen))


def steps_done(seen):
    """How many of the two tools' results the request holds."""
    return (b"teapot-9" in seen.body) + (b"receipt-5512" in seen.body)


def tool_calls(seen):
    step = steps_done(seen)
    return ("", [CALLS[step]]) if step < len(CALLS) else (ANSWER, [])


def smolagents_calls(seen):
    return "", [[*CALLS, ("final_answer", {"answer": ANSWER})][steps_done(seen)]]


def smolagents_code(seen):
    lines = ['print(get_order("A3"))', 'print(refund("A3", cents=1250))', f'final_answer("{ANSWER}")']
    return f"<code>\n{lines[steps_done(seen)]}\n</code>", []


def dspy_calls(seen):
    call = [*CALLS, ("submit", {"reply": ANSWER})][steps_done(seen)]
    return f"<next_thought>I will use {call[0]}.</next_thought>", [call]


def forms(seen):
    """Fill in the one form that the request offers."""
    [form] = seen.json["tools"]
    return "", [(form["function"]["name"], CALLS[steps_done(seen)][1])]


def shell_commands(seen):
    commands = [
        'echo get_order >>"$TRACE"; echo teapot-9',
        'echo refund >>"$TRACE"; echo receipt-5512',
        f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {ANSWER}",
    ]
    return "", [("bash", {"command": commands[steps_done(seen)]})]
