"""pydantic's models, URLs, secrets and ValidationError. pydantic is never imported for their sake."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

from harness.core.exchange import Json
from harness.core.plain import MASK
from harness.engine.secrets.redaction import PLACEHOLDER

from .classes import derives_from, name_of
from .object_state import check_fields, reject_executable, set_state

Write = Callable[[Any], Json]
Read = Callable[[Json], Any]


def _is_model(cls: type) -> bool:
    return derives_from(cls, "pydantic", "BaseModel") and hasattr(cls, "__pydantic_generic_metadata__")


def _is_secret(cls: type) -> bool:
    return derives_from(cls, "pydantic", "_SecretBase", "SecretField")


def _is_url(cls: type) -> bool:
    return derives_from(cls, "pydantic", "_BaseUrl", "_BaseMultiHostUrl") or derives_from(
        cls, "pydantic_core", "Url", "MultiHostUrl"
    )


def handles(cls: type) -> bool:
    return _is_model(cls) or _is_secret(cls) or _is_url(cls)


def write(value: Any, write_fields: Callable[[dict[str, Any]], Json]) -> Json:
    cls = type(value)
    if _is_secret(cls):
        return {"$type": name_of(cls), "value": MASK}
    if _is_url(cls):
        return {"$type": name_of(cls), "value": str(value)}
    held, declared = vars(value), cls.model_fields
    origin = cls.__pydantic_generic_metadata__["origin"]
    fields = write_fields({name: held[name] for name in declared if name in held})
    details = {
        "generic": origin and cls.__name__,
        "extra": write_fields(getattr(value, "__pydantic_extra__", None) or {}),
        "private": write_fields(getattr(value, "__pydantic_private__", None) or {}),
        # The SDKs keep `_request_id` beside the fields. The rest there is what cached properties left.
        "attributes": write_fields(
            {name: item for name, item in held.items() if name not in declared and not hasattr(cls, name)}
        ),
        "defaults": [name for name in declared if name not in value.model_fields_set],
        "missing": [name for name in declared if name not in held],
    }
    body = fields if cls.__pydantic_root_model__ else {"fields": fields}
    return {"$type": name_of(origin or cls), **body, **{key: item for key, item in details.items() if item}}


def read(cls: Any, tagged: dict[str, Json], read_fields: Callable[[Json], dict[str, Any]]) -> Any:
    if _is_url(cls):
        return _read_url(cls, tagged["value"])
    reject_executable(cls)
    if _is_secret(cls):
        secret = object.__new__(cls)
        is_bytes = derives_from(cls, "pydantic", "SecretBytes")
        set_state(secret, {"_secret_value": MASK.encode() if is_bytes else MASK})
        return secret
    # A `Page[Order]` that only the tool's body names does not exist in replay. Its origin compares equal.
    cls = next((sub for sub in reversed(cls.__subclasses__()) if sub.__name__ == tagged.get("generic")), cls)
    fields = read_fields({"root": tagged["root"]} if "root" in tagged else tagged["fields"])
    check_fields(cls, cls.model_fields, [*fields, *tagged.get("missing", ())], exact=True)
    extra, private = read_fields(tagged.get("extra", {})), read_fields(tagged.get("private", {}))
    model = object.__new__(cls)
    state = {"__pydantic_fields_set__": {*fields, *extra} - set(tagged.get("defaults", ()))}
    set_state(model, {**fields, **read_fields(tagged.get("attributes", {})), **state})
    if not cls.__pydantic_root_model__ or private:
        has_extra = extra or cls.model_config.get("extra") == "allow"
        object.__setattr__(model, "__pydantic_private__", private if cls.__private_attributes__ else None)
        if not cls.__pydantic_root_model__:
            object.__setattr__(model, "__pydantic_extra__", extra if has_extra else None)
    if not cls.__pydantic_complete__:
        # Validation would have built the serializer of a model that defers it.
        cls.model_rebuild(raise_errors=False)
    return model


def _read_url(cls: Any, text: str) -> Any:
    core = sys.modules["pydantic_core"]
    many = derives_from(cls, "pydantic", "_BaseMultiHostUrl") or issubclass(cls, core.MultiHostUrl)
    kind = core.MultiHostUrl if many else core.Url
    url = kind(f"https://redacted.invalid/{text.strip('_')}" if PLACEHOLDER.fullmatch(text) else text)
    if issubclass(cls, kind):
        return url
    reject_executable(cls)
    wrapper = object.__new__(cls)
    set_state(wrapper, {"_url": url})
    return wrapper


def is_validation_error(cls: type) -> bool:
    return derives_from(cls, "pydantic_core", "ValidationError")


def write_validation_error(error: Any, write_item: Write) -> Json:
    problems = error.errors(include_url=False)
    return {
        "title": error.title,
        "errors": [{key: write_item(item) for key, item in problem.items()} for problem in problems],
    }


def read_validation_error(message: str, state: Json, read_item: Read) -> BaseException:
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
    # The error does not tell which settings it was made with, but its text does.
    return next((error for error in candidates if str(error) == message), candidates[0])


def _line_error(core: Any, problem: dict[str, Any], mode: str) -> dict[str, Any]:
    line = {**problem, "loc": tuple(problem["loc"])}
    try:
        standard = core.ValidationError.from_exception_data("", [line], mode).errors()[0]["msg"]
    except (KeyError, TypeError):
        standard = None
    if standard != problem["msg"]:
        line["type"] = core.PydanticCustomError(problem["type"], problem["msg"], problem.get("ctx"))
    return line
