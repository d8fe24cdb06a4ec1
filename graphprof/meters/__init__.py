"""Counting parameters, operations and memory."""
