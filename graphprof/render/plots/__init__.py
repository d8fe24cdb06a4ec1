"""Figures on matplotlib. Only `graphprof.plotting` imports these, once it knows that matplotlib is installed."""
