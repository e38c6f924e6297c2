# Several CPU processes, which share the cores. Give their number with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU # Accelerate's MULTI_CPU starts several processes only through MPI
gpu_ids: "-1,-1" # hides any GPUs
num_processes: 2
mixed_precision: "no" # leaves the choice to the `precision` setting
