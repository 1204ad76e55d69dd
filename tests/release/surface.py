"""Describes the public names and the commands' flags, as the fixture of a release holds them."""

import inspect
import re

import analysis


def parameters(name):
    """[name, kind, default] for each parameter of a name such as `Experiment.ntk`."""
    owner, _, member = name.partition(".")
    function = getattr(analysis, owner)
    if inspect.isclass(function) and issubclass(function, Exception):
        return [base.__name__ for base in function.__mro__]
    signature = inspect.signature(getattr(function, member) if member else function)
    return [[p.name, p.kind.name, repr(p.default)] for p in signature.parameters.values()]


def flags(help_text):
    """Each flag of a command's help, with its default."""
    return dict(re.findall(r"^  --(\w+)(?:=(\S+))?", help_text, re.MULTILINE))
