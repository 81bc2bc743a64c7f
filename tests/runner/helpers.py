"""Helpers in a module of their own, for test_resume_detection.py."""


class Agent:
    def __init__(self, resume=False):
        self.resume = resume

    def run(self, task=None, resume=False):
        return task


def run_durably(task, runner):
    return runner.run(task, resume=task)
