"""The walk of the heap, which takes its objects in batches."""

from harness.taps.functions import heap


def test_no_object_is_lost_or_repeated_between_batches():
    class Numbered(list):
        pass

    objects = [Numbered([number]) for number in range(10_000)]
    groups = [group for cls, group in heap.objects_by_type() if cls is Numbered]
    assert len(groups) > 1
    assert sorted(item for group in groups for item in group) == objects
