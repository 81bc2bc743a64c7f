"""`verify_reads` runs the real reads, and nothing else."""

import sys
import uuid

import httpx
import pytest

import harness

MCP_SERVER = """
from pathlib import Path
from mcp.server.mcpserver import MCPServer

server, here = MCPServer("shop"), Path(__file__).parent
server.tool(name="stock")(lambda: (here / "stock").read_text())
server.tool(name="sell")(lambda: str((here / "sold").open("a").write("x")))
server.run()
"""


@pytest.mark.parametrize("declared", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_an_outdated_function_read_is_reported_and_can_be_renewed(project, declared, capsys):
    options = {} if declared else {"reads": ["get_order"]}
    project.run(declared, record="all", **options)
    project.run(declared, verify_reads=True, **options)
    assert "Verified 1 read." in capsys.readouterr().err

    (project.folder / "stock").write_text("intact")
    with pytest.raises(harness.CheckFailed, match=r"get_order.*\[-damaged-\]\{\+intact\+\}"):
        project.run(declared, verify_reads=True, **options)
    project.run(declared, verify_reads=True, update=True, **options)
    assert project.run(declared, **options).evidence == "stale"
    assert len(project.server.seen) == 3

    assert "intact" in project.run(declared, record="missing", **options).output
    assert project.effects == ["refund 1025"]


@pytest.mark.slow
def test_an_undeclared_tool_is_not_run(project, capsys):
    project.run(False, record="all")
    (project.folder / "stock").write_text("intact")
    project.run(False, verify_reads=True)
    assert "listed under `reads` are: get_order, refund." in capsys.readouterr().err
    assert project.effects == ["refund 1025"]


@pytest.fixture
def shop(serve):
    state = {"price": 1025, "balance": 5}

    def answer(seen):
        name = seen.path.strip("/")
        return {"value": state.get(name), "request": str(uuid.uuid4())}

    server = serve(answer)
    server.state = state
    return server


def test_http_reads_are_compared_apart_from_volatile_values_and_effects(tape, shop, capsys):
    def agent():
        with httpx.Client(base_url=shop.url, verify=False) as client:
            price = client.get("/price").json()["value"]
            client.post("/refunds", json={"cents": price})
            return client.get("/balance").json()["value"]

    options = {"volatile": "uuid", "allow_no_model": True}
    tape.record(agent, **options)
    shop.state["balance"] = 4
    assert tape.replay(agent, verify_reads=True, **options).output == 5
    assert "which did not really run" in capsys.readouterr().err

    shop.state["price"] = 102500
    with pytest.raises(harness.CheckFailed, match=r"1 recorded read[\s\S]*\[-1025-\]\{\+102500\+\}"):
        tape.replay(agent, verify_reads=True, **options)
    assert [seen.path for seen in shop.seen].count("/refunds") == 1


def test_a_read_that_has_begun_to_write_is_stopped(tape, shop):
    writes = []

    def price():
        for path in writes:
            httpx.post(shop.url + path, verify=False)
        return httpx.get(f"{shop.url}/price", verify=False).json()["value"]

    tape.record(price, reads=[price])
    tape.replay(price, reads=[price], verify_reads=True)
    writes.append("/refunds")
    with pytest.raises(harness.CheckFailed, match="may be an effect"):
        tape.replay(price, reads=[price], verify_reads=True)
    assert [seen.path for seen in shop.seen] == ["/price"] * 2  # The run ends at the refused call.


@pytest.mark.slow
def test_mcp_reads_are_verified(tape, tmp_path):
    import anyio
    from mcp import ClientSession, StdioServerParameters, stdio_client

    (tmp_path / "server.py").write_text(MCP_SERVER)
    (tmp_path / "stock").write_text("seven")

    async def talk():
        command = StdioServerParameters(command=sys.executable, args=[str(tmp_path / "server.py")])
        async with stdio_client(command) as streams, ClientSession(*streams) as session:
            await session.initialize()
            await session.call_tool("stock", {})
            await session.call_tool("sell", {})

    tape.record(lambda: anyio.run(talk), reads=["stock"])
    (tmp_path / "stock").write_text("six")
    with pytest.raises(harness.CheckFailed, match=r"\[-seven-\]\{\+six\+\}"):
        tape.replay(lambda: anyio.run(talk), reads=["stock"], verify_reads=True)
    assert (tmp_path / "sold").read_text() == "x"
