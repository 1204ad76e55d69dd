"""Finds what would make a score wrong, and either mends it or asks the user."""
