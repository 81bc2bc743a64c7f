"""The server behind `racers`."""

from time import sleep

from tests.support.server import Answer


def slow_page(seen):
    """Answers /FORM/NUMBER/SECONDS with the number, after that long. A stream begins at once."""
    form, number, seconds = seen.path.split("/")[1:]
    if form == "stream":
        return Answer(stream=[b"wait ", float(seconds) / 2, b"for ", float(seconds) / 2, number.encode()])
    sleep(float(seconds))
    return number
