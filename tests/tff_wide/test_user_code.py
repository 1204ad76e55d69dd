import importlib
import os
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

from tff_wide.errors import UserError
from tff_wide.fields import InMemory
from tff_wide.user_code import calling, load, load_function, source_hash


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


def write(path, text):
    """An edit that a .pyc cannot see: the file keeps its time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    before = path.stat() if path.exists() else None
    path.write_text(text, encoding="utf-8")
    if before:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("reference", "place", "statement"),
    [
        ("nets:f", ".", "from sizes import N"),
        ("nets.py:f", ".", "from sizes import N"),
        ("lab/nets.py:f", "lab", "from sizes import N"),
        ("lab.nets:f", "lab", "from lab.sizes import N"),
        ("kit.nets:f", "kit", "from .sizes import N"),
    ],
)
@pytest.mark.parametrize("form", ["{}\ndef f(): return N, {}", "def f():\n {}\n return N, {}"])
def test_edits_are_seen(tmp_path, reference, place, statement, form):
    write(tmp_path / "kit" / "__init__.py", "")
    for sibling, own in [(1, 1), (1, 2), (3, 2)]:
        write(tmp_path / place / "sizes.py", f"N = {sibling}")
        write(tmp_path / place / "nets.py", form.format(statement, own))
        assert load_function(reference, "model")() == (sibling, own)


def test_a_package_that_the_user_imported_is_loaded_afresh_only_if_edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    write(tmp_path / "elsewhere/own_kit/__init__.py", "")
    write(tmp_path / "elsewhere/own_kit/nets.py", "def f(): return 1")
    importlib.invalidate_caches()
    assert importlib.import_module("own_kit.nets").f() == 1
    write(tmp_path / "elsewhere/own_kit/nets.py", "def f(): return 2")
    function = load_function("own_kit.nets:f", "model")
    assert function() == 2
    assert load_function("own_kit.nets:f", "model") is function


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("nets", "package.module:function"),
        ("nets:absent", "absent"),
        ("nets:number", "not a function"),
        ("nowhere.nets:f", "nowhere"),
        ("nowhere.py:f", "nowhere.py"),
        ("broken:f", "SyntaxError"),
        ("script:f", "SystemExit"),
        ("email.nets:f", "installed package hides your 'email'.*email/nets.py:function"),
        ("bundle.nets:f", "No module named 'absent'"),
    ],
)
def test_failures_name_the_flag(tmp_path, reference, message):
    for name, text in {"nets": "number = 3", "broken": "def", "script": "exit(2)"}.items():
        write(tmp_path / f"{name}.py", text)
    for package in ("email", "bundle"):
        write(tmp_path / package / "__init__.py", "")
        write(tmp_path / package / "nets.py", "import absent")
    with pytest.raises(UserError, match=f"--dataset.*{message}"):
        load_function(reference, "dataset")


def test_tensorflow_is_not_imported():
    code = "import sys, tff_wide.user_code; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_pyc_of_an_earlier_process_hides_no_edit(tmp_path):
    write(tmp_path / "cached_kit/__init__.py", "N = 1")
    subprocess.run(
        [
            sys.executable,
            "-c",
            "import cached_kit, py_compile as p; p.compile(cached_kit.__file__)",
        ],
        check=True,
    )
    write(tmp_path / "cached_kit/__init__.py", "N = 2")
    assert load("cached_kit:N", "loss") == 2


def test_what_a_part_raises_names_it():
    message = "--loss=a:b failed: ZeroDivisionError"
    with pytest.raises(UserError, match=message) as refusal, calling("a:b", "loss"):
        divmod(1, 0)
    assert refusal.value.notice.code == "own_part"


PARTS = """
import dataclasses, functools
import numpy as np
from numpy.random import normal
SCALE, OPTIONS, LOG = 2, {"power": 3, "kinds": {"a", "b", "c"}}, []
def unrelated(): return 10
def helper(x): return x ** OPTIONS["power"]
def function(x, shift=4):
    LOG.append(normal())  # a comment
    return np.abs(sum(helper(v) for v in [x])) * SCALE + shift
