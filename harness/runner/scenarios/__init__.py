"""Runs with faults: aiming them, planning a sweep, and recording what follows one."""
