"""This package is the command line: it parses arguments, makes one library call, and prints the result or error."""

from rlhf.cli.entry_points import main, run_recipe

__all__ = ["main", "run_recipe"]
