"""Lists and reads the objects of this process without running any of their code.

Nothing here uses `getattr` or `isinstance` on an unknown object, since a property, a `__getattr__` or a lazy
proxy could do anything.
"""

import functools
import gc
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any, Literal

Origin = Literal["user", "library", "python"]
"""Where code comes from. "python" is the standard library and the harness, which are never tools."""

_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_FOLDER = os.path.dirname(functools.__file__) + os.sep
_BATCH_SIZE = 2048
_TYPE_ATTRIBUTES = vars(type)
_module_vars = vars(ModuleType)["__dict__"].__get__

class_vars = _TYPE_ATTRIBUTES["__dict__"].__get__
"""Returns a class's own attributes, whatever its metaclass does."""
class_name = _TYPE_ATTRIBUTES["__name__"].__get__
bases_of = _TYPE_ATTRIBUTES["__mro__"].__get__


def objects_by_type() -> Iterator[tuple[type, list[Any]]]:
    """Yield every object that the garbage collector knows, in groups of one type. A type may come again.

    Most of the time goes on fetching objects from memory. So they are taken in batches that fit in the
    processor's cache, and each batch is grouped, looked at and released before the next is touched.
    """
    gc.unfreeze()  # A fork server freezes what it has imported, which hides it.
    remaining = gc.get_objects()
    remaining.reverse()
    while batch := remaining[-_BATCH_SIZE:]:
        del remaining[-_BATCH_SIZE:]
        groups: defaultdict[object, list[Any]] = defaultdict(list)
        for item in reversed(batch):
            cls = type(item)
            # A metaclass may define __hash__, and each call of `id` would run the audit hooks.
            groups[cls if type(cls) is type else object.__hash__(cls)].append(item)
        for group in groups.values():
            yield type(group[0]), group


def functions_of_modules(*namespaces: dict[str, Any]) -> list[FunctionType]:
    """Return every function whose globals are one of these. Each call walks the whole heap."""
    gc.unfreeze()
    return [value for value in gc.get_referrers(*namespaces) if type(value) is FunctionType]


def subclasses(cls: type) -> Iterator[type]:
    """Yield every class that derives from this one."""
    seen: set[int] = set()
    pending = [cls]
    subclass: type
    while pending:
        for subclass in type.__subclasses__(pending.pop()):
            if id(subclass) not in seen:
                seen.add(id(subclass))
                pending.append(subclass)
                yield subclass


def is_class(value: object) -> bool:
    """Return whether a value is a class."""
    return issubclass(type(value), type)


def class_attribute(cls: type, name: str) -> Any:
    """Return an attribute as a class or its bases define it, or None."""
    for base in bases_of(cls):
        if name in (attributes := class_vars(base)):
            return attributes[name]
    return None


def dict_descriptor(cls: type) -> Any:
    """Return the descriptor that gives the `__dict__` of a class's instances, if it is safe to use."""
    descriptor = None
    for base in bases_of(cls)[:-1]:
        attributes = class_vars(base)
        if "__class__" in attributes:  # It is a proxy or a mock.
            return None
        if descriptor is None and type(attributes.get("__dict__")) in (
            GetSetDescriptorType,
            MemberDescriptorType,
        ):
            descriptor = attributes["__dict__"]
    return descriptor


def attributes_of(value: Any) -> Mapping[str, Any]:
    """Return an object's own attributes, or the items of a dict."""
    cls = type(value)
    if cls is dict:
        return {key: item for key, item in dict.copy(value).items() if type(key) is str}
    if is_class(value):
        return {}
    attributes: dict[str, Any] = {}
    for base in bases_of(cls):
        if "__slots__" in class_vars(base):
            for name, member in list(class_vars(base).items()):
                if type(member) is MemberDescriptorType:
                    with suppress(AttributeError, TypeError):
                        attributes[name] = member.__get__(value)
    if issubclass(cls, tuple) and type(fields := class_attribute(cls, "_fields")) is tuple:
        attributes.update(zip(fields, tuple.__iter__(value), strict=False))
    if (descriptor := dict_descriptor(cls)) is not None:
        with suppress(AttributeError, TypeError):
            attributes.update(dict.copy(descriptor.__get__(value)))
    return attributes


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the values of a function's free variables."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def origin_of(function: FunctionType) -> Origin:
    """Return whether a function is the user's, an installed package's or Python's."""
    path = function.__code__.co_filename
    if path.startswith("<") and not path.startswith("<frozen"):  # It was compiled from a string.
        module_path = function.__globals__.get("__file__")
        path = module_path if type(module_path) is str else path
    return origin_of_path(path)


def origin_of_class(cls: type) -> Origin:
    """Return whether a class is the user's, an installed package's or Python's."""
    module = module_of(cls)
    path = namespace_of(module).get("__file__")
    if type(path) is str:
        return origin_of_path(path)
    # A class that was made by `exec` or `type` may have "builtins" as its module.
    is_dynamic = module == "builtins" and "__module__" in class_vars(cls)
    return "python" if module.partition(".")[0] in sys.stdlib_module_names and not is_dynamic else "user"


def running_frames() -> list[FrameType]:
    """Return the frames on the stack of every thread."""
    frames = []
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames


def namespace_of(module: str) -> dict[str, Any]:
    """Return the globals of a module, which are empty if it is not loaded."""
    loaded = sys.modules.get(module)
    return _module_vars(loaded) if issubclass(type(loaded), ModuleType) else {}


def module_of(cls: type) -> str:
    """Return the name of the module that defines a class."""
    module = class_vars(cls).get("__module__")
    return module if type(module) is str else "builtins"


@functools.cache
def origin_of_path(path: str) -> Origin:
    """Return whether a source file is the user's, an installed package's or Python's."""
    if path.startswith((_OWN_FOLDER, "<frozen")):
        return "python"
    if "site-packages" in path or "dist-packages" in path:
        return "library"
    return "python" if path.startswith(_STANDARD_FOLDER) else "user"
