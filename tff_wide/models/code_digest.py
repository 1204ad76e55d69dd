"""Describes Python values and code in terms that hold across processes and versions."""

import dis
import functools
import hashlib
import inspect
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tff_wide.backend import tf

_LIBRARIES = {"keras", "tf_keras", "tensorflow", "numpy", "scipy", *sys.stdlib_module_names}
# Names are numbered by Keras; the others follow the run's settings, the device or the version.
_IGNORED_OPTIONS = {"self", "name", "dtype", "dynamic", "fused", "rng_type", "weights"}
_NAMES = {"LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR"}
_ABSENT = object()


class Describer:
    """Turns values into nested lists of text, with no address, module path or automatic name.

    Args:
        labels: By `id`, the objects to describe by a label alone, such as a model's layers.
    """

    def __init__(self, labels: Mapping[int, str]) -> None:
        self._labels, self._open = labels, set[int]()

    def value(self, value: Any) -> object:
        if id(value) in self._labels:
            return self._labels[id(value)]
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        try:
            return self._describe(value)
        finally:
            self._open.remove(id(value))

    def instance(self, thing: object) -> object:
        """Its class, the options that are not at their default, and the user's code in it."""
        own = [kind for kind in type(thing).__mro__ if not _is_library(kind)]
        methods = {
            name: function
            for kind in reversed(own)
            for name, member in vars(kind).items()
            if name != "get_config" and isinstance(function := _unwrapped(member), FunctionType)
        }
        used = {name for f in methods.values() for code in _codes(f) for name in code.co_names}
        defaults = _defaults(type(thing))
        held = {name: _option(thing, name) for name in defaults}
        # What its methods read from `self`. Keras keeps its own state under private names.
        held |= {
            name: getattr(thing, name)
            for name in used - _IGNORED_OPTIONS
            if not name.startswith("_") and _is_data(thing, name, own)
        }
        options = {name: self.value(v) for name, v in held.items() if v is not _ABSENT}
        changed = {n: v for n, v in options.items() if v != self.value(defaults.get(n, _ABSENT))}
        return [type(thing).__name__, sorted(changed.items()), self.value(methods)]

    def _describe(self, value: Any) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or value is ... or isinstance(value, str | bytes | numbers.Number):
            return repr(value)
        if isinstance(value, np.ndarray | tf.__internal__.EagerTensor):
            return _array(np.asarray(value))
        if isinstance(value, slice):
            return self.value(["slice", value.start, value.stop, value.step])
        if isinstance(value, Mapping):
            return sorted(([self.value(k), self.value(v)] for k, v in value.items()), key=repr)
        if isinstance(value, set | frozenset):
            return sorted(map(self.value, value), key=repr)
        if isinstance(value, Sequence):
            return list(map(self.value, value))
        if isinstance(value, functools.partial):
            return self.value([value.func, value.args, value.keywords])
        if isinstance(value, tf.DType):
            return "float" if value.is_floating else value.name
        if tf.is_tensor(value) or isinstance(value, ModuleType) or value is _ABSENT:
            return "other"
        value = _unwrapped(value)
        if isinstance(value, FunctionType) and not _is_library(value):
            return self._function(value)
        if isinstance(value, type) or inspect.isroutine(value):
            return value.__name__
        return self.instance(value) if callable(value) else "other"

    def _function(self, function: FunctionType) -> object:
        """Its code, its defaults, and the constants and functions that it takes from outside."""
        codes = _codes(function)
        outside = {
            i.argval: function.__globals__.get(i.argval)
            for code in codes
            for i in dis.get_instructions(code)
            if i.opname == "LOAD_GLOBAL"
        }
        outside |= dict(zip(function.__code__.co_freevars, _cells(function), strict=True))
        # Lists and other objects may be a program's changing state.
        fixed = (numbers.Number, str, tuple, np.ndarray, FunctionType, functools.partial)
        outside = {name: value for name, value in outside.items() if isinstance(value, fixed)}
        return [
            _words(codes),
            self.value([function.__defaults__, function.__kwdefaults__, outside]),
        ]


def _is_library(thing: type | FunctionType) -> bool:
    return (thing.__module__ or "").partition(".")[0] in _LIBRARIES


def _unwrapped(value: Any) -> Any:
    """The plain function in a method, a property, a `tf.function` or another decorator."""
    for name in ("__func__", "fget", "python_function", "__wrapped__"):
        if not isinstance(value, type) and (inner := getattr(value, name, None)) is not None:
            return _unwrapped(inner)
    return value


def _defaults(kind: type) -> dict[str, object]:
    """The named arguments of the constructors of a class, with their defaults."""
    defaults: dict[str, object] = {}
    for base in reversed(kind.__mro__):
        constructor = _unwrapped(vars(base).get("__init__"))
        if isinstance(constructor, FunctionType):
            for name, p in inspect.signature(constructor).parameters.items():
                if name not in _IGNORED_OPTIONS and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                    defaults[name] = _ABSENT if p.default is p.empty else p.default
    return defaults


def _option(thing: object, name: str) -> object:
    """Where a class keeps a constructor's argument, if it does so under the same name."""
    # An initializer that was given no seed draws one, and keeps what it was given as `_init_seed`.
    for key in ("_init_seed",) * (name == "seed") + (name, f"_{name}"):
        if key in getattr(thing, "__dict__", ()):
            return vars(thing)[key]
    return _ABSENT


def _is_data(thing: object, name: str, kinds: list[type]) -> bool:
    """Whether an instance or one of these classes of it holds a value under this name."""
    if name in getattr(thing, "__dict__", ()):
        return True
    return any(isinstance(vars(kind).get(name), numbers.Number | str | tuple) for kind in kinds)


def _codes(function: FunctionType) -> list[CodeType]:
    """The function's code, with that of its inner functions and comprehensions."""
    codes = [function.__code__]
    for code in codes:
        codes.extend(inner for inner in code.co_consts if isinstance(inner, CodeType))
    return codes


def _cells(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned
            yield None


def _words(codes: list[CodeType]) -> list[list[str]]:
    """The names, constants and operators of some code, in the order of its source.

    Bytecode differs between Python versions, and a notebook's function may have no source. These
    words are the same everywhere. Text and keyword names have no fixed place, so they stand apart.
    """
    placed, apart = set(), set()
    for code in codes:
        for i in dis.get_instructions(code):
            constant = code.co_consts[i.arg or 0] if i.opcode in dis.hasconst else None
            if isinstance(constant, str | tuple):
                apart.add(repr(constant))
            elif isinstance(constant, frozenset):
                apart.add(repr(sorted(map(repr, constant))))
            elif word := repr(constant) if isinstance(constant, numbers.Number) else _word(i):
                end = i.positions or dis.Positions()
                placed.add((end.end_lineno or 0, end.end_col_offset or 0, word))
    return [[word for *_, word in sorted(placed)], sorted(apart)]


def _word(i: dis.Instruction) -> str | None:
    if i.opname in _NAMES or i.opname == "COMPARE_OP":
        return i.argval
    return {"BINARY_OP": i.argrepr, "UNARY_NEGATIVE": "-"}.get(i.opname)


def _array(array: np.ndarray) -> object:
    """Floats are summed coarsely, since their last bits depend on the library that made them."""
    if array.dtype.kind != "f":
        return [array.shape, hashlib.sha256(repr(array.tolist()).encode()).hexdigest()]
    values = array.ravel().astype(np.float64) * np.linspace(1, 2, array.size)
    return [array.shape, f"{values[values > 0].sum():.5g} {values[values < 0].sum():.5g}"]
