"""Runs the `harness` command for `python -m harness`."""

from harness.cli import main

main()
