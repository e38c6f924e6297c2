"""`rlhf sft` and `rlhf train-reward`: training on labelled rows, with the runtime and the run folder that PPO has."""
