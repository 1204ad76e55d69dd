"""Kernels and linearized models: Theorems 1 to 3."""
