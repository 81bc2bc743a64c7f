import pytest


@pytest.fixture(autouse=True)
def _scripted_model(pytestconfig, monkeypatch):
    """While recording, a scripted model answers in OpenAI's place. In replay, nothing listens."""
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    if pytestconfig.getoption("--harness-record") in (None, "none"):
        yield
        return
    from tests.frameworks.provider import scripted

    with scripted():
        yield
