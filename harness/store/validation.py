"""Validates JSON against type annotations, with pydantic-core.

pydantic itself takes longer to import and to build its models than a small replay takes to run. So this
module translates annotations to pydantic-core's schemas directly. It knows only the types that the
harness's files and options use.
"""

import dataclasses
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from functools import cache
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    TypeAlias,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic_core import SchemaValidator, core_schema

Schema: TypeAlias = Any
Rule: TypeAlias = Callable[[Schema], Schema]
"""Metadata for `Annotated`, which turns the schema of a type into a stricter one."""

_SCALARS = {
    Any: "any",
    NoneType: "none",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    Decimal: "decimal",
    datetime: "datetime",
}


class Record:
    # This has no docstring, which the JSON Schema would show for each record that has none of its own.
    # It is the base of the objects in a file. A subclass declares its fields as a dataclass does.

    unknown_fields: ClassVar[Literal["forbid", "ignore"]] = "forbid"

    @classmethod
    def model_validate(cls, value: object) -> Self:
        """Return the record that a JSON object holds, or raise `pydantic_core.ValidationError`."""
        annotation: type = cls
        record: Self = validator(annotation).validate_python(value)
        return record


def limits(**constraints: object) -> Rule:
    """Return a rule that adds constraints of pydantic-core's, such as `ge`, `pattern` or `strict`."""
    return lambda schema: {**schema, **constraints}


def before(check: Callable[[object], object]) -> Rule:
    """Return a rule that calls `check` with the JSON first. It raises ValueError to refuse it."""
    return lambda schema: core_schema.no_info_before_validator_function(check, schema)


def by_type(union: Schema) -> Schema:
    """The rule for a union of records that their `type` field tells apart."""
    choices = {
        tag: choice for choice in union["choices"] for tag in get_args(get_type_hints(choice["cls"])["type"])
    }
    return core_schema.tagged_union_schema(choices, "type")


@cache
def validator(annotation: Any) -> SchemaValidator:
    """Return the validator of a type."""
    return SchemaValidator(schema_of(annotation))


def schema_of(annotation: Any) -> Schema:
    """Return pydantic-core's schema for a type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        schema = schema_of(arguments[0])
        for rule in arguments[1:]:
            schema = rule(schema)
        return schema
    if origin is Literal:
        return core_schema.literal_schema(list(arguments))
    if origin in (Union, UnionType):
        choices = [schema_of(choice) for choice in arguments if choice is not NoneType]
        schema = choices[0] if len(choices) == 1 else core_schema.union_schema(choices)
        return core_schema.nullable_schema(schema) if NoneType in arguments else schema
    if origin is list:
        return core_schema.list_schema(schema_of(arguments[0]))
    if origin is dict:
        return core_schema.dict_schema(schema_of(arguments[0]), schema_of(arguments[1]))
    if origin is tuple:
        items = [schema_of(item) for item in arguments if item is not ...]
        return core_schema.tuple_schema(items, variadic_item_index=0 if ... in arguments else None)
    if annotation is Path:
        choices = [core_schema.is_instance_schema(PurePath), core_schema.str_schema(strict=True)]
        path = core_schema.union_schema(
            choices, custom_error_type="path", custom_error_message="Input should be a path"
        )
        return core_schema.no_info_after_validator_function(Path, path)
    if annotation in _SCALARS:
        return {"type": _SCALARS[annotation]}
    if isinstance(annotation, type) and _has_fields(annotation):
        return _class_schema(annotation)
    raise TypeError(f"{annotation!r} cannot be validated. Add it to {__name__}.schema_of.")


def _has_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or issubclass(cls, Record)


@cache
def _class_schema(cls: type) -> Schema:
    hints = get_type_hints(cls, include_extras=True)
    fields = [
        core_schema.dataclass_field(name, _with_default(schema_of(hints[name]), field), kw_only=True)
        for name, field in _fields(cls, hints).items()
    ]
    unknown = cls.unknown_fields if issubclass(cls, Record) else "forbid"
    return core_schema.dataclass_schema(
        cls,
        core_schema.dataclass_args_schema(cls.__name__, fields, extra_behavior=unknown),
        [field["name"] for field in fields],
        post_init=hasattr(cls, "__post_init__"),
        slots="__slots__" in vars(cls),
        ref=cls.__name__,
    )


def _fields(cls: type, hints: dict[str, Any]) -> dict[str, Any]:
    if dataclasses.is_dataclass(cls):
        return {field.name: field for field in dataclasses.fields(cls)}
    return {
        name: dataclasses.field(default=getattr(cls, name, dataclasses.MISSING))
        for name, hint in hints.items()
        if get_origin(hint) is not ClassVar
    }


def _with_default(schema: Schema, field: "dataclasses.Field[Any]") -> Schema:
    if field.default_factory is not dataclasses.MISSING:
        return core_schema.with_default_schema(schema, default_factory=field.default_factory)
    if field.default is not dataclasses.MISSING:
        return core_schema.with_default_schema(schema, default=field.default)  # A list or dict is copied.
    return schema
