"""What all binaries share: flags made from the settings, help, logging and errors."""

import atexit
import dataclasses
import gc
import io
import logging
import os
import re
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from analysis.settings import Settings
from analysis.sweeps.grid import DEFAULTS, warn_of_idle_flags
from tff_wide import fields, machine
from tff_wide.errors import DivergedError, UserError

_USAGE, _FAILED, _INTERRUPTED = 2, 1, 130
# Lists that add up when they are given several times, as the answers to several questions are.
_ADDING = {f"{kind}_columns" for kind in ("ignore", "keep", "categorical", "date")}
_ADDING |= {"missing_values", "probes"}
# In the help, by the first flag under each.
_HEADINGS = {
    "model": "The model:",
    "loss": "A client's steps:",
    "algorithm": "The algorithm:",
    "learning_rate": "Rates and rounds:",
    "personalize": "Personal models:",
    "epsilon": "Privacy:",
    "threads": "How it is computed:",
    "dataset": "Reading the data:",
    "train_per_class": "Held-out rows, scaling and the split:",
    "probes": "Probes:",
}

Define = Callable[[flags.FlagValues], None]
Work = Callable[[flags.FlagValues], None]
Main = Callable[[Sequence[str] | None], None]


def binary(name: str, *defines: Define, has_folder: bool = True) -> Callable[[Work], Main]:
    """Makes `work(flags)` a binary with these groups of flags. Its docstring is the help."""

    def decorate(work: Work) -> Main:
        def main(arguments: Sequence[str] | None = None) -> None:
            escape_what_cannot_be_printed()
            gc.set_threshold(machine.OBJECTS_PER_COLLECTION)
            atexit.register(gc.freeze)  # or Python ends with a slow search of TensorFlow's objects
            values = flags.FlagValues()
            if has_folder:
                flags.DEFINE_string("output_dir", f"runs/{name}", "Where the results go.", values)
            for define in defines:
                define(values)
            given = list(sys.argv[1:] if arguments is None else arguments)
            if {"--help", "-h", "--helpfull", "--helpshort"} & set(given):
                sys.stdout.write(_help(name, work.__doc__ or "", values))  # at once, for `| head`
                return
            app.run(lambda _: _exit_status(work, values, given), [name])

        return main

    return decorate


def escape_what_cannot_be_printed() -> None:
    """Keeps η and α from failing on a terminal that is not UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def settings_flags(values: flags.FlagValues, names: Collection[str] = DEFAULTS) -> None:
    """One flag for each setting. `Settings` itself converts and checks their text."""
    for field in (field for field in dataclasses.fields(Settings) if field.name in names):
        text, choices = field.metadata["help"], field.metadata["choices"]
        if choices:
            own = ", or your own as file.py:name or module:name" * field.metadata["objects"]
            text += f" One of {', '.join(choices)}{own}."
        if fields.value_type(field) is bool:
            flags.DEFINE_bool(field.name, field.default, text, values)
        elif field.name in _ADDING:
            flags.DEFINE_multi_string(field.name, None, text, values)
        else:
            default = None if field.default in (None, ()) else str(field.default)
            flags.DEFINE_string(field.name, default, text, values)


def dry_run_flag(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("dry_run", False, "Only list parameters, memory and a rough time.", values)


def given_settings(values: flags.FlagValues) -> dict[str, Any]:
    """The settings that the command line or its flag files name."""
    given = {name: values[name].value for name in DEFAULTS if values[name].present}
    refuse_both_lengths(given)
    for name in given.keys() & _ADDING:
        given[name] = ",".join(given[name])
    for name in (name for name in given.keys() - _ADDING if values[name].present > 1):
        if name.endswith("dataset") or name == "label_column" or isinstance(DEFAULTS[name], tuple):
            remedy = f"Give the files' folder or a quoted pattern, as in --{name}='sites/*.csv'"
            remedy = remedy if name.endswith("dataset") else "Join the items with commas"
            raise UserError(f"--{name} is given several times. {remedy}.")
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


def with_flag_files(arguments: Iterable[str], within: tuple[Path, ...] = ()) -> Iterator[str]:
    """Puts each --flagfile's lines in its place. absl would read them in the locale's encoding."""
    for argument in (remaining := iter(arguments)):
        flag, equals, name = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path((name if equals else next(remaining, "")).strip()).expanduser().absolute()
        if not path.exists():
            raise UserError(f"--flagfile={path} does not exist.")
        if {"\0", "\ufffd"} & set(text := path.read_text("utf-8-sig", "replace")):
            raise UserError(f"--flagfile={path} is not UTF-8 text. Save it as UTF-8.")
        lines = [line for line in map(str.strip, text.split("\n")) if line]
        if path not in within:  # a file inside itself is skipped
            flags_ = (line for line in lines if not line.startswith(("#", "//")))
            yield from with_flag_files(flags_, (*within, path))


def _exit_status(work: Work, values: flags.FlagValues, arguments: list[str]) -> int:
    """Parses the flags and does the work. What a user can mend is printed without a traceback."""
    for package in ("analysis", "tasks", "tff_wide"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Notes()], False
        logger.setLevel(logging.INFO)
    logging.getLogger().setLevel(logging.ERROR)  # other libraries, through absl's handler
    logging.getLogger("absl").setLevel(logging.ERROR)
    try:
        if stray := values(["tff-wide", *with_flag_files(arguments)])[1:]:
            hint = " Put a pattern in quotes: --dataset='sites/*.csv'." * os.path.isfile(stray[0])
            raise UserError(f"{stray[0]!r} is not a flag. Write flags as --name=value.{hint}")
        work(values)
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
    has_all = DEFAULTS.keys() <= set(values)
    for flag in (values[key] for key in values):
        lines += ["", _HEADINGS[flag.name]] if has_all and flag.name in _HEADINGS else []
        default = "" if flag.default in (None, False, []) else f"={flag.default}"
        lead = f"  --{flag.name}{default}  ".ljust(32)
        text = re.sub(r"\.?;\s+repeat this option.*", ". It may be repeated.", flag.help)
        lines.append(textwrap.fill(text, 96, initial_indent=lead, subsequent_indent=" " * 32))
    return "\n".join([*lines, ""])
