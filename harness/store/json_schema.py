"""Generates the published JSON Schema of a cassette from the records, with their docstrings."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from harness.store.formats import VERSIONS
from harness.store.records import AnyRecord
from harness.store.validation import schema_of


class _Generator(GenerateJsonSchema):
    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> dict[str, Any]:
        result = super().dataclass_schema(schema)
        result["additionalProperties"] = schema["schema"].get("extra_behavior") != "forbid"
        for name, text in _field_docstrings(schema["cls"]).items():
            result["properties"][name]["description"] = text
        return result


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of one line of a cassette."""
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of a replay-harness cassette, format {VERSIONS['cassette']}",
        **_Generator().generate(schema_of(AnyRecord)),
    }


def _field_docstrings(cls: type) -> dict[str, str]:
    docstrings = {}
    for base in reversed(cls.__mro__[:-1]):
        definition = ast.parse(inspect.getsource(base)).body[0]
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = inspect.cleandoc(text)
    return docstrings
