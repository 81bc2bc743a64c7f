"""Declares each option once, with its type, default, help and flags.

An option has the same name in pyproject.toml, the pytest markers, `Replay`, `run` and the command line. The
command line and the pytest plugin build their flags from `OPTIONS`, and `ci/keywords` generates the keyword
types in `keywords.py` from it.

Every pytest run imports this module for its flags, so it imports its dependencies only when they are needed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

if TYPE_CHECKING:
    from decimal import Decimal

    from harness.core.prices import Price
    from harness.faults.kind import FaultKind
    from harness.runner.user_checks import UserCheck

Parser = Callable[[Any], Any]
"""Returns the value to use for what the user gave, or raises ValueError with what is wrong with it."""

OPTIONS: dict[str, Option] = {}


class Flag:
    """How an option is written on a command line.

    `group` names the set of `harness` commands that take it, and `pytest` adds `--harness-NAME` as well.
    A flag with no `metavar` is a switch, unless the option has choices.
    """

    def __init__(
        self,
        group: Literal["run", "status", "faults", "sweep"] | None,
        metavar: str | None = None,
        *,
        type: type = str,
        repeats: bool = False,
        name: str | None = None,
        pytest: bool = False,
    ) -> None:
        self.group = group
        self.metavar = metavar
        self.type = type
        self.repeats = repeats
        self.name = name
        self.pytest = pytest


class Option:
    """The declaration of one option.

    `accepts` is the type that a caller may pass, as source code, if that is wider than the attribute's type.
    """

    def __init__(
        self,
        default: object,
        help: str,
        parse: Parser | None = None,
        *,
        choices: tuple[str, ...] = (),
        accepts: str | None = None,
        flag: Flag | None = None,
    ) -> None:
        self.default = default
        self.help = help
        self.choices = choices
        self.accepts = accepts
        self.flag = flag
        self._parse = parse

    def __set_name__(self, owner: type, name: str) -> None:
        """Register the option, and leave its default as the class attribute."""
        self.name = name
        OPTIONS[name] = self
        setattr(owner, name, self.default)

    @property
    def flag_name(self) -> str:
        """The flag without its leading dashes."""
        return (self.flag and self.flag.name) or self.name.replace("_", "-")

    def parse(self, value: object) -> Any:
        """Return the validated value, or raise ValueError."""
        if value is None and self.default is None:
            return None
        if self.choices and value not in self.choices:
            *others, last = map(repr, self.choices)
            raise ValueError(f"it should be {', '.join(others)} or {last}")
        return self._parse(value) if self._parse else value


_option: Callable[..., Any] = Option  # To a type checker, each attribute below has the type of its value.


def _typed(annotation: Any, **constraints: Any) -> Parser:
    """Return a parser that validates a type, with constraints such as `ge=0`."""

    def parse(value: object) -> Any:
        from pydantic_core import SchemaValidator, ValidationError

        from harness.store.validation import schema_of

        try:
            return SchemaValidator(schema_of(annotation) | constraints).validate_python(value)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].replace("Input should", "it should")) from None

    return parse


class _BadItem(ValueError):
    """One item of a list is wrong, so the message can quote that item instead of the whole list."""

    def __init__(self, cause: ValueError, item: object) -> None:
        super().__init__(str(cause))
        self.item = item


def _refuse_joined_names(item: object) -> None:
    """Refuse "a, b", which would be taken for one name that matches nothing."""
    if not isinstance(item, str) or not re.fullmatch(r"[\w.:-]+(?: *, *[\w.:-]+)+ *,?", item):
        return
    names = re.findall(r"[\w.:-]+", item)
    # An entry of `redact` may be a secret, so only plain words are repeated.
    shown = names if all(re.fullmatch(r"[a-z_.-]{1,24}|[A-Z_]{1,32}", name) for name in names) else ["a", "b"]
    listed = ", ".join(f'"{name}"' for name in shown)
    raise ValueError(
        f"commas inside a string do not make a list. Write [{listed}], or repeat the flag. "
        "In a regex that means the comma itself, write [,]"
    )


def _list_of(parse_item: Parser = lambda item: item) -> Parser:
    """Return a parser for a list, which also accepts a single item."""

    def parse(value: object) -> tuple[Any, ...]:
        parsed = []
        for item in value if isinstance(value, list | tuple | set | frozenset) else (value,):
            try:
                _refuse_joined_names(item)
                parsed.append(parse_item(item))
            except ValueError as error:
                raise _BadItem(error, item) from None
        return tuple(parsed)

    return parse


def _table(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("it should be a valid dictionary")
    return dict(value)


def _step(value: object) -> int | str:
    if isinstance(value, str) and value.strip():
        return int(value) if value.isdecimal() else value.strip()
    if type(value) is int and value >= 0:
        return value
    raise ValueError("it should be a step's index, as `harness show` prints it, or a name such as model#2")


def _dollars(value: object) -> Any:
    return _dollars_parser()(value)


@cache
def _dollars_parser() -> Parser:
    from decimal import Decimal

    return _typed(Decimal, ge=0, allow_inf_nan=False)


def _pattern(value: object) -> object:
    if isinstance(value, str) or (isinstance(value, re.Pattern) and isinstance(value.pattern, str)):
        return value
    raise ValueError("each must be text or a compiled regex")


def _prices(value: object) -> dict[str, Price]:
    from harness.core.prices import Price

    prices = {}
    for model, rates in _table(value).items():
        if not isinstance(model, str):
            raise ValueError("each key must be the name of a model")
        try:
            prices[model] = Price.from_json(rates)
        except ValueError as error:
            raise _BadItem(error, rates) from None
    return prices


def _function(value: object) -> object:
    function = import_object(value) if isinstance(value, str) else value
    if not callable(function):
        raise ValueError('it must be a function, or "module:function"')
    return function


def _function_or_command(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(value)  # A tuple would be appended to an earlier value instead of replacing it.
    try:
        return _function(value)
    except ValueError as error:
        raise ValueError(f"{str(error).rstrip('.')}. A command is a list of words") from None


def _fault_kind(value: object) -> FaultKind:
    from harness.faults.kind import FaultKind

    kind = import_object(value) if isinstance(value, str) else value
    if isinstance(kind, type) and issubclass(kind, FaultKind):
        kind = kind()
    if not isinstance(kind, FaultKind) or not re.fullmatch("[a-z][a-z0-9_]*", getattr(kind, "name", "")):
        raise ValueError("each must be a harness.faults.FaultKind whose `name` is a lower-case word")
    return kind


def _check(value: object) -> str | UserCheck:
    """Return a user's own check, or a name, which `_require_known_checks` looks up once all are merged."""
    if isinstance(value, str) and ":" not in value:
        return value
    from harness.runner.user_checks import user_check

    return user_check(import_object(value) if isinstance(value, str) else value)


