"""Specs → callables → one score or one failure for each episode."""
