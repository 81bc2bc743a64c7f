"""Redaction, matching and the one pipeline that every exchange goes through."""
