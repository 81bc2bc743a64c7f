"""Finds secrets, and keeps them out of what is matched and stored."""
