"""This package turns reward specs into callables, and their results into one score or one failure for each episode."""
