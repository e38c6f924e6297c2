# Weights, gradients and optimiser state split over the GPUs. Give their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
mixed_precision: "no" # leaves the choice to the `precision` setting
fsdp_config:
  fsdp_version: 2 # rlhf shards each block itself, and reads no other key here
