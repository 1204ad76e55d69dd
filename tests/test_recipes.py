"""The pages whose examples take a user's own data to a model."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

# What a flag gives is not searched, so this study ends in seconds.
SMALL = {"width_factor": [1, 4], "learning_rate": [0.1], "rounds": [30], "local_steps": [5]}
SMALL |= {"folds": [1], "algorithm": ["fedavg"], "message": ["weights"], "personalize": ["none"]}


def code_of(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def test_the_guide_goes_from_a_table_to_an_answer_and_a_model(tmp_path):
    """As a script with no `__main__` guard."""
    text, script = (Path(__file__).parents[1] / "docs/own-data.md").read_text("utf-8"), ""
    small = [f"--grid={name}={','.join(map(str, values))}" for name, values in SMALL.items()]
    for kind, block in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if kind == "sh":
            words = [sys.executable, "-m", "binaries.main", *block.replace("\\", "").split()[1:]]
            words += ["--seeds=2", "--workers=1", *small] * ("study" in words)
            block = f"import subprocess; subprocess.run({words}, check=True)\n"
        script += block.replace("max_gap=0.05)", f"max_gap=0.05, seeds=2, workers=1, grid={SMALL})")
    script += "print('exported', list(species))"
    (tmp_path / "guide.py").write_text(script, "utf-8")
    result = subprocess.run(
        [sys.executable, "guide.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    (answer,) = json.loads((tmp_path / "runs/penguins/answer.json").read_text("utf-8"))["answers"]
    assert answer["complete"]
    assert [(width["width_factor"], width["seeds"]) for width in answer["widths"]] == [
        (1, 2),
        (4, 2),
    ]
    assert all(width["score"] > 0.9 and abs(width["gap"]) < 0.05 for width in answer["widths"])
    assert answer["reason"] == "too_noisy"  # 67 test rows cannot resolve five points
    assert answer["recommendation"]["name"] == "Solved linear model"
    assert answer["recommendation"]["text"] in result.stdout
    truth = list(pd.read_csv(tmp_path / "penguins.csv").sample(10, random_state=0)["species"])
    assert list(pd.read_csv(tmp_path / "scored.csv")["prediction"]) == truth
    assert f"exported {truth}" in result.stdout
    final = tmp_path / "runs/penguins" / answer["recommendation"]["model"]
    assert json.loads((final / "config.json").read_text("utf-8"))["train_examples"] == 344


def test_each_recipe_trains_a_model_that_has_learned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code_of("recipes.md"), names)
    shapes = {"hospitals": [30], "scans": [8, 8, 1], "sensors": [20, 2]}
    for run, shape in shapes.items():
        config = json.loads(Path("runs", run, "config.json").read_text("utf-8"))
        assert config["example_shape"] == shape
        assert len(config["client_names"]) == (10 if run == "sensors" else 3)
        assert config["warnings"] == []
        assert pd.read_csv(f"runs/{run}/metrics.csv").test_accuracy.iloc[-1] > 0.8
    assert np.mean(names["diagnoses"] == names["table"].target[400:]) > 0.9
    assert set(names["zeros"]) == {"0"}
