"""What is kept of an output or an event that is too deep or too large to store whole."""

import pytest

from harness.core import limits
from harness.core.errors import CheckFailed, FileError, Inconclusive
from harness.store import journals
from tests.test_limits import SMALL, Link, doubled, echo, text_of, wrapped


@pytest.mark.parametrize(("wrap", "depth"), [(lambda one: [one], 101), (Link, 80)], ids=["list", "object"])
def test_an_output_past_the_limit_keeps_the_rest_and_never_passes_as_equal(tape, wrap, depth):
    def saying(answer):
        return lambda: {"answer": echo("") + answer, "trace": wrapped(wrap, depth)}

    tape.record(saying("yes"), reads=[echo])
    with pytest.raises(CheckFailed, match="differs from the stored one"):
        tape.replay(saying("no"), reads=[echo]).expect.clean()
    with pytest.raises(Inconclusive, match="too deep or too large"):
        tape.replay(saying("yes"), reads=[echo]).expect.clean()


def test_too_large_an_output_never_passes_as_equal(tape, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 1000)
    with pytest.raises(Inconclusive, match="too deep or too large"):
        tape.record(lambda: [echo(1), doubled(60)], reads=[echo]).expect.clean()


@pytest.mark.parametrize(
    "agent",
    [lambda: len(echo("x" * SMALL)), lambda: len(text_of(SMALL)), lambda: echo("x") * SMALL],
    ids=["request", "reply", "output"],
)
def test_the_journal_goes_on_after_a_line_that_is_too_long(tape, tmp_path, monkeypatch, agent):
    monkeypatch.setattr(limits, "LINE", SMALL)
    with pytest.raises(FileError, match="the limit for one line"):
        tape.record(agent, effects=[echo, text_of])
    [journal] = map(journals.load, tmp_path.glob(".harness/runs/*"))
    assert journal.ended and len(journal.entries) == 1
    assert [one.kind for one in journal.problems] == ["storage"]
