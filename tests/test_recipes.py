import json
import re
from pathlib import Path

import numpy as np
import pandas as pd

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"


def test_each_recipe_trains_a_model_that_has_learned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)
    shapes = {"hospitals": [30], "scans": [8, 8, 1], "sensors": [20, 2], "visits": [6]}
    for run, shape in shapes.items():
        config = json.loads(Path("runs", run, "config.json").read_text("utf-8"))
        assert config["example_shape"] == shape
        assert len(config["client_names"]) == (10 if run == "sensors" else 3)
        assert config["warnings"] == []
        assert pd.read_csv(f"runs/{run}/metrics.csv").test_accuracy.iloc[-1] > 0.8
    assert np.mean(names["diagnoses"] == names["table"].target[400:]) > 0.9
    assert set(names["zeros"]) == {"0"}
