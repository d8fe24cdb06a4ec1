"""Choosing the rows and columns that show a recording."""
