"""Loads a user's own parts as their files stand now, and tells an edit. Needs no TensorFlow."""

import bisect
import contextlib
import dis
import hashlib
import importlib
import inspect
import os
import pkgutil
import random
import re
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import psutil
from google.protobuf import message, text_format  # type: ignore[import-untyped]

from tff_wide import machine
from tff_wide.errors import UserError
from tff_wide.fields import InMemory

USE_TENSORFLOW = "Set KERAS_BACKEND=tensorflow before keras is imported."
_OUR_PACKAGES = ("tff_wide", "tasks", "analysis", "binaries")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_DEFINING = ("__init__", "__post_init__", "__call__")
_PADDING = ("NOP", "PUSH_NULL", "EXTENDED_ARG")  # these vary with a function's layout

_folders: list[str] = []  # that the last load appended to sys.path
_sources: dict[Path, bytes] = {}  # of the user's modules, as they were imported


def load(reference: str, flag: str) -> Any:
    """Returns what `package.module:name` or `path.py:name` names, or what an `InMemory` holds.

    A file under the current folder comes first, and shadows no installed package. It runs anew at
    each load. The user's other modules are imported afresh once any of them was edited.

    Args:
        reference: The module or the file, a colon, and the name.
        flag: The setting that gave `reference`, without dashes, for messages.

    Raises:
        UserError: If the module is missing or fails, or has no such name.
    """
    if isinstance(reference, InMemory):
        return reference.value
    module, _, name = reference.rpartition(":")
    if not (module and name):
        raise UserError(f"--{flag} must be package.module:function, not {reference!r}.")
    machine.set_tensorflow_defaults()
    with calling(reference, flag, "could not be loaded"):
        path = Path(module if module.endswith(".py") else module.replace(".", "/") + ".py")
        in_package = "." in module and path.with_name("__init__.py").is_file()
        is_file = module.endswith(".py") or (path.is_file() and not in_package)
        folders = [os.getcwd(), os.path.abspath(path.parent)] if is_file else [os.getcwd()]
        _search(folders)
        _forget_if_edited(_users_modules(folders, module))
        while True:
            part = _from_file(path, name) if is_file else _from_package(module, name, path)
            if not _forget_if_edited(_users_modules(folders, module), just_imported=True):
                return part


def load_function(reference: str, flag: str) -> Callable[..., Any]:
    """Does as `load`, and refuses what cannot be called."""
    function = load(reference, flag)
    if not callable(function):
        raise UserError(f"--{flag}={reference} is a {type(function).__name__}, not a function.")
    return function


