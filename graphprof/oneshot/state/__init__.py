"""Putting back what the runs of `summary` and `profile` change."""
