"""A sweep plans crash scenarios for a `resume` that goes to the fixture, and for no other."""

import functools
from functools import partial

import pytest

from harness.pytest_plugin.resume_detection import passes_resume
from tests.runner import helpers

OPTIONS = {"resume": print}
agent = helpers.Agent()


def forward(runner, **options):
    return runner.run(print, **options)


def with_its_own_resume(replay, resume):
    return replay.run(lambda: agent.run(resume=resume))


def recursive(replay):
    return recursive(replay)


def wrapped(test):
    return functools.wraps(test)(lambda replay: test(replay))


class Real:
    def direct(self, replay):
        replay.run(print, resume=print)

    async def awaited(self, replay):
        await replay.arun(print, resume=print)

    def alias(self, replay):
        runner = replay
        runner.run(print, resume=print)

    def nested(self, replay):
        def go():
            return replay.run(print, resume=print)

        go()

    def helper_of_another_module(self, replay):
        helpers.run_durably(print, runner=replay)

    def method(self, replay):
        self.direct(replay)

    def forwarded(self, replay):
        forward(replay, resume=print)

    def local_mapping(self, replay):
        options = {"resume": print}
        replay.run(print, **options)

    def global_mapping(self, replay):
        replay.run(print, **OPTIONS)

    def partial_application(self, replay):
        partial(replay.run, resume=print)(print)

    def unindented_string(self, replay):
        replay.run(
            lambda: (
                """
text"""
            ),
            resume=print,
        )

    @wrapped
    def decorated(self, replay):
        replay.run(print, resume=print)


class NotReal:
    def agents_argument(self, replay):
        replay.run(lambda: agent.run("task", resume=False))

    def agents_constructor(self, replay):
        replay.run(helpers.Agent(resume=True).run)

    def agents_partial(self, replay):
        replay.run(partial(agent.run, resume=True))

    def agents_mapping(self, replay):
        replay.run(lambda: agent.run(**OPTIONS))

    def helpers_own_parameter(self, replay):
        with_its_own_resume(replay, resume=True)

    def the_word(self, replay):
        replay.run(lambda: agent.run("resume")).expect.found(["resume"])

    def recursion(self, replay):
        recursive(replay)


def examples(cls):
    return [pytest.param(cls, name, id=name) for name in vars(cls) if not name.startswith("_")]


@pytest.mark.parametrize(("cls", "name"), [*examples(Real), *examples(NotReal)])
def test_only_a_resume_that_reaches_the_fixture_counts(cls, name):
    assert passes_resume(getattr(cls, name), cls) == (cls is Real)


def test_a_function_with_no_source_plans_nothing():
    assert not passes_resume(eval("lambda replay: replay.run(print, resume=print)"))
