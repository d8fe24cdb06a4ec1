"""The current span, the log of spans, and the fold that turns them into figures."""
