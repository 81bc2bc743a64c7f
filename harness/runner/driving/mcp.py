"""What a run's plan means for its MCP servers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from harness.core.errors import UsageError
from harness.core.mcp import PREFIX, Catalogue
from harness.core.text import clip, listed
from harness.engine.toolbox import address
from harness.runner.driving.result import Result
from harness.runner.plan import Plan
from harness.runner.tools import Declarations
from harness.taps.inside.clock import real
from harness.taps.mcp.switchboard import Switchboard

if TYPE_CHECKING:
    from harness.runner.session import Session

_NO_TOOLS = ("initialize", "unprompted")
_SERVER = "the process of the MCP server {}"
_TIME_TO_LEAVE = 0.5
"""Real seconds for a connection that is being closed."""


def switchboard(session: "Session", plan: Plan) -> Switchboard:
    declared = plan.declared

    def is_live(server: str, tools: set[str]) -> bool:
        if plan.goes_live or any(PREFIX + tool in declared.live for tool in tools):
            return True
        return "://" in server and declared.is_live_host(*address(server))

    def look_out_for(variables: Mapping[str, str]) -> None:
        with session.pipeline.lock:
            session.pipeline.parts.scrubber.redactor.look_out_for(variables)

    recorded = [exchange for cassette in plan.known for exchange in cassette.trunk]
    board = Switchboard(session, recorded, is_live, look_out_for, recording=plan.recording)
    if not plan.recording and (problem := _unknown_name(declared, board.catalogue)):
        raise UsageError(problem)
    return board


def _unknown_name(declared: Declarations, catalogue: Catalogue) -> str | None:
    """A Python function that is given by its bare name would be taken for an MCP tool, and really run."""
    known = catalogue.names()
    for name, option in declared.bare_names.items():
        if name not in known:
            tools = listed(sorted(one for one in known if "/" not in one and one not in _NO_TOOLS), 20)
            there = f' The MCP servers have: {tools}. Write "mcp:{clip(name)}" for one that they do not list.'
            return (
                f"`{option}` holds {clip(repr(name))}, which names no tool. "
                f'Pass the function itself, "module:'
                f'function", a route such as "POST */refunds", or the name of an MCP '
                f"tool.{there if known else ''}"
            )
    return None


def close_servers(session: "Session", result: Result) -> None:
    session.mcp.close()
    is_whole = session.plan.recording and session.result is not None and result.error is None
    if is_whole and (problem := _unknown_name(session.plan.declared, session.mcp.catalogue)):
        session.pipeline.problem("unsupported", problem)


def note_servers(session: "Session") -> None:
    """A stdio server that the agent never ended would outlive it. Its client may wait for that for ever."""
    board = session.mcp
    if session.result is None:
        return
    _let_connections_close(board)
    with board.lock:
        for one in list(board.processes):
            session.note_left(_SERVER, one.server)
            del board.processes[one]
            one.close("still open when the agent returned")


def note_abandoned_servers(session: "Session") -> None:
    """For a command that has exited by itself. Its connections closed with it, ended or not."""
    _let_connections_close(session.mcp)
    with session.mcp.lock:
        for server in session.mcp.abandoned:
            session.note_left(_SERVER, server)


def _let_connections_close(board: Switchboard) -> None:
    until = real.monotonic() + _TIME_TO_LEAVE
    while board.processes and real.monotonic() < until:
        real.sleep(0.005)
