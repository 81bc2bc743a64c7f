"""A miss points at a tool that did not run only if the agent had called that tool."""

import pytest

from tests.discovery import shop

HINT = "refund did not run, so whatever that keeps in memory is missing"


@pytest.fixture
def url(serve, tape, tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    url = serve(shop.model).url
    tape.record(lambda: shop.ask(url))
    return url


@pytest.mark.parametrize(("changed", "is_hinted"), [("get_order", False), ("refund", True)])
def test_the_hint_needs_an_earlier_call_of_the_tool(tape, url, changed, is_hinted):
    def dispatch(name, arguments):
        result = shop.by_name(name, arguments)
        return "something else" if name == changed else result

    assert (HINT in tape.miss(lambda: shop.ask(url, dispatch))) == is_hinted
