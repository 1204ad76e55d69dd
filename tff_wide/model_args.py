"""Reads and spells `--model_args`, such as depth:3,dropout:0.1."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from tff_wide.errors import UserError


def parse(given: object) -> dict[str, Any]:
    """Returns the keyword arguments that the flag's text, or a dict, stands for."""
    if isinstance(given, Mapping):
        return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in given.items()}
    items = re.split(r",(?=\s*\w+\s*:)", str(given)) if given else []
    pairs = [item.partition(":")[::2] for item in items]
    values = {name.strip(): _literal(text.strip()) for name, text in pairs if text.strip()}
    if len(values) < len(items):
        raise UserError(f"--model_args must be like depth:3,dropout:0.1, not {given!r}.")
    return values


def spell(given: object) -> str | None:
    """Returns the one text that stands for these arguments, or None if there are none."""
    items = []
    for name, value in sorted(parse(given).items()):
        is_word = isinstance(value, str) and value.isidentifier() and _literal(value) == value
        items.append(f"{name}:{value if is_word else repr(value)}")
        if not str(name).isidentifier() or parse(items[-1]) != {name: value}:
            raise UserError(
                f"--model_args takes names with numbers, text or lists, not {name}:{value!r}."
            )
    return ",".join(items) or None


def _literal(text: str) -> object:
    """A number, truth value, None, list or quoted text, as Python reads it. All else is text."""
    try:
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError):
        return text
