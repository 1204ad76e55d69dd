"""MOVED to predict.py."""

from analysis.runs.predict import has_prediction as has_prediction  # MOVED
