"""The tasks, constraints and reward of recipes/instructions.py. All of their text is model-written."""
