"""What a failed check of the user's says, once pytest has rewritten its assertion."""

from harness.runner.user_checks import user_check
from tests.checks.tables.journals import PAY, clean, run


def bare(run):
    assert len(run.effects) == 0


def explained(run):
    assert len(run.effects) == 0, "It paid."


def test_a_check_shows_its_own_message_or_the_first_line_of_its_assertion():
    journal = run(clean(PAY), PAY)
    assert user_check(bare)(journal).message == "assert 1 == 0"
    assert user_check(explained)(journal).message == "It paid."
