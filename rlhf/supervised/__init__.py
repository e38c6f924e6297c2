"""`rlhf sft` and `rlhf train-reward` train on labelled rows, with the same runtime and session as `rlhf train`."""
