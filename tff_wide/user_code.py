"""Finds a user's function by name, as its files stand now. Needs no TensorFlow."""

import importlib
import importlib.util
import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import psutil

from tff_wide import machine
from tff_wide.errors import UserError

USE_TENSORFLOW = "Set KERAS_BACKEND=tensorflow before keras is imported."
_NEVER_RELOADED = ("__main__", "tff_wide", "tasks", "analysis", "binaries")
_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def load_function(reference: str, flag: str) -> Callable[..., Any]:
    """The function that `package.module:function` or `path.py:function` names.

    A file under the current folder comes first, and shadows no installed package. If any of the
    user's modules was edited since this process imported it, all of them are imported afresh.

    Args:
        reference: The module or the file, a colon, and the function's name.
        flag: The setting that gave `reference`, without dashes, for messages.

    Raises:
        UserError: If the module is missing or fails, or has no such function.
    """
    name, _, attribute = reference.rpartition(":")
    if not (name and attribute):
        raise UserError(f"--{flag} must be package.module:function, not {reference!r}.")
    machine.set_tensorflow_defaults()
    try:
        function = getattr(_load_module(name), attribute)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"--{flag}={reference} could not be loaded: {in_words(error)}") from error
    if not callable(function):
        raise UserError(f"--{flag}={reference} is a {type(function).__name__}, not a function.")
    return function


def in_words(error: BaseException) -> str:
    """What the user's code raised, without the terminal's codes that Keras puts in."""
    modules = [f.f_globals.get("__name__", "") for f, _ in traceback.walk_tb(error.__traceback__)]
    words = re.sub(r"\x1b\[\d+m", "", f"{type(error).__name__}: {error}")
    if isinstance(error, ImportError) and "keras.src.backend" in modules:
        return f"{words}. Keras is set to another back end. {USE_TENSORFLOW}"
    return words


def _load_module(name: str) -> ModuleType:
    is_path = name.endswith(".py")
    path = Path(os.path.abspath(name if is_path else name.replace(".", "/") + ".py"))
    in_package = "." in name and path.with_name("__init__.py").is_file()
    if not is_path and (in_package or not path.is_file()):
        _USER_MODULES.refresh([os.getcwd()], package=name.partition(".")[0])
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if path.is_file() and f"{name}.".startswith(f"{error.name}."):
                raise ImportError(
                    f"an installed package hides your {name.partition('.')[0]!r}. Rename yours, "
                    f"or give the file as {os.path.relpath(path)}:function."
                ) from error
            raise
    _USER_MODULES.refresh([os.getcwd(), str(path.parent)])
    loader = _Loader(f"tff_wide_user_{path.stem}", str(path))
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


class _Loader(SourceFileLoader):
    """Compiles from the source. A .pyc misses an edit of the same size in the same second."""

    source: bytes | None = None

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return compile(self.source, self.path, "exec", dont_inherit=True)


class _UserModules:
    """An import finder that gives the user's files a `_Loader`, and forgets those edited since."""

    def __init__(self) -> None:
        self._appended: list[str] = []
        self._folders: tuple[str, ...] = ()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and self._holds(name, spec.origin):
            spec.loader = _Loader(name, str(spec.origin))
        return spec

    def refresh(self, folders: list[str], package: str | None = None) -> None:
        """Makes `folders` importable, and drops the modules that no longer match their files."""
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        self._search(folders)
        if package and package not in _NEVER_RELOADED:
            folders = [*folders, *_folders_of(importlib.util.find_spec(package))]
        self._folders = tuple(os.path.join(folder, "") for folder in folders)
        modules = {name: m for name, m in _imported().items() if self._holds(name, m.__file__)}
        if any(map(_edited, modules.values())):
            for name in modules:
                del sys.modules[name]

    def _search(self, folders: list[str]) -> None:
        """Puts `folders` last on the path, in place of those of the call before."""
        left = {folder for folder in self._appended if folder not in folders}
        sys.path[:] = [entry for entry in sys.path if entry not in left]
        for name, module in _imported().items() if left else ():
            top = name.partition(".")[0]
            places = tuple(os.path.join(f, top) + end for f in left for end in (os.sep, ".py"))
            if top not in _NEVER_RELOADED and str(module.__file__).startswith(places):
                del sys.modules[name]
        new = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
        sys.path.extend(new)
        self._appended = [folder for folder in self._appended if folder not in left] + new
        importlib.invalidate_caches()

    def _holds(self, name: str, file: str | None) -> bool:
        return (
            isinstance(file, str)
            and file.endswith(".py")
            and file.startswith(self._folders)
            and not file.startswith(_LIBRARIES)
            and name.partition(".")[0] not in _NEVER_RELOADED
            and not name.startswith("tff_wide_user_")  # these run again at every load
        )


_USER_MODULES = _UserModules()


def _imported() -> dict[str, ModuleType]:
    return {n: m for n, m in list(sys.modules.items()) if "__file__" in getattr(m, "__dict__", ())}


def _folders_of(spec: ModuleSpec | None) -> list[str]:
    """Where a package or a module lies."""
    if spec is None:
        return []
    if spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [os.path.dirname(str(spec.origin))] if spec.has_location else []


def _edited(module: ModuleType) -> bool:
    path, loader = Path(str(module.__file__)), module.__loader__
    if not path.is_file():
        return True
    if isinstance(loader, _Loader):
        return path.read_bytes() != loader.source
    # The user imported it, at some time since the process began.
    return path.stat().st_mtime > psutil.Process().create_time()
