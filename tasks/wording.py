"""Names, lists and counts, as the messages about data write them."""

import functools
import math
import re
import shlex
import unicodedata
from collections.abc import Sequence

_MOST_LISTED = 20


@functools.lru_cache(maxsize=100_000)
def key(name: str) -> str:
    """A column's name without the differences of case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def listed(items: Sequence[object]) -> str:
    """The items with commas between them, and without the middle of a long list."""
    half = _MOST_LISTED // 2
    shown = items if len(items) <= _MOST_LISTED else [*items[:half], "...", *items[-half:]]
    return ", ".join(map(str, shown))


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "2,000 classes"."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def flag(name: str, value: str) -> str:
    """As it is typed into a shell."""
    return shlex.quote(f"--{name}={value}")


def percent(share: float) -> str:
    """Such as "42%", with the digits that keep "0.3%" and "99.7%" from none and all."""
    rest = min(share, 1 - share)
    return f"{share:.{0 if rest >= 0.01 or not rest else math.ceil(-math.log10(rest)) - 2}%}"
