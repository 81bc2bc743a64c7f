"""What a new recording did to a cassette's size."""

from harness.core.text import count


def resized(size: int, before: int | None) -> str:
    return count(size, "exchange") + ("" if before in (None, size) else f" (it had {before})")
