"""Support for runs with faults.

`targets` aims faults at a cassette's exchanges, `answers` runs the user's `answers` functions, `branches`
records what follows a fault, and `series` makes the extra runs that a scenario may need.
"""
