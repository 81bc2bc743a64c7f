import pytest

from tests.faults import till


class Till:
    def __init__(self, tape, server):
        self.tape, self.server, self.url = tape, server, server.url
        tape.record(till.agent(self.url), **till.OPTIONS)
        server.seen.clear()
        till.RAN.clear()

    def run(self, *faults, use=till.tell_the_model, agent=None, **options):
        return self.tape.replay(
            agent or till.agent(self.url, use), **{**till.OPTIONS, **options}, faults=faults
        )


@pytest.fixture
def shop(tape, serve):
    """The till's clean run, recorded."""
    return Till(tape, serve(till.model))