def _waivers(value: object) -> dict[str, dict[str, str]]:
    expected = 'it must be {"check": "reason"} or {"check": {"scenario": "reason"}}, with a reason for each'
    if not isinstance(value, Mapping):
        raise ValueError(expected)
    waivers = {}
    for check, given in value.items():
        reasons = dict(given) if isinstance(given, Mapping) else {"*": given}
        waivers[str(check)] = reasons
        texts = (*reasons, *reasons.values())
        if not reasons or not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError(expected)
    return waivers


def _tolerances(value: object) -> dict[str, str]:
    from harness.checks.regression import tolerances

    return tolerances(value)


def import_object(name: str) -> object:
    """Return the object that "module:name" refers to."""
    import pkgutil

    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        _refuse(f'Cannot import {name!r}: {error}. Write it as "module:name".')


_PATTERNS = "str | re.Pattern[str] | Collection[str | re.Pattern[str]]"
_FUNCTION = "Callable[..., Any] | str | None"


class Options:
    """The options of a run, validated and merged. Instances are immutable: `with_` returns a new one."""

    reads: tuple[Any, ...] = _option(
        (),
        'Tools that change nothing, such as "get_order", a function or "POST */search".',
        _list_of(),
        accepts="Tool | Collection[Tool]",
        flag=Flag("run", "TOOL", repeats=True),
    )
    effects: tuple[Any, ...] = _option(
        (),
        "Tools that have side effects, such as a payment.",
        _list_of(),
        accepts="Tool | Collection[Tool]",
        flag=Flag("run", "TOOL", repeats=True),
    )
    requires: dict[Any, Any] = _option(
        {},
        "By effect, the tool that must first say yes for the same arguments, as in Effect(requires=).",
        _table,
        accepts="Mapping[Any, Any]",
        flag=Flag("run", "EFFECT=TOOL", repeats=True),
    )
    live: tuple[Any, ...] = _option(
        (),
        "Tools, routes and hosts that really run in a replay.",
        _list_of(),
        accepts="Tool | Collection[Tool]",
        flag=Flag("run", "WHAT", repeats=True),
    )
    ignore: tuple[str, ...] = _option(
        (),
        "Hosts, such as telemetry, that are neither called nor stored.",
        _list_of(_typed(str)),
        accepts="str | Collection[str]",
        flag=Flag("run", "HOST", repeats=True),
    )
    allow_no_model: bool = _option(
        False,
        "Let a run call a local web app although no model call is seen.",
        _typed(bool),
        flag=Flag("run"),
    )
    volatile: tuple[str | re.Pattern[str], ...] = _option(
        (),
        "Values that differ from run to run: uuid, date, timestamp, a regex or a JSON path.",
        _list_of(_pattern),
        accepts=_PATTERNS,
        flag=Flag("run", "RULE", repeats=True),
    )
    redact: tuple[str | re.Pattern[str], ...] = _option(
        (),
        "More secrets to remove: a name, a value or a regex.",
        _list_of(_pattern),
        accepts=_PATTERNS,
        flag=Flag("run", "RULE", repeats=True),
    )
    prices: dict[str, Price] = _option(
        {},
        'USD per million tokens, by model: {"my-model": {"input": 1, "output": 4}}.',
        _prices,
        accepts="Mapping[str, Mapping[str, Any]]",
        flag=Flag("run", "JSON"),
    )
    match: Literal["strict", "relaxed"] = _option(
        "strict",
        "How requests are matched. relaxed serves the nearest exchange when none matches.",
        choices=("strict", "relaxed"),
        flag=Flag("run", pytest=True),
    )
    verify_reads: bool = _option(
        False,
        "Run the real read tools in a replay, and fail if they disagree with their recordings.",
        _typed(bool),
        flag=Flag("run", pytest=True),
    )
    record: Literal["none", "missing", "all", "branches"] = _option(
        "none",
        "What to record. all records from scratch, missing records only what has changed and repeats no "
        "effect, and branches records what follows faults.",
        choices=("none", "missing", "all", "branches"),
        flag=Flag(None, pytest=True),
    )
    pin: tuple[int | str, ...] = _option(
        (),
        "Steps that keep their recorded reply when the cassette is recorded again, such as 2 or model#2.",
        _list_of(_step),
        accepts="int | str | Collection[int | str]",
        flag=Flag("run", "STEP", repeats=True),
    )
    max_spend: Decimal | None = _option(
        None,
        "The spend, in USD, at which model calls are refused and the run fails.",
        _dollars,
        accepts="float | str | Decimal | None",
        flag=Flag("run", "USD", pytest=True),
    )
    max_calls: int | None = _option(
        None,
        "The number of calls at which the run is ended. In a replay the default is ten times the "
        "cassette's calls, and at least 100.",
        _typed(int, ge=0, strict=True),
        flag=Flag("run", "N", type=int),
    )
    outcome: Callable[..., Any] | None = _option(
        None,
        "A function from the output to a status, for an agent that reports failure by returning.",
        _function,
        accepts=_FUNCTION,
        flag=Flag("status", "MODULE:FUNCTION"),
    )
    watch: tuple[Any, ...] = _option(
        (),
        "State to compare: a folder, cmd:COMMAND, sqlite:PATH, postgresql://... or db:module:function.",
        _list_of(),
        accepts="Watch | Collection[Watch]",
        flag=Flag("run", "WHAT", repeats=True),
    )
    faults: tuple[Any, ...] = _option(
        (),
        "Faults to inject, as NAME[:ARG]@TARGET[#N][+]. In a sweep, the faults to keep, such as timeout, "
        "status:429 or *@model.",
        _list_of(),
        accepts="Fault | Collection[Fault]",
        flag=Flag("faults", "FAULT", repeats=True, name="fault"),
    )
    then: Literal["retry", "carry_on"] | None = _option(
        None,
        "The stand-in that answers for the model after a fault. A sweep uses retry by default.",
        choices=("retry", "carry_on"),
        flag=Flag("faults"),
    )
    stop: Callable[..., Any] | None = _option(
        None, "A function that stops the agent, for the `stop` fault.", _function, accepts=_FUNCTION
    )
    resume: Any = _option(
        None,
        "What starts the agent again after a crash. By default, a command is simply run again.",
        _function_or_command,
        accepts="Callable[[], Any] | Sequence[str | os.PathLike[str]] | None",
        flag=Flag("faults", "'CMD'"),
    )
    crash: bool | None = _option(
        None,
        "Whether a sweep also kills the agent at each step. By default it does if there is a `resume`.",
        _typed(bool),
        flag=Flag("sweep"),
    )
    allow_rework: int = _option(
        0,
        "How many model calls a restart may pay for again.",
        _typed(int, ge=0, strict=True),
        flag=Flag("faults", "N", type=int),
    )
    answers: dict[Any, Any] = _option(
        {},
        "For each tool, a function or a value that answers the calls that only follow a fault.",
        _table,
        accepts="Mapping[Any, Any]",
    )
    escalation: Any = _option(
        None,
        "The tool through which the agent hands over to a person.",
        accepts="Tool | None",
        flag=Flag("status", "TOOL"),
    )
    allow_effects: bool = _option(
        False,
        "Let a refresh, a new branch, a fork or a trial run new effects for real.",
        _typed(bool),
        flag=Flag("faults", pytest=True),
    )
    fault_kinds: tuple[FaultKind, ...] = _option(
        (),
        "Your own kinds of fault.",
        _list_of(_fault_kind),
        accepts="FaultKind | type[FaultKind] | str | Collection[FaultKind | type[FaultKind] | str]",
    )
    checks: tuple[str | UserCheck, ...] = _option(
        (),
        "More checks to apply: a name such as recovers, or a function of your own, as module:function.",
        _list_of(_check),
        accepts="str | Callable[..., Any] | Collection[str | Callable[..., Any]]",
        flag=Flag("faults", "NAME", repeats=True),
    )
    waive: dict[str, dict[str, str]] = _option(
        {},
        "Checks not to apply, each with a reason.",
        _waivers,
        accepts="Mapping[str, str | Mapping[str, str]]",
        flag=Flag("faults", "CHECK[@SCENARIO]=REASON", repeats=True),
    )
    max_tries: int = _option(
        10,
        "How often a failing call may be tried, and how often a crashed agent is started.",
        _typed(int, ge=1, strict=True),
        flag=Flag("faults", "N", type=int),
    )
    second_fault: bool = _option(
        False,
        "Whether a sweep also injects a second fault during recovery.",
        _typed(bool),
        flag=Flag("sweep"),
    )
    budget: int | None = _option(
        None,
        "Sweep a sample of this many fault scenarios.",
        _typed(int, ge=1, strict=True),
        flag=Flag("sweep", "N", type=int),
    )
    seed: int = _option(0, "The seed of a sweep's sample.", _typed(int), flag=Flag("sweep", "N", type=int))
    tolerance: dict[str, str] = _option(
        {},
        "How much worse than the baseline a run may be, such as spend=20% or calls=2.",
        _tolerances,
        accepts="Mapping[str, str | float] | str | Sequence[str]",
        flag=Flag(None, "GATE=AMOUNT", repeats=True, pytest=True),
    )
    max_age: float | None = _option(
        None,
        "Warn about cassettes that are older than this many days.",
        _typed(float, ge=0),
        flag=Flag(None, "DAYS", type=float, pytest=True),
    )
    reasoning: Literal["keep", "drop"] = _option(
        "keep",
        "Whether the model's hidden reasoning is stored in the cassette.",
        choices=("keep", "drop"),
        flag=Flag("run"),
    )
    note: str | None = _option(
        None, "A note to store in the cassette's header.", _typed(str), flag=Flag("run", "TEXT")
    )
    deadline: float = _option(
        15,
        "Seconds of real time that an agent may wait on a call that never answers before it is hung.",
        _typed(float, gt=0),
        flag=Flag("run", "SECONDS", type=float),
    )
    cassettes: Path = _option(
        Path("cassettes"),
        "The folder of named cassettes. It cannot change for one run.",
        _typed(Path),
        accepts="str | os.PathLike[str]",
    )

    def with_(self, given: Mapping[str, Any], where: str) -> Options:
        """Return these options with `given` on top. `where` says where it was given, for error messages.

        Lists and tables add to the existing value. Any other option replaces it.
        """
        if not given:
            return self
        added = _validate(given, where)
        merged = dict(added)
        for name, value in added.items():
            if isinstance(value, tuple) and isinstance(getattr(self, name), tuple):
                merged[name] = getattr(self, name) + value
            elif isinstance(value, dict) and isinstance(getattr(self, name), dict):
                merged[name] = getattr(self, name) | value
        for check, reasons in added.get("waive", {}).items():
            merged["waive"][check] = self.waive.get(check, {}) | reasons
        # A tool that is declared again moves to its new list.
        reads, effects = added.get("reads", ()), added.get("effects", ())
        if reads or effects:
            merged["reads"] = _without(self.reads, effects) + reads
            merged["effects"] = _without(self.effects, reads) + effects
        options = self.replace(**merged)
        if "checks" in added or "waive" in added:
            _require_known_checks(options, where)
        return options

    def replace(self, **values: Any) -> Options:
        """Return a copy with these values, which are neither validated nor merged."""
        copy = Options()
        vars(copy).update(vars(self), **values)
        return copy

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("Options are immutable. Use with_() or replace().")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and all(
            getattr(self, name) == getattr(other, name) for name in OPTIONS
        )


