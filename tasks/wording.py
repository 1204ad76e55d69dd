"""Lists and counts, as the messages about data write them."""

from collections.abc import Sequence

_MOST_LISTED = 20


def listed(items: Sequence[object]) -> str:
    """The items with commas between them, and without the middle of a long list."""
    half = _MOST_LISTED // 2
    shown = items if len(items) <= _MOST_LISTED else [*items[:half], "...", *items[-half:]]
    return ", ".join(map(str, shown))


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "2,000 classes"."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"
