"""What every trainer shares: the run folder, logging, checkpoints, signals and callbacks."""
