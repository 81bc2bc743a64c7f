"""Patterns and dataclasses whose work is put off behave like the standard ones."""

import copy
import dataclasses
import gc
import importlib
import inspect
import pickle
import pkgutil
import re

import pytest

import harness
from harness.core import lazy


@lazy.dataclass(frozen=True, slots=True)
class Slotted:
    name: str
    tags: tuple = dataclasses.field(default_factory=tuple)
    _: dataclasses.KW_ONLY
    note: str = dataclasses.field(default="", compare=False, repr=False)
    size: int = dataclasses.field(default=3, init=False)

    def __post_init__(self):
        if not self.name:
            raise ValueError("no name")


def test_a_dataclass_is_built_compared_and_shown_by_its_fields():
    value = Slotted("a", note="x")
    assert (value.tags, value.note, value.size) == ((), "x", 3)
    assert value == Slotted("a") != Slotted("b")
    assert hash(value) == hash(Slotted("a"))
    assert repr(value) == "Slotted(name='a', tags=(), size=3)"
    assert list(inspect.signature(Slotted).parameters) == ["name", "tags", "note"]
    with pytest.raises(ValueError, match="no name"):
        Slotted("")
    with pytest.raises(TypeError, match="positional"):
        Slotted("a", (), "x")


def test_a_dataclass_is_frozen_and_can_be_copied():
    value = Slotted("a", note="x")
    with pytest.raises(dataclasses.FrozenInstanceError):
        value.name = "b"
    with pytest.raises(dataclasses.FrozenInstanceError):
        del value.name
    for other in (copy.deepcopy(value), pickle.loads(pickle.dumps(value)), dataclasses.replace(value)):
        assert (other, other.note) == (value, "x")


@pytest.mark.parametrize("decorator", [lazy.dataclass, dataclasses.dataclass])
def test_a_dataclass_keeps_its_own_methods_and_can_be_extended(decorator):
    @lazy.dataclass(frozen=True)
    class Base:
        name: str

        def __repr__(self):
            return "own"

    @decorator(frozen=True)
    class Derived(Base):
        size: int = 1

    assert repr(Base("a")) == "own"
    assert Derived("a", 2) == Derived("a", 2) != Derived("a")


def test_a_method_that_was_kept_before_the_pattern_was_compiled_goes_on_working():
    pattern = lazy.lazy_regex(r"(?P<letter>a)", re.IGNORECASE)
    search = pattern.search
    assert [search("bA")[0], search("ca", 1)[0], pattern.sub("-", "bab")] == ["A", "a", "b-b"]
    assert pattern.groupindex == {"letter": 1}


@pytest.mark.slow
def test_every_pattern_compiles():
    for module in pkgutil.walk_packages(harness.__path__, "harness."):
        if module.name.split(".")[1] in ("core", "dialects", "engine", "checks", "store", "runner", "report"):
            importlib.import_module(module.name)
    kind = type(lazy.lazy_regex(""))
    flags = [pattern.flags for pattern in gc.get_objects() if type(pattern) is kind]
    assert len(flags) > 200


def test_a_dataclass_that_is_not_frozen_can_change_and_has_no_hash():
    @lazy.dataclass
    class Counter:
        count: int = 0

    counter = Counter()
    counter.count += 1
    assert counter == Counter(1)
    with pytest.raises(TypeError, match="unhashable"):
        hash(counter)


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}, {"kw_only": True}])
@pytest.mark.parametrize("has_eq", [True, False])
def test_a_dataclass_behaves_like_the_standard_one(options, has_eq):
    def describe(decorator):
        @decorator(eq=has_eq, **options)
        class Order:
            name: str
            size: int = 1
            tags: list = dataclasses.field(default_factory=list)
            notes: dict = dataclasses.field(default_factory=dict, init=False)
            shop: str = dataclasses.field(default="main", kw_only=True)

        first, second = Order(name="a"), Order(name="a")
        assert first.tags is not second.tags and first.notes is not second.notes
        parameters = [(p.name, p.kind, p.annotation) for p in inspect.signature(Order).parameters.values()]
        other = dataclasses.astuple(Order(name="b", size=2, tags=["x"], shop="other"))
        is_hashable = Order.__hash__ is not None
        return parameters, dataclasses.astuple(first), other, first == second, is_hashable

    assert describe(lazy.dataclass) == describe(dataclasses.dataclass)
