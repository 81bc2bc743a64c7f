"""A ReAct module on DSPy, with plain functions and DSPy's default client and cache."""

import dspy
from shop import get_order, refund

dspy.configure(lm=dspy.LM("openai/gpt-4o-mini"))
desk = dspy.ReAct("complaint -> reply", tools=[get_order, refund])


def ask(task):
    return desk(complaint=task).reply
