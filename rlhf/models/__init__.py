"""The policy, the critic and the reference: loading, forward passes, LoRA and saving."""
