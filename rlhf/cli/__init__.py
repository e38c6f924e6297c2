"""The command line: arguments in, one library call, errors out."""

from rlhf.cli.entry_points import main, run_recipe

__all__ = ["main", "run_recipe"]
