"""The registry remembers which declaration covers a call, and must notice whatever changes the answer."""

import pytest

from harness.core.exchange import FunctionRequest, HttpRequest
from harness.core.mcp import PREFIX, TOOL_CALL, McpRequest
from harness.core.tools import DiscoveredTool, Tool
from harness.engine.tool_registry import ToolRegistry

CALL = FunctionRequest("shop:find_order", {})


@pytest.mark.parametrize(
    "learn",
    [
        lambda registry: registry.add_alias("get_order", CALL.name),
        lambda registry: registry.add_discovered(DiscoveredTool("get_order", CALL.name, None), reruns=False),
        lambda registry: registry.note_rename("shop:get_order", CALL.name),
    ],
    ids=["alias", "discovery", "rename"],
)
def test_a_declaration_covers_a_call_once_its_other_name_is_known(learn):
    read = Tool("get_order", "read")
    registry = ToolRegistry([read])
    assert registry.declared("function", CALL) is None
    learn(registry)
    assert registry.declared("function", CALL) is read


def test_a_read_stops_covering_its_namesake_once_both_are_known():
    read = Tool("archive:find_order", "read")
    registry = ToolRegistry([read])
    assert registry.declared("function", CALL) is read
    registry.note_function_names([read.target, CALL.name])
    assert registry.declared("function", CALL) is None


def test_calls_that_resemble_a_declared_read_do_not_get_its_declaration():
    route, tool = Tool("POST /search?kind=order", "read"), Tool("find_order", "read")
    registry, url = ToolRegistry([route, tool]), "https://shop.example/search?kind="
    assert registry.declared("http", HttpRequest("POST", f"{url}order")) is route
    assert registry.declared("http", HttpRequest("PUT", f"{url}order")) is None
    assert registry.declared("http", HttpRequest("POST", f"{url}refund")) is None
    assert registry.declared("mcp", McpRequest(f"{PREFIX}find_order", {}, "shop", TOOL_CALL)) is tool
    assert registry.declared("mcp", McpRequest(f"{PREFIX}refund", {}, "shop", TOOL_CALL)) is None
