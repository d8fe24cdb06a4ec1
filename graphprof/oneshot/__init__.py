"""The one-call doors."""

from graphprof.oneshot.doors import profile, summary

__all__ = ["profile", "summary"]
