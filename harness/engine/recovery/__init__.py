"""Strikes calls with faults, and answers what the agent does next."""
