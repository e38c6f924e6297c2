"""Episodes through an engine, an environment and the rewards."""
