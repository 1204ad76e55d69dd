import subprocess
import sys


def test_a_users_tasks_file_is_named_in_the_error(tmp_path):
    (tmp_path / "tasks.py").write_text("")
    (tmp_path / "script.py").write_text("import analysis; analysis.Settings()")
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert f"ImportError: {tmp_path / 'tasks.py'} hides" in result.stderr
    subprocess.run([sys.executable, "-P", tmp_path / "script.py"], check=True)
