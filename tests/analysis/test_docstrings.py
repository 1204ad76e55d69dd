import inspect
import re

import pytest

import analysis
from analysis.handover.model import TrainedModel


def public():
    """Each public callable by its name. The fields of `Settings` have their flags' help."""
    named = {name: getattr(analysis, name) for name in analysis.__all__}
    for name, thing in (named | {"TrainedModel": TrainedModel}).items():
        is_class = inspect.isclass(thing)
        if thing is not analysis.Settings and not (is_class and issubclass(thing, Exception)):
            yield name, thing
        for member, method in vars(thing).items() if is_class else ():
            is_field = member in getattr(thing, "__dataclass_fields__", ())
            if not (is_field or member.startswith("_")) and isinstance(
                method, classmethod | type(public)
            ):
                yield f"{name}.{member}", getattr(thing, member)


PUBLIC = {name: thing for name, thing in public() if not name.startswith("Settings.")}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_is_documented(name):
    _, _, entries = (inspect.getdoc(PUBLIC[name]) or "").partition("Args:\n")
    heads = re.findall(r"^    ([\w*, ]+):", entries.partition("\n\n")[0], re.MULTILINE)
    documented = set(re.findall(r"\w+", " ".join(heads)))
    arguments = inspect.signature(PUBLIC[name]).parameters
    assert {a for a in arguments if a != "self" and not a.startswith("_")} <= documented
