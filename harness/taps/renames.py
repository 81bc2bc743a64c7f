"""Finds the functions and classes that have been renamed or moved since a cassette was recorded.

A stored name is taken to be renamed only if it is gone, and exactly one function or class that the cassette
does not mention can take its place. That is certain enough if the names are related, or if the old name is
kept as an alias. Otherwise the new one may be something else, and an update has to confirm it.
"""

import inspect
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import field
from types import FunctionType

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json
from harness.core.lazy import dataclass
from harness.core.text import clip, listed
from harness.core.tools import TRACED_PREFIX, short_name
from harness.engine.model_calls import conversation_of
from harness.engine.renames import Successor, are_opposed, are_related, successor
from harness.taps.functions import heap, name_of
from harness.taps.functions.renamed_classes import class_successor, is_users, look_up, users_classes

_NOT_PARAMETERS = frozenset({"self", "$content"})


@dataclass
class Renames:
    """The new names, by the stored ones."""

    certain: dict[str, str] = field(default_factory=dict)
    likely: dict[str, str] = field(default_factory=dict)

    def add(self, old: str, new: Successor | None) -> None:
        """Note what has taken the place of `old`, if anything has."""
        if new is not None:
            (self.certain if new.is_certain else self.likely)[old] = new.name

    def drop_shared(self) -> None:
        """Forget the guesses that would merge two stored names into one."""
        claims = Counter([*self.certain.values(), *self.likely.values()])
        self.likely = {old: new for old, new in self.likely.items() if claims[new] == 1}
        claims = Counter(self.certain.values())
        self.certain = {old: new for old, new in self.certain.items() if claims[new] == 1}


def find_renames(cassette: Cassette, declared: Collection[FunctionType]) -> Renames:
    """Compare the names in a cassette with the code that is loaded in this process."""
    renames = Renames()
    exchanges = [*cassette.trunk, *(step for branch in cassette.branches for step in branch.exchanges)]
    calls = [exchange for exchange in exchanges if exchange.kind == "function"]
    _find_functions(renames, cassette, calls, declared)
    if "classes" not in cassette.derived:
        output = cassette.outcome and cassette.outcome.output
        cassette.derived["classes"] = dict([*_stored_classes(calls), *_tagged(output)])
    for old, sample in cassette.derived["classes"].items():
        renames.add(old, class_successor(old, sample, cassette.derived["classes"]))
    _find_receivers(renames, calls)
    renames.drop_shared()
    return renames


def describe_renames(names: dict[str, str]) -> str:
    """Return a phrase such as "refund is now pay_back"."""
    pairs = (f"{clip(short_name(old))} is now {clip(short_name(new))}" for old, new in names.items())
    return listed(list(dict.fromkeys(pairs)), 4)


def _find_functions(
    renames: Renames, cassette: Cassette, calls: list[Exchange], declared: Collection[FunctionType]
) -> None:
    arguments: dict[str, set[str]] = {}
    for call in calls:
        assert isinstance(call.request, FunctionRequest)
        arguments.setdefault(call.request.name, set()).update(call.request.arguments.keys() - _NOT_PARAMETERS)
    recorded = set(map(short_name, arguments))
    current = {name_of(function): function for function in declared}
    unrecorded = {name: function for name, function in current.items() if short_name(name) not in recorded}
    known = {*map(short_name, current), *(short_name(tool.function) for tool in cassette.header.tools or ())}
    # A trace holds the names that the model knows, which say nothing about the functions behind them.
    own = (name for name in arguments if not name.startswith(TRACED_PREFIX))
    lost = [name for name in own if short_name(name) not in known]
    if not lost or not unrecorded:
        return
    models = (exchange for exchange in cassette.trunk if exchange.kind == "model")
    offered = {name for exchange in models for name in conversation_of(exchange.kind, exchange.request).tools}
    for old in lost:
        if (found := look_up(old)) is not None:
            aliases = [new for new in unrecorded if look_up(new) is found]
            renames.certain.update((old, new) for new in aliases)
            continue
        candidates = []
        for new, function in unrecorded.items():
            is_only_tool = are_related(old, new) and short_name(old).rpartition(".")[2] not in offered
            is_same_method = short_name(old).rpartition(".")[2] == function.__name__
            is_other_tool = function.__name__ in offered and not (is_only_tool or is_same_method)
            if _takes(function, arguments[old]) and not is_other_tool and not are_opposed(old, new):
                candidates.append(new)
        renames.add(old, successor(old, candidates))


def _takes(function: FunctionType, names: set[str]) -> bool:
    parameters = inspect.signature(function).parameters
    return names <= parameters.keys() or any(item.kind is item.VAR_KEYWORD for item in parameters.values())


def _find_receivers(renames: Renames, calls: list[Exchange]) -> None:
    """Find the classes whose methods are tools. A call stores such a class without its module."""
    receivers = {}
    for call in calls:
        assert isinstance(call.request, FunctionRequest)
        receiver = call.request.arguments.get("self")
        if isinstance(receiver, dict) and isinstance(receiver.get("$type"), str):
            receivers[receiver["$type"]] = call.request.name
    for old, function in receivers.items():
        module, method = function.partition(":")[0], short_name(function).rpartition(".")[2]
        if "." in short_name(function):
            for names in (renames.certain, renames.likely):
                new = short_name(names.get(function, "")).rpartition(".")[0]
                if new and short_name(function) == f"{old}.{method}" and new != old:
                    names[old] = new
        elif is_users(module) and look_up(f"{module}:{old}") is None:
            existing = {heap.class_name(cls) for cls in heap.subclasses(object)}
            own = (cls for cls in users_classes().values() if cls.__module__ == module)
            others = [cls.__name__ for cls in own if cls.__name__ not in receivers]
            with_method = [name for name in others if look_up(f"{module}:{name}.{method}")]
            if old not in existing:
                candidates = [name for name in with_method or others if not are_opposed(old, name)]
                renames.add(old, successor(old, candidates))


def _stored_classes(calls: list[Exchange]) -> Iterator[tuple[str, Json]]:
    """Yield the name of each class in these calls, with a stored instance of it."""
    for call in calls:
        assert isinstance(call.request, FunctionRequest)
        yield from _tagged(call.request.arguments)
        if isinstance(reply := call.reply, FunctionReply):
            yield from _tagged([reply.value, *(reply.items or ()), reply.error and reply.error.state])
            if reply.error:
                yield reply.error.type, {"message": reply.error.message}


def _tagged(value: Json) -> Iterator[tuple[str, Json]]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
            if isinstance(value.get("$type"), str):
                yield value["$type"], value
