"""Runs that the harness kills and starts again, or hands the same task twice."""
