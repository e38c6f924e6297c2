"""The text environment: prompts → token ids, and sampled ids → text."""
