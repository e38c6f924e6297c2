"""The models: loading, tuning, critic, reference, sampler and log-probs."""
