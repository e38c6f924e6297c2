"""`rlhf sft`, `dpo`, `kto` and `train-reward` train on labelled rows, with the runtime and session of `rlhf train`."""
