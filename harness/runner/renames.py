"""Finds the functions and classes that have been renamed or moved since a cassette was recorded.

A stored name is taken to be renamed only if it is gone, and exactly one function or class that the cassette
does not mention can take its place. That is certain enough if the names are related, or if the old name is
kept as an alias. Otherwise the new one may be something else, and an update has to confirm it.
"""

import enum
import inspect
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from types import FunctionType
from typing import Any

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json
from harness.core.text import clip, listed
from harness.core.tools import short_name
from harness.engine.model_calls import conversation_of
from harness.engine.renames import are_opposed, are_related, words_of
from harness.taps.compat import is_pydantic_model
from harness.taps.functions import heap, name_of, object_state

_NOT_PARAMETERS = frozenset({"self", "$content"})


@dataclass
class Renames:
    """The new names, by the stored ones."""

    certain: dict[str, str] = field(default_factory=dict)
    likely: dict[str, str] = field(default_factory=dict)

    def choose(self, old: str, candidates: Collection[str]) -> None:
        """Note the candidate that has taken the place of `old`, if only one can have."""
        moved = [new for new in candidates if short_name(new) == short_name(old)]
        related = moved or [new for new in candidates if are_related(old, new)]
        similar = related or [new for new in candidates if words_of(old) & words_of(new)] or list(candidates)
        if len(similar) == 1:
            is_certain = bool(related) and "<locals>" not in old
            (self.certain if is_certain else self.likely)[old] = similar[0]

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
    _find_classes(renames, cassette.derived["classes"])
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
    lost = [name for name in arguments if short_name(name) not in known]
    if not lost or not unrecorded:
        return
    models = (exchange for exchange in cassette.trunk if exchange.kind == "model")
    offered = {name for exchange in models for name in conversation_of(exchange.kind, exchange.request).tools}
    for old in lost:
        if (found := _look_up(old)) is not None:
            aliases = [new for new in unrecorded if _look_up(new) is found]
            renames.certain.update((old, new) for new in aliases)
            continue
        candidates = []
        for new, function in unrecorded.items():
            is_only_tool = are_related(old, new) and short_name(old).rpartition(".")[2] not in offered
            is_same_method = short_name(old).rpartition(".")[2] == function.__name__
            is_other_tool = function.__name__ in offered and not (is_only_tool or is_same_method)
            if _takes(function, arguments[old]) and not is_other_tool and not are_opposed(old, new):
                candidates.append(new)
        renames.choose(old, candidates)


def _takes(function: FunctionType, names: set[str]) -> bool:
    parameters = inspect.signature(function).parameters
    return names <= parameters.keys() or any(item.kind is item.VAR_KEYWORD for item in parameters.values())


def _find_classes(renames: Renames, stored: dict[str, Json]) -> None:
    for old, sample in stored.items():
        module = old.partition(":")[0]
        if ":" not in old or "<locals>" in old:
            continue
        if heap.is_class(found := _look_up(old)):
            if name_of(found) != old and heap.origin_of_class(found) == "user":
                renames.certain[old] = name_of(found)
        elif found is None and (_is_users(module) or _is_deleted(module)):
            candidates = []
            for new, cls in _users_classes().items():
                is_near = cls.__module__ == module or module not in sys.modules or are_related(old, new)
                is_opposite = are_opposed(old, new) and not issubclass(cls, BaseException)
                if new not in stored and is_near and not is_opposite and _has_shape(cls, sample):
                    candidates.append(new)
            renames.choose(old, candidates)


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
        elif _is_users(module) and _look_up(f"{module}:{old}") is None:
            existing = {heap.class_name(cls) for cls in heap.subclasses(object)}
            own = (cls for cls in _users_classes().values() if cls.__module__ == module)
            others = [cls.__name__ for cls in own if cls.__name__ not in receivers]
            with_method = [name for name in others if _look_up(f"{module}:{name}.{method}")]
            if old not in existing:
                renames.choose(old, [name for name in with_method or others if not are_opposed(old, name)])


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


def _has_shape(cls: Any, sample: dict[str, Json]) -> bool:
    """Return whether a stored instance could be one of this class."""
    if "message" in sample or issubclass(cls, BaseException):
        return "message" in sample and issubclass(cls, BaseException)
    if "name" in sample or issubclass(cls, enum.Enum):
        return issubclass(cls, enum.Enum) and sample.get("name") in list(cls.__members__)
    fields = set(sample["fields"]) if isinstance(sample.get("fields"), dict) else set()
    declared = cls.model_fields if is_pydantic_model(cls) else object_state.declared_fields(cls)
    if declared is not None:
        return set(declared) == fields
    assigned = set(object_state.assigned_fields(cls))
    return assigned <= {*fields, *sample.get("missing", ())} and bool(assigned) == bool(fields)


def _look_up(name: str) -> Any:
    """Return what a stored name refers to now, or None. This imports nothing and runs no code."""
    module, _, qualname = name.partition(":")
    first, *rest = qualname.split(".")
    found = heap.namespace_of(module).get(first)
    for part in rest:
        found = inspect.getattr_static(found, part, None) if heap.is_class(found) else None
    return found


def _is_users(module: str) -> bool:
    path = heap.namespace_of(module).get("__file__")
    return type(path) is str and heap.origin_of_path(path) == "user"


def _is_deleted(module: str) -> bool:
    """Return whether a module no longer exists, as opposed to not having been imported yet."""
    if module in sys.modules or module in sys.stdlib_module_names:
        return False
    package = module.rpartition(".")[0]
    if package and package not in sys.modules:
        return _is_deleted(package)
    folders = heap.namespace_of(package).get("__path__", []) if package else None
    return PathFinder.find_spec(module, folders) is None


def _users_classes() -> dict[str, type]:
    values = (
        value
        for module in list(sys.modules)
        if _is_users(module)
        for value in heap.namespace_of(module).values()
    )
    classes = [value for value in values if heap.is_class(value) and heap.origin_of_class(value) == "user"]
    return {name_of(cls): cls for cls in classes}
