"""Looks through the heap for the functions behind the tools that a model request names.

The evidence for a function is, from strongest to weakest:

1. A tool object with that name holds it, a dict maps that name to it, or it is the user's function of that
   name and takes the tool's parameters.
2. It is the user's function of that name or of a similar one, and could take the arguments in another form.
3. It has exactly the tool's parameters. The run treats it as the tool once it gets the model's arguments.

Every function of the strongest kind is kept, since the heap may also hold the tools of other tests.
"""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from harness.core.tool_search import WantedTool, short_name
from harness.taps.inside.swap import is_copy

from . import frameworks, heap, tool_objects
from .redirect import original_code
from .tool_objects import METADATA_ATTRIBUTES, NAME_ATTRIBUTES, Body, bodies_of, tool_name, unwrap

_NAMING_KEYS = frozenset((*NAME_ATTRIBUTES, *METADATA_ATTRIBUTES))
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_MAX_NAME_LENGTH = 128
_TOOL_NAME_PARAMETERS = ("name", "tool", "tool_name", "function_name")
_TOOL_ARGUMENT_PARAMETERS = ("arguments", "args", "input", "tool_input", "tool_args", "params", "parameters")


class Match:
    """What the heap holds for one tool."""

    def __init__(self, tool: WantedTool, bodies: Sequence[Body] = (), is_reported_late: bool = False) -> None:
        self.tool = tool
        self.bodies = list(bodies)
        """The functions that are the tool."""
        self.lookalikes: list[Body] = []
        """The functions that only have its parameters."""
        self.dispatchers: list[Body] = []
        """The functions that take any tool's name and arguments, if nothing else is sure to be the tool."""
        self.is_description = False
        """Whether it describes an output or a handoff."""
        self.is_reported_late = is_reported_late
        """Whether the run is told of it only when it is called."""


