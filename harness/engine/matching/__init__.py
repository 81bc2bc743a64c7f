"""Decides which recorded exchange a request is, and explains a miss."""
