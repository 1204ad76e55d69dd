import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("tff_wide", "tasks", "analysis", "binaries")


def test_a_users_tasks_file_is_named_in_the_error(tmp_path):
    (tmp_path / "tasks.py").write_text("")
    (tmp_path / "script.py").write_text("import analysis; analysis.Settings()")
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert f"ImportError: {tmp_path / 'tasks.py'} hides" in result.stderr
    subprocess.run([sys.executable, "-P", tmp_path / "script.py"], check=True)


def test_private_interfaces_of_tensorflow_and_tff_stay_behind_their_fences():
    private = re.compile(r"tensorflow(_federated)?\.python|__internal__|_call_flat")
    sources = (p for name in PACKAGES for p in (ROOT / name).rglob("*.py"))
    users = {str(p.relative_to(ROOT)) for p in sources if private.search(p.read_text("utf-8"))}
    assert {name for name in users if "models/adapters/" not in name} == {
        "tff_wide/runtimes/private.py",  # the lowering's, and the native executor's
        "tff_wide/backend.py",  # turns a GPU's determinism off again
        "tff_wide/stack.py",  # quiets TFF at exit
    }