class Search:
    """One walk of the heap, which keeps whatever may be one of these tools or a framework's unnamed tool."""

    def __init__(self, tools: Sequence[WantedTool] = ()) -> None:
        self.functions: list[FunctionType] = []
        self._tools = tools
        self._named_functions: list[FunctionType] = []
        self._named_classes: list[type] = []
        self._dicts: list[dict[Any, Any]] = []
        """The dicts that have a tool's name or "name" as a key."""
        names = {tool.name for tool in tools}
        keys, wanted_keys, class_name = dict.keys, {*names, "name"}, heap.class_name
        others: dict[int, tuple[type, list[Any]] | None] = {}
        for cls, group in heap.objects_by_type():
            if cls is FunctionType:
                self.functions += group
                self._named_functions += [function for function in group if function.__name__ in names]
            elif issubclass(cls, type):
                self._named_classes += [item for item in group if class_name(item) in names]
            elif issubclass(cls, dict):
                self._dicts += [item for item in group if not keys(item).isdisjoint(wanted_keys)]
            elif (key := object.__hash__(cls)) not in others:
                others[key] = (cls, group) if _may_be_a_tool_class(cls) else None
            elif kept := others[key]:
                kept[1].extend(group)
        self._instances = [kept for kept in others.values() if kept]

    def find(self, recorded: Mapping[str, Sequence[str]]) -> list[Match]:
        """Return what there is for each tool. `recorded` holds the cassette's functions for each name."""
        names = {tool.name for tool in self._tools}
        holders = self._named_objects({_normalised(name) for name in names})
        functions: defaultdict[str, list[FunctionType]] = defaultdict(list)
        for function in self._named_functions:
            if not is_copy(function):
                functions[function.__name__].append(function)
        registries = [mapping for mapping in self._dicts if not dict.keys(mapping).isdisjoint(names)]
        executors = list(self._executors())
        matches = []
        for tool in self._tools:
            match = Match(tool, [body for name, body in executors if name == tool.name])
            for holder in holders[_normalised(tool.name)]:
                _add_holder(match, holder, tool)
            self._add_functions(match, functions[tool.name], registries, recorded.get(tool.name, ()))
            match.bodies = _without_repeats(match.bodies)
            # Local functions may have been left behind by another agent, such as an earlier test's.
            is_doubtful = all(map(_is_local, match.bodies)) and not (match.lookalikes or match.is_description)
            if tool.may_be_dispatched and is_doubtful:
                match.dispatchers = self._dispatchers
            matches.append(match)
        return matches

    def find_unnamed(self) -> list[Match]:
        """Return the tools of the frameworks that describe them in the prompt."""
        matches: dict[str, Match] = {}
        for entry in frameworks.TOOL_CLASSES:
            for holder in self._instances_of(entry.module, entry.name):
                if (name := tool_name(holder)) is not None:
                    new = Match(WantedTool(name), is_reported_late=entry.is_usually_offered)
                    _add_holder(matches.setdefault(name, new), holder, None)
        for name, body in self._executors():
            matches.setdefault(name, Match(WantedTool(name))).bodies.append(body)
        return list(matches.values())

    def _instances_of(self, module: str, name: str) -> list[Any]:
        base = _loaded_class(module, name)
        if base is None:
            return []
        return [item for cls, group in self._instances if _is_subclass(cls, base) for item in group]

    def _executors(self) -> Iterator[tuple[str, Body]]:
        for entry in frameworks.EXECUTORS:
            for agent in self._instances_of(entry.module, entry.name):
                executor = heap.attributes_of(agent).get(entry.attribute)
                if (body := unwrap(heap.class_attribute(type(executor), entry.method))) is not None:
                    yield entry.tool, body

    def _named_objects(self, names: set[str]) -> defaultdict[str, list[Any]]:
        """Return the objects and dicts that have one of these normalised names."""
        found: defaultdict[str, list[Any]] = defaultdict(list)
        instance_dicts = set()
        for cls, group in self._instances:
            for item in _possibly_named(cls, group, names):
                if (name := tool_name(item)) is not None and _is_among(name, names):
                    found[_normalised(name)].append(item)
                    if (descriptor := heap.dict_descriptor(cls)) is not None:
                        instance_dicts.add(id(descriptor.__get__(item)))
        for item in self._dicts:
            is_named = type(item) is dict and "name" in item and _is_among(item.get("name"), names)
            if is_named and id(item) not in instance_dicts and not _is_namespace(item):
                found[_normalised(item["name"])].append(item)
        return found

    def _add_functions(
        self,
        match: Match,
        functions: list[FunctionType],
        registries: list[dict[Any, Any]],
        recorded: Sequence[str],
    ) -> None:
        tool = match.tool
        named = [body for body in map(unwrap, functions) if body is not None]
        own = [body for body in named if body.is_users]
        match.bodies += [body for body in own if body.signature.accepts(tool)]
        registered = [body for registry in registries for body in _registered(registry, tool)]
        # A lambda that passes the call on to the function of that name adds nothing.
        registered = [body for body in registered if not (own and _is_adapter(body, tool.name))]
        match.bodies += [body for body in registered if body.signature.accepts(tool)]
        # Beside the tool itself, such a dict holds something else, such as a formatter for each tool.
        # Local functions do not count, because an earlier test may have left them behind.
        modules = {id(body.function.__globals__) for body in match.bodies if not _is_local(body)}
        match.bodies += [
            body for body in registered if _is_local(body) or id(body.function.__globals__) not in modules
        ]
        self._add_class(match)
        # Another test's function of that name must not hide the one that the cassette was recorded from.
        recorded_modules = {function.partition(":")[0] for function in recorded}
        weak = [body for body in own if body.signature.could_accept(tool)]
        if match.bodies:
            weak = [body for body in weak if _is_only_candidate_in(recorded_modules, body, match.bodies)]
        match.bodies += weak
        if not match.bodies and not match.is_description:
            match.bodies += self._similarly_named(tool)
        if not match.bodies or any(short_name(function) != tool.name for function in recorded):
            libraries = [body for body in named if heap.origin_of(body.function) == "library"]
            candidates = [*self._users_bodies, *libraries]
            match.lookalikes = [body for body in candidates if body.signature.equals(tool)]
        elif not any(self._is_known_to_running_code(body) for body in match.bodies):
            # These may all belong to another agent, such as another test's.
            candidates = [body for body in self._users_bodies if body.signature.equals(tool)]
            match.lookalikes = [body for body in candidates if self._is_known_to_running_code(body)]

    def _is_known_to_running_code(self, body: Body) -> bool:
        """Return whether a running module of the user's defines or imports this function, or its module."""
        return (
            id(body.function) in self._running_names or id(body.function.__globals__) in self._running_names
        )

    @functools.cached_property
    def _running_names(self) -> set[int]:
        """The ids of the user's running namespaces, of their values, and of the namespaces they import."""
        namespaces = {
            id(frame.f_globals): frame.f_globals
            for frame in heap.running_frames()
            if heap.origin_of_path(frame.f_code.co_filename) == "user"
        }
        values = [value for namespace in namespaces.values() for value in list(namespace.values())]
        modules = (vars(value) for value in values if type(value) is ModuleType)
        return {*namespaces, *map(id, values), *map(id, modules)}

    @functools.cached_property
    def _dispatchers(self) -> list[Body]:
        return [
            body
            for body in self._users_bodies
            if not body.signature.names.isdisjoint(_TOOL_NAME_PARAMETERS)
            and not body.signature.names.isdisjoint(_TOOL_ARGUMENT_PARAMETERS)
            and self._is_known_to_running_code(body)
        ]

    def _add_class(self, match: Match) -> None:
        """Add the class that the tool's schema was made from. It may have a method that runs the tool."""
        for cls in self._named_classes:
            if heap.class_name(cls) == match.tool.name and heap.origin_of_class(cls) == "user":
                methods = [body for body in tool_objects.methods_of_class(cls) if _is_own_method(cls, body)]
                match.bodies += methods
                match.is_description |= not methods

    def _similarly_named(self, tool: WantedTool) -> list[Body]:
        """Match `getOrder` and `shop-get_order` with `get_order`."""
        parts = re.split(r"([-_.])", tool.name)
        names = {_normalised("".join(parts[start:])) for start in (0, 2)}
        return [
            body
            for body in self._users_bodies
            if _normalised(body.function.__name__) in names
            and (body.signature.equals(tool) or not (tool.parameters or body.signature.required))
        ]

    @functools.cached_property
    def _users_bodies(self) -> list[Body]:
        """The user's functions, apart from tests, lambdas and special methods."""
        origin = heap.origin_of_path
        # Reading `__code__` runs the audit hooks, so most functions are ruled out by their module first.
        return [
            Body(function, {})
            for function in self.functions
            if (type(path := function.__globals__.get("__file__")) is not str or origin(path) == "user")
            and not function.__code__.co_name.startswith(("test_", "__", "<"))
            and heap.origin_of(function) == "user"
            and "__wrapped__" not in vars(function)
            and not is_copy(function)
        ]


