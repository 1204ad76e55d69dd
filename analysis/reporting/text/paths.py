"""Keeps the folders of the user's machine out of a page that is sent to others."""

import os
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from analysis.results.group import Section


class FileNames:
    """The paths that some runs were given, each with the file's name that stands for it."""

    def __init__(self, root: Path, sections: Sequence[Section]) -> None:
        settings = [run.settings for s in sections for run in (*s.stored, *s.beside)]
        given = {text for values in settings for text in values.values() if isinstance(text, str)}
        folders = {str(root), str(root.resolve()), *(str(s.path.resolve()) for s in sections)}
        for study in filter(None, (section.study for section in sections)):
            given |= {flag.rpartition("=")[2] for flag in (*study.flags, *study.grid)}
            folders.add(study.output_dir)
        paths = {*given, *(item for text in given for item in text.split(","))}
        paths |= set(filter(os.path.isabs, folders))
        # A name with no ending is no path, unless it is on this machine: TFDS has name/config.
        paths = {p for p in paths if os.path.isabs(p) or "." in p or os.path.exists(p)}
        self._names = {p: Path(p).name for p in paths if os.path.dirname(p) and Path(p).name}
        self._names |= {urllib.parse.quote(p, "+"): n for p, n in self._names.items()}  # of cells
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def alone(self, value: object) -> object:
        """A value of the page, with the file's name in place of each path."""
        if not isinstance(value, str) or hasattr(value, "__html__"):
            return value
        return self._pattern.sub(lambda match: self._names[match[0]], value)
