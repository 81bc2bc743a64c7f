"""Drives an agent, in this process or as a command, and sees that it ends."""
