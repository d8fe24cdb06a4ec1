"""Explained runs: the time of each op, samples of Python, waiting, and the machine's roofs."""