def make(k): return lambda x: function(x) * k
closure = make(np.array([5.0]))
partial = functools.partial(function, shift=6)
class Scaled:
    def __init__(self, by): self.by = by
    def __call__(self, x): return function(x) / self.by
instance = Scaled(7)
@dataclasses.dataclass(frozen=True)
class Record:
    apply: object
    rate: float = 0.5
record = Record(function, 8)
"""
OWN_VALUES = {"function": "=4", "closure": "5.0", "partial": "=6", "instance": "(7", "record": " 8"}


@pytest.mark.parametrize("name", OWN_VALUES)
def test_the_hash_sees_what_a_part_uses_and_nothing_else(tmp_path, name):
    def hash_of(text):
        write(tmp_path / "parts.py", text)
        return source_hash(f"parts:{name}", "loss")

    value = OWN_VALUES[name]
    edits = [("= 2,", "= 9,"), (": 3", ": 9"), ("x ** ", "x // "), (value, value + "1")]
    hashes = [hash_of(PARTS), *(hash_of(PARTS.replace(*edit)) for edit in edits)]
    assert len(set(hashes)) == len(hashes)
    assert hash_of("\n\n" + PARTS.replace("10", "11").replace("a comment", "\n")) == hashes[0]


@pytest.mark.parametrize(
    "text",
    [
        "import sizes\ndef f(): return sizes.N",
        "def f():\n from sizes import N\n return N",
        "def f():\n import sizes\n return sizes.N",
    ],
)
def test_the_hash_follows_the_modules_beside_a_part(tmp_path, text):
    write(tmp_path / "parts.py", text)
    hashes = []
    for sizes in ("N, M = 1, 1", "N, M = 1, 2", "N, M = 2, 2"):
        write(tmp_path / "sizes.py", sizes)
        hashes.append(source_hash("parts:f", "loss"))
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_notebooks_part_has_the_same_hash_after_use_and_in_a_worker():
    notebook = {"__name__": "__main__"}
    exec(PARTS, notebook)
    parts = [InMemory.of(notebook[name]) for name in OWN_VALUES]
    hashes = [source_hash(part, "loss") for part in parts]
    notebook["function"](1)
    script = "import pickle, sys; from tff_wide.user_code import source_hash as h\n"
    script += "for part in pickle.load(sys.stdin.buffer): print(h(part, 'loss'))"
    worker = subprocess.run(
        [sys.executable, "-c", script], input=cloudpickle.dumps(parts), capture_output=True
    )
    assert worker.stdout.decode().split() == hashes, worker.stderr


@pytest.mark.tff
def test_a_tff_factory_and_a_keras_loss_are_hashed_by_their_values():
    from tff_wide.backend import tf, tff

    def hashes(value):
        clipped = tff.aggregators.clipping_factory(value, tff.aggregators.MeanFactory())
        parts = clipped, tff.aggregators.SecureSumFactory(value), tf.keras.losses.Huber(value)
        return {source_hash(InMemory.of(part), "loss") for part in parts}

    assert hashes(1.0) == hashes(1.0) and len(hashes(1.0) | hashes(2.0)) == 6


def test_a_log_a_cache_and_a_generator_are_no_edit():
    history, rng = {}, np.random.default_rng(0)

    def probe(round_):
        history[round_ + 1] = rng.normal()

    before = source_hash(InMemory.of(probe), "probes")
    probe(1)
    assert source_hash(InMemory.of(probe), "probes") == before


def test_an_error_gives_the_line_of_the_users_file(tmp_path):
    write(tmp_path / "mine.py", "def part():\n\n    return divmod(1, 0)\n")
    with pytest.raises(UserError, match=r"\(line 3 of mine.py\)"), calling("mine.py:part", "loss"):
        load("mine.py:part", "loss")()
