"""Carrying a run out: start its ranks, step, evaluate and write."""
