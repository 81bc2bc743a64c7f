"""Cassette and journal files."""
