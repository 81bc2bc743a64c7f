"""Support for runs with faults.

`targets` aims faults at a cassette's exchanges, `answers` runs the user's `answers` functions, and
`branches` records what follows a fault.
"""
