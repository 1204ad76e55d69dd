"""`--flagfile`, read as UTF-8 on every platform."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tff_wide.errors import UserError


def expanded(arguments: Iterable[str], within: tuple[Path, ...] = ()) -> Iterator[str]:
    """The arguments, with each flag file's lines in its place. A file inside itself is skipped."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, name = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path((name if equals else next(remaining, "")).strip()).expanduser()
        if path.absolute() not in within:
            yield from expanded(_lines(path), (*within, path.absolute()))


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
        if "\0" in text:  # UTF-16 with no byte order mark
            raise UnicodeError
    except OSError as error:
        raise UserError(f"--flagfile={path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"--flagfile={path} is not UTF-8 text. Save it as UTF-8.") from None
    lines = map(str.strip, text.split("\n"))
    return [line for line in lines if line and not line.startswith(("#", "//"))]
