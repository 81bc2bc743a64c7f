"""Forks and trials: runs that leave their recording for a live model."""
