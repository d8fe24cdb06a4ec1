"""The one-call doors."""

from graphprof.oneshot.doors import profile, summary
from graphprof.oneshot.explained import explain

__all__ = ["explain", "profile", "summary"]
