"""Stores exceptions as data, and rebuilds them without calling their constructors."""

from collections.abc import Callable
from typing import Any

from harness.core.exchange import Json, Raised

from . import http_values, pydantic_values
from .classes import STAND_IN_MARKER, Unstorable, name_of
from .object_state import assigned_fields, check_fields, get_state, native_base, reject_executable, set_state

Write = Callable[[Any], Json]
Read = Callable[[Json], Any]


def write(error: BaseException, write_item: Write) -> Raised:
    """Return the stored form of an exception, using `write_item` for the values inside it.

    An attribute that cannot be stored is left out. An argument that cannot be stored is replaced by its text.
    """
    cls, message = type(error), _safe_str(error) or ""

    def item_or_text(item: Any) -> Json:
        try:
            return write_item(item)
        except Unstorable:
            return _safe_str(item)

    if pydantic_values.is_validation_error(cls):
        return Raised(name_of(cls), message, pydantic_values.write_validation_error(error, item_or_text))
    state: dict[str, Json] = {}
    if http_values.is_urllib_error(cls):
        state = http_values.write_urllib_error(error)
    else:
        if isinstance(error, BaseExceptionGroup):
            state["group"] = [error.message, [item_or_text(member) for member in error.exceptions]]
        elif [type(item) for item in error.args] != [str] or error.args[0] != message:
            state["args"] = [item_or_text(item) for item in error.args]
        state |= _write_attributes(error, write_item)
    if error.__cause__ is not None and isinstance(cause := item_or_text(error.__cause__), dict):
        state["cause"] = cause
    return Raised(name_of(cls), message, state or None)


def _write_attributes(error: BaseException, write_item: Write) -> dict[str, Json]:
    cls, fields = type(error), {}
    # A built-in exception's own attributes read as None when unset, but setting them to None changes its
    # message, so they are left out.
    native = {name for base in native_base(cls).__mro__ for name in vars(base)}
    for name, item in get_state(error).items():
        is_group_part = isinstance(error, BaseExceptionGroup) and name in ("message", "exceptions")
        if is_group_part or (name in native and (item is None or name == "obj")):
            continue
        try:
            fields[name] = write_item(item)
        except Unstorable:
            continue
    missing = [name for name in assigned_fields(cls) if name not in fields]
    return {key: item for key, item in (("fields", fields), ("missing", missing)) if item}


def read(cls: type, raised: Raised, read_item: Read) -> BaseException:
    """Rebuild an exception of class `cls`, with the message that it had when it was recorded."""
    if not issubclass(cls, BaseException):
        raise Unstorable(f"{raised.type} is not an exception class")
    reject_executable(cls)
    if pydantic_values.is_validation_error(cls):
        return pydantic_values.read_validation_error(raised.message, raised.state, read_item)
    error = _build(cls, raised, read_item)
    text = _safe_str(error)
    # An exception with no stored state may decorate its message, as it would have done in the real tool.
    # KeyError, for example, puts quotes around it.
    if text == raised.message or (raised.state is None and text is not None and raised.message in text):
        return error
    if text is not None and raised.state is None and issubclass(cls, KeyError):
        return error
    return _build(_stand_in_class(cls, raised.message), raised, read_item)


def _build(cls: type[BaseException], raised: Raised, read_item: Read) -> BaseException:
    state = raised.state or {}
    error: BaseException
    if issubclass(cls, BaseExceptionGroup):
        if state:
            title, members = read_item(state["group"])
        else:
            title, members = raised.message, [Exception(raised.message)]
        error = BaseExceptionGroup.__new__(cls, title, members)
    else:
        error = native_base(cls).__new__(cls)
        if not http_values.is_urllib_error(cls):
            vars(BaseException)["args"].__set__(error, read_item(state.get("args", [raised.message])))
    if http_values.is_urllib_error(cls):
        http_values.read_urllib_error(error, raised.message, raised.state)
    elif raised.state is None:
        set_state(error, _fault_attributes(cls, raised.message))
    else:
        fields = {name: read_item(item) for name, item in state.get("fields", {}).items()}
        check_fields(cls, assigned_fields(cls), [*fields, *state.get("missing", ())], exact=False)
        set_state(error, fields)
    if "cause" in state:
        vars(BaseException)["__cause__"].__set__(error, read_item(state["cause"]))
    return error


def _fault_attributes(cls: type, message: str) -> dict[str, Any]:
    """Return default attributes for an injected exception, so that a handler which reads them works."""
    known = {"message": message, "msg": message, "reason": message, **http_values.fault_attributes(cls)}
    declared = getattr(cls, "__dataclass_fields__", ())
    return {name: known.get(name) for name in (*assigned_fields(cls), *declared)}


def _stand_in_class(cls: type[BaseException], message: str) -> type[BaseException]:
    """Return a subclass with the same name whose `__str__` gives `message`.

    It is used when the real `__str__` needs an attribute that could not be stored.
    """
    body = {"__str__": lambda _: message, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (cls,), {**body, STAND_IN_MARKER: True})


def _safe_str(value: object) -> str | None:
    try:
        return str(value)
    except Exception:
        return None
