"""A YAML loader that keeps what people type. By default `no` would be False, `010` 8 and `12:30` 750."""

import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

import yaml


class PlainLoader(yaml.SafeLoader):
    """Reads a bare value as text, unless it is written as JSON would write a number, a boolean or null."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Refuse a repeated key, which usually means that the dash before a new case is missing."""
        seen: Counter[str] = Counter()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                seen[key.value] += 1
                if seen[key.value] > 1:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} comes twice", problem_mark=key.start_mark
                    )
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|",
    "bool": r"[Tt]rue|[Ff]alse",
    "int": r"-?(0|[1-9][0-9]*)",
    "float": r"-?(0|[1-9][0-9]*)\.(0|[0-9]*[1-9])",  # 12.50 stays text, since a number would lose its 0.
    "merge": "<<",
}.items():
    PlainLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
