"""What all binaries share: flags made from the settings, help, logging and errors."""

import atexit
import dataclasses
import functools
import gc
import io
import logging
import sys
import textwrap
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from analysis.settings import NAMES, Settings
from analysis.sweeps.grid import warn_of_idle_flags
from binaries.common import flag_files
from tff_wide import fields, machine
from tff_wide.errors import DivergedError, UserError

_USAGE, _FAILED, _INTERRUPTED = 2, 1, 130

Define = Callable[[flags.FlagValues], None]
Main = Callable[[Sequence[str] | None], None]


def binary(name: str, *defines: Define) -> Callable[[Callable[[flags.FlagValues], None]], Main]:
    """Makes `work(flags)` a binary with these groups of flags. Its docstring is the help."""

    def decorate(work: Callable[[flags.FlagValues], None]) -> Main:
        def main(arguments: Sequence[str] | None = None) -> None:
            escape_what_cannot_be_printed()
            gc.set_threshold(machine.OBJECTS_PER_COLLECTION)
            atexit.register(gc.freeze)  # or Python ends with a slow search of TensorFlow's objects
            values = flags.FlagValues()
            flags.DEFINE_string("output_dir", f"runs/{name}", "Where the results go.", values)
            for define in defines:
                define(values)
            given = list(sys.argv[1:] if arguments is None else arguments)
            if {"--help", "-h", "--helpfull", "--helpshort"} & set(given):
                print(_help(name, work.__doc__ or "", values))
                return
            app.run(
                lambda _: _guarded(functools.partial(_parse_and_run, work, values, given)), [name]
            )

        return main

    return decorate


def escape_what_cannot_be_printed() -> None:
    """Keeps η and α from failing on a terminal that is not UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def settings_flags(values: flags.FlagValues) -> None:
    """One flag for each setting. `Settings` itself converts and checks their text."""
    for field in dataclasses.fields(Settings):
        text, choices = field.metadata["help"], field.metadata["choices"]
        text += f" One of {', '.join(choices)}." if choices else ""
        if fields.value_type(field) is bool:
            flags.DEFINE_bool(field.name, field.default, text, values)
        else:
            default = None if field.default in (None, ()) else str(field.default)
            flags.DEFINE_string(field.name, default, text, values)


def dry_run_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "dry_run", False, "List parameters, memory and a rough time; run nothing.", values
    )


def given_settings(values: flags.FlagValues) -> dict[str, Any]:
    """The settings that the command line or its flag files name."""
    given = {name: values[name].value for name in NAMES if values[name].present}
    refuse_both_lengths(given)
    for field in dataclasses.fields(Settings):
        if field.name in ("dataset", "test_dataset"):
            remedy = "For a file for each client, give their folder or a quoted pattern, as in "
            remedy += f"--{field.name}='sites/*.csv'"
        elif fields.value_type(field) is tuple:
            remedy = "Join the items with commas"
        else:
            continue
        if (times := values[field.name].present) > 1:
            logging.getLogger("analysis").warning(
                "--%s is given %d times, and only the last is read: %s. %s.",
                *(field.name, times, given[field.name], remedy),
            )
    return given


def refuse_both_lengths(given: Collection[str]) -> None:
    """`Settings` cannot tell a default from the same value given, and the command line can."""
    if {"local_steps", "local_epochs"} <= set(given):
        raise UserError("--local_epochs and --local_steps both set a round's length. Give one.")


def run_settings(values: flags.FlagValues) -> Settings:
    """Returns the settings of one run, and warns of its idle flags."""
    given = given_settings(values)
    warn_of_idle_flags([settings := Settings(**given)], given)
    return settings


def output_dir(values: flags.FlagValues) -> Path:
    return fields.folder(values.output_dir)


def _parse_and_run(
    work: Callable[[flags.FlagValues], None], values: flags.FlagValues, arguments: list[str]
) -> None:
    if stray := values(["tff-wide", *flag_files.expanded(arguments)])[1:]:
        quote = (
            " Put a pattern in quotes: --dataset='sites/*.csv'." * Path(stray[0][:255]).is_file()
        )
        raise UserError(f"{stray[0]!r} is not a flag. Write flags as --name=value.{quote}")
    for package in ("analysis", "tasks", "tff_wide"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Notes()], False
        logger.setLevel(logging.INFO)
    logging.getLogger().setLevel(logging.ERROR)  # other libraries, through absl's handler
    logging.getLogger("absl").setLevel(logging.ERROR)
    work(values)


def _guarded(run: Callable[[], None]) -> int:
    try:
        run()
    except (UserError, flags.Error, OSError, MemoryError) as error:
        print(f"error: {str(error) or 'out of memory'}", file=sys.stderr)
        return _FAILED if isinstance(error, DivergedError | OSError | MemoryError) else _USAGE
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to resume.", file=sys.stderr)
        return _INTERRUPTED
    return 0


class _Notes(logging.Handler):
    """Prints each message once, above any progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        import tqdm

        message = ("warning: " if record.levelno > logging.INFO else "") + record.getMessage()
        if message not in self._said:
            self._said.add(message)
            tqdm.tqdm.write(message, file=sys.stderr)


def _help(name: str, description: str, values: flags.FlagValues) -> str:
    lines = [f"usage: tff-wide {name} [--flag=value ...] [--flagfile=FILE]", ""]
    lines += [textwrap.fill(" ".join(description.split()), 96), ""]
    for flag in (values[key] for key in values):
        default = "" if flag.default in (None, False, []) else f"={flag.default}"
        lead = f"  --{flag.name}{default}  ".ljust(32)
        lines.append(textwrap.fill(flag.help, 96, initial_indent=lead, subsequent_indent=" " * 32))
    return "\n".join(lines)
