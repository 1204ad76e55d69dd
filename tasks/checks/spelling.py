"""Makes one name of those that differ only in spelling, as `St Mary` and `st_mary` do."""

import collections
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_SHORT = 2  # letters: in such a code the case may be the meaning, as in the genotypes Aa and aa


def plain(name: str) -> str:
    """A name without its case, accents, quotes, full stops after words, and joins of words."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.casefold()))
    text = text.strip("'\" ").rstrip(".")
    return re.sub(r"(?<=[^\W\d])[\s_.-]+(?=[^\W\d])|(?<=[^\W\d])[\s_]+(?=\d)", "", text) or name


def merged(names: Sequence[str], counts: np.ndarray) -> tuple[list[str], list[str]]:
    """Each of some names in its commonest spelling, and any codes that may be meant apart.

    Those are short names of which most come in several spellings, unless they make a yes and a no.
    """
    spellings = collections.defaultdict(list)
    for _, name in sorted(zip(-counts, names, strict=True)):
        spellings[plain(name)].append(name)
    short = [alike for key, alike in spellings.items() if len(alike) > 1 and len(key) <= _SHORT]
    if len(spellings) != 2 and 2 * len(short) > len(spellings):
        return list(names), short[0]
    return [spellings[plain(name)][0] for name in names], []
