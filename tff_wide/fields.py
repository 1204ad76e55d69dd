"""Settings as frozen dataclass fields that carry their own help text and checks."""

import dataclasses
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypeVar

from tff_wide.errors import UserError

_LARGEST_INTEGER = 2**63 - 1

Stored = bool | int | float | str | list[str] | None  # a setting as JSON holds it
Part = TypeVar("Part", bound="Checked")


class InMemory(str):
    """A Python object given for a setting that is otherwise text. Its text only describes it."""

    value: object

    @classmethod
    def of(cls, value: object) -> "InMemory":
        labels = (getattr(value, attribute, None) for attribute in ("__name__", "title"))
        name = next((label for label in labels if isinstance(label, str)), type(value).__name__)
        held = cls(f"<{name.strip('<>')}>")
        held.value = value
        return held

    def emptied(self) -> "InMemory":
        """The same text without the object."""
        held = InMemory(self)
        held.value = None
        return held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemory) and self.value is other.value

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return id(self.value)


def stored(value: object) -> Stored:
    """A setting's value as config.json spells it."""
    if isinstance(value, tuple):
        return list(map(str, value))
    if isinstance(value, InMemory) or value == math.inf:
        return str(value)
    return typing.cast(Stored, value)


def folder(output_dir: object) -> Path:
    """The path that a user gave for results, with `~` for their home folder."""
    if not (isinstance(output_dir, str | os.PathLike) and os.fspath(output_dir)):
        raise UserError(f"--output_dir must name a folder, not {output_dir!r}.")
    return Path(os.path.expanduser(output_dir))


def setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] = (),
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    infinite: bool = False,
    objects: bool = False,
) -> Any:
    """Declares a setting. Its flag, its help and its range check all come from here.

    `infinite` lets a number be `inf`, and `objects` lets text be a Python object (`InMemory`).
    With both `choices` and `objects`, a user's own part may stand in place of a choice.
    """
    limits = {"choices": choices, "at_least": at_least, "above": above, "below": below}
    limits |= {"infinite": infinite, "objects": objects}
    return dataclasses.field(default=default, metadata={"help": help, **limits})


def value_type(field: dataclasses.Field) -> type:
    """One of bool, int, float, str and tuple (of strings)."""
    hint = field.type
    if isinstance(hint, types.UnionType):
        hint = typing.get_args(hint)[0]
    return typing.get_origin(hint) or hint


def checked(field: dataclasses.Field, value: Any) -> Any:
    """`value`, which may be command-line text, as the field's type and within its limits."""
    number, limits = converted(field, value), field.metadata
    if not isinstance(number, int | float) or number == math.inf:
        return number
    if limits["at_least"] is not None and number < limits["at_least"]:
        raise _refusal(field, f"at least {limits['at_least']}", value)
    if limits["above"] is not None and number <= limits["above"]:
        raise _refusal(field, f"above {limits['above']}", value)
    if limits["below"] is not None and number >= limits["below"]:
        raise _refusal(field, f"below {limits['below']}", value)
    if isinstance(number, int) and number > _LARGEST_INTEGER:
        raise _refusal(field, f"at most {_LARGEST_INTEGER}", value)
    return number


def converted(field: dataclasses.Field, value: Any) -> Any:
    """`value` as the field's type, and as one of its choices if it has any."""
    kind, limits = value_type(field), field.metadata
    text = value.strip().lower() if isinstance(value, str) else None
    if field.default is None and (value is None or (text == "none" and kind is not str)):
        return None
    if limits["infinite"] and _is_infinite(value):
        return math.inf
    no_part = limits["choices"] and isinstance(value, Collection | numbers.Number)
    is_text = isinstance(value, str | os.PathLike | None)
    if limits["objects"] and kind is str and not (is_text or no_part):
        return InMemory.of(value)
    if limits["objects"] and kind is tuple and callable(value):
        value = [value]
    if field.type == int | str and text:
        return int(text) if re.fullmatch("0|-?[1-9][0-9]{0,17}", text) else value  # 007 stays text
    try:
        result = _convert(kind, value)
    except (TypeError, ValueError, KeyError, OverflowError):
        kinds = {int: "a whole number", float: "a finite number", bool: "true or false"}
        kinds |= {tuple: "a list, or text with commas"}
        raise _refusal(field, kinds.get(kind, "text"), value) from None
    items = result if kind is tuple else [result]
    chosen = {item for item in items if not (limits["objects"] and is_own(item))}
    if limits["choices"] and not chosen <= set(limits["choices"]):
        own = ", or your own as file.py:name" * limits["objects"]
        raise _refusal(field, f"one of {', '.join(limits['choices'])}{own}", value)
    return result


def is_own(value: object) -> bool:
    """Whether a part's setting is the user's code: `module:name`, `file.py:name` or an object."""
    return isinstance(value, str) and re.fullmatch(r"<.*>|.+:[\w.]+", value, re.DOTALL) is not None


def _refusal(field: dataclasses.Field, expected: str, value: object) -> UserError:
    return UserError(f"--{field.name} must be {expected}, not {value!r}.")


def count(name: str, value: Any) -> int:
    """An argument such as `seeds` as a whole number of at least 1."""
    field = setting(1, "", at_least=1)
    field.name, field.type = name, int
    return int(checked(field, value))


def _is_infinite(value: object) -> bool:
    scalar = isinstance(value, str | numbers.Real)
    return scalar and str(value).strip().lower() in ("inf", "infinity")


def _convert(kind: type, value: Any) -> Any:
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
    if kind is tuple:
        return _texts(value)
    if kind is str:
        text = value if isinstance(value, InMemory) else os.fsdecode(value)
        if "\0" in text:  # no path can hold it
            raise ValueError(value)
        return text
    if value is True or isinstance(value, complex):
        raise TypeError(value)
    number = kind(value)
    rounded = kind is int and not isinstance(value, str | bytes) and number != value
    if rounded or not math.isfinite(number):
        raise ValueError(value)
    return number


def _texts(value: Any) -> tuple[str, ...]:
    if isinstance(value, bytes | Mapping):  # their items are not what they say
        raise TypeError(value)
    items = value.split(",") if isinstance(value, str) else list(value)
    if isinstance(value, Set) and all(isinstance(item, str) for item in items):
        items.sort()  # or the order would change from one process to the next
    return tuple(filter(None, map(_text, items)))


def _text(item: object) -> str:
    if isinstance(item, InMemory):
        return item
    return InMemory.of(item) if callable(item) else str(item).strip()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checked:
    """A group of settings that converts and checks every field when it is built."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))

    def part(self, kind: type[Part]) -> Part:
        """The settings of one of this class's bases, alone. Equal parts make one cache key."""
        return kind(**{name: getattr(self, name) for name in names(kind)})


def names(*kinds: type[Checked]) -> tuple[str, ...]:
    """The settings that these classes have."""
    return tuple(field.name for kind in kinds for field in dataclasses.fields(kind))
