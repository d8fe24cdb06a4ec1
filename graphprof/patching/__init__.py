"""Wrappers, and putting them on and taking them off."""
