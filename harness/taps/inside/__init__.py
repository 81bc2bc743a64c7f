"""Hooks that live inside the agent's interpreter: the test's own, or a Python child's.

A child may run in another environment, so this package uses only the standard library of
Python 3.9 and relative imports within itself.
"""
