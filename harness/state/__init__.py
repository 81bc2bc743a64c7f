"""Watched state: snapshots, who changed what, and revert."""
