"""The options of a run. Each has one name in pyproject.toml, the marker, `Replay`, `run` and the CLI."""

import difflib
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from harness.checks.regression import tolerances
from harness.checks.retries import DEFAULT_CAP
from harness.checks.scenario import NAMES
from harness.core.errors import UsageError
from harness.core.prices import Price
from harness.core.text import clip
from harness.engine.matching.volatile import Rules
from harness.faults.kind import FaultKind
from harness.store.project import settings


def _several(value: object) -> object:
    """One item is as good as a list of one. A set has no order to rely on, but here none is needed."""
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


def _patterns(value: object) -> object:
    if isinstance(value, str) or (isinstance(value, re.Pattern) and isinstance(value.pattern, str)):
        return value
    raise ValueError("each must be text or a compiled regex")


def _function(value: object) -> object:
    found = imported(value) if isinstance(value, str) else value
    if not callable(found):
        raise ValueError('it must be a function, or "module:function"')
    return found


def _agent(value: object) -> object:
    if value is None or isinstance(value, list | tuple):
        return None if value is None else list(value)  # Not a tuple, which would add to an earlier one.
    try:
        return _function(value)
    except (ValueError, UsageError) as error:
        raise ValueError(f"{str(error).rstrip('.')}. A command is a list of words") from None


def _fault_kind(value: object) -> object:
    found = imported(value) if isinstance(value, str) else value
    found = found() if isinstance(found, type) and issubclass(found, FaultKind) else found
    if not isinstance(found, FaultKind) or not re.fullmatch("[a-z][a-z0-9_]*", getattr(found, "name", "")):
        raise ValueError("each must be a harness.faults.FaultKind whose `name` is a lower-case word")
    return found


def _check(name: object) -> object:
    if name not in NAMES:
        raise ValueError(f"there is no check called {name!r}. The checks are {', '.join(NAMES)}")
    return name


def _waivers(value: object) -> dict[str, dict[str, str]]:
    forms = 'it must be {"check": "reason"} or {"check": {"scenario": "reason"}}, with a reason for each'
    if not isinstance(value, Mapping):
        raise ValueError(forms)
    waivers = {}
    for name, given in value.items():
        reasons = waivers[str(_check(name))] = dict(given) if isinstance(given, Mapping) else {"*": given}
        if not reasons or not all(
            isinstance(text, str) and text.strip() for text in (*reasons, *reasons.values())
        ):
            raise ValueError(forms)
    return waivers


def imported(name: str) -> object:
    import pkgutil

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f'Cannot import {name!r}: {error}. Write it as "module:name".') from None


Several = BeforeValidator(_several)
Pattern = Annotated[str | re.Pattern[str], PlainValidator(_patterns)]
Function = Annotated[Callable[..., Any], PlainValidator(_function)]
Dollars = Annotated[Decimal, Field(ge=0, allow_inf_nan=False)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)

    reads: Annotated[tuple[Any, ...], Several] = ()
    effects: Annotated[tuple[Any, ...], Several] = ()
    live: Annotated[tuple[Any, ...], Several] = ()
    ignore: Annotated[tuple[str, ...], Several] = ()
    volatile: Annotated[tuple[Pattern, ...], Several] = ()
    redact: Annotated[tuple[Pattern, ...], Several] = ()
    prices: dict[str, Annotated[Price, PlainValidator(Price.from_json)]] = {}
    match: Literal["strict", "relaxed"] = "strict"
    record: Literal["none", "missing", "all", "branches"] = "none"
    max_spend: Dollars | None = None
    max_calls: Annotated[int, Field(ge=0, strict=True)] | None = None
    outcome: Function | None = None
    watch: Annotated[tuple[Any, ...], Several] = ()
    faults: Annotated[tuple[Any, ...], Several] = ()
    then: Literal["retry", "carry_on"] | None = None
    stop: Function | None = None
    resume: Annotated[Any, PlainValidator(_agent)] = None
    crash: bool | None = None
    allow_rework: Annotated[int, Field(ge=0, strict=True)] = 0
    answers: dict[Any, Any] = {}
    escalation: Any = None
    allow_effects: bool = False
    fault_kinds: Annotated[tuple[Annotated[FaultKind, PlainValidator(_fault_kind)], ...], Several] = ()
    checks: Annotated[tuple[Annotated[str, PlainValidator(_check)], ...], Several] = ()
    waive: Annotated[dict[str, dict[str, str]], PlainValidator(_waivers)] = {}
    max_tries: Annotated[int, Field(ge=1, strict=True)] = DEFAULT_CAP
    second_fault: bool = False
    budget: Annotated[int, Field(ge=1, strict=True)] | None = None
    seed: int = 0
    tolerance: Annotated[dict[str, str], PlainValidator(tolerances)] = {}
    max_age: Annotated[float, Field(ge=0)] | None = None
    reasoning: Literal["keep", "drop"] = "keep"
    note: str | None = None
    deadline: Annotated[float, Field(gt=0)] = 15
    cassettes: Path = Path("cassettes")

    def with_(self, given: Mapping[str, Any], where: str) -> "Options":
        """Lists and tables add to what is there; any other option replaces it."""
        if not given:
            return self
        added = _validated(given, where)
        changes = {}
        for name in given:
            old, new = getattr(self, name), getattr(added, name)
            changes[name] = (
                old + new if isinstance(new, tuple) else old | new if isinstance(new, dict) else new
            )
        if added.waive:
            merged = {name: self.waive.get(name, {}) | reasons for name, reasons in added.waive.items()}
            changes["waive"] = self.waive | merged
        if added.reads or added.effects:
            # A tool that is declared again changes its list.
            changes["reads"] = _without(self.reads, added.effects) + added.reads
            changes["effects"] = _without(self.effects, added.reads) + added.effects
        return self.model_copy(update=changes)


@cache
def _defaults() -> Options:
    return Options()


def project_options(folder: Path) -> Options:
    return _defaults().with_(settings(folder) or {}, "[tool.harness] in pyproject.toml")


def _without(tools: tuple[Any, ...], others: tuple[Any, ...]) -> tuple[Any, ...]:
    bare = [getattr(other, "tool", other) for other in others]
    return tuple(tool for tool in tools if getattr(tool, "tool", tool) not in bare)


def _validated(given: Mapping[str, Any], where: str) -> Options:
    for name in given:
        if name not in Options.model_fields:
            close = difflib.get_close_matches(name, Options.model_fields, n=1)
            hint = (
                f"Did you mean {close[0]}?"
                if close
                else f"The options are {', '.join(Options.model_fields)}."
            )
            raise UsageError(f"{where} has an unknown option, {name!r}. {hint}")
    try:
        options = Options(**given)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
        value = "" if first["loc"][0] == "redact" else f" = {clip(repr(first['input']), 60)}"
        raise UsageError(f"{where} has a bad option, {first['loc'][0]}{value}: {cause}.") from None
    Rules(options.volatile)
    return options
