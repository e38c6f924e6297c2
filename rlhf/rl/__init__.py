"""Training from rewards. Start at trainer.py."""
