"""The scores with which a finished run is announced."""

import math
from pathlib import Path

from tff_wide import metrics
from tff_wide.storage import files
from tff_wide.storage.run_folder import OUTPUTS, PARTITION, RunFolder

_OF_THE_LAST_ROUND = ("test_", "validation_", "train_loss", "local_test_", "model_divergence")


def final_scores(path: Path) -> dict[str, float]:
    """By column, the score that says most first. Each row is scored by its own client's model."""
    folder = RunFolder(path)
    config, last = folder.config(), folder.rows()[-1]
    assert config
    task, scores = str(config.settings["task"]), {}
    first = metrics.leading(task, files.read_arrays(path / PARTITION)["class_counts"].sum(axis=0))
    in_units = [metrics.rmse(config.target_spread)] if config.target_spread else []
    wanted = [first, *in_units, *metrics.for_task(task)[1:], metrics.LOSS]
    for part in (part for part in OUTPUTS if (path / OUTPUTS[part]).exists()):
        held = files.read_arrays(path / OUTPUTS[part])
        kinds = {"personal": "personal_outputs"} if part == "test" else {}
        for name, outputs in (kinds | {part: "outputs"}).items():
            for metric in wanted if outputs in held else ():
                score = metric.score(held[outputs], held["targets"], config.criterion)
                scores[metric.column(name)] = score
    scores[first.column("constant_guess")] = config.constant_scores.get(first.name, math.nan)
    shown = ("train_loss",) if config.settings["algorithm"] == "local" else _OF_THE_LAST_ROUND
    for name, value in last.items():
        if value is not None and (name.startswith(shown) or metrics.own_columns([name])):
            scores.setdefault(name, value)
    return {name: score for name, score in scores.items() if math.isfinite(score)}
