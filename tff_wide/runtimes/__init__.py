"""Executes the round, in this process or on TFF's own executor."""
