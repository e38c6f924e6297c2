"""Gradient accumulation, the optimiser and its learning rate schedule."""