def project_options(folder: Path) -> Options:
    """Return the options that the project around this folder sets in its pyproject.toml."""
    from harness.store.project import settings

    return Options().with_(settings(folder) or {}, "[tool.harness] in pyproject.toml")


def _require_known_checks(options: Options, where: str) -> None:
    from harness.checks.scenario import NAMES

    own: dict[str, UserCheck] = {}
    for check in options.checks:
        if not isinstance(check, str) and own.setdefault(check.name, check) != check:
            _refuse(f"{where} has a bad option, checks: two functions are called {check.name}. Rename one.")
    known = [*NAMES, *own]
    for option in ("checks", "waive"):
        for name in getattr(options, option):
            if isinstance(name, str) and name not in known:
                _refuse(
                    f"{where} has a bad option, {option}: there is no check called {name!r}. The checks are "
                    f"{', '.join(known)}. To add your own, list its function in `checks`."
                )


def _without(tools: tuple[Any, ...], removed: tuple[Any, ...]) -> tuple[Any, ...]:
    unwrapped = [getattr(tool, "tool", tool) for tool in removed]
    return tuple(tool for tool in tools if getattr(tool, "tool", tool) not in unwrapped)


def _validate(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    for name in given:
        if name not in OPTIONS:
            _refuse(f"{where} has an unknown option, {name!r}. {_suggestion(name)}")
    values = {}
    for name, value in given.items():
        try:
            values[name] = OPTIONS[name].parse(value)
        except ValueError as error:
            from harness.core.text import clip

            wrong = error.item if isinstance(error, _BadItem) else value
            quoted = "" if name == "redact" else f" = {clip(repr(wrong), 60)}"  # That one holds secrets.
            _refuse(f"{where} has a bad option, {name}{quoted}: {str(error).rstrip('.')}.")
    if "volatile" in values:
        from harness.engine.matching.volatile import Rules

        Rules(values["volatile"])  # Raises for a rule that cannot be compiled.
    return values


def _suggestion(name: str) -> str:
    import difflib

    if close := difflib.get_close_matches(name, OPTIONS, n=1):
        return f"Did you mean {close[0]}?"
    return f"The options are {', '.join(OPTIONS)}."


def _refuse(message: str) -> NoReturn:
    from harness.core.errors import UsageError

    raise UsageError(message) from None
