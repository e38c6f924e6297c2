"""The loop, the learner and what they store."""
