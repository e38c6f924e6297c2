"""Ready-made rewards, written as a user would write theirs. Name one by its spec: `reward_models.length:brevity`."""
