# A whole copy of the model on each GPU. Give their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
mixed_precision: "no" # leaves the choice to the `precision` setting
