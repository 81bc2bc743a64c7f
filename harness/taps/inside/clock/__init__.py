"""A run's clock, which skips ahead when all that the agent is doing is waiting.

The hooks turn the waits that they know into `Wait` objects. The clock's own thread watches those,
and jumps to the earliest deadline once `standstill` has shown that nothing else can happen first.
"""

from .hooks import install
from .outside import Outside, Quiet, RemoteOutside
from .run_clock import Clock

__all__ = ["Clock", "Outside", "Quiet", "RemoteOutside", "install"]