def match_for(holder: object) -> Match | None:
    """Return what is behind one tool object whose schema is not known, or None if it has no name."""
    if (name := tool_name(holder)) is None:
        return None
    match = Match(WantedTool(name))
    _add_holder(match, holder, None)
    return match


def unnamed_tools_fingerprint() -> list[int]:
    """Return a value that changes when an instance of a class in `frameworks` is made, without a search.

    Each instance holds a reference to its class. The list is empty if no such framework is loaded.
    """
    entries = (*frameworks.TOOL_CLASSES, *frameworks.EXECUTORS)
    bases = [base for entry in entries if (base := _loaded_class(entry.module, entry.name)) is not None]
    return [sys.getrefcount(cls) for base in bases for cls in (base, *heap.subclasses(base))]


def _may_be_a_tool_class(cls: type) -> bool:
    """A class that is built at run time gives the module that built it as its own."""
    if cls is SimpleNamespace:
        return True
    return heap.origin_of_class(cls) != "python" or heap.module_of(cls) in ("abc", "types")


def _loaded_class(module: str, name: str) -> Any:
    cls = heap.namespace_of(module).get(name)
    return cls if heap.is_class(cls) else None


def _is_subclass(cls: type, base: type) -> bool:
    return type.__subclasscheck__(base, cls)


def _possibly_named(cls: type, instances: list[Any], names: set[str]) -> list[Any]:
    """Return the instances that may have one of these names. This sees most of the heap, so it is quick."""
    if _is_among(tool_objects.name_in_class(cls), names):
        return instances
    descriptor = heap.dict_descriptor(cls)
    for base in heap.bases_of(cls):
        attributes = heap.class_vars(base)
        if "__slots__" in attributes:
            keys = _NAMING_KEYS.intersection(attributes)
            if issubclass(cls, tuple) and keys:
                return instances
            slots = [attributes[key] for key in keys if type(attributes[key]) is MemberDescriptorType]
            if slots:
                return _possibly_named_in_slots(slots, instances, names)
    if descriptor is None:
        return []
    found = []
    read = descriptor.__get__
    for item in instances:
        try:
            attributes = read(item)
            for key in dict.keys(attributes) & _NAMING_KEYS:
                if _may_name(attributes[key], names):
                    found.append(item)
                    break
        except (AttributeError, KeyError, TypeError, RuntimeError):  # Another thread may be changing it.
            continue
    return found


