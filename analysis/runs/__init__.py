"""Fills folders: one run, a sweep of runs, or a prediction."""
