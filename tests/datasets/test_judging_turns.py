"""A grader of the user's own, between the turns of a conversation."""

import pytest

import harness
from harness.core.events import Graded
from harness.store import journals
from tests.datasets.test_judges import PRICES, client_of


@pytest.fixture
def talk(tmp_path, model):
    ask = client_of(model)

    def talk(question="grade", faults=(), **options):
        with harness.Replay(tmp_path / "c.jsonl", prices=PRICES, **options) as replay:
            with replay.conversation(faults=faults) as chat:
                for word in ("ant", "bee"):
                    turn = chat.turn(lambda word=word: ask(word))
                    if turn.faulted:
                        break
                    with replay.judging():
                        assert ask(f"{question} {turn.output}") == f"{question} {word}".upper()
                    turn.expect.calls_under(2)
            return chat.run

    return talk


def test_it_is_replayed_and_counted_apart(talk, model, tmp_path):
    recorded, replayed = talk(record="missing"), talk()
    assert len(model.seen) == 4
    assert (len(recorded.exchanges), len(replayed.exchanges)) == (2, 2)
    files = [journals.load(path) for path in tmp_path.rglob("runs/*.jsonl")]
    grades = [[event.grade for event in file.events if isinstance(event, Graded)] for file in files]
    assert list(filter(None, grades)) == [["pass", "pass"]] * 2


def test_a_new_question_is_a_miss_and_pays_for_the_judge_alone(talk, model):
    talk(record="missing")
    with pytest.raises(harness.Mismatch, match="judge"):
        talk("rate")
    assert len(model.seen) == 4
    talk("rate", record="missing")
    talk("rate")
    assert len(model.seen) == 6


def test_it_is_never_faulted(talk, model):
    talk(record="missing")
    run = talk(faults=["status:500@model#2"])
    assert run.output == ["ANT", None] and len(model.seen) == 4


def test_it_is_refused_inside_a_turn(tmp_path):
    replay = harness.Replay(tmp_path / "c.jsonl", record="all")
    with pytest.raises(harness.UsageError, match="not inside the agent"), replay.conversation() as chat:
        chat.turn(replay.judging)
