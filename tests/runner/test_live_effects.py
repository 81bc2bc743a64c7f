"""A live effect is compared with its recording, apart from the values that differ by themselves."""

import uuid

import pytest

import harness


def save(request_id, cents):
    return "saved"


def test_a_new_id_passes_and_a_new_amount_fails(tape):
    tape.record(lambda: save(str(uuid.uuid4()), 1025), live=[save], effects=[save])
    assert tape.replay(lambda: save(str(uuid.uuid4()), 1025), live=[save], effects=[save]).output == "saved"
    with pytest.raises(harness.CheckFailed, match=r"did not apply .*save"):
        tape.replay(lambda: save(str(uuid.uuid4()), 102500), live=[save], effects=[save])
