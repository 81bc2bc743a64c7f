"""The options as keyword types, for editors and type checkers.

ci/keywords generates this file from options.py. Do not edit it.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, TypeAlias, TypedDict

from harness.core.watch import Command, Database, Folder
from harness.faults.kind import FaultKind, UnresolvedFault

Tool: TypeAlias = object
"""A function, a framework's tool object, a `Read`, an `Effect`, or the name or route of a tool."""
Fault: TypeAlias = str | UnresolvedFault
Watch: TypeAlias = str | os.PathLike[str] | Folder | Command | Database


class RunOptions(TypedDict, total=False):
    """The options of one run."""

    reads: Tool | Collection[Tool]
    """Tools that change nothing, such as "get_order", a function or "POST */search"."""
    effects: Tool | Collection[Tool]
    """Tools that have side effects, such as a payment."""
    requires: Mapping[Any, Any]
    """By effect, the tool that must first say yes for the same arguments, as in Effect(requires=)."""
    live: Tool | Collection[Tool]
    """Tools, routes and hosts that really run in a replay."""
    ignore: str | Collection[str]
    """Hosts, such as telemetry, that are neither called nor stored."""
    allow_no_model: bool
    """Let a run call a local web app although no model call is seen."""
    volatile: str | re.Pattern[str] | Collection[str | re.Pattern[str]]
    """Values that differ from run to run: uuid, date, timestamp, a regex or a JSON path."""
    redact: str | re.Pattern[str] | Collection[str | re.Pattern[str]]
    """More secrets to remove: a name, a value or a regex."""
    prices: Mapping[str, Mapping[str, Any]]
    """USD per million tokens, by model: {"my-model": {"input": 1, "output": 4}}."""
    match: Literal["strict", "relaxed"]
    """How requests are matched. relaxed serves the nearest exchange when none matches."""
    verify_reads: bool
    """Run the real read tools in a replay, and fail if they disagree with their recordings."""
    record: Literal["none", "missing", "all", "branches"]
    """What to record. all records from scratch, missing records only what has changed and repeats no effect,
    and branches records what follows faults."""
    pin: int | str | Collection[int | str]
    """Steps that keep their recorded reply when the cassette is recorded again, such as 2 or model#2."""
    max_spend: float | str | Decimal | None
    """The spend, in USD, at which model calls are refused and the run fails."""
    max_calls: int | None
    """The number of calls at which the run is ended. In a replay the default is ten times the cassette's
    calls, and at least 100."""
    outcome: Callable[..., Any] | str | None
    """A function from the output to a status, for an agent that reports failure by returning."""
    watch: Watch | Collection[Watch]
    """State to compare: a folder, cmd:COMMAND, sqlite:PATH, postgresql://... or db:module:function."""
    faults: Fault | Collection[Fault]
    """Faults to inject, as NAME[:ARG]@TARGET[#N][+]. In a sweep, the faults to keep, such as timeout,
    status:429 or *@model."""
    then: Literal["retry", "carry_on"] | None
    """The stand-in that answers for the model after a fault. A sweep uses retry by default."""
    stop: Callable[..., Any] | str | None
    """A function that stops the agent, for the `stop` fault."""
    resume: Callable[[], Any] | Sequence[str | os.PathLike[str]] | None
    """What starts the agent again after a crash. By default, a command is simply run again."""
    crash: bool | None
    """Whether a sweep also kills the agent at each step. By default it does if there is a `resume`."""
    allow_rework: int
    """How many model calls a restart may pay for again."""
    answers: Mapping[Any, Any]
    """For each tool, a function or a value that answers the calls that only follow a fault."""
    escalation: Tool | None
    """The tool through which the agent hands over to a person."""
    allow_effects: bool
    """Let a refresh, a new branch, a fork or a trial run new effects for real."""
    fault_kinds: FaultKind | type[FaultKind] | str | Collection[FaultKind | type[FaultKind] | str]
    """Your own kinds of fault."""
    checks: str | Callable[..., Any] | Collection[str | Callable[..., Any]]
    """More checks to apply: a name such as recovers, or a function of your own, as module:function."""
    waive: Mapping[str, str | Mapping[str, str]]
    """Checks not to apply, each with a reason."""
    max_tries: int
    """How often a failing call may be tried, and how often a crashed agent is started."""
    second_fault: bool
    """Whether a sweep also injects a second fault during recovery."""
    budget: int | None
    """Sweep a sample of this many fault scenarios."""
    seed: int
    """The seed of a sweep's sample."""
    tolerance: Mapping[str, str | float] | str | Sequence[str]
    """How much worse than the baseline a run may be, such as spend=20% or calls=2."""
    max_age: float | None
    """Warn about cassettes that are older than this many days."""
    reasoning: Literal["keep", "drop"]
    """Whether the model's hidden reasoning is stored in the cassette."""
    note: str | None
    """A note to store in the cassette's header."""
    deadline: float
    """Seconds of real time that an agent may wait on a call that never answers before it is hung."""


class ReplayOptions(RunOptions, total=False):
    """The options of a `Replay`: those of a run, and those that cannot change from run to run."""

    cassettes: str | os.PathLike[str]
    """The folder of named cassettes. It cannot change for one run."""