@contextlib.contextmanager
def calling(reference: str, flag: str, outcome: str = "failed") -> Iterator[None]:
    """Turns what the user's code raises into a `UserError` that names the flag and the part."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.walk_tb(error.__traceback__)
        places = [
            f" (line {line} of {Path(frame.f_code.co_filename).name})"
            for frame, line in frames
            if not _is_library(frame.f_globals.get("__name__", ""))
        ]
        text = f"--{flag}={reference} {outcome}: {in_words(error)}{''.join(places[-1:])}"
        raise UserError(text, "own_part") from error


def in_words(error: BaseException) -> str:
    """Returns an error's kind and message, without the terminal's codes that Keras puts in."""
    modules = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__)]
    words = re.sub(r"\x1b\[\d+m", "", f"{type(error).__name__}: {error}")
    if type(error).__name__ == "OperatorNotAllowedInGraphError":
        return "Python's if, and, or and for cannot take a tensor here. Use tf.where and its kin"
    if isinstance(error, ImportError) and "keras.src.backend" in modules:
        return f"{words}. Keras is set to another back end. {USE_TENSORFLOW}"
    return words


def source_hash(reference: str, flag: str) -> str:
    """Returns a SHA-256 of a part's code as it was loaded, and of the values that it holds.

    It follows the user's functions, classes and constants that the part uses, and takes a library's
    by name. Comments, layout and file names do not count. Python's minor version does.
    """
    part = load(reference, flag)
    with calling(reference, flag, "could not be loaded"):
        installed_code = getattr(part, "__code__", None)  # counts even if it is in a library
        return _digest([part, installed_code], {})


def _from_file(path: Path, name: str) -> Any:
    names = runpy.run_path(os.path.abspath(path), run_name=f"tff_wide_user_{path.stem}")
    if name not in names:
        raise AttributeError(f"{path} has no {name!r}")
    return names[name]


def _from_package(module: str, name: str, path: Path) -> Any:
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except ModuleNotFoundError as error:
        if path.is_file() and f"{module}.".startswith(f"{error.name}."):
            raise ImportError(
                f"an installed package hides your {module.partition('.')[0]!r}. Rename yours, "
                f"or give the file as {path}:function."
            ) from error
        raise


def _search(folders: list[str]) -> None:
    """Puts `folders` last on the path, and forgets those of the load before with their modules."""
    for left in set(_folders) - set(folders):
        for name, path in _users_modules([left]).items():
            top = Path(left, name.partition(".")[0])
            if top in (path.with_suffix(""), *path.parents):
                del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry not in _folders]
    _folders[:] = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path.extend(_folders)
    importlib.invalidate_caches()


def _forget_if_edited(modules: dict[str, Path], just_imported: bool = False) -> bool:
    """Drops all of these modules if any differs from its file. Returns whether it did."""
    edited = False
    for name, path in modules.items():
        source = path.read_bytes() if path.is_file() else b""
        if path in _sources:
            stale = source != _sources[path] and not just_imported
        elif just_imported:  # a .pyc misses an edit of the same size in the same second
            loader = SourceFileLoader(name, str(path))
            stale = loader.get_code(name) != compile(source, path, "exec", dont_inherit=True)
        else:  # it was imported at some time since the process began
            stale = path.is_file() and path.stat().st_ctime > psutil.Process().create_time()
        _sources[path] = source
        if stale:
            edited = True
            with contextlib.suppress(OSError):
                os.remove(importlib.util.cache_from_source(str(path)))
    for name in modules if edited else ():
        del sys.modules[name]
    return edited


def _users_modules(folders: list[str], named: str = "") -> dict[str, Path]:
    """The files of the user's imported modules: under `folders`, or in the package of `named`."""
    places, modules = tuple(os.path.join(folder, "") for folder in folders), {}
    for name, module in list(sys.modules.items()):
        file, package = str(getattr(module, "__dict__", {}).get("__file__")), name.partition(".")[0]
        nearby = file.startswith(places) or package == named.partition(".")[0]
        if nearby and file.endswith(".py") and not (name.startswith("__") or _is_library(name)):
            modules[name] = Path(file)
    return modules


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = str(getattr(sys.modules.get(module, sys.modules.get(package)), "__file__", ""))
    installed = file.startswith(_STANDARD_LIBRARY) or re.search("(site|dist)-packages", file)
    known = package in (*_OUR_PACKAGES, *sys.builtin_module_names)
    return known or (package != "__main__" and bool(installed))


def _digest(value: Any, seen: dict[int, tuple[object, str]]) -> str:
    """Hashes any value. `seen` keeps each visited object alive, so that its id stays its own."""
    if value is None or value is ... or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if id(value) not in seen:
        seen[id(value)] = value, "itself"
        if isinstance(value, bytes):
            content = value
        elif isinstance(value, set | frozenset):
            content = repr(sorted(_digest(item, seen) for item in value)).encode()
        else:
            content = repr([_digest(item, seen) for item in _contents(value)]).encode()
        seen[id(value)] = value, hashlib.sha256(content).hexdigest()
    return seen[id(value)][1]


