"""Stores and rebuilds pydantic's models, URLs, secrets and `ValidationError`, without importing pydantic."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

from harness.core.exchange import Json
from harness.core.placeholders import PLACEHOLDER
from harness.core.plain import MASK
from harness.taps import compat
from harness.taps.compat import derives_from

from .classes import name_of
from .object_state import check_fields, reject_executable, set_state

Write = Callable[[Any], Json]
Read = Callable[[Json], Any]


def handles(cls: type) -> bool:
    """Return whether a class is a pydantic model, secret or URL."""
    return compat.is_pydantic_model(cls) or compat.is_pydantic_secret(cls) or compat.is_pydantic_url(cls)


def write(value: Any, write_fields: Callable[[dict[str, Any]], Json]) -> Json:
    """Return the stored form of a model, a secret or a URL. A secret is stored as a mask."""
    cls = type(value)
    if compat.is_pydantic_secret(cls):
        return {"$type": name_of(cls), "value": MASK}
    if compat.is_pydantic_url(cls):
        return {"$type": name_of(cls), "value": str(value)}
    return _write_model(value, write_fields)


def _write_model(model: Any, write_fields: Callable[[dict[str, Any]], Json]) -> Json:
    cls = type(model)
    internals = compat.model_internals(model)
    state, declared = vars(model), cls.model_fields
    fields = write_fields({name: state[name] for name in declared if name in state})
    # SDKs keep attributes such as a request id beside the fields. Those that the class also defines are
    # the values of cached properties, and are left out.
    attributes = {
        name: item for name, item in state.items() if name not in declared and not hasattr(cls, name)
    }
    details = {
        "generic": internals.generic_origin and cls.__name__,
        "extra": write_fields(internals.extra),
        "private": write_fields(internals.private),
        "attributes": write_fields(attributes),
        "defaults": [name for name in declared if name not in model.model_fields_set],
        "missing": [name for name in declared if name not in state],
    }
    body = fields if internals.is_root else {"fields": fields}
    tag = name_of(internals.generic_origin or cls)
    return {"$type": tag, **body, **{key: item for key, item in details.items() if item}}


def read(cls: Any, tagged: dict[str, Json], read_fields: Callable[[Json], dict[str, Any]]) -> Any:
    """Rebuild a model, a secret or a URL without validating it again. A secret holds the mask."""
    if compat.is_pydantic_url(cls):
        return _read_url(cls, tagged["value"])
    reject_executable(cls)
    if compat.is_pydantic_secret(cls):
        is_bytes = derives_from(cls, "pydantic", "SecretBytes")
        return compat.build_pydantic_secret(cls, MASK.encode() if is_bytes else MASK)
    return _read_model(cls, tagged, read_fields)


def _read_model(cls: Any, tagged: dict[str, Json], read_fields: Callable[[Json], dict[str, Any]]) -> Any:
    # If only the tool's body mentions `Page[Order]`, that class does not exist in a replay. Plain `Page` is
    # used then, and its instances compare equal.
    cls = next((sub for sub in reversed(cls.__subclasses__()) if sub.__name__ == tagged.get("generic")), cls)
    fields = read_fields({"root": tagged["root"]} if "root" in tagged else tagged["fields"])
    check_fields(cls, cls.model_fields, [*fields, *tagged.get("missing", ())], exact=True)
    extra, private = read_fields(tagged.get("extra", {})), read_fields(tagged.get("private", {}))
    model = object.__new__(cls)
    set_state(model, {**fields, **read_fields(tagged.get("attributes", {}))})
    fields_set = {*fields, *extra} - set(tagged.get("defaults", ()))
    compat.restore_model_internals(model, fields_set, extra, private)
    return model


def _read_url(cls: Any, text: str) -> Any:
    core = sys.modules["pydantic_core"]
    core_class = core.MultiHostUrl if compat.is_multi_host_url(cls) else core.Url
    if PLACEHOLDER.fullmatch(text):  # The whole URL was redacted, and a placeholder is not a valid URL.
        text = f"https://redacted.invalid/{text.strip('_')}"
    url = core_class(text)
    if issubclass(cls, core_class):
        return url
    reject_executable(cls)
    return compat.build_pydantic_url(cls, url)


def is_validation_error(cls: type) -> bool:
    """Return whether a class is pydantic's `ValidationError`."""
    return derives_from(cls, "pydantic_core", "ValidationError")


def write_validation_error(error: Any, write_item: Write) -> Json:
    """Return the stored state of a `ValidationError`: its title and its list of errors."""
    problems = error.errors(include_url=False)
    return {
        "title": error.title,
        "errors": [{key: write_item(item) for key, item in problem.items()} for problem in problems],
    }


def read_validation_error(message: str, state: Json, read_item: Read) -> BaseException:
    """Rebuild a `ValidationError`. An injected one has no state, and gets one error with `message`."""
    core = sys.modules["pydantic_core"]
    if state is None:
        state = {"title": "the tool", "errors": [{"type": "fault", "loc": [], "msg": message, "input": None}]}
    problems = [{key: read_item(item) for key, item in problem.items()} for problem in state["errors"]]
    candidates: list[BaseException] = [
        core.ValidationError.from_exception_data(
            state["title"], [_line_error(core, problem, mode) for problem in problems], mode, hidden
        )
        for mode, hidden in itertools.product(("python", "json"), (False, True))
    ]
    # The input mode and `hide_input` are not exposed by the error, so pick those that reproduce its message.
    return next((error for error in candidates if str(error) == message), candidates[0])


def _line_error(core: Any, problem: dict[str, Any], mode: str) -> dict[str, Any]:
    """Return one entry for `from_exception_data`. A non-standard message makes it a custom error."""
    line = {**problem, "loc": tuple(problem["loc"])}
    try:
        standard = core.ValidationError.from_exception_data("", [line], mode).errors()[0]["msg"]
    except (KeyError, TypeError):
        standard = None
    if standard != problem["msg"]:
        line["type"] = core.PydanticCustomError(problem["type"], problem["msg"], problem.get("ctx"))
    return line
