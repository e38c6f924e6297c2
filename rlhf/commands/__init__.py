"""The commands that do not train: check, evaluate, generate and export."""
