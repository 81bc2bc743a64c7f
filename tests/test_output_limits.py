"""An output that is too deep or too large to store whole."""

import pytest

from harness.core import limits
from harness.core.errors import CheckFailed, Inconclusive
from tests.test_limits import Link, doubled, echo, wrapped


@pytest.mark.parametrize(("wrap", "depth"), [(lambda one: [one], 101), (Link, 80)], ids=["list", "object"])
def test_an_output_past_the_limit_keeps_the_rest_and_never_passes_as_equal(tape, wrap, depth):
    def saying(answer):
        return lambda: {"answer": echo("") + answer, "trace": wrapped(wrap, depth)}

    tape.record(saying("yes"), reads=[echo])
    with pytest.raises(CheckFailed, match="not the stored one"):
        tape.replay(saying("no"), reads=[echo]).expect.clean()
    with pytest.raises(Inconclusive, match="too deep or too large"):
        tape.replay(saying("yes"), reads=[echo]).expect.clean()


def test_too_large_an_output_never_passes_as_equal(tape, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 1000)
    with pytest.raises(Inconclusive, match="too deep or too large"):
        tape.record(lambda: [echo(1), doubled(60)], reads=[echo]).expect.clean()
