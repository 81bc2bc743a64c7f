"""The public names as they are today, a line for each promise."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import harness
from harness import faults, pytest_plugin
from harness.checks import escalation, regression, scenario
from harness.cli import harness as command
from harness.core import cassette, events, exchange, mcp, prices, usage, watch
from harness.faults import kinds
from harness.pytest_plugin.cassette_names import default_name
from harness.runner import forks
from harness.runner.options import OPTIONS
from harness.taps.proxy.routes import Router
from harness.taps.proxy.server import CA_VARIABLES, PROXY_VARIABLES

MADE_BY_THE_HARNESS = {
    "Run",
    "Fork",
    "Expect",
    "Exchange",
    "StateChange",
    "CheckedRun",
    "Conversation",
    "Turn",
    "Trial",
    "Trials",
    "Scene",
}
HANDED_OUT = (exchange.HttpRequest, exchange.FunctionRequest, mcp.McpRequest, exchange.Raised)
HANDED_OUT += (usage.Usage, usage.ToolCall)
"""Users read these, but neither import nor build them."""
FOR_THE_TAPS = {"Delivery.stop_at", "Delivery.gates", "McpRequest.must_arrive"}
"""Private, though they have no underscore. docs/api.md says so."""
PRIVATE_VARIABLES = {"HARNESS_RUN", "HARNESS_PASS_ON", "HARNESS_UNGUARDED"}


def python():
    for module in (harness, faults):
        for name in module.__all__:
            thing, title = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing):
                yield from _class(title, thing, is_built=name not in MADE_BY_THE_HARNESS)
            else:
                yield from _signature(title, thing) if callable(thing) else [title]
    for cls in HANDED_OUT:
        yield from _class(cls.__name__, cls, is_built=False)


def _class(title, cls, *, is_built):
    ours = [one for one in cls.__mro__ if one.__module__.startswith("harness")]
    bases = [
        one for one in cls.__mro__[1:] if one.__name__ in harness.__all__ or one.__module__ == "builtins"
    ]
    yield from (f"{title} derives from {one.__name__}" for one in bases if one not in (object, BaseException))
    is_built = is_built and not issubclass(cls, BaseException | faults.FaultKind)
    yield from _signature(title, cls, cls.__name__) if is_built else [title]
    own = [one for one in ours if one not in bases]
    names = {name for one in own for name in (*vars(one), *inspect.get_annotations(one))}
    names |= set(re.findall(r"self\.(\w+) = ", "".join(map(_source, own))))
    protocols = {"__enter__", "__exit__", "__fspath__"}
    for name in sorted(names):
        if (name in protocols or not name.startswith("_")) and f"{cls.__name__}.{name}" not in FOR_THE_TAPS:
            member = getattr(cls, name, None)
            is_method = inspect.isfunction(member) and name not in protocols
            yield from _signature(f"{title}.{name}", member) if is_method else [f"{title}.{name}"]


def _source(cls):
    """For attributes that only `__init__` names. The errors give `harness` as their module."""
    methods = (one for one in vars(cls).values() if inspect.isfunction(one))
    return (
        ""
        if dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
        else "".join(map(inspect.getsource, methods))
    )


def _signature(title, function, owner=""):
    """Each keyword has a line of its own, so that adding one changes no line."""
    parameters = [
        one.replace(annotation=one.empty)
        for one in inspect.signature(function).parameters.values()
        if one.name != "self" and f"{owner}.{one.name}" not in FOR_THE_TAPS
    ]
    keywords = [one for one in parameters if one.kind is one.KEYWORD_ONLY]
    others = inspect.Signature([one for one in parameters if one not in keywords])
    yield f"{title}{others}{' async' * inspect.iscoroutinefunction(function)}"
    yield from (f"{title}(*, {one})" for one in keywords)


def options():
    for name, field in OPTIONS.items():
        default = field.default.as_posix() if isinstance(field.default, Path) else field.default
        yield f"{name}={default!r}"
    yield from (f"fork: {name}" for name in forks.CHANGES)
    yield from (
        f"tolerance: {name}"
        for name in regression.tolerances(dict.fromkeys(("spend", "calls", "targets"), 1))
    )
    yield from (f"prices: {name}" for name in prices.RATES)
    yield from (f"escalated: {name}" for name in escalation.PARTS)
    for name in ("match", "record", "then", "reasoning"):
        yield from (f"{name}: {value}" for value in OPTIONS[name].choices)


def values():
    named = {
        "status": cassette.Status,
        "evidence": events.Evidence,
        "verdict": events.Judgement,
        "recovery": events.Recovery,
        "kind": exchange.Kind,
        "ending": exchange.Ending,
        "form": exchange.BodyForm,
        "by": watch.By,
    }
    return [f"{name}: {value}" for name, literal in named.items() for value in get_args(literal)]


def fault_names():
    return [
        one.name + argument for one in kinds.BUILT_IN for argument in ("", *(f":{a}" for a in one.arguments))
    ]


def checks():
    return [f"{name}{' (opt-in)' * (name in scenario.OPT_IN)}" for name in scenario.NAMES]


def pytest_parser():
    parser = pytest.Parser(_ispytest=True)
    pytest_plugin.pytest_addoption(parser, pytest.PytestPluginManager())
    return parser


def pytest_names():
    parser = pytest_parser()
    for option in parser.getgroup("harness").options:
        attributes = option.attrs()
        [flag] = option.names()
        is_switch = attributes.get("action") == "store_true" or attributes.get("nargs") == 0
        yield flag if is_switch else f"{flag} VALUE"
        yield from (f"{flag} {choice}" for choice in attributes.get("choices") or ())
    yield from (f"ini {name}" for name in parser._inidict)
    yield from (
        f"marker {name}" for name in re.findall(r'"markers", "(\w+)\(', inspect.getsource(pytest_plugin))
    )
    fixtures = (name for name, one in vars(pytest_plugin).items() if "fixture" in repr(type(one)).lower())
    yield from (f"fixture {name}" for name in fixtures)
    for test in ("evals/test_shop.py::test_outcome", "test_shop.py::TestTill::test_pays[A3 twice]"):
        yield f"the cassette of {test} is {default_name(test)}"


def commands(group=command, title="harness"):
    yield title, group
    for name, one in getattr(group, "commands", {}).items():
        yield from commands(one, f"{title} {name}")


def command_line():
    for title, one in commands():
        arguments = [each for each in one.params if each.param_type_name == "argument"]
        yield " ".join([title, *map(_argument, arguments)])
        for option in (each for each in one.params if each not in arguments and not each.hidden):
            shape = "" if option.is_flag else " VALUE" * option.nargs + "..." * option.multiple
            for flag in option.opts:
                yield f"{title} {flag}{shape}{' (required)' * option.required}"
                yield from (f"{title} {flag} {choice}" for choice in getattr(option.type, "choices", ()))


def _argument(argument):
    text = argument.name.upper() + "..." * (argument.nargs < 0)
    return text if argument.required else f"[{text}]"


def variables():
    sources = (one for one in Path(harness.__file__).parent.rglob("*") if one.suffix in (".py", ".cjs"))
    found = {name for one in sources for name in re.findall(r"\bHARNESS_[A-Z_]+", one.read_text("utf-8"))}
    return [
        *sorted(found - PRIVATE_VARIABLES),
        *(f"an agent gets {one}" for one in (*PROXY_VARIABLES, *CA_VARIABLES)),
    ]


def routes():
    gate = Router(8080, "TOKEN")
    yield f"the proxy is {gate.proxy_url()}"
    for url in ("https://api.example.com/v1/chat?a=1", "http://localhost:11434/api"):
        base = gate.base_url(url)
        yield f"{base} leads to {gate.target(base.partition('8080')[2], None).url}"
