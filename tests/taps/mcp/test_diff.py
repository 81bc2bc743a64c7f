from harness.report import traces
from harness.report.comparison import compare
from tests.taps.mcp.parts import mail, only


@only("http-auto")
def test_annotations_say_what_is_an_effect_in_a_cassette_and_a_journal_alike(office, mailed):
    run = mailed.replay(office.agent(mail))
    cassette, journal = (traces.load(path, {}) for path in (mailed.path, run.journal_path))
    assert [entry.target for entry in cassette.journal.effects] == ["send"]
    assert compare(cassette, journal).same
