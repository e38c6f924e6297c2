"""The engine: token ids in, sampled token ids and their log-probs out."""