def _contents(value: Any) -> Sequence[object]:
    """The values that make up a value."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState):
        return [value.__name__]  # such as np.random.normal, whose state is the process's
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return [type(value)]  # each draw changes it
    if isinstance(value, CodeType):
        return [value.co_varnames[: value.co_argcount], *_instructions(value)]
    if isinstance(value, FunctionType):
        return _function_contents(value)
    if isinstance(value, type):
        if _is_library(value.__module__) and "<locals>" not in value.__qualname__:
            return [value.__name__]
        members = {n: v for n, v in vars(value).items() if not n.startswith(("__", "_abc_"))}
        members |= {n: v for n, v in vars(value).items() if n in _DEFINING}
        return [value.__bases__, sorted(members.items())]
    for wrapped in ("python_function", "fget", "__wrapped__"):  # tf.function, property, cache
        if inspect.getattr_static(value, wrapped, None) is not None:
            return [getattr(value, wrapped)]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, np.ndarray) or hasattr(value, "numpy") or hasattr(value, "to_numpy"):
        array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        return [array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()]
    if isinstance(value, message.Message):  # a TFF computation, whose functions are numbered
        return sorted(re.sub(r"_\d+", "", text_format.MessageToString(value)).splitlines())
    if hasattr(value, "get_config"):  # Keras numbers its objects' names, and caches in private
        if getattr(value, "built", False):
            return [type(value), value.get_weights()]
        options = {
            name: held
            for name, held in vars(value).items()
            if name != "name" and (name[0] != "_" or type(held) in (int, float, np.ndarray))
        }
        return [type(value), options, vars(value).get("_fn_kwargs")]
    try:
        state = value.__reduce_ex__(4)
    except Exception:  # such as a lock or an open file
        return [type(value)]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in state)]


def _function_contents(function: FunctionType) -> list[object]:
    """A function's code, its defaults, and what it reads from outside itself."""
    outside = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            outside[name] = cell.cell_contents
    defaults = [function.__defaults__, function.__kwdefaults__ or None]
    if _is_library(function.__globals__.get("__name__", "")):
        return [function.__name__, *([defaults, outside] if outside else [])]
    codes = [function.__code__]
    for code in codes:
        codes.extend(inner for inner in code.co_consts if isinstance(inner, CodeType))
    steps = [step for code in codes for step in _instructions(code)]
    for index, (operation, name) in enumerate(steps):
        if operation == "LOAD_GLOBAL" and name in function.__globals__:
            outside[name] = function.__globals__[name]
        elif operation == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                (_, level), (_, members) = steps[index - 2 : index]
                outside[name] = __import__(name, function.__globals__, None, members, level)
    for name in set().union(*map(_written, codes)) & outside.keys():
        if not isinstance(outside[name], ModuleType):
            del outside[name]
    names = sorted({name for code in codes for name in code.co_names})
    modules = [value for value in outside.values() if isinstance(value, ModuleType)]
    for module in modules:
        used = {} if _is_library(module.__name__) else vars(module)
        for name in filter(used.__contains__, names):
            outside[f"{module.__name__}.{name}"] = used[name]
            if isinstance(used[name], ModuleType) and used[name] not in modules:
                modules.append(used[name])
    return [function.__code__, defaults, outside]


def _written(code: CodeType) -> set[str]:
    """The outer names that some code assigns or adds to, as a log or a cache. They are state."""
    steps = [(s, s.positions and s.positions[::2]) for s in dis.get_instructions(code)]
    adding = ("append", "setdefault")
    starts = {
        start for s, start in steps if s.opname == "STORE_SUBSCR" or s.argrepr.endswith(adding)
    }
    return {
        step.argval
        for step, start in steps
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
        or (step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and start in starts)
    }


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Each operation of some code with its argument, free of line numbers and offsets."""
    kept = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    offsets, steps = [step.offset for step in kept], []
    for step in kept:
        argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if step.opcode in dis.haslocal:
            argument = step.arg
        elif step.opcode in dis.hasjrel:
            argument = bisect.bisect_left(offsets, step.argval)
        steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    return steps