def _possibly_named_in_slots(slots: list[Any], instances: list[Any], names: set[str]) -> list[Any]:
    found = []
    for item in instances:
        for slot in slots:
            try:
                if _may_name(slot.__get__(item), names):
                    found.append(item)
                    break
            except (AttributeError, TypeError):  # The slot is empty.
                continue
    return found


def _may_name(value: Any, names: set[str]) -> bool:
    """Return whether a value is one of these names, or could be metadata that holds one."""
    cls = type(value)
    if cls is str:
        return _is_among(value, names)
    if cls is dict:
        return _is_among(value.get("name"), names)
    return value is not None and cls not in (list, tuple, int, bool, FunctionType, MethodType)


def _is_among(name: object, names: set[str]) -> bool:
    return type(name) is str and len(name) <= _MAX_NAME_LENGTH and _normalised(name) in names


@functools.lru_cache(maxsize=1 << 16)
def _normalised(name: str) -> str:
    """Frameworks turn a name such as "Get Order" into one that the provider accepts."""
    return _NOT_ALPHANUMERIC.sub("", name).lower()


def _add_holder(match: Match, holder: object, schema: WantedTool | None) -> None:
    name = match.tool.name
    classes = {
        (heap.module_of(base).partition(".")[0], heap.class_name(base))
        for base in heap.bases_of(type(holder))
    }
    for entry in frameworks.DESCRIPTIONS:
        if (entry.package, entry.name) in classes:
            condition = entry.condition
            match.is_description |= (
                not condition or heap.attributes_of(holder).get(condition[0]) == condition[1]
            )
            return
    bodies = bodies_of(holder, name, schema)
    is_control = any(name in frameworks.CONTROL_TOOLS.get(package, ()) for package, _ in classes)
    if is_control and not any(body.is_users for body in bodies):
        match.is_description = True
        return
    match.bodies += [body for body in bodies if schema is None or body.signature.could_accept(schema)]


def _registered(registry: dict[Any, Any], tool: WantedTool) -> list[Body]:
    """Return the functions that a dict holds under the tool's name. It may be a module's or a class's."""
    value = dict.get(registry, tool.name)
    if value is None or (type(value) is not FunctionType and tool_name(value) is not None):
        return []
    is_namespace = _is_namespace(registry)
    path = dict.get(registry, "__file__")
    if type(value) in (tuple, list):
        bodies = [body for item in value[:4] for body in tool_objects.bodies_of_callable(item)][:1]
    elif callable(value):
        bodies = tool_objects.bodies_of_callable(value)
    else:
        bodies = [] if is_namespace else bodies_of(value, tool.name, tool)
    if is_namespace and not (type(path) is str and heap.origin_of_path(path) == "user"):
        return [body for body in bodies if body.is_users and body.signature.accepts(tool)]
    return [body for body in bodies if _is_plausible_entry(body, tool, is_namespace)]


def _is_namespace(mapping: dict[Any, Any]) -> bool:
    return dict.__contains__(mapping, "__doc__") or dict.__contains__(mapping, "__module__")


def _without_repeats(bodies: list[Body]) -> list[Body]:
    return list({(id(body.function), *map(id, body.bound.values())): body for body in bodies}.values())


def _is_plausible_entry(body: Body, tool: WantedTool, is_namespace: bool) -> bool:
    if not body.is_users:
        return body.signature.equals(tool)
    return body.signature.accepts(tool) if is_namespace else body.signature.could_accept(tool)


def _is_adapter(body: Body, name: str) -> bool:
    code = original_code(body.function)
    return code.co_name == "<lambda>" and name in (*code.co_names, *code.co_freevars)


def _is_local(body: Body) -> bool:
    return "<locals>" in body.function.__code__.co_qualname


def _is_own_method(cls: type, body: Body) -> bool:
    return body.function.__name__ in heap.class_vars(cls)


def _is_only_candidate_in(modules: set[str], body: Body, stronger: Sequence[Body]) -> bool:
    module = body.function.__module__
    return module in modules and all(other.function.__module__ != module for other in stronger)
