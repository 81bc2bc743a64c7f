"""Checks: a journal goes in and a verdict comes out."""
