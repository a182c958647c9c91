"""The baselines that need no graph."""
